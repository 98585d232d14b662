import numpy as np
import pytest

import opbase as ob
from opbase.runtime.operators.registry import make_operator, operator_class

RNG = np.random.default_rng(0)
NAMES = ["rms_norm_grad", "swiglu_grad", "rope_grad", "adamw", "accumulate_grad"]
NAMES += ["silu_grad", "softmax_grad", "log_softmax_grad"]


def run(name, *arrays, **attrs):
    with ob.Device():
        inputs = [ob.from_numpy(array.astype(np.float32)) for array in arrays]
        results = getattr(ob.ops, name)(*inputs, **attrs)
        return [each.numpy() for each in (results if isinstance(results, tuple) else [results])]


@pytest.mark.parametrize(
    ("chip", "dtype"), [("ascend910b2", ob.DType.BFLOAT16), ("ascend910a", ob.DType.FLOAT32)]
)
@pytest.mark.parametrize("name", NAMES)
def test_kernels_match_their_references(name, chip, dtype):
    with ob.Device(chip, check=True) as device:
        for example in operator_class(name).examples(RNG, dtype):
            getattr(ob.ops, name)(*map(ob.from_numpy, example.arrays(RNG, dtype)), **example.attrs)
    assert device.trace.kernels and not device.mismatches


@pytest.mark.parametrize(
    ("forward", "shapes", "saved"),
    [
        ("rms_norm", [(5, 24), (24,)], slice(None)),
        ("swiglu", [(5, 24)], slice(None)),
        ("silu", [(5, 24)], slice(None)),
        ("softmax", [(5, 24)], None),
        ("log_softmax", [(5, 24)], None),
        ("rope", [(2, 3, 4, 8), (3, 8), (3, 8)], slice(1, None)),
    ],
)
def test_gradients_are_the_slopes_of_the_forward_operators(forward, shapes, saved):
    inputs = [RNG.standard_normal(shape) for shape in shapes]
    function = make_operator(forward, {}).reference
    grad_out = RNG.standard_normal(function(*inputs).shape)
    kept = inputs[saved] if saved else [function(*inputs)]
    for number, gradient in enumerate(run(f"{forward}_grad", grad_out, *kept)):
        step = 1e-6 * RNG.standard_normal(shapes[number])
        moved = [x + step if n == number else x for n, x in enumerate(inputs)]
        change = ((function(*moved) - function(*inputs)) * grad_out).sum()
        assert (gradient * step).sum() == pytest.approx(change, rel=2e-3)


def test_the_first_adamw_step_moves_each_parameter_by_the_learning_rate():
    param, grad, zero = np.array([1.0, 2.0]), np.array([4.0, -0.5]), np.zeros(2)
    new, mean, square = run("adamw", param, grad, zero, zero, lr=0.1, weight_decay=0.5)
    assert new == pytest.approx([0.95 - 0.1, 1.9 + 0.1])
    assert [*mean, *square] == pytest.approx([0.4, -0.05, 0.016, 0.00025])


@pytest.mark.parametrize("shape", [(3, 48, 7, 7), (2, 32, 37, 41), (2, 19, 5, 3)])
def test_batch_norm_s_sums_take_blocked_images_as_they_lie(shape):
    grad, x = np.random.default_rng(0).standard_normal((2, *shape)).astype(np.float16)
    mean, var = np.linspace(0.5, 1.5, 2 * shape[1], dtype=np.float32).reshape(2, -1)
    with ob.Device("ascend910a"):
        images = [ob.ops.format_cast(ob.from_numpy(each), format="NC1HWC0") for each in (grad, x)]
        sums = ob.ops.bn_training_update_grad(*images, ob.from_numpy(mean), ob.from_numpy(var))
        for_weight, for_bias = (each.numpy() for each in sums)
    normed = (x.astype(float) - mean[:, None, None]) / np.sqrt(var[:, None, None] + 1e-5)
    np.testing.assert_allclose(for_weight, (grad * normed).sum((0, 2, 3)), atol=1e-3)
    np.testing.assert_allclose(for_bias, grad.sum((0, 2, 3), float), atol=1e-3)
