"""What the values of Triton's IR become. A scalar is simply a number or a symbol."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import opbase.tile as tk
from opbase.core.dtypes import DType
from opbase.core.layout import Shape
from opbase.core.source import Source
from opbase.frontends.triton.translate.linear import Box, Linear
from opbase.tile.ir.errors import blamed_on, here
from opbase.tile.ir.expr import Int
from opbase.tile.ir.memory import Storage
from opbase.tile.language.buffers import new_buffer
from opbase.tile.language.builder import Bookmark, current

Scalar = Any
# Integers have no sign in Triton's IR. Here all are signed, and unsigned operations convert.
DTYPES = {
    "i1": DType.BOOL, "i8": DType.INT8, "i16": DType.INT16, "i32": DType.INT32, "i64": DType.INT64,
    "index": DType.INT64, "f16": DType.FLOAT16, "bf16": DType.BFLOAT16, "f32": DType.FLOAT32,
    "f8E4M3FN": DType.FLOAT8_E4M3FN, "f8E5M2": DType.FLOAT8_E5M2,
}  # fmt: skip


class Unsupported(tk.KernelError):
    """Sound Triton that has no translation."""


@dataclass(eq=False)
class Tensor:
    """A tile that is made only if some instruction needs it, and all that is known of it.

    An index is `linear + rest`. A mask is false outside `box`, and if `is_box` true inside it.
    """

    shape: Shape
    dtype: DType
    make: Callable[[], tk.View]
    uniform: Scalar = None
    linear: Linear | None = None
    rest: Tensor | None = None
    box: Box | None = None
    is_box: bool = False
    in_l1: tk.View | None = None
    in_l0c: tk.View | None = None
    varies: tuple[bool, ...] | None = None  # by axis, where it is known not to on some
    _source: Source = field(default_factory=here)
    _place: Bookmark = field(default_factory=lambda: current().bookmark())
    _made: tk.View | None = None

    @classmethod
    def of(cls, tile: tk.View, shape: Shape | None = None) -> Tensor:
        varies = tuple(size > 1 for size in tile.dims)
        return cls(shape or tile.dims, tile.dtype, lambda: tile, varies=varies, _made=tile)

    @classmethod
    def filled(cls, value: Scalar, shape: Shape, dtype: DType) -> Tensor:
        one, varies = (1,) * len(shape), (False,) * len(shape)
        tensor = cls(
            shape, dtype, lambda: tk.full(tk.UB(), one, value, dtype), value, varies=varies
        )
        if dtype is DType.BOOL:
            tensor.box, tensor.is_box = Box.whole(shape, value), True
        elif not dtype.is_float:
            tensor.linear = Linear.uniform(value, shape)
        return tensor

    @property
    def is_linear(self) -> bool:
        return self.linear is not None and self.rest is None

    def varies_along(self, axis: int) -> bool:
        return self.shape[axis] > 1 and (self.varies is None or self.varies[axis])

    def tile(self) -> tk.View:
        """In UB, with size 1 on the axes that it is broadcast along.

        It is made where it was defined: before its operands change, and outside later loops.
        """
        if self._made is None:
            with current().back_at(self._place), blamed_on(self._source):
                self._made = self.make()
        return self._made

    def lies_in(self, storage: Storage) -> bool:
        return self._made is not None and self._made.storage is storage

    def made_by(self, make: Callable[[], tk.View]) -> Tensor:
        """Another tile of the same values, which is made in the same place."""
        return Tensor(self.shape, self.dtype, make, _place=self._place)

    def operand(self) -> tk.View | Scalar:
        return self.tile() if self.uniform is None else self.uniform

    def whole(self) -> tk.View:
        """A tile with all its elements, and no broadcast axis."""
        if self.uniform is not None:
            return tk.full(tk.UB(), self.shape, self.uniform, self.dtype)
        tile = self.tile()
        return tile if tile.dims == self.shape else self.copied()

    def copied(self) -> tk.View:
        return self.write_to(new_buffer(tk.UB(), self.shape, self.dtype, "copy"))

    def write_to(self, target: tk.View) -> tk.View:
        if self.uniform is not None:
            return tk.fill(target, self.uniform)
        return tk.cast(self.tile(), self.dtype, out=target)


class Pointer(NamedTuple):
    """Each operand that it may point into comes with the condition that it does."""

    operands: tuple[tuple[int, Int], ...]
    offset: Scalar  # in elements, or a Tensor of them
    dtype: DType


class BlockPointer(NamedTuple):
    base: Pointer
    shape: tuple[Scalar, ...]
    strides: tuple[Scalar, ...]
    offsets: tuple[Scalar, ...]
    block: Shape


# A Tensor, a Pointer, a BlockPointer or a scalar. Which one follows from its type in Triton's IR.
Value = Any


def as_tensor(value: Tensor | Scalar, shape: Shape, dtype: DType) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor.filled(value, shape, dtype)


def as_scalar(tile: tk.View) -> Scalar:
    """A tile's one element. Timing without its data takes it to be zero."""
    return tk.load(tile[(0,) * tile.ndim], assume=0.0 if tile.dtype.is_float else 0)


def positions_along(axis: int, shape: Shape, dtype: DType) -> tk.View:
    """0, 1, 2, ... along one axis of a tile, with size 1 on the others."""
    sizes = [size if other == axis else 1 for other, size in enumerate(shape)]
    return tk.arange(shape[axis], dtype).reshape(*sizes)
