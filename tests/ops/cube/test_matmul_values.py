"""Matrix products against float64."""

import numpy as np
import pytest
from scipy.special import erf

import opbase as ob

SIZES = (1, 2, 15, 16, 17, 61, 128, 131, 263, 523)
TARGETS = [("ascend910b2", dtype) for dtype in ("float16", "bfloat16", "float32", "int8")]
TARGETS += [("generic910", "float16"), ("generic910", "int8")]


def wide(values):
    return values.astype(np.float64)


def random_tiling(rng):
    """Any subset of the keys, with values that fit for every dtype."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    keys = {
        "l1": (pick(64, 80, 96), pick(64, 96, 128), pick(96, 128, 160)),
        "l0": (pick(32, 48, 64), pick(32, 64), pick(32, 64, 96)),
        "buffers": pick(1, 2, 3),
        "depth_a": pick(96, 128),
        "depth_b": pick(96, 160),
        "cores": pick(6, 7, 24),
        "split": pick((1, 1), (2, 3), (5, 1)),
        "swizzle": pick(0, 1, 2, (2, 0), (3, 1)),
        "split_k": pick(1, 2, 5),
        "realign": pick(True, False),
        "tile": pick(64, 1000),
    }
    return {key: value for key, value in keys.items() if rng.random() < 0.45}


@pytest.mark.parametrize("seed", range(150))
def test_any_tiling_gives_the_product(seed, rng, random, run, assert_close):
    chip, dtype = TARGETS[seed % len(TARGETS)]
    m, n, k = rng.choice(SIZES, 3).tolist()
    lead_a, lead_b = [((), ()), ((), ()), ((3,), ()), ((2, 1), (2,))][rng.integers(4)]
    a, b = random((*lead_a, m, k), dtype), random((*lead_b, k, n), dtype)
    turn_a, turn_b, has_bias, relu = (rng.random(4) < 0.4).tolist()
    bias = [random((n,), "int32" if dtype == "int8" else dtype)] * has_bias
    got = run(
        "matmul", a.mT.copy() if turn_a else a, b.mT.copy() if turn_b else b, *bias, chip=chip,
        transpose_a=turn_a, transpose_b=turn_b, activation="relu" if relu else None,
        tiling=random_tiling(rng),
    )  # fmt: skip
    wanted = wide(a) @ wide(b) + sum(map(wide, bias))
    assert_close(got, np.maximum(wanted, 0) if relu else wanted)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((7,), (7,)), ((7,), (7, 5)), ((5, 7), (7,)), ((7,), (2, 7, 5)), ((2, 5, 7), (7,)),
        ((0, 3), (3, 5)), ((3, 0), (0, 5)), ((0,), (0,)), ((0, 2, 3), (3, 2)), ((2, 3), (4, 3, 2)),
        ((3, 30011), (30011, 5)),
    ],
)  # fmt: skip
def test_shapes_follow_numpy(a, b, random, run, assert_close):
    a, b = random(a), random(b)
    assert_close(run("matmul", a, b), np.asarray(wide(a) @ wide(b)))


@pytest.mark.parametrize("chip", ["ascend910b2", "generic910"])
@pytest.mark.parametrize("split_k", [1, 3])
def test_an_activation_sees_the_unrounded_sums(chip, split_k, random, run, assert_close):
    x, weight, bias = random((2, 70, 200)), random((300, 200)), random((300,))
    got = run(
        "linear", x, weight, bias, chip=chip, activation="gelu", out_dtype="float32",
        tiling={"split_k": split_k, "l0": (32, 64, 32)},
    )  # fmt: skip
    sums = wide(x) @ wide(weight).T + bias
    assert_close(got, sums * (1 + erf(sums / np.sqrt(2))) / 2)


def test_sums_are_kept_in_float32(run):
    ones = np.ones(5000, np.float16)
    assert run("matmul", ones, ones) == 5000


def test_int8_sums_are_exact_beyond_float32(run):
    a = np.full((1, 9001), -127, np.int8)
    assert run("matmul", a, a.T.copy()).item() == 9001 * 127**2


def test_hf32_rounds_its_operands_to_eleven_bits(run):
    a, one = np.array([[1 + 2**-10], [1 + 2**-12]], np.float32), np.ones((1, 1), np.float32)
    assert run("matmul", a, one, hf32=True).ravel().tolist() == [1 + 2**-10, 1]
    assert run("matmul", a, one).ravel().tolist() == a.ravel().tolist()


def test_nan_stays_in_its_row(random, run):
    a = random((20, 33))
    a[3, 32] = np.nan
    assert np.isnan(run("matmul", a, random((33, 9)))).any(1).nonzero()[0].tolist() == [3]


def test_views_and_nz_weights(random, assert_close):
    a, b = random((3, 50, 90)), random((70, 45))
    with ob.Device():
        weight = ob.ops.format_cast(ob.from_numpy(b), format="NZ")
        got = ob.ops.matmul(ob.from_numpy(a)[:, 1:40:2, 7:77], weight).numpy()
    assert_close(got, wide(a[:, 1:40:2, 7:77]) @ wide(b))


@pytest.mark.parametrize("chip", ["ascend910b2", "generic910"])
def test_quant_matmul_adds_integers_before_scaling_and_floats_after(
    chip, random, run, assert_close
):
    a, b = random((2, 37, 100), "int8"), random((100, 70), "int8")
    scale, rows = random((70,), "float32") / 100, random((2, 37), "float32")
    whole, real = random((70,), "int32") * 50, random((70,)) * 50
    sums = wide(a) @ wide(b)
    assert_close(run("quant_matmul", a, b, scale, whole, chip=chip), (sums + whole) * scale)
    got = run("quant_matmul", a, b, scale, rows, real, chip=chip)
    assert_close(got, sums * scale * rows[..., None] + real)


@pytest.mark.parametrize("seed", range(24))
def test_each_group_meets_its_own_weight(seed, rng, random, run, assert_close):
    chip, dtype = TARGETS[seed % len(TARGETS)]
    sizes = rng.choice([0, 1, 17, 150, 300], 4) + np.array([0, 0, 1, 0])
    ends, (k, n) = sizes.cumsum(), rng.choice(SIZES[:8], 2).tolist()
    x, weight = random((ends[-1], k), dtype), random((4, k, n), dtype)
    tiling = {k: v for k, v in random_tiling(rng).items() if k not in ("split_k", "realign")}
    parts = np.split(wide(x), ends[:-1])
    wanted = np.concatenate([part @ own for part, own in zip(parts, wide(weight), strict=True)])
    settings = {"chip": chip, "tiling": tiling}
    assert_close(run("grouped_matmul", x, weight, group_list=ends.tolist(), **settings), wanted)
    assert_close(run("grouped_matmul", x, weight, ends, **settings), wanted)


@pytest.mark.parametrize("ends", [[5, 3, 8], [2, 4, 7], [2, 4, 9], [-1, 4, 8]])
def test_wrong_ends_in_a_tensor_are_an_error(ends, random, run):
    with pytest.raises(ob.OpbaseError, match="the last must be 8"):
        run("grouped_matmul", random((8, 4)), random((3, 4, 4)), np.array(ends))
