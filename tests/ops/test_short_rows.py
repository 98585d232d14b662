"""Short, strided and unaligned rows keep their values. `cliffs/` has their times."""

import random

import numpy as np
import pytest

import opbase as ob
from opbase import ops


def along(name, axis):
    return lambda x: getattr(ops, name)(x, axis=axis), lambda x: getattr(np, name)(x, axis)


def heads_first(x):
    return ops.transpose(ops.reshape(x, shape=[-1, 32, 8, x.shape[-1]]), perm=[0, 2, 1, 3])


def bordered(x):
    return ops.pad(x, pad_width=[[0, 0]] * (len(x.shape) - 1) + [[1, 2]], value=1)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


# Each case: ours, and NumPy's.
CASES = {
    **{f"{name} down": along(name, -2) for name in ("sum", "max", "argmax", "mean", "cumsum")},
    **{f"{name} across": along(name, -1) for name in ("sum", "min", "argmin")},
    "variance down": (lambda x: ops.var_mean(x, axis=-2)[0], lambda x: x.var(-2, "f8", ddof=1)),
    "sort down": (lambda x: ops.sort(x, axis=-2)[0], lambda x: np.sort(x, -2)),
    "softmax down": (lambda x: ops.softmax(x, axis=-2), lambda x: softmax(x, -2)),
    "softmax across": (ops.softmax, lambda x: softmax(x, -1)),
    "rms_norm": (ops.rms_norm, lambda x: x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-6)),
    "add a row": (lambda x: ops.add(x, x[0, 0]), lambda x: x + x[0, 0]),
    "every other": (
        lambda x: ops.copy(ops.reshape(x, shape=[-1])[::2]),
        lambda x: x.reshape(-1)[::2],
    ),
    "all but a column": (lambda x: ops.copy(x[:, :, 1:]), lambda x: x[:, :, 1:]),
    "concat": (lambda x: ops.concat(x, x, axis=-1), lambda x: np.concatenate([x, x], -1)),
    "pad": (bordered, lambda x: np.pad(x, [(0, 0), (0, 0), (1, 2)], constant_values=1)),
    "heads first": (heads_first, lambda x: x.reshape(-1, 32, 8, x.shape[-1]).transpose(0, 2, 1, 3)),
}
WIDTHS = (2, 3, 4, 7, 8, 17, 40, 72)
GAPPED = (0, slice(1, None), slice(None, -1), slice(None, None, 2), slice(1, None, 3))


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    direct, reference = CASES[name]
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


@pytest.mark.parametrize("seed", range(24))
def test_a_strided_output_leaves_its_gaps_as_they_were(seed):
    draw = random.Random(seed)
    shape = [draw.choice([1, 5]), draw.choice([300, 2111]), draw.choice([2, 3, 17, 70])]
    whole = np.random.default_rng(seed).integers(-99, 99, shape)
    whole = whole.astype(draw.choice(["f2", "i1", "f4", "i8"]))
    key = (..., slice(None, None, draw.choice([1, 1, 2])), draw.choice(GAPPED))
    new = np.random.default_rng(seed + 1).integers(-99, 99, whole[key].shape).astype(whole.dtype)
    with ob.Device(draw.choice(["ascend910b2", "ascend910a", "ascend950pr"])):
        tensor = ob.from_numpy(whole)
        draw.choice([ops.copy, ops.abs])(ob.from_numpy(np.abs(new)), out=tensor[key])
        whole[key] = np.abs(new)
        np.testing.assert_array_equal(tensor.numpy(), whole)


def test_streams_that_write_in_each_other_s_gaps_keep_both_results():
    x = np.arange(6000, dtype=np.float32).reshape(2, 3000)
    with ob.Device():
        pairs, source = ob.create_tensor([3000, 2], "float32"), ob.from_numpy(x)
        ob.synchronize()
        for n in range(2):
            ops.copy(source[n], out=pairs[:, n], stream=ob.create_stream())
        ob.synchronize()
        np.testing.assert_array_equal(pairs.numpy(), x.T)


def test_merged_copies_into_each_other_s_gaps_keep_all_results():
    x = np.arange(9000, dtype=np.float32).reshape(3, 3000)
    with ob.Device():
        rows, source = ob.create_tensor([3000, 3], "float32"), ob.from_numpy(x)
        ob.synchronize()
        for n in range(3):
            ops.copy(source[n], out=rows[:, n])
        np.testing.assert_array_equal(rows.numpy(), x.T)


def test_writing_some_columns_does_not_make_the_others_readable():
    with ob.Device():
        pairs = ob.create_tensor([3000, 2], "float32")
        ops.copy(ob.from_numpy(np.ones(3000, np.float32)), out=pairs[:, 0])
        assert (ops.copy(pairs[:, 0]).numpy() == 1).all()
        with pytest.raises(ob.OpbaseError, match="never written"):
            ops.copy(pairs[:, 1]).numpy()


def test_a_small_strided_result_stays_known_without_values():
    with ob.Device(values=False):
        pairs = ob.create_tensor([300, 2], "int32")
        for n in range(2):
            ops.copy(ob.from_numpy(np.full(300, n + 5, np.int32)), out=pairs[:, n])
        assert pairs.numpy().tolist() == [[5, 6]] * 300


@pytest.mark.parametrize("seed", range(24))
def test_operators_that_transpose_first_keep_the_values_of_any_view(seed):
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    shape = [draw.choice([1, 8, 33]), draw.choice([1, 4, 19]), draw.choice([1, 3, 40])]
    axis, perm, step = draw.randrange(3), draw.sample(range(3), 3), draw.choice([1, 1, 2])
    whole = rng.integers(-99, 99, [*shape[:2], step * shape[2]]).astype(draw.choice(["f4", "i4"]))
    x = whole[..., ::step].transpose(perm)
    picks = rng.integers(0, x.shape[axis], draw.choice([2, 45]))
    taken, added = x.take(picks, axis), x.copy()
    np.add.at(added, (*[slice(None)] * axis, picks), taken)
    order = np.argsort(x, axis, kind="stable")
    with ob.Device(draw.choice(["ascend910b2", "ascend910a", "ascend950pr"])):
        view, at = ob.from_numpy(whole)[..., ::step].permute(*perm), ob.from_numpy(picks)
        for got, expected in [
            (ops.gather(view, at, axis=axis), taken),
            (ops.scatter_add(view, at, ob.from_numpy(taken), axis=axis), added),
            (ops.sort(view, axis=axis)[1], order),
            (ops.top_k(view, k=1, axis=axis)[0], x.max(axis, keepdims=True)),
            (ops.gather_elements(view, ob.from_numpy(order), axis=axis), np.sort(x, axis)),
            (ops.cumsum(view, axis=axis), x.cumsum(axis)),
            (ops.add(view, ob.from_numpy(x[:, :1].copy())), x + x[:, :1]),
            (ops.scatter_add(view, at, ob.from_numpy(taken), axis=axis, inplace=True), added),
        ]:
            np.testing.assert_array_equal(got.numpy(), expected)
