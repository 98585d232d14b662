"""One function for each ONNX operator, which makes the operator calls that stand for it."""

from opbase.frontends.onnx.converters import (
    elementwise,
    indexing,
    norms,
    products,
    quantized,
    reductions,
    shapes,
    windows,
)

__all__ = [
    "elementwise",
    "indexing",
    "norms",
    "products",
    "quantized",
    "reductions",
    "shapes",
    "windows",
]
