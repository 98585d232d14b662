"""Launches, and the views and conversions that go between them."""

from collections.abc import Sequence

import numpy as np

from opbase.core.dtypes import DType
from opbase.core.errors import invalid_tensor
from opbase.runtime.calls.operators import call_operator
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.operators.registry import make_operator

Operand = Tensor | float


def launch_all(name: str, *inputs: Tensor | None, **attrs: object) -> list[Tensor]:
    """Optional inputs at the end may be None."""
    given = [each for each in inputs if each is not None]
    return call_operator(make_operator(name, attrs), given)


def launch(name: str, *inputs: Tensor | None, **attrs: object) -> Tensor:
    """For operators with one output."""
    return launch_all(name, *inputs, **attrs)[0]


def binary(name: str, a: Operand, b: Operand) -> Tensor:
    """An operator of two tensors, or of a tensor and a number in either order."""
    if not isinstance(a, Tensor):
        if not isinstance(b, Tensor):
            raise invalid_tensor(f"{name} needs a tensor")
        return launch(name, b, scalar=a, scalar_first=True)
    return launch(name, a, b) if isinstance(b, Tensor) else launch(name, a, scalar=b)


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else launch("mul", x, scalar=factor)


def filled(shape: Sequence[int], value: float, dtype: DType) -> Tensor:
    return launch("fill", shape=tuple(shape), dtype=dtype, value=value)


def as_tensor(value: Operand, dtype: DType) -> Tensor:
    return cast(value, dtype) if isinstance(value, Tensor) else filled((), value, dtype)


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else launch("cast", x, dtype=dtype)


def checked_cast(x: Tensor, dtype: DType) -> Tensor:
    """For a narrowing that the program did not ask for."""
    return x if x.dtype is dtype else launch("checked_cast", x, dtype=dtype)


def reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A view if the strides allow one, and otherwise a copy."""
    view = x.view(shape)
    return launch("reshape", x, shape=tuple(shape)) if view is None else view


def expanded(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A view that repeats the axes of size 1, and adds leading ones."""
    extra = len(shape) - x.ndim
    sizes, strides = (1,) * extra + x.shape, (0,) * extra + x.strides
    if extra < 0 or any(old not in (1, new) for old, new in zip(sizes, shape, strict=True)):
        raise invalid_tensor(f"cannot broadcast {list(x.shape)} to {list(shape)}")
    steps = [step * (old == new) for old, new, step in zip(sizes, shape, strides, strict=True)]
    return x if x.shape == tuple(shape) else x.strided(tuple(shape), tuple(steps))


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*map(tuple, shapes))
    except ValueError:
        raise invalid_tensor(f"cannot broadcast {[list(each) for each in shapes]}") from None


def along(x: Tensor, axis: int, part: slice | int) -> Tensor:
    return x[(*[slice(None)] * axis, part)]


def moved(x: Tensor, sources: Sequence[int], first: int) -> Tensor:
    """A view in which the axes `sources` follow each other from position `first` on."""
    others = [axis for axis in range(x.ndim) if axis not in sources]
    return x.permute(*others[:first], *sources, *others[first:])


def transposed(matrix: Tensor) -> Tensor:
    return moved(matrix, [matrix.ndim - 1], matrix.ndim - 2)


def normalized_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise invalid_tensor(f"axis {axis} is outside a tensor of {rank} axes")
    return axis % rank
