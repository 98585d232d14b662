"""Quantisation, and products of 8-bit integers."""

import numpy as np

from opbase.core.dtypes import Array, DType
from opbase.frontends.launching import launch, reshaped
from opbase.frontends.onnx.converters.elementwise import keep_wide
from opbase.frontends.onnx.file import Constant, numpy_dtype
from opbase.frontends.onnx.node import Site, converts
from opbase.frontends.onnx.precision import device_dtype
from opbase.frontends.onnx.values import Unsupported, cast
from opbase.runtime.memory.tensor import Tensor

_BYTES = (DType.INT8, DType.UINT8)


def _per_channel(site: Site, position: int) -> Tensor | None:
    """A scale or a zero point in float32, shaped to go with the first input."""
    values = site.optional(position, DType.FLOAT32)
    if values is None or values.size == 1:
        return values and reshaped(values, ())
    return reshaped(values, (-1, *[1] * (len(site.shape(0)) - site.axis(1) - 1)))


def _quantized(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    steps, limits = launch("round", launch("div", x, scale)), np.iinfo(dtype.numpy)
    shifted = steps if zero is None else launch("add", steps, zero)
    return cast(launch("clip", shifted, min=limits.min, max=limits.max), dtype)


@converts("QuantizeLinear", block_size=[0])
def quantize(site: Site) -> Tensor:
    named = site.attrs.get("output_dtype")
    dtype = device_dtype(numpy_dtype(named), None) if named else DType.UINT8
    dtype, scale = site.dtype(2) if site.has(2) else dtype, _per_channel(site, 1)
    if dtype not in _BYTES or scale is None:
        raise Unsupported("only quantisation to 8 bits, with a scale, is supported")
    return _quantized(site.tensor(0, DType.FLOAT32), scale, _per_channel(site, 2), dtype)


@converts("DequantizeLinear", block_size=[0], output_dtype=[0])
def dequantize(site: Site) -> Tensor:
    x, zero = site.tensor(0, DType.FLOAT32), _per_channel(site, 2)
    steps = x if zero is None else launch("sub", x, zero)
    return cast(launch("mul", steps, _per_channel(site, 1)), site.dtype(1))


@converts("DynamicQuantizeLinear")
def quantize_dynamically(site: Site) -> list[Tensor]:
    x = site.tensor(0, DType.FLOAT32)
    below = launch("relu", launch("neg", launch("min", x)))
    span = launch("add", launch("relu", launch("max", x)), below)
    is_flat = cast(launch("equal", span, scalar=0), DType.FLOAT32)  # then the scale is 1
    scale = launch("add", launch("div", span, scalar=255), is_flat)
    zero = launch("round", launch("div", below, scale))
    steps = _quantized(x, scale, zero, DType.UINT8)
    return [steps, keep_wide(site, scale, output=1), cast(zero, DType.UINT8)]


@converts("MatMulInteger")
def matmul_integer(site: Site) -> Tensor:
    """The cube multiplies signed bytes, so zero points are taken out of the product afterwards."""
    if min(len(site.shape(0)), len(site.shape(1))) < 2:
        raise Unsupported("its operands must be matrices")
    (a, row_sums), (b, column_sums) = _signed(site, 0, -1), _signed(site, 1, -2)
    site.values.accumulators.update(site.node.outputs)
    a_zero, b_zero = _zero_point(site, 0), _zero_point(site, 1)
    if a_zero.ndim == 1:
        a_zero = reshaped(a_zero, (-1, 1))
    centred_sums = launch("sub", row_sums, launch("mul", a_zero, scalar=a.shape[-1]))
    product = launch("sub", launch("matmul", a, b), launch("mul", a_zero, column_sums))
    return launch("sub", product, launch("mul", b_zero, centred_sums))


def _offset(site: Site, position: int) -> int:
    return 128 if site.dtype(position) is DType.UINT8 else 0


def _signed(site: Site, position: int, axis: int) -> tuple[Tensor, Tensor]:
    """An operand in int8, and its sums along the product's inner axis."""
    value, offset = site.value(position), _offset(site, position)
    if isinstance(value, Tensor):
        wide = launch("sub", site.tensor(position, DType.INT32), scalar=offset)
        return cast(wide, DType.INT8), launch("sum", wide, axis=axis, keepdims=True)

    def shifted() -> Array:
        return value.read().astype(np.int32) - offset

    shape, int32 = list(value.shape), np.dtype(np.int32)
    shape[axis] = 1
    sums = Constant(tuple(shape), int32, lambda: shifted().sum(axis, keepdims=True))
    signed = Constant(value.shape, int32, shifted)
    return site.values.resident(signed, DType.INT8), site.values.resident(sums, DType.INT32)


def _zero_point(site: Site, operand: int) -> Tensor:
    zero = site.optional(operand + 2, DType.INT32) or site.constant(0, DType.INT32)
    return launch("sub", zero, scalar=offset) if (offset := _offset(site, operand)) else zero
