"""Views that passes take of their operands."""

from collections.abc import Sequence

from opbase.core.layout import Shape
from opbase.runtime.memory.tensor import Tensor


def broadcast(tensor: Tensor, shape: Shape) -> Tensor:
    if tensor.shape == shape:
        return tensor
    own = [s if size > 1 else 0 for size, s in zip(tensor.shape, tensor.strides, strict=True)]
    return tensor.strided(shape, (0,) * (len(shape) - tensor.ndim) + tuple(own))


def all_or_none(views: Sequence[Tensor | None]) -> list[Tensor] | None:
    return (
        None
        if any(view is None for view in views)
        else [view for view in views if view is not None]
    )


def reshaped_with(operands: Sequence[Tensor], result: Shape, wanted: Shape) -> list[Tensor] | None:
    """Elementwise operands as they are when the result is reshaped, if views can show that."""
    if result == wanted:
        return [*operands]
    return all_or_none([broadcast(operand, result).view(wanted) for operand in operands])
