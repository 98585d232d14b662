"""Views that passes take of their operands."""

from opbase.core.layout import Shape
from opbase.runtime.tensor import Tensor


def broadcast(tensor: Tensor, shape: Shape) -> Tensor:
    if tensor.shape == shape:
        return tensor
    own = [s if size > 1 else 0 for size, s in zip(tensor.shape, tensor.strides, strict=True)]
    return tensor.strided(shape, (0,) * (len(shape) - tensor.ndim) + tuple(own))


def reshaped_with(operand: Tensor, result: Shape, wanted: Shape) -> Tensor | None:
    """An elementwise operand as it is when the result is reshaped, if a view can show that."""
    return operand if result == wanted else broadcast(operand, result).view(wanted)
