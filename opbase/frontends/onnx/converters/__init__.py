"""One function for each ONNX operator, which makes the operator calls that stand for it."""

from opbase.frontends.onnx.converters import (
    attention,
    elementwise,
    indexing,
    matmuls,
    norms,
    quantized,
    reductions,
    shapes,
    windows,
)

__all__ = [
    "attention",
    "elementwise",
    "indexing",
    "matmuls",
    "norms",
    "quantized",
    "reductions",
    "shapes",
    "windows",
]
