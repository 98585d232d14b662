"""How a product is tiled, and what that does to its time."""

import numpy as np
import pytest

import opbase as ob
from hwmodel.program.instructions import Instruction
from opbase.core.chips import load_chip
from opbase.core.layout import Layout
from opbase.runtime.operators.registry import make_operator

SQUARE = ((4096, 4096), (4096, 4096))


def chosen(trace):
    return trace.kernels[0].detail.compiled.tiling


def test_the_default_is_the_vendors_base_tile(timed):
    trace = timed("matmul", *SQUARE)
    assert (chosen(trace)["l1"], chosen(trace)["l0"]) == ((128, 256, 256), (128, 256, 64))
    # 512 tiles of 16 steps, each with 2 loads and 4 times 2 copies and a product; then a store.
    assert trace.instructions == 512 * (16 * (2 + 4 * 3) + 1)


def test_an_l0_tile_that_does_not_divide_leaves_a_short_step(timed):
    tiling = {"l1": (128, 128, 128), "l0": (128, 128, 96)}
    assert (
        timed("matmul", (128, 256), (256, 128), tiling=tiling).instructions == 2 * (2 + 2 * 3) + 1
    )


def test_each_operand_loads_at_its_own_depth(timed):
    tiling = {"l0": (128, 128, 64), "depth_a": 512, "depth_b": 128}
    trace = timed("matmul", (128, 1024), (1024, 128), tiling=tiling)
    assert trace.instructions == 2 + 8 + 16 * 3 + 1


def test_a_split_gives_each_core_a_rectangle(timed):
    tiling = {"l1": (128, 256, 64), "split": (4, 6)}
    trace = timed("matmul", (8192, 64), (64, 8192), tiling=tiling)
    (stage,) = trace.kernels[0].detail.compiled.timed.program.stages
    works = np.array([any(isinstance(i, Instruction) for i in body.items) for body in stage.bodies])
    assert works[stage.schedule].sum(0).tolist() == ([16 * 6] * 5 + [16 * 2]) * 4


def test_matrices_that_overflow_l2_go_in_blocks_that_fit_it(timed):
    assert chosen(timed("matmul", *SQUARE))["l2"] is None
    large = (512, 8192), (8192, 12288)
    assert chosen(timed("matmul", *large, tiling={"swizzle": 3}))["l2"] is None
    trace = timed("matmul", *large)
    m, n = chosen(trace)["l2"]
    assert 2 * ((m + n) * 8192 + m * n) <= 100 << 20
    assert trace.kernels[0].timing.ddr_read_bytes == pytest.approx(2 * 8192 * (512 + 12288), 0.05)


@pytest.mark.parametrize("block", [(32, 48), (48, 32), (16, 16), (500, 64), (64, 500)])
def test_blocks_cover_a_ragged_output_once(block, random, run, assert_close):
    a, b = random((109, 24), "float32"), random((24, 171), "float32")
    got = run("matmul", a, b, tiling={"l1": (16, 16, 24), "l2": block})
    assert_close(got, a.astype(np.float64) @ b)


def test_a_weight_in_fractals_is_cut_evenly_among_the_cores():
    with ob.Device(values=False) as device:
        weight = ob.create_tensor((4096, 24 * 352), "int8", format="NZ")
        ob.ops.matmul(ob.create_tensor((1, 4096), "int8"), weight)
    assert chosen(device.trace)["l1"][:2] == (16, 352)


@pytest.mark.parametrize("buffer", ["l1", "l0a", "l0b", "l0c"])
def test_the_default_fits_a_chip_with_a_small_buffer(buffer, random, run, assert_close):
    chip, a = (
        load_chip("ascend910b2", {f"buffers.{buffer}": "8 KiB", "cores": 1}),
        random((300, 300)),
    )
    assert_close(run("matmul", a, a, a[0], chip=chip), a.astype(float) @ a + a[0])


def test_one_row_of_tiles_is_spread_evenly(timed):
    assert chosen(timed("linear", (16, 4096), (7680, 4096)))["l1"][1] == 7680 // 48


@pytest.mark.parametrize(
    ("shapes", "slower"),
    [
        (SQUARE, {"buffers": 1}),
        (SQUARE, {"cores": 12}),
        (((64, 200_000), (200_000, 64)), {"split_k": 1, "l1": (64, 64, 256)}),
        (((2047, 2047), (2047, 2047)), {"realign": False}),
    ],
)
def test_the_default_beats_a_poor_choice(shapes, slower, timed):
    poor = timed("matmul", *shapes, tiling=slower)
    assert poor.device_us > 1.4 * timed("matmul", *shapes).device_us


@pytest.mark.parametrize("seed", range(24))
def test_time_lies_above_its_bounds_and_near_exact(seed, rng, timed):
    chip = load_chip(("ascend910b2", "ascend910b4", "ascend910a")[seed % 3])
    m, n, k = (2 ** rng.uniform(3, 11.5, 3)).astype(int).tolist()
    operator = make_operator("matmul", {})
    layouts = [Layout.dense(shape, ob.DType.FLOAT16) for shape in ((m, k), (k, n))]
    space = operator.tiling_space(chip, layouts) if seed % 2 else {}
    tiling = {key: values[rng.integers(len(values))] for key, values in space.items()}
    tiling.pop("buffers", None)
    quick, exact = (
        timed("matmul", (m, k), (k, n), chip=chip, tiling=tiling, exact=exact).device_us
        for exact in (False, True)
    )
    assert quick == pytest.approx(exact, rel=0.1)
    peak_us = 2e6 * m * n * k / chip.peak_flops()
    assert peak_us <= operator.least_time_us(chip, layouts, tiling) <= exact


@pytest.mark.parametrize(
    ("tiling", "message"),
    [
        ({"l1": [512, 512, 512]}, r"l1: \[512, 512, 512\] overflows L1"),
        ({"l1": [256, 256, 64]}, "overflows L0C.*256 KiB of 128 KiB"),
        ({"l0": [128, 256, 128]}, r"overflows L0B.*2 slots.*that fits is \[128, 256, 64\]"),
        ({"l1": [128, 256, 256], "buffers": 3}, "fewer buffers"),
        ({"depth_a": 65536}, r"of A \d+x65536"),
        ({"l1": [64, 64, 64], "l0": [128, 64, 64]}, "no larger than the tile in L1"),
        ({"l1": [100, 128, 64]}, r"multiples of \[16, 16, 16\]"),
        ({"l1": [128, 128]}, r"\[M, N, K\]"),
        ({"l0": 64}, r"\[M, N, K\]"),
        ({"buffers": 0}, "from 1 to 8"),
        ({"buffers": 1.5}, "whole number"),
        ({"cores": 25}, "from 1 to 24"),
        ({"split": [5, 5]}, "at most 24 cores"),
        ({"swizzle": "zigzag"}, "'zigzag' must be"),
        ({"split_k": -1}, "split_k: -1"),
        ({"l3": 1}, "unknown tiling key"),
        ({"l2": 1}, "of a block of the output"),
        ({"l2": (256, 256), "split": (2, 2)}, "left out where"),
    ],
)
def test_an_illegal_tiling_names_its_key(tiling, message, timed):
    with pytest.raises(ob.OpbaseError, match=message):
        timed("matmul", (64, 64), (64, 64), tiling=tiling)


@pytest.mark.parametrize(
    ("shapes", "settings", "message"),
    [
        ([(4, 5), (6, 7)], {}, "K is 5 in one and 6"),
        ([(2, 4, 5), (3, 5, 7)], {}, "leading sizes"),
        ([(), (5,)], {}, "use mul"),
        ([(4, 5), (5, 7), (4,)], {}, r"bias of shape \[7\]"),
        ([(4, 5), (5, 7)], {"dtype": "int32"}, "add a cast"),
        ([(4, 5), (5, 7)], {"activation": "gleu"}, "did you mean 'gelu'"),
        ([(4, 5), (5, 7)], {"transpose_a": "no"}, "true or false"),
        ([(4, 5), (5, 7)], {"dtype": "float32", "chip": "generic910"}, "has no float32"),
    ],
)
def test_bad_operands_are_explained(shapes, settings, message, timed):
    with pytest.raises(ob.OpbaseError, match=message):
        timed("matmul", *shapes, **settings)
