"""Reductions, softmax and scans."""

from math import prod

from opbase.core.dtypes import DType
from opbase.frontends.onnx.converters.elementwise import held_dtype, keep_wide
from opbase.frontends.onnx.node import Site, converts
from opbase.frontends.onnx.values import Unsupported
from opbase.ops.decompositions import indexing
from opbase.ops.decompositions.calls import cast, launch, normalized_axis, reshaped
from opbase.runtime.memory.tensor import Tensor

_REDUCTIONS = {f"Reduce{kind}": kind.lower() for kind in ("Sum", "Mean", "Max", "Min", "Prod")}


def _reduced(site: Site, name: str, x: Tensor) -> Tensor:
    axes = site.setting("axes", 1)
    if not axes and site.attrs.get("noop_with_empty_axes"):
        return x
    axis = tuple(sorted(normalized_axis(each, x.ndim) for each in axes or range(x.ndim)))
    if not axis:
        return x
    keepdims = bool(site.attrs.get("keepdims", 1))
    return launch(name, x, axis=axis[0] if len(axis) == 1 else axis, keepdims=keepdims)


@converts(*_REDUCTIONS)
def reduction(site: Site) -> Tensor:
    x = site.tensor(0, held_dtype(site, 0))
    return keep_wide(site, _reduced(site, _REDUCTIONS[site.node.kind], x))


@converts("ReduceL1")
def reduce_l1(site: Site) -> Tensor:
    return _reduced(site, "sum", launch("abs", site.tensor(0)))


@converts("ReduceL2", "ReduceSumSquare")
def reduce_squares(site: Site) -> Tensor:
    if site.node.kind == "ReduceL2" and not site.dtype(0).is_float:
        raise Unsupported("the root of an integer is not exact without float64")
    x = site.tensor(0, DType.FLOAT32 if site.dtype(0).is_float else None)
    total = _reduced(site, "sum", launch("mul", x, x))
    return keep_wide(site, launch("sqrt", total) if site.node.kind == "ReduceL2" else total)


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(site: Site) -> Tensor:
    x = site.tensor(0)
    planes = reshaped(x, (*x.shape[:2], prod(x.shape[2:])))
    pooled = launch("max" if site.node.kind == "GlobalMaxPool" else "mean", planes, axis=2)
    return reshaped(pooled, (*x.shape[:2], *[1] * (x.ndim - 2)))


@converts("ArgMax", "ArgMin", select_last_index=[0])
def arg_extreme(site: Site) -> Tensor:
    keepdims = bool(site.attrs.get("keepdims", 1))
    return launch(site.node.kind.lower(), site.tensor(0), axis=site.axis(0), keepdims=keepdims)


@converts("Softmax", "LogSoftmax")
def softmax(site: Site) -> Tensor:
    x, name = site.tensor(0), "softmax" if site.node.kind == "Softmax" else "log_softmax"
    axis = site.axis(-1 if site.opset >= 13 else 1)
    if site.opset >= 13 or axis == x.ndim - 1:
        return launch(name, x, axis=-1 if axis == x.ndim - 1 else axis)
    # Older opsets normalise over every axis from this one on.
    rows = reshaped(x, (*x.shape[:axis], prod(x.shape[axis:])))
    return reshaped(launch(name, rows, axis=-1), x.shape)


@converts("CumSum")
def cumsum(site: Site) -> Tensor:
    x, flags = site.tensor(0), [bool(site.attrs.get(key)) for key in ("exclusive", "reverse")]
    return cast(indexing.cumsum(x, normalized_axis(site.known(1).item(), x.ndim), *flags), x.dtype)


@converts("TopK")
def top_k(site: Site) -> list[Tensor]:
    k = site.known(1).item() if site.has(1) else site.attrs["k"]
    return indexing.top_k(site.tensor(0), k, site.axis(-1), bool(site.attrs.get("largest", 1)))
