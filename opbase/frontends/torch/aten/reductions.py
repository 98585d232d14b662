"""Sums, extremes, scans and sorting."""

from functools import partial
from math import inf
from typing import Any

from opbase.core.dtypes import DType
from opbase.frontends.torch.aten.arguments import Dims, axes_of, axis_of, require, with_an_axis
from opbase.frontends.torch.aten.table import entry
from opbase.ops.decompositions import indexing
from opbase.ops.decompositions.calls import along, cast, expanded, launch, launch_all, reshaped
from opbase.runtime.memory.tensor import Tensor

Pair = tuple[Tensor, Tensor]


def _reduced(name: str, x: Tensor, dims: Dims = None, keepdim: bool = False, **attrs: Any) -> Any:
    results = launch_all(name, x, axis=axes_of(x, dims), keepdims=keepdim, **attrs)
    return results[0] if len(results) == 1 else tuple(results)


def _accumulating(x: Tensor, dtype: DType | None, terms: int) -> tuple[Tensor, DType]:
    """The input as the kernel is to see it, and the result's dtype. Integers add up in int64."""
    if dtype is not None:
        return cast(x, dtype), dtype
    if x.dtype.is_float:
        return x, x.dtype
    bits = 0 if x.dtype is DType.BOOL else x.dtype.bits
    fits_int32 = bits <= 16 and terms << bits < 1 << 31
    return x if fits_int32 else cast(x, DType.INT64), DType.INT64


def _total(name: str, x: Tensor, *where: Any, dtype: DType | None) -> Tensor:
    x, dtype = _accumulating(x, dtype, x.size if name == "sum" else 1 << 31)
    return cast(_reduced(name, x, *where), dtype)


def _running(name: str, x: Tensor, dim: int, dtype: DType | None) -> Tensor:
    x, dtype = _accumulating(x, dtype, x.size if name == "cumsum" else 1 << 31)
    return cast(launch(name, x, axis=dim), dtype)


entry("sum", "sum.dim_IntList")(partial(_total, "sum"))
entry("prod", "prod.dim_int")(partial(_total, "prod"))
entry("cumsum")(partial(_running, "cumsum"))
entry("cumprod")(partial(_running, "cumprod"))


@entry("mean", "mean.dim")
def mean(x: Tensor, *where: Any, dtype: DType | None) -> Any:
    return _reduced("mean", x if dtype is None else cast(x, dtype), *where)


def _ordered(x: Tensor) -> Tensor:
    return cast(x, DType.UINT8) if x.dtype is DType.BOOL else x


def _extreme_and_place(name: str, x: Tensor, dim: int, keepdim: bool) -> Pair:
    values, places = _reduced(name, _ordered(x), dim, keepdim, with_values=True)
    return cast(values, x.dtype), places


def _running_extreme(name: str, x: Tensor, dim: int) -> Pair:
    """Of equal values, and of NaNs, the last counts."""
    row, axis = with_an_axis(x), axis_of(x, dim)
    values = launch(name, row, axis=axis)
    is_latest = launch("logical_or", launch("equal", row, values), launch("not_equal", row, row))
    steps = launch("arange", count=row.shape[axis], dtype=DType.INT32)
    steps = reshaped(steps, (steps.size, *[1] * (row.ndim - axis - 1)))
    places = launch("masked_fill", launch("logical_not", is_latest), steps, value=0)
    places = cast(launch("cummax", places, axis=axis), DType.INT64)
    return reshaped(values, x.shape), reshaped(places, x.shape)


for _name in ("max", "min"):
    entry(_name, f"a{_name}")(partial(_reduced, _name))
    entry(f"arg{_name}")(partial(_reduced, f"arg{_name}"))
    entry(f"{_name}.dim")(partial(_extreme_and_place, f"arg{_name}"))
    entry(f"cum{_name}")(partial(_running_extreme, f"cum{_name}"))


@entry("aminmax")
def extremes(x: Tensor, dim: int | None, keepdim: bool) -> Pair:
    return _reduced("min", x, dim, keepdim), _reduced("max", x, dim, keepdim)


def _truth(name: str, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    """`any` is a maximum, and `all` a minimum. Here an empty list of axes means none."""
    truths = cast(x, DType.BOOL)
    if not x.size and dims != []:
        counts = _reduced("sum", truths, dims, keepdim)
        truths = launch("not_equal" if name == "max" else "equal", counts, scalar=0)
    elif dims != []:
        truths = _reduced(name, truths, dims, keepdim)
    return cast(truths, DType.UINT8) if x.dtype is DType.UINT8 else truths


entry("any", "any.dim", "any.dims")(partial(_truth, "max"))
entry("all", "all.dim", "all.dims")(partial(_truth, "min"))


@entry("count_nonzero.dim_IntList")
def count_nonzero(x: Tensor, dims: Dims) -> Tensor:
    return _total("sum", cast(x, DType.BOOL), dims, dtype=None)


def _spread(
    root: bool, count: int, x: Tensor, dims: Dims, correction: float | None, keepdim: bool
) -> Any:
    correction = 1 if correction is None else correction
    results = _reduced("var_mean", x, dims, keepdim, correction=correction, root=root)
    return results if count == 2 else results[0]


for _name in ("var", "std"):
    entry(f"{_name}.correction")(partial(_spread, _name == "std", 1))
    entry(f"{_name}_mean.correction")(partial(_spread, _name == "std", 2))


@entry("linalg_vector_norm")
def vector_norm(x: Tensor, p: float, dims: Dims, keepdim: bool, dtype: DType | None) -> Any:
    require(x.dtype.is_float and (x.size or 0 <= p < inf), "it has no norm")
    require(dtype in (None, x.dtype, DType.FLOAT32), "the dtype would narrow")
    x = x if dtype is None else cast(x, dtype)
    if p == 0:
        return cast(_reduced("sum", cast(x, DType.BOOL), dims, keepdim), x.dtype)
    if abs(p) == inf:
        return _reduced("max" if p > 0 else "min", launch("abs", x), dims, keepdim)
    return _reduced("norm", x, dims, keepdim, p=p)


@entry("norm.Scalar", "norm.ScalarOpt_dim")
def norm(x: Tensor, p: float | None, dims: Dims = None, keepdim: bool = False) -> Any:
    return vector_norm(x, 2 if p is None else p, dims, keepdim, None)


@entry("sort", "sort.stable")
def sort(x: Tensor, dim: int, descending: bool, stable: bool | None = True) -> Pair:
    row = _ordered(with_an_axis(x))
    values, places = launch_all("sort", row, axis=dim, descending=descending)
    return reshaped(cast(values, x.dtype), x.shape), reshaped(places, x.shape)


@entry("topk")
def top_k(x: Tensor, k: int, dim: int, largest: bool, is_sorted: bool) -> Pair:
    require(x.ndim or k == 1, "a number has one element")
    values, places = indexing.top_k(with_an_axis(x), k, axis_of(x, dim), largest)
    return (values, places) if x.ndim else (values[0], places[0])


@entry("kthvalue")
def kth_value(x: Tensor, k: int, dim: int, keepdim: bool) -> Pair:
    row, axis = with_an_axis(x), axis_of(x, dim)
    require(0 < k <= row.shape[axis], "k is out of range")
    part = slice(k - 1, k) if keepdim and x.ndim else k - 1
    values, places = (along(each, axis, part) for each in indexing.top_k(row, k, axis, False))
    return values, places


@entry("median.dim")
def median_along(x: Tensor, dim: int, keepdim: bool) -> Pair:
    """The lower of two middle values, or else the first NaN."""
    middle = kth_value(x, (with_an_axis(x).shape[axis_of(x, dim)] + 1) // 2, dim, keepdim)
    largest = _extreme_and_place("argmax", x, dim, keepdim)
    is_number = launch("equal", largest[0], largest[0])
    values, places = (
        launch("where", is_number, *pair) for pair in zip(middle, largest, strict=True)
    )
    return values, places


entry("median")(lambda x: median_along(reshaped(x, [x.size]), 0, False)[0])


@entry("histc")
def histogram(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    if low == high and x.size:
        low, high = (launch(name, x).numpy().item() for name in ("min", "max"))
    low, high = (low - 1, high + 1) if low == high else (low, high)
    require(bins > 0 and -inf < low < high < inf, "the range is not finite, or has no bins")
    return cast(launch("histogram", x, bins=bins, min=low, max=high), x.dtype)


@entry("bincount")
def bincount(x: Tensor, weights: Tensor | None, least: int) -> Tensor:
    require(x.ndim == 1 and not x.dtype.is_float and least >= 0, "it takes a row of integers")
    is_known = x.size and x.is_known  # timing alone takes the values to lie within `least`
    require(is_known or least or not x.size, "the size of its result depends on unknown values")
    count = max(launch("max", x).numpy().item() + 1, least) if is_known else least
    x = x if x.dtype.bits >= 32 else cast(x, DType.INT32)
    if weights is not None:
        require(weights.dtype is DType.FLOAT32 and weights.shape == x.shape, "it needs float64")
        return indexing.histogram(x, count, weights)
    one = launch("fill", shape=(), dtype=DType.INT32, value=1)
    return cast(indexing.histogram(x, count, expanded(one, x.shape)), DType.INT64)
