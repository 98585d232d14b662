"""Ranges and random numbers."""

from math import ceil, isfinite
from typing import Any, TypeAlias

import numpy as np
import torch

from opbase.core.dtypes import Array, DType
from opbase.frontends.torch.aten.arguments import are_probabilities, default_float, require
from opbase.frontends.torch.aten.table import asserts, composite, entry
from opbase.frontends.torch.context import next_seed
from opbase.ops.decompositions import indexing
from opbase.ops.decompositions.calls import (
    Operand,
    binary,
    broadcast_shape,
    cast,
    expanded,
    filled,
    launch,
    launch_all,
    reshaped,
)
from opbase.runtime.memory.tensor import Tensor

Generator: TypeAlias = torch.Generator | None
_DRAWN_BITS = 24  # of a uniform float32


@entry("arange.start_step")
def arange(start: float, end: float, step: float, dtype: DType | None) -> Tensor:
    is_whole = all(isinstance(each, int) for each in (start, end, step))
    dtype = (DType.INT64 if is_whole else default_float()) if dtype is None else dtype
    require(step and isfinite(end - start) and (end - start) * step >= 0, "it has no range")
    require(dtype is not DType.BOOL, "bools have no range")
    count = -((start - end) // step) if is_whole else ceil((end - start) / step)
    return launch("arange", count=int(count), start=start, step=step, dtype=dtype)


entry("arange")(lambda end, dtype: arange(0, end, 1, dtype))
entry("arange.start")(lambda start, end, dtype: arange(start, end, 1, dtype))


@entry("linspace")
def linspace(start: float, end: float, count: int, dtype: DType | None) -> Tensor:
    """Each point is measured from the nearer end, so both ends are exact."""
    dtype = default_float() if dtype is None else dtype
    require(dtype.is_float, "its integers are cut from float64")
    steps = launch("arange", count=count, dtype=DType.FLOAT32)
    ends = [filled((), each, DType.FLOAT32) for each in (start, end)]
    return cast(launch("lerp_by", *ends, launch("div", steps, scalar=max(count - 1, 1))), dtype)


def _drawn(name: str, shape: Any, dtype: DType, generator: Generator, **attrs: float) -> Tensor:
    return launch(name, shape=shape, dtype=dtype, seed=next_seed(generator), **attrs)


def _fractions(shape: Any, generator: Generator) -> Tensor:
    return _drawn("uniform", shape, DType.FLOAT32, generator)


def _exponential(shape: Any, generator: Generator) -> Tensor:
    """Above zero, so that it can be a divisor."""
    fractions = launch("add", _fractions(shape, generator), scalar=2.0 ** -(_DRAWN_BITS + 1))
    return launch("clip", launch("neg", launch("log", fractions)), min=2.0 ** -(_DRAWN_BITS + 1))


@entry("uniform_", pure=False)
def uniform(x: Tensor, low: float, high: float, generator: Generator) -> Tensor:
    return _drawn("uniform", x.shape, x.dtype, generator, low=low, high=high)


@entry("normal_", pure=False)
def normal(x: Tensor, mean: float, std: float, generator: Generator) -> Tensor:
    return _drawn("normal", x.shape, x.dtype, generator, mean=mean, std=std)


@entry("normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor", pure=False)
def normal_around(mean: Operand, std: Operand, generator: Generator) -> Tensor:
    require(isinstance(std, Tensor) or std >= 0, "the deviation is negative")
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    shape = broadcast_shape(*[each.shape for each in tensors])
    return binary(
        "add", binary("mul", _drawn("normal", shape, tensors[0].dtype, generator), std), mean
    )


@entry("exponential_", pure=False)
def exponential(x: Tensor, rate: float, generator: Generator) -> Tensor:
    require(x.dtype.is_float and rate > 0, "it needs floats and a positive rate")
    return cast(launch("div", _exponential(x.shape, generator), scalar=rate), x.dtype)


@entry("bernoulli_.float", "bernoulli_.Tensor", pure=False)
def bernoulli(x: Tensor, p: Operand, generator: Generator) -> Tensor:
    if isinstance(p, Tensor):
        chances = expanded(cast(p, DType.FLOAT32), x.shape)
        return cast(launch("less", _fractions(x.shape, generator), chances), x.dtype)
    dtype = x.dtype if x.dtype.is_float else DType.BOOL
    return cast(_drawn("bernoulli", x.shape, dtype, generator, p=p), x.dtype)


@entry("random_.from", pure=False)
def random_integers(x: Tensor, low: int, high: int | None, generator: Generator) -> Tensor:
    """From 48 random bits, of which a range of 32 leaves a bias below 2 ** -16."""
    require(high is not None and 0 < high - low <= 1 << 32, "the range has more than 32 bits")
    assert high is not None
    require(x.dtype is not DType.BOOL or 0 <= low < high <= 2, "bools do not have that range")
    if not x.dtype.is_float and x.dtype is not DType.BOOL:
        require(x.dtype.iinfo.min <= low and high - 1 <= x.dtype.iinfo.max, "it is out of range")
    draws = _drawn("uniform", (2, *x.shape), DType.FLOAT32, generator, high=1 << _DRAWN_BITS)
    words = cast(draws, DType.INT64)
    bits = launch("axpy", words[0], words[1], alpha=1 << _DRAWN_BITS)
    return cast(launch("add", launch("remainder", bits, scalar=high - low), scalar=low), x.dtype)


entry("random_.to", pure=False)(lambda x, high, generator: random_integers(x, 0, high, generator))


@entry("randperm", "randperm.generator", pure=False)
def permutation(count: int, dtype: DType, generator: Generator = None) -> Tensor:
    require(count >= 0 and dtype in (DType.INT32, DType.INT64), "it needs a count and indices")
    return cast(launch_all("sort", _drawn("normal", [count], DType.FLOAT32, generator))[1], dtype)


@entry("multinomial", pure=False)
def multinomial(weights: Tensor, count: int, replacement: bool, generator: Generator) -> Tensor:
    require(weights.ndim in (1, 2) and weights.dtype.is_float and count > 0, "it cannot sample")
    weights = cast(weights, DType.FLOAT32)
    if not replacement or count == 1:
        # Whichever exponential clock runs out first is chosen with the probability of its rate.
        rates = launch("div", weights, _exponential(weights.shape, generator))
        if count == 1:
            return launch("argmax", rates, axis=-1, keepdims=True)
        return indexing.top_k(rates, count, weights.ndim - 1, largest=True)[1]
    sums = launch("cumsum", weights)
    shares = launch("div", sums, sums[..., -1:])
    draws = _fractions((*weights.shape[:-1], count), generator)
    return launch("search_sorted", shares, draws, right=True)


def _are_weights(x: Array) -> bool:
    return bool((np.isfinite(x) & (x >= 0)).all() and (x > 0).any(-1).all())


asserts("multinomial", "self", _are_weights, "must be finite, not negative, and not all 0")
asserts("bernoulli_", "p", are_probabilities, "must be from 0 to 1")
asserts("normal", "std", lambda std: (std >= 0).all(), "must not be negative")


@entry("native_dropout", pure=False)
def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x, filled(x.shape, 1, DType.BOOL)
    kept = _drawn("bernoulli", x.shape, DType.BOOL, None, p=1 - p)
    return dropout_backward(x, kept, 1 / (1 - p) if p < 1 else 0), kept


@entry("native_dropout_backward")
def dropout_backward(grad: Tensor, kept: Tensor, scale: float) -> Tensor:
    return reshaped(launch("masked_scale", cast(kept, DType.BOOL), grad, value=scale), grad.shape)


@composite("eye.out", "eye.m_out")
def eye(rows: int, columns: int | None = None, *, out: torch.Tensor) -> torch.Tensor:
    out.resize_(rows, rows if columns is None else columns).zero_().diagonal().fill_(1)
    return out
