"""Short, strided and unaligned rows: right values, and no cliffs in time."""

import random

import numpy as np
import pytest

import opbase as ob
from opbase import ops

CLIFF = 3


def flipped(x):
    return ops.transpose(x, perm=[*range(len(x.shape) - 2), -1, -2])


def padded(x):
    """A tensor that is like `x`, with rows of whole blocks."""
    return ob.create_tensor([*x.shape[:-1], -(-x.shape[-1] // 16) * 16], x.dtype)


def reduced(name, axis, other):
    ours, numpys = getattr(ops, name), getattr(np, name)
    return (
        lambda x: ours(x, axis=axis),
        lambda x: numpys(x, axis),
        lambda x: ours(flipped(x), axis=other),
    )


def kept_down(ours, numpys):
    return (
        lambda x: ours(x, axis=-2),
        lambda x: numpys(x, -2),
        lambda x: flipped(ours(flipped(x), axis=-1)),
    )


def heads_first(x):
    return ops.transpose(ops.reshape(x, shape=[-1, 32, 8, x.shape[-1]]), perm=[0, 2, 1, 3])


def bordered(x):
    return ops.pad(x, pad_width=[[0, 0]] * (len(x.shape) - 1) + [[1, 2]], value=1)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


# Each case: the direct way, NumPy's, and a way round by a transpose or by padding.
CASES = {
    **{f"{name} down": reduced(name, -2, -1) for name in ("sum", "max", "argmax", "mean")},
    **{f"{name} across": reduced(name, -1, -2) for name in ("sum", "min", "argmin")},
    "cumsum down": kept_down(ops.cumsum, np.cumsum),
    "softmax down": kept_down(ops.softmax, softmax),
    # The vendor's softmax also works on each padded row by itself, so padding is its yardstick.
    "softmax across": (ops.softmax, lambda x: softmax(x, -1), lambda x: ops.softmax(padded(x))),
    "rms_norm": (
        ops.rms_norm,
        lambda x: x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-6),
        lambda x: ops.rms_norm(padded(x)),
    ),
    "add a row": (
        lambda x: ops.add(x, x[0, 0]),
        lambda x: x + x[0, 0],
        lambda x: flipped(ops.add(y := flipped(x), y[0, :, :1])),
    ),
    "every other": (
        lambda x: ops.copy(ops.reshape(x, shape=[-1])[::2]),
        lambda x: x.reshape(-1)[::2],
        lambda x: flipped(ops.reshape(x, shape=[-1, 2])),
    ),
    "all but a column": (
        lambda x: ops.copy(x[:, :, 1:]),
        lambda x: x[:, :, 1:],
        lambda x: flipped(flipped(x)[:, 1:]),
    ),
    "concat": (
        lambda x: ops.concat(x, x, axis=-1),
        lambda x: np.concatenate([x, x], -1),
        lambda x: flipped(ops.concat(flipped(x), flipped(x), axis=-2)),
    ),
    "pad": (
        bordered,
        lambda x: np.pad(x, [(0, 0), (0, 0), (1, 2)], constant_values=1),
        lambda x: flipped(ops.pad(flipped(x), pad_width=[[0, 0], [1, 2], [0, 0]])),
    ),
    "heads first": (
        heads_first,
        lambda x: x.reshape(-1, 32, 8, x.shape[-1]).transpose(0, 2, 1, 3),
        lambda x: heads_first(padded(x)),
    ),
}  # fmt: skip
# Two classes, RGB, boxes, 7×7 planes, experts, key points, and the heads of SD 1.5 and SigLIP.
WIDTHS = (2, 3, 4, 7, 8, 17, 40, 72)


def device_us(function, shape):
    with ob.Device("ascend910b2", values=False, warm=True) as device:
        function(ob.create_tensor(shape, "float16"))
        ob.synchronize()
    return device.trace.device_us


@pytest.mark.parametrize("name", CASES)
def test_no_detour_is_much_faster(name):
    direct, _, detour = CASES[name]
    draw = random.Random(name)
    for width in draw.sample(WIDTHS, 2):
        shape = [*draw.choice([(1, 1 << 18), (32, 224 * 224), (64, 4096)]), width]
        assert device_us(direct, shape) < CLIFF * device_us(detour, shape), shape


def test_more_images_never_convolve_faster():
    def convolved(x):
        return ops.conv2d(x, ob.create_tensor([64, 3, 3, 3], "float16"), padding=1)

    times = [device_us(convolved, [batch, 3, 256, 256]) for batch in (31, 32, 33)]
    assert times == sorted(times)


def test_swiglu_keeps_the_cliff_that_was_measured():
    assert device_us(ops.swiglu, [1 << 18, 2]) > CLIFF * device_us(ops.swiglu, [1 << 12, 128])


def test_a_column_spreads_as_fast_as_a_copy():
    shape = [2560, 21128]
    assert device_us(lambda x: ops.broadcast_to(x, shape=shape), [2560, 1]) < device_us(
        ops.copy, shape
    )


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    direct, reference, _ = CASES[name]
    draw = random.Random(name)
    for shape in ((1, 256 * 97, 3), (2, 256 * 3, draw.choice(WIDTHS))):
        x = np.random.default_rng(0).integers(-3, 4, shape).astype(np.float32)
        with ob.Device("ascend910b2"):
            got = direct(ob.from_numpy(x)).numpy()
        np.testing.assert_allclose(got, reference(x), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_random_views_of_short_rows_keep_their_values(seed):
    draw = random.Random(seed)
    shape = [
        draw.choice([33, 70]),
        draw.choice([1, 9, 40]),
        draw.choice([2, 7]),
        draw.choice([3, 7, 20]),
    ]
    x = np.random.default_rng(seed).integers(-99, 99, shape).astype(draw.choice(["f2", "i1", "i4"]))
    key = (..., slice(draw.choice([0, 1]), None, draw.choice([1, 2, 3])))
    widths = [[0, 0], [draw.choice([0, 1]), 0], [draw.choice([0, 2]), 1], [1, draw.choice([0, 3])]]
    axis, perm = draw.randrange(4), draw.sample(range(4), 4)
    with ob.Device(draw.choice(["ascend910b2", "ascend910a"])):
        view, part = ob.from_numpy(x)[key], x[key]
        for got, expected in [
            (ops.pad(view, pad_width=widths, value=5), np.pad(part, widths, constant_values=5)),
            (ops.concat(view, view, axis=axis), np.concatenate([part, part], axis)),
            (ops.transpose(view, perm=perm), part.transpose(perm)),
            (ops.argmax(view, axis=axis), part.argmax(axis)),
        ]:
            np.testing.assert_array_equal(got.numpy(), expected)
