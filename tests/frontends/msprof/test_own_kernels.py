"""The kernels that only replay has compute the values of the types that they are timed for."""

import numpy as np
import pytest

import opbase as ob
from opbase.core.dtypes import DType
from opbase.frontends.msprof.mapping import call_for
from opbase.frontends.msprof.rows import Row, Slot
from opbase.runtime.calls.operators import call_operator


def slots(*shapes, format="ND"):
    return tuple(Slot(shape, DType.FLOAT32, format) for shape in shapes)


def run(row):
    """The inputs that it drew, and the outputs."""
    found, rng = call_for(row), np.random.default_rng(0)
    arrays = [np.asarray(rng.uniform(0.2, 0.9, x.shape), np.float32) for x in found.inputs]
    operator = found.operator(**dict(found.attrs))
    with ob.Device("ascend910a"):
        tensors = [ob.from_numpy(array) for array in arrays]
        results = call_operator(operator, tensors, tiling=dict(found.tiling))
        return arrays, [result.numpy() for result in results]


def assert_close(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=2e-4, atol=2e-5)


X = (37, 131)


def test_lamb_corrects_both_moments():
    row = Row("LambApplyOptimizerAssign", slots(*[X] * 4, *[(1,)] * 8), slots(X, X, X))
    (g, v, m, w, b1, c1, b2, c2, eps, t, decays, decay), results = run(row)
    v, m = b2 * v + c2 * g**2, b1 * m + c1 * g
    update = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps) + decays * decay * w
    assert_close(results, [update, v, m])


def test_momentum_also_writes_the_velocity_that_its_row_does_not_show():
    (w, v, lr, g, rate), results = run(Row("ApplyMomentum", slots(X, X, (), X, ()), slots(X)))
    assert_close(results, [w - lr * (rate * v + g), rate * v + g])


def test_a_fused_kernel_runs_the_steps_in_its_name():
    (a, b, c), results = run(Row("FusionOp_Mul_AddN_Sqrt", slots(X, (131,), X), slots(X)))
    assert_close(results, [np.sqrt(a * b + c)])


def test_layer_norm_s_two_gradient_kernels_take_nz_as_it_lies():
    nz = slots((3, 2, 16, 16), format="FRACTAL_NZ")
    row = Row("LayerNormXBackpropV2", nz * 2 + slots((32, 1), (32, 1), (48,)), nz * 2)
    (grad, x, var, mean, weight), results = run(row)
    normed, scaled = (x - mean) / np.sqrt(var), grad * weight
    means = [each.mean((0, 2), keepdims=True) for each in (scaled, scaled * normed)]
    assert_close(results, [(scaled - means[0] - normed * means[1]) / np.sqrt(var), normed])
    (grad, normed), results = run(Row("LayerNormBetaGammaBackpropV2", nz * 2, slots((48,), (48,))))
    assert_close(results, [each.sum(1, keepdims=True) for each in (grad * normed, grad)])


@pytest.mark.parametrize(
    ("plain", "blocked", "format", "order"),
    [
        ((2, 16, 37, 41), (2, 2, 37, 41, 8), "NC1HWC0", (0, 2, 1)),
        ((32, 16, 3, 3), (18, 2, 16, 8), "FRACTAL_Z", (2, 0, 1)),
        ((592, 328), (41, 37, 16, 8), "FRACTAL_NZ", (0, 2, 1, 3)),
    ],
)
def test_changes_of_format_are_transpositions(plain, blocked, format, order):
    (x,), results = run(Row("TransData", slots(plain), slots(blocked, format=format)))
    assert x.size == np.prod(plain)
    assert_close(results, [x.transpose(order)])


def test_pooling_saves_the_tap_that_won():
    (x,), (largest, taps) = run(Row("MaxPoolWithArgmax", slots((2, 5, 8, 6)), slots((2, 5, 4, 3))))
    windows = x.reshape(2, 5, 4, 2, 3, 2).transpose(0, 1, 2, 4, 3, 5).reshape(2, 5, 4, 3, 4)
    assert_close([largest, taps], [windows.max(-1), windows.argmax(-1)])


def test_a_depthwise_filter_is_groups_of_sixteen_on_the_cube():
    image = slots((8, 6, 14, 14, 16), format="NC1HWC0")
    found = call_for(Row("Conv2D", image + slots((54, 1, 16, 16), format="FRACTAL_Z"), image))
    assert (found.inputs[1].shape, dict(found.attrs)["groups"]) == ((96, 16, 3, 3), 6)
