"""No operator takes over three times as long as a detour by transposes or by padding.

Each gets one seeded case, against one of its detours. `CLIFF_DRAWS=50` tries 50, against all.
"""

import os
import random

import numpy as np
import pytest

import opbase as ob
from opbase.runtime.operators.registry import operator_classes
from tests.ops.cliffs.calls import RECIPES, WITHOUT_DETOUR
from tests.ops.cliffs.detours import LAYOUTS, Case, detours, device_us, direct, drawn

CLIFF = 3
DRAWS = int(os.environ.get("CLIFF_DRAWS", 1))
CHIPS = ["ascend910b2", "ascend910b2", "ascend910a", "ascend950pr"]
LIBRARY = {name for name, kind in operator_classes().items() if "opbase.ops." in kind.__module__}
B2 = "ascend910b2", "float16"
# Each was once a cliff, and stands for one of the templates' strategies.
MENDED = [
    Case("argmax", *B2, (1 << 20, 3), 0),
    Case("sum", *B2, (1 << 19, 3), 1),
    Case("cumsum", *B2, (1 << 19, 3), 0),
    Case("var_mean", *B2, (1 << 19, 3), 0),
    Case("softmax", *B2, (4096, 1000), 0),
    Case("softmax", "ascend910a", "float16", (1 << 20, 2), 1),
    Case("softmax_grad", *B2, (1 << 19, 3), 0),
    Case("layer_norm_grad", *B2, (67200, 85)),
    Case("swiglu_grad", *B2, (1 << 19, 3)),
    Case("broadcast_to", "ascend910a", "float16", (2560, 21128), 1),
    Case("concat", *B2, (1 << 19, 3), 1),
    Case("pad", *B2, (65536, 7, 7), 2),
    Case("split", *B2, (8, 8400, 85), 2),
    Case("sort", *B2, (4096, 8, 40), 0),
    Case("top_k", *B2, (32, 8400, 4), 1),
    Case("gather", *B2, (1 << 20, 2), 1),
    Case("gather_elements", *B2, (512, 77, 77), 1),
    Case("scatter_add", *B2, (4096, 1000), 1),
    Case("copy", *B2, (4096, 1000), 0, "stepped in"),
    Case("copy", *B2, (4096, 1000), 0, "stepped out"),
    Case("copy", *B2, (1 << 19, 3), 0, "cut out"),
    Case("add", *B2, (4096, 8, 40), 1, "transposed out"),
    Case("addcdiv", *B2, (512, 77, 77), 0, "transposed out"),
    Case("fused_sgd", *B2, (1 << 20, 2), 1, "transposed out"),
    Case("fused_adam", "ascend910a", "float16", (4096, 1000), 1, "column in"),
    Case("axpy", "ascend910a", "float16", (65536, 7, 7), 0, "transposed in"),
    Case("axpy", "ascend910a", "float16", (33, 3, 50176), 0, "transposed out"),
    Case("max", "ascend910a", "float16", (512, 77, 77), 0, "transposed in"),
    Case("erfc", "ascend910a", "float16", (1 << 20, 2), 0, "cut in"),
    Case("bn_training_update", "ascend950pr", "float32", (8, 255, 20, 20), None, "transposed in"),
    Case("sigmoid_grad", "ascend950pr", "float16", (65536, 7, 7), 1, "transposed in"),
    Case("less", "ascend910a", "float16", (65536, 7, 7), 1),
    Case("min", "ascend910a", "float16", (64, 3072, 17), 2),
    Case("var_mean", "ascend910b2", "float32", (65536, 7, 7), 0, "cut out"),
    Case("rms_norm", *B2, (1, 151936), None, "column in"),
    Case("layer_norm", *B2, (33, 50257), None, "transposed in"),
]


def is_measured(case):
    """Whether silicon has this cliff too, as the 910B2's table of vector kernels shows."""
    if case.chip != "ascend910b2":
        return False
    if case.name == "group_norm":  # 8 × 512 × 17 × 15 moves 136 GB/s
        plane = case.sizes[2] * case.sizes[3]
        return plane >= 128 and plane % 16 > 0
    is_short = case.axis == len(case.sizes) - 1 and case.sizes[-1] < 128
    # SwiGLU of 1000003 × 2 takes 1.7 ms, and softmax of the same about 190 µs.
    return is_short and case.name in ("swiglu", "softmax", "log_softmax")


def cliffs(case, routes):
    time = device_us(case, direct)
    ratios = {name: time / device_us(case, route) for name, route in routes if time}
    return {name: round(ratio, 1) for name, ratio in ratios.items() if ratio > CLIFF}


@pytest.mark.parametrize("name", sorted(LIBRARY - WITHOUT_DETOUR.keys()))
def test_no_detour_is_much_faster(name):
    draw = random.Random(name)
    for _ in range(DRAWS):
        case = drawn(name, draw.choice(CHIPS), draw, draw.choice(["dense"] * 5 + LAYOUTS))
        while is_measured(case) or not (routes := [*detours(case).items()]):
            case = drawn(name, draw.choice(CHIPS), draw, "dense")
        routes = routes if DRAWS > 1 else [draw.choice(routes)]
        assert not cliffs(case, routes), case


@pytest.mark.parametrize("case", MENDED, ids=lambda case: f"{case.name} {case.layout}")
def test_a_mended_cliff_stays_so(case):
    """One with an axis meets only its transposes, which are the quicker way round."""
    is_transposable = case.axis is not None and case.layout == "dense"
    routes = detours(case).items()
    assert not cliffs(case, [r for r in routes if not (is_transposable and "padded" in r[0])])


@pytest.mark.parametrize("name", ["swiglu", "softmax"])
def test_a_measured_cliff_is_kept(name):
    case = Case(name, "ascend910b2", "float32", (1000003, 2), 1)
    assert is_measured(case) and cliffs(case, detours(case).items())


def test_the_tables_name_only_operators():
    assert RECIPES.keys() | WITHOUT_DETOUR.keys() <= LIBRARY


def test_more_images_never_convolve_faster():
    times = [device_us(Case("conv2d", *B2, (n, 3, 256, 256)), direct) for n in (31, 32, 33)]
    assert times == sorted(times)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["cumsum", "rms_norm"])
def test_a_detour_by_transposes_gives_the_same_result(name, layout):
    sizes, axis = ((9, 40, 3), 1) if name == "cumsum" else ((360, 3), None)
    case = Case(name, "ascend910b2", "float32", sizes, axis, layout)

    def make(shape, dtype):
        return ob.from_numpy(np.random.default_rng(0).standard_normal(shape, dtype.numpy))

    with ob.Device(case.chip):
        expected = direct(case, make)[0].numpy()
        for route in [route for title, route in detours(case).items() if "padded" not in title]:
            np.testing.assert_allclose(route(case, make)[0].numpy(), expected, 1e-5, 1e-5)
