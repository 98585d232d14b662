"""The values in a buffer."""

from functools import cached_property

import numpy as np

from hwmodel.spec.units import format_size
from opbase.core import storage
from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError, Status
from opbase.core.layout import Layout
from opbase.core.region import Region


class Contents:
    """A buffer's values. The host pays for them only once they are touched."""

    # Whether all bytes have been written, or none; in between, a flag for each.
    _written: bool | Array = False

    def __init__(self, size: int) -> None:
        self._size = size

    def copy(self) -> "Contents":
        other = Contents(self._size)
        other.raw = self.raw.copy()
        return other

    @property
    def is_blank(self) -> bool:
        return self._written is False

    def mark_written(self, region: Region) -> None:
        if self._written is True:
            return
        if region.layout.nbytes == self._size and region.layout.is_contiguous:
            self._written = True
            return
        if self._written is False:
            self._written = np.zeros(self._size, bool)
        flags_of(self._written, region)[...] = True

    def first_unwritten(self, region: Region) -> int | None:
        """The offset of a byte of the region that nothing has written, if there is one."""
        if self._written is True or not region.layout.size:
            return None
        if self._written is False:
            return region.offset
        flags = flags_of(self._written, region)
        if flags.all():
            return None
        first = np.unravel_index(flags.argmin(), flags.shape)
        return region.offset + int(np.dot(first, flags.strides))

    @cached_property
    def raw(self) -> Array:
        try:
            return np.zeros(self._size, np.uint8)
        except MemoryError:
            raise OpbaseError(
                f"this computer has no room for the values of {format_size(self._size)}; "
                "use values=False or --timing-only",
                Status.OUT_OF_MEMORY,
            ) from None

    def flat(self, offset: int, layout: Layout) -> Array:
        """What a kernel indexes by the layout's strides: a copy, unless the layout is plain."""
        if layout.format.is_blocked:
            return self.read(offset, layout).ravel()
        return storage.elements(self._span(offset, layout), layout)

    def read(self, offset: int, layout: Layout) -> Array:
        """The tensor's values. If its layout is plain, they share memory with the buffer."""
        return storage.read(self._span(offset, layout), layout)

    def write(self, offset: int, layout: Layout, values: Array) -> None:
        storage.write(self._span(offset, layout), layout, values)

    def _span(self, offset: int, layout: Layout) -> Array:
        return self.raw[offset : offset + layout.span_bytes]


def flags_of(written: Array, region: Region) -> Array:
    shape, strides = region.byte_axes()
    return np.ndarray(shape, bool, written, region.offset, strides)
