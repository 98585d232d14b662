"""From CANN's operator types to the library's operators. Each module adds rules for a family."""

from opbase.frontends.msprof.mapping import attention, convolution, matmul, movement, vector
from opbase.frontends.msprof.mapping.rules import Call, call_for

__all__ = ["Call", "attention", "call_for", "convolution", "matmul", "movement", "vector"]
