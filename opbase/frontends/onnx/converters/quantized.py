"""Quantisation, and matmuls and convolutions of 8-bit integers."""

import numpy as np

from opbase.core.dtypes import Array, DType
from opbase.frontends.onnx.converters.elementwise import keep_wide
from opbase.frontends.onnx.converters.windows import window_of
from opbase.frontends.onnx.file import Constant, numpy_dtype
from opbase.frontends.onnx.node import Site, converts
from opbase.frontends.onnx.precision import device_dtype
from opbase.frontends.onnx.values import Unsupported
from opbase.ops.decompositions.calls import cast, expanded, launch, reshaped
from opbase.ops.decompositions.indexing import padded
from opbase.ops.decompositions.quantization import quantized
from opbase.ops.decompositions.windows import conv
from opbase.runtime.memory.tensor import Tensor

_BYTES = (DType.INT8, DType.UINT8)
Quantized = tuple[int, int]  # the positions of an operand and of its zero point


def _per_channel(site: Site, position: int, axis: int | None = None) -> Tensor | None:
    """A scale or a zero point in float32, shaped to go with the first input."""
    values = site.optional(position, DType.FLOAT32)
    if values is None or values.size == 1:
        return None if values is None else reshaped(values, ())
    axis = site.axis(1) if axis is None else axis
    return reshaped(values, (-1, *[1] * (len(site.shape(0)) - axis - 1)))


@converts("QuantizeLinear", block_size=[0])
def quantize(site: Site) -> Tensor:
    named = site.attrs.get("output_dtype")
    dtype = device_dtype(numpy_dtype(named), None) if named else DType.UINT8
    dtype, scale = site.dtype(2) if site.has(2) else dtype, _per_channel(site, 1)
    if dtype not in _BYTES or scale is None:
        raise Unsupported("only quantisation to 8 bits, with a scale, is supported")
    return quantized(
        launch("div", site.tensor(0, DType.FLOAT32), scale), _per_channel(site, 2), dtype
    )


@converts("DequantizeLinear", block_size=[0], output_dtype=[0])
def dequantize(site: Site) -> Tensor:
    x, scale, zero = site.tensor(0, DType.FLOAT32), _per_channel(site, 1), _per_channel(site, 2)
    steps = x if zero is None else launch("sub", x, zero)
    return cast(launch("mul", steps, scale), site.dtype(1))


@converts("DynamicQuantizeLinear")
def quantize_dynamically(site: Site) -> list[Tensor]:
    x = site.tensor(0, DType.FLOAT32)
    below = launch("relu", launch("neg", launch("min", x)))
    span = launch("add", launch("relu", launch("max", x)), below)
    is_flat = cast(launch("equal", span, scalar=0), DType.FLOAT32)  # then the scale is 1
    scale = launch("add", launch("div", span, scalar=255), is_flat)
    zero = launch("round", launch("div", below, scale))
    steps = quantized(launch("div", x, scale), zero, DType.UINT8)
    return [steps, keep_wide(site, scale, output=1), cast(zero, DType.UINT8)]


@converts("MatMulInteger")
def matmul_integer(site: Site) -> Tensor:
    site.values.accumulators.update(site.node.outputs)
    return _integer_matmul(site, (0, 2), (1, 3))


@converts("QLinearMatMul")
def quantized_matmul(site: Site) -> Tensor:
    scales = [site.tensor(position, DType.FLOAT32) for position in (1, 4)]
    scales[0] = reshaped(scales[0], (-1, 1)) if scales[0].ndim == 1 else scales[0]
    return _requantized(site, _integer_matmul(site, (0, 2), (3, 5)), *scales)


@converts("ConvInteger")
def conv_integer(site: Site) -> Tensor:
    site.values.accumulators.update(site.node.outputs)
    return _integer_conv(site, (0, 2), (1, 3))


@converts("QLinearConv")
def quantized_conv(site: Site) -> Tensor:
    total = _integer_conv(site, (0, 2), (3, 5))
    if site.has(8):
        total = launch("add", total, reshaped(site.tensor(8), (-1, *[1] * (total.ndim - 2))))
    return _requantized(site, total, _per_channel(site, 1, 1), _per_channel(site, 4, 1))


def _requantized(site: Site, total: Tensor, *scales: Tensor | None) -> Tensor:
    factor = launch("div", launch("mul", *scales), _per_channel(site, 6, 1))
    steps = launch("mul", cast(total, DType.FLOAT32), factor)
    return quantized(steps, _per_channel(site, 7, 1), site.dtype(7))


def _integer_matmul(site: Site, left: Quantized, right: Quantized) -> Tensor:
    """The cube multiplies signed bytes, so zero points are taken out of the result afterwards."""
    if min(len(site.shape(left[0])), len(site.shape(right[0]))) < 2:
        raise Unsupported("its operands must be matrices")
    (a, row_sums), (b, column_sums) = _signed(site, left[0], (-1,)), _signed(site, right[0], (-2,))
    a_zero, b_zero = _zero_point(site, left), _zero_point(site, right)
    if a_zero.ndim == 1:
        a_zero = reshaped(a_zero, (-1, 1))
    centred_sums = launch("sub", row_sums, launch("mul", a_zero, scalar=a.shape[-1]))
    product = launch("sub", launch("matmul", a, b), launch("mul", a_zero, column_sums))
    return launch("sub", product, launch("mul", b_zero, centred_sums))


def _integer_conv(site: Site, images: Quantized, filters: Quantized) -> Tensor:
    """Σ (x - p)(w - q) = Σ x w - p Σ w - q (Σ x - n p), where the border of `x` holds p."""
    shape, groups = site.shape(filters[0]), site.attrs.get("group", 1)
    window, spatial = window_of(site, shape[2:]), [1] * (len(shape) - 2)
    weight, weight_sums = _signed(site, filters[0], tuple(range(1, len(shape))))
    p, q = reshaped(_zero_point(site, images), ()), _zero_point(site, filters)
    x = launch("sub", site.tensor(images[0], DType.INT32), scalar=_offset(site, images[0]))
    if any((*window.before, *window.after)):
        widths = [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)]
        x = launch("add", padded(launch("sub", x, p), widths), p)
        window = window._replace(before=[0] * len(spatial), after=[0] * len(spatial))
    x = cast(x, DType.INT8)
    weight_sums = reshaped(weight_sums, (-1, *spatial))
    total = launch("sub", conv(x, weight, None, window, groups), launch("mul", p, weight_sums))
    zeros = site.value(filters[1]) if site.has(filters[1]) else Constant.of(0)
    if isinstance(zeros, Constant) and not (zeros.read() != _offset(site, filters[0])).any():
        return total
    ones = site.constant(np.ones((groups, *shape[1:]), np.int8), DType.INT8)
    sums = launch(
        "sub", conv(x, ones, None, window, groups), launch("mul", p, scalar=ones.size // groups)
    )
    by_group = reshaped(expanded(q, shape[:1]), (groups, -1, *spatial))
    terms = launch("mul", by_group, reshaped(sums, (*sums.shape[:2], 1, *sums.shape[2:])))
    return launch("sub", total, reshaped(terms, total.shape))


def _offset(site: Site, position: int) -> int:
    return 128 if site.dtype(position) is DType.UINT8 else 0


def _signed(site: Site, position: int, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """An operand in int8, and its sums along those axes."""
    value, offset = site.value(position), _offset(site, position)
    if isinstance(value, Tensor):
        wide = launch("sub", site.tensor(position, DType.INT32), scalar=offset)
        return cast(wide, DType.INT8), launch("sum", wide, axis=axes, keepdims=True)

    def shifted() -> Array:
        return value.read().astype(np.int32) - offset

    shape, int32 = list(value.shape), np.dtype(np.int32)
    for axis in axes:
        shape[axis] = 1
    sums = Constant(tuple(shape), int32, lambda: shifted().sum(axes, keepdims=True))
    signed = Constant(value.shape, int32, shifted)
    return site.values.resident(signed, DType.INT8), site.values.resident(sums, DType.INT32)


def _zero_point(site: Site, operand: Quantized) -> Tensor:
    has_zero, offset = site.has(operand[1]), _offset(site, operand[0])
    zero = site.tensor(operand[1], DType.INT32) if has_zero else site.constant(0, DType.INT32)
    return launch("sub", zero, scalar=offset) if offset else zero
