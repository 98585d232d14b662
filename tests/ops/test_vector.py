"""The vector operators, against values worked out by hand or in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import opbase as ob

rng = np.random.default_rng(0)


def run(name, *arrays, **attrs):
    with ob.Device("ascend910b2"):
        result = getattr(ob.ops, name)(*map(ob.from_numpy, arrays), **attrs)
        return [each.numpy() for each in result] if isinstance(result, tuple) else result.numpy()


def device_us(name, *shapes, chip="ascend910b2", **attrs):
    with ob.Device(chip, values=False) as device:
        getattr(ob.ops, name)(*[ob.create_tensor(shape, "float16") for shape in shapes], **attrs)
        ob.synchronize()
    return device.trace.device_us


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([1, 2, 7, 16, 37]), min_size=1, max_size=3),
    st.fixed_dictionaries(
        {
            "tile": st.sampled_from([16, 100, 1024]),
            "buffers": st.integers(1, 3),
            "cores": st.sampled_from([1, 5, 48]),
        }
    ),
    st.data(),
)
def test_values_do_not_depend_on_the_tiling(shape, tiling, data):
    x, order = normal(*shape), data.draw(st.permutations(range(len(shape))))
    axes, wide = tuple(order[: data.draw(st.integers(1, len(shape)))]), x.astype(float)
    np.testing.assert_allclose(run("sum", x, axis=axes, tiling=tiling), wide.sum(axes), atol=1e-4)
    np.testing.assert_allclose(
        run("softmax", x, axis=axes[0], tiling=tiling), special.softmax(wide, axes[0]), rtol=1e-5
    )
    assert np.array_equal(run("argmax", x, axis=axes[0], tiling=tiling), x.argmax(axes[0]))
    assert np.array_equal(run("transpose", x, perm=order, tiling=tiling), x.transpose(order))
    assert np.array_equal(run("sub", x, x[..., :1], tiling=tiling), x - x[..., :1])


@pytest.mark.parametrize("shape", [(20_011, 19), (3, 300_007)])
def test_grids_so_large_that_they_loop(shape):
    x, tiling = normal(*shape), {"tile": 16}
    assert np.array_equal(run("sub", x, x[0], tiling=tiling), x - x[0])
    assert np.array_equal(run("transpose", x, tiling=tiling), x.T)
    axis = int(np.argmin(shape))
    assert np.array_equal(run("argmax", x, axis=axis, tiling=tiling), x.argmax(axis))
    assert np.array_equal(run("top_k", x, k=2, tiling=tiling)[0], -np.sort(-x)[:, :2])
    assert np.array_equal(run("uniform", shape=shape, tiling=tiling), run("uniform", shape=shape))


def test_float16_sums_accumulate_in_float32():
    assert run("sum", np.array([60000, 60000, -30000, -60000], np.float16)) == 30000
    assert run("mean", np.ones(100_000, np.float16)) == 1
    assert run("cumsum", np.ones(4096, np.float16))[-1] == 4096


def test_a_large_mean_costs_layer_norm_no_precision():
    result = run("layer_norm", np.array([9999, 10001] * 64, np.float32), eps=0)
    np.testing.assert_allclose(result, [-1, 1] * 64, rtol=1e-6)


@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 2e-7), (np.float16, 4e-5)])
def test_gelu_follows_the_normal_distribution(dtype, error):
    x = np.concatenate([np.linspace(-12, 12, 4001), [-6e4, 6e4]]).astype(dtype)
    expected = x * special.ndtr(x.astype(float))
    np.testing.assert_allclose(run("gelu", x), expected, np.finfo(dtype).eps * 2, error)


def test_a_scalar_keeps_its_precision():
    x = np.array([60000], np.float16)
    assert run("mul", x, scalar=1e-8) == np.float16(6e-4)
    assert run("equal", np.array([0.1], np.float16), scalar=0.1)


def test_nan_is_the_extreme_and_ties_go_to_the_first():
    x = np.array([[1, 5, 5, 0], [1, np.nan, 9, np.nan]], np.float32)
    assert run("argmax", x, axis=1).tolist() == [1, 1]
    assert run("argmin", x, axis=1).tolist() == [3, 1]
    assert run("top_k", x, k=3)[1].tolist() == [[1, 2, 0], [1, 3, 2]]


def test_dynamic_quant_by_hand():
    levels, scales = run("dynamic_quant", np.array([[254, -100, 3.2], [0, 0, 0]], np.float32))
    assert (levels.tolist(), scales.tolist()) == ([[127, -50, 2], [0, 0, 0]], [2, 0])


def test_reshape_is_a_view_unless_the_strides_forbid_it():
    values = normal(4, 6)
    with ob.Device():
        x = ob.from_numpy(values)
        view, copy = (ob.ops.reshape(each, shape=(3, -1)) for each in (x, x.permute(1, 0)))
        assert view.buffer is x.buffer
        assert np.array_equal(view.numpy(), values.reshape(3, 8))
        assert np.array_equal(copy.numpy(), values.T.reshape(3, 8))


@pytest.mark.parametrize(("there", "back"), [("NHWC", "NCHW"), ("NZ", "ND")])
def test_formats_convert_there_and_back(there, back):
    values = normal(2, 3, 19, 21)
    with ob.Device(check=True) as device:
        converted = ob.ops.format_cast(ob.from_numpy(values, back), format=there)
        assert converted.format == there
        assert np.array_equal(ob.ops.format_cast(converted, format=back).numpy(), values)
    assert not device.mismatches


@pytest.mark.parametrize("shape", [(3, 50), (2, 40_000)])
def test_a_norm_can_overwrite_its_inputs(shape):
    a, b, weight = normal(*shape), normal(*shape), normal(shape[1])
    with ob.Device():
        x, residual = ob.from_numpy(a), ob.from_numpy(b)
        ob.ops.add_rms_norm(x, residual, ob.from_numpy(weight), out=(x, residual), eps=0)
        expected = (a + b) / np.sqrt(np.mean((a + b) ** 2, 1, keepdims=True)) * weight
        np.testing.assert_allclose(x.numpy(), expected, rtol=1e-5)
        assert np.array_equal(residual.numpy(), a + b)


@pytest.mark.parametrize(("shape", "axis"), [((5, 4), 0), ((40, 5), 1)])
@pytest.mark.parametrize("index", [5, -6, 2**32])
def test_an_index_out_of_range_is_an_error(shape, axis, index):
    with pytest.raises(ob.OpbaseError, match=f"index {index} is out of range .* size 5"):
        run("gather", normal(*shape), np.array([0, index]), axis=axis)


@pytest.mark.parametrize(("name", "expected"), [("softmax", 1), ("log_softmax", 0), ("cumsum", 3)])
def test_a_tensor_of_rank_0_is_a_row_of_one(name, expected):
    with ob.Device(check=True) as device:
        result = getattr(ob.ops, name)(ob.from_numpy(np.array(3, np.float16))).numpy()
    assert (result.shape, result, device.mismatches) == ((), expected, [])


X, INTEGERS = normal(4, 6), np.ones((4, 6), np.int32)


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "message"),
    [
        ("add", [X], {}, "two inputs, or one and the attribute scalar"),
        ("add", [X, X.T], {}, r"cannot broadcast \[4, 6\] and \[6, 4\]"),
        ("add", [X, INTEGERS], {}, "add a cast"),
        ("add", [INTEGERS], {"scalar": 0.5}, "int32 cannot hold the scalar 0.5"),
        ("add", [X], {"scalar": "two"}, "must be a number, not 'two'"),
        ("add", [X, X], {"tiling": {"tile": 0}}, "tile must be at least 1"),
        ("exp", [INTEGERS], {}, "not int32; add a cast"),
        ("gelu", [X], {"approximate": "tan"}, "did you mean 'tanh'"),
        ("sum", [X], {"axis": 2}, "use -2 to 1"),
        ("sum", [X], {"axis": (1, -1)}, "names an axis twice"),
        ("max", [X[:0]], {"axis": 0}, "empty axis"),
        ("rms_norm", [X, X[:, 0]], {}, r"weight or bias of \[6\], not \[4\]"),
        ("rms_norm", [X], {"eps": -1}, "eps must be at least 0"),
        ("group_norm", [X], {"num_groups": 4}, "do not divide 6 channels"),
        ("swiglu", [X[:, :5]], {}, "odd"),
        ("transpose", [X], {"perm": (0,)}, "each of 2 axes"),
        ("reshape", [X], {"shape": (5, -1)}, "cannot reshape"),
        ("slice", [X], {"start": (0,), "end": (5,)}, "does not fit"),
        ("slice", [X], {"start": (-1,), "end": (4,)}, "each start must be at least 0, not -1"),
        ("add", [X], {"scalar": 10**400}, "scalar must be a number"),
        ("broadcast_to", [X], {"shape": (10**9, 10**9, 4, 6)}, "does not fit the 64 GiB"),
        ("concat", [X, X.T], {}, "may differ only along axis 0"),
        ("split", [X], {"sections": 3}, "do not make up a size of 4"),
        ("pad", [X], {"pad_width": -1}, "0 or more"),
        ("gather", [X, X], {}, "int32 or int64 indices"),
        ("top_k", [X], {"k": 7}, "shorter"),
    ],
)
def test_bad_calls_name_their_cause(name, inputs, attrs, message):
    with pytest.raises(ob.OpbaseError, match=message):
        run(name, *inputs, **attrs)


def test_cores_share_a_long_reduction():
    assert device_us("sum", [1 << 22]) < device_us("sum", [1 << 22], tiling={"cores": 1}) / 4


def test_fused_operators_beat_their_parts():
    shape = [4096, 4096]
    add = device_us("add", shape, shape)
    assert device_us("add_reduce", shape, shape, axis=1) < add + device_us("sum", shape, axis=1)
    assert device_us("add_rms_norm", shape, shape, [4096]) < add + device_us(
        "rms_norm", shape, [4096]
    )


def test_bypassing_l2_speeds_up_a_large_add():
    shapes, chip = [[8192, 8192]] * 2, "ascend910b1"
    bypassed = device_us("add", *shapes, chip=chip, tiling={"bypass": ["a", "b"]})
    assert bypassed < 0.8 * device_us("add", *shapes, chip=chip)


def test_a_number_and_a_list_of_tensors_are_taken_as_in_numpy():
    x = np.arange(6, dtype=np.float32)
    with ob.Device():
        joined = ob.ops.concat([ob.from_numpy(x), ob.ops.sub(ob.from_numpy(x), 2.5)])
        np.testing.assert_array_equal(joined.numpy(), np.concatenate([x, x - 2.5]))
