"""Tensors: typed, strided views of buffers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import gcd, prod
from numbers import Number
from typing import Any

import numpy as np

from opbase.core.dtypes import Array, DType, Format
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape, dense_strides, reshaped_strides
from opbase.core.region import Region
from opbase.runtime.arguments import as_indices, expect
from opbase.runtime.memory.buffer import Buffer, Owner
from opbase.runtime.memory.descriptions import TensorDesc


class Tensor:
    __slots__ = ("__weakref__", "buffer", "layout", "offset", "region")

    def __init__(
        self, buffer: Buffer, layout: Layout, offset: int = 0, region: Region | None = None
    ) -> None:
        """`offset` counts bytes from the start of the buffer. `region` saves making it again."""
        self.buffer, self.layout, self.offset = buffer, layout, offset
        self.region = region or Region(offset, layout)

    @property
    def device(self) -> Owner:
        return self.buffer.device

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def format(self) -> Format:
        return self.layout.format

    @property
    def strides(self) -> Shape:
        return self.layout.strides

    @property
    def ndim(self) -> int:
        return self.layout.ndim

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset

    @property
    def desc(self) -> TensorDesc:
        return TensorDesc(self.shape, self.dtype, self.format)

    def bind(self, shape: Sequence[int]) -> Tensor:
        """Gives dynamic dimensions their sizes. A tensor that has none stays as it is."""
        return self

    def fixed(self) -> Tensor:
        """The tensor at its present shape, whatever it is bound to later."""
        return self

    def overlaps(self, other: Tensor) -> bool:
        return self.buffer is other.buffer and self.region.overlaps(other.region)

    def __repr__(self) -> str:
        return f"Tensor({list(self.shape)}, {self.dtype}, {self.format})"

    def numpy(self) -> Array:
        """Waits for the work that writes this tensor, and copies it to a new array."""
        return self.device.download(self.buffer, self.fixed().region)

    @property
    def is_known(self) -> bool:
        """Whether `numpy` can give its values. A device that only times knows few."""
        with self.device.lock:
            if self.device.values or not self.size:
                return True
            self.device.flush()
            return self.buffer.known_values(self.region) is not None

    def item(self) -> Any:
        """Its one element as a Python number. It waits, as `numpy` does."""
        if self.fixed().size != 1:
            raise invalid_tensor(
                f"{self} is not one number, so it is neither true nor false, nor a float or an "
                "int; use .numpy(), or `is None` to ask whether there is a tensor"
            )
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError(f"{self} has no axes, so it has no length")
        return self.fixed().shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        if other is self:  # as containers ask
            return True
        if isinstance(other, Tensor | Number | np.ndarray | np.generic | list | tuple):
            raise invalid_tensor(
                f"== and != do not compare the values of {self}; use ob.ops.equal or .numpy(), "
                "or `is` to ask whether it is the same tensor"
            )
        return NotImplemented

    __hash__ = object.__hash__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.numpy() if dtype is None else self.numpy().astype(dtype)

    def strided(
        self, shape: Shape, strides: Shape, start: int = 0, format: Format = Format.ND
    ) -> Tensor:
        """A view whose first element lies `start` elements after this tensor's."""
        if self.format.is_blocked:
            raise invalid_tensor(
                f"{self} is stored in fractals, so it has no views; convert it to ND"
            )
        offset = self.offset + self.dtype.nbytes(start)
        layout = Layout(shape, self.dtype, strides, format, gcd(offset, 512))
        if self.dtype.is_packed and not layout.is_contiguous:
            start |= gcd(*[step for step in strides if step > 1])
        if self.dtype.is_packed and start % 2:
            raise invalid_tensor(
                f"this view of {self} has rows that start inside a byte, which holds two elements; "
                "start at an even one, and keep the rows even"
            )
        return Tensor(self.buffer, layout, offset)

    def view(self, shape: Sequence[int]) -> Tensor | None:
        """The same elements in another shape, or None if that needs a copy. One size may be -1."""
        shape = as_indices(shape)
        known = prod(size for size in shape if size != -1)
        dims = tuple(self.size // max(known, 1) if size == -1 else size for size in shape)
        if prod(dims) != self.size or min(dims, default=0) < 0 or list(shape).count(-1) > 1:
            raise invalid_tensor(f"cannot reshape {self} to {list(shape)}")
        if dims == self.shape and not self.format.is_blocked:
            return self.strided(dims, self.strides, format=self.format)
        if self.layout.is_contiguous:
            return self.strided(dims, dense_strides(dims))
        strides = reshaped_strides(self.shape, self.strides, dims)
        return None if strides is None else self.strided(dims, strides)

    def permute(self, *axes: int) -> Tensor:
        """A view with the axes in another order."""
        if sorted(axes) != list(range(self.ndim)):
            raise invalid_tensor(f"{list(axes)} is not an order of the axes of {self}")
        shape, strides = (tuple(each[a] for a in axes) for each in (self.shape, self.strides))
        return self.strided(shape, strides, format=self.format.permuted(axes))

    def __getitem__(self, key: Any) -> Tensor:
        """A view, by integers and slices with positive steps."""
        indices = key if isinstance(key, tuple) else (key,)
        at = next((n for n, index in enumerate(indices) if index is Ellipsis), len(indices))
        given = len(indices) - (at < len(indices))
        if given > self.ndim:
            raise invalid_tensor(f"{given} indices are too many for {self}")
        indices = (*indices[:at], *[slice(None)] * (self.ndim - given), *indices[at + 1 :])
        shape, strides, start = [], [], 0
        for index, size, stride in zip(indices, self.shape, self.strides, strict=True):
            try:
                picked = range(size)[index]
            except (IndexError, TypeError, ValueError):
                raise invalid_tensor(
                    f"{index!r} is not an index into an axis of size {size}"
                ) from None
            if isinstance(picked, int):
                start += picked * stride
            elif picked.step < 0:
                raise invalid_tensor("a view cannot step backwards")
            else:
                start += picked.start * stride
                shape.append(len(picked))
                strides.append(stride * picked.step)
        format = self.format if len(shape) == self.ndim else Format.ND
        return self.strided(tuple(shape), tuple(strides), start if all(shape) else 0, format)


def as_tensor(memory: Tensor | Buffer, shape: Shape | None = None) -> Tensor:
    """A buffer is a tensor of bytes. A dynamic tensor is bound to `shape`, if there is one."""
    if isinstance(memory, Buffer):
        return Tensor(memory, memory.layout)
    tensor = expect(memory, Tensor, "a tensor or a buffer")
    return (tensor if shape is None else tensor.bind(shape)).fixed()
