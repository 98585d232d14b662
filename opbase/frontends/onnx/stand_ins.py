"""Keeps results exact where another dtype stands in for the file's, or else refuses them."""

from typing import Any

import numpy as np

from opbase.frontends.onnx.file import Constant, numpy_dtype
from opbase.frontends.onnx.folding import taken_results
from opbase.frontends.onnx.node import Site
from opbase.frontends.onnx.precision import device_dtype
from opbase.frontends.onnx.values import Unsupported, Value, Values
from opbase.ops.decompositions.calls import launch
from opbase.runtime.device import current_device
from opbase.runtime.memory.tensor import Tensor

# Their integer results may leave the range of the inputs' dtype.
_MAY_WRAP = (
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Pow", "Sum", "CumSum", "Einsum", "BitwiseNot"),
    *("BitShift", "ReduceSum", "ReduceProd", "ReduceL1", "ReduceSumSquare", "Cast", "CastLike"),
)
_TYPED_BY = {"Where": 1, "CastLike": 1}  # the input whose dtype the result has, if not the first


def file_dtype(values: Values, name: str) -> np.dtype[Any]:
    value = values[name]
    return (
        value.dtype
        if isinstance(value, Constant)
        else values.stood_for.get(name, value.dtype.numpy)
    )


def note_dtype(values: Values, name: str, dtype: np.dtype[Any]) -> None:
    if device_dtype(dtype, None).label != dtype.name and not (dtype.kind == "f" and values.floats):
        values.stood_for[name] = dtype


def refuse_float64(values: Values, what: str) -> None:
    if current_device().values and values.floats is None:
        raise Unsupported(
            f"{what} float64, which the chip does not have; add --dtype fp32 to accept rounded "
            "results, or export the model in float32"
        )


def made_exact(site: Site, result: Value) -> Value:
    """The node's first result, as the file's dtype would have it."""
    node, values = site.node, site.values
    if not isinstance(result, Tensor):
        return result
    positions = taken_results(site) if node.kind == "If" else range(len(node.inputs))
    read = [file_dtype(values, site.name(n)) for n in positions if site.has(n)]
    dtype = read[min(_TYPED_BY.get(node.kind, 0), len(read) - 1)]
    dtype = numpy_dtype(node.attrs["to"]) if node.kind == "Cast" else dtype
    # One rounding to float32 is what the file asks for, and the way back is exact.
    is_exact = node.kind in ("Cast", "CastLike") and (
        dtype == np.float32 if read[0] == np.float64 else np.can_cast(read[0], np.float32)
    )
    if np.float64 in (*read, dtype) and not is_exact:
        refuse_float64(values, "it computes in")
    if result.dtype is not device_dtype(dtype, None) or node.kind in ("ArgMax", "ArgMin"):
        return result
    for name in node.outputs[: None if node.kind == "Split" else 1]:
        note_dtype(values, name, dtype)
    if dtype.kind not in "iu" or result.dtype.numpy == dtype or node.kind not in _MAY_WRAP:
        return result
    if dtype == np.uint64:
        raise Unsupported("it computes in uint64, which the chip does not have; use int64")
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    bits = launch("bitwise_and", launch("sub", result, scalar=least), scalar=most - least)
    return launch("add", bits, scalar=least)
