"""Operator calls, as the model front ends make them."""

from collections.abc import Sequence

from opbase import ops
from opbase.runtime.tensor import Tensor


def launch(name: str, *inputs: Tensor | None, **attrs: object) -> Tensor:
    """`ob.ops.NAME`, for operators with one output. Optional inputs at the end may be None."""
    result: Tensor = getattr(ops, name)(*[each for each in inputs if each is not None], **attrs)
    return result


def reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A view if the strides allow one, and otherwise a copy."""
    return x.view(shape) or launch("reshape", x, shape=tuple(shape))
