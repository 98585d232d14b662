"""Inputs on which a kernel and its reference may part, and calls as PyTorch users write them."""

import numpy as np
import pytest

import opbase as ob
from opbase.runtime.operators.checking import Expectation
from opbase.runtime.operators.registry import make_operator, operator_classes


def normal(*shape, spoilt=None):
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    if spoilt is not None:
        values.flat[-1] = spoilt
    return values


def checked(name, *arrays, **attrs):
    with ob.Device(check=True) as device:
        result = getattr(ob.ops, name)(*map(ob.from_numpy, arrays), **attrs)
        result = (result[-1] if isinstance(result, tuple) else result).numpy()
    assert device.mismatches == []
    return result


Q = normal(1, 140, 2, 8)
PADDED_QUERY = np.where(np.arange(140)[:, None] == 3, np.float32(-1e9), np.float32(0))
CASES = {
    "rfft": ([normal(3, 38, spoilt=np.inf)], {}),
    "flash_attention": ([Q, Q, normal(1, 140, 2, 8, spoilt=np.nan)], {"causal": True}),
    "attention": ([Q, Q, Q, PADDED_QUERY], {}),
    "conv2d_grad_input": (
        [normal(1, 2, 3, 3), normal(2, 2, 2, 2, spoilt=np.inf)],
        {"stride": 2, "input_size": (6, 6)},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_check_excuses_only_what_is_unspecified(name):
    arrays, attrs = CASES[name]
    result = checked(name, *arrays, **attrs).copy()
    result.flat[0] += 0.01
    assert list(Expectation(make_operator(name, attrs), arrays).problems([result]))


def test_routing_takes_nan_as_the_largest():
    assert checked("moe_route", normal(1, 4, spoilt=np.nan), top_k=1).item() == 3


def test_moe_takes_the_int64_indices_of_top_k():
    experts = np.array([[2, 0], [1, 2]])
    before, after = [normal(2, 8), normal(2, 2)], [normal(3, 8, 8), normal(3, 4, 8)]
    wide, narrow = (checked("moe", *before, experts.astype(t), *after) for t in ("i8", "i4"))
    assert (wide == narrow).all()


def test_heads_too_deep_for_a_whole_load_of_keys():
    q, k, v = normal(1, 3, 1, 576), normal(1, 150, 1, 576), normal(1, 150, 1, 8)
    weights = np.exp(q[0, :, 0].astype(float) @ k[0, :, 0].T / 24)
    expected = weights / weights.sum(1, keepdims=True) @ v[0, :, 0]
    np.testing.assert_allclose(checked("flash_attention", q, k, v)[0, :, 0], expected, atol=1e-5)


def test_optional_inputs_by_name_or_as_none():
    with ob.Device():
        x, bias = (ob.from_numpy(np.ones(shape, np.float16)) for shape in ((4, 4), 4))
        assert (ob.ops.linear(x, x, bias=bias).numpy() == 5).all()
        assert (ob.ops.linear(x, x, bias=None).numpy() == 4).all()
        assert (ob.ops.linear(x, x, None).numpy() == 4).all()
        with pytest.raises(ob.OpbaseError, match="bias needs exactly 2 inputs before it"):
            ob.ops.layer_norm(x, bias=bias)


@pytest.mark.parametrize("attrs", [{"scale": "x"}, {"kv_lengths": 1.5}, {"kv_lengths": ["a"]}])
def test_bad_attributes_of_attention_are_named(attrs):
    with pytest.raises(ob.OpbaseError, match=next(iter(attrs))):
        checked("flash_attention", Q, Q, Q, **attrs)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [("matmul", [(9, 300), (300, 9)]), ("conv2d", [(1, 4, 9, 9), (4, 4, 3, 3)]), ("rfft", [(64,)])],
)
def test_the_check_sees_one_percent_in_float16(name, shapes):
    arrays = [normal(*shape).astype(np.float16) for shape in shapes]
    wrong = checked(name, *arrays) * np.float16(1.01)
    assert list(Expectation(make_operator(name, {}), arrays).problems([wrong]))


# Elementwise operators all share one kernel. The last three cannot take inputs that repeat.
VECTOR_OPERATORS = [
    name
    for name, operator in operator_classes().items()
    if operator.__module__.startswith(
        ("opbase.ops.math", "opbase.ops.tensor", "opbase.ops.training", "opbase.ops.nn")
    )
    and (name == "add" or not issubclass(operator, ob.ops.elementwise.Elementwise))
    and name not in ("nonzero", "grouped_matmul_grad", "batch_norm_train")
]


@pytest.mark.parametrize("name", VECTOR_OPERATORS)
def test_an_input_that_repeats_its_elements(name):
    """Views with a stride of 0, such as the gradient of a sum."""
    operator, rng = operator_classes()[name], np.random.default_rng(0)
    dtype = ob.DType.FLOAT32 if ob.DType.FLOAT32 in operator.dtypes else operator.dtypes[0]
    examples = [(each, each.arrays(rng, dtype)) for each in operator.examples(rng, dtype)]
    small = [pair for pair in examples if pair[1] and 100 < max(x.size for x in pair[1]) < 10_000]
    with ob.Device(check=True) as device:
        for example, arrays in small[:1]:
            for axis in (0, -1):
                inputs = [repeating(ob.from_numpy(x), axis) for x in arrays]
                getattr(ob.ops, name)(*inputs, tiling=example.tiling, **example.attrs)
    assert not device.mismatches


def repeating(x, axis):
    strides = [step * (n != axis % x.ndim) for n, step in enumerate(x.strides)]
    return x.strided(x.shape, tuple(strides))
