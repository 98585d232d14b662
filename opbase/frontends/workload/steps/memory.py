"""Steps that allocate, free, view and copy memory."""

from typing import Any, cast

import numpy as np
from pydantic import Field

from opbase.core.dtypes import DType, as_dtype
from opbase.frontends.workload.fields import Formula, Formulas, Reference, References
from opbase.frontends.workload.scope import Memory, Scope, size_of
from opbase.frontends.workload.steps.base import Step
from opbase.frontends.workload.tensors import Allocation, as_place, stand_in
from opbase.runtime.calls import copies, memory
from opbase.runtime.device import active
from opbase.runtime.memory.buffer import Buffer, Placement
from opbase.runtime.memory.descriptions import DYNAMIC, ShapeRange
from opbase.runtime.memory.dynamic import DynamicTensor


class Malloc(Step):
    """Allocates raw bytes."""

    key = "malloc"
    malloc: Reference
    size: Formula
    memory: str = Field("device", description="device, sram or pinned")
    pooled: Formula = Field(True, description="false goes straight to the driver")
    align: Formula = Field(None, description="A power of two")

    def run(self, scope: Scope) -> None:
        size = scope.integer(self.size, "size", least=1)
        place = cast(Placement, scope.choice(self.memory, "memory", as_place))
        pooled = scope.flag(self.pooled, "pooled")
        if self.align is not None and pooled:
            buffer = memory.alloc_aligned(size, scope.integer(self.align, "align"), memory=place)
        else:
            buffer = memory.malloc(size, memory=place, pooled=pooled)
        scope.bind(self.malloc, self.key, buffer)


class AllocBuffer(Step):
    """Allocates scratch bytes, which are freed when the next operator ends."""

    key = "alloc_buffer"
    alloc_buffer: Reference
    size: Formula

    def run(self, scope: Scope) -> None:
        buffer = memory.alloc_buffer(scope.integer(self.size, "size", least=1))
        scope.bind(self.alloc_buffer, self.key, buffer)


class CreateTensor(Step, Allocation):
    """Makes a tensor with no values yet."""

    key = "create_tensor"
    create_tensor: Reference
    shape: Formulas
    buffer: Reference | None = Field(None, description="Bytes from `malloc` for it to lie in")
    ranges: list[Formulas] | None = Field(None, description="[min, max] for each -1 in the shape")

    def run(self, scope: Scope) -> None:
        shape, dtype = scope.integers(self.shape, "shape", least=DYNAMIC), self.element_type(scope)
        if 0 in shape:
            raise scope.error("shape", "must be at least 1, or -1 for a dynamic size, not 0")
        buffer = None if self.buffer is None else cast(Buffer, scope.memory(self.buffer, "buffer"))
        ranges = self.ranges and [_shape_range(scope, ends) for ends in self.ranges]
        name = scope.name(self.create_tensor, self.key)
        scope.bind(name, self.key, self.allocate(scope, name, shape, dtype, ranges, buffer))


def _shape_range(scope: Scope, written: Any) -> ShapeRange:
    ends = scope.integers(written, "ranges")
    if len(ends) != 2:
        raise scope.error("ranges", f"expected [min, max], not {ends}")
    return ShapeRange(*ends)


class Bind(Step):
    """Gives sizes to a tensor's dynamic dimensions."""

    key = "bind"
    bind: Reference
    shape: Formulas

    def run(self, scope: Scope) -> None:
        tensor = scope.tensor(self.bind, self.key)
        if not isinstance(tensor, DynamicTensor):
            raise scope.error(self.key, f"'{self.bind}' has no dynamic dimension (-1) to bind")
        tensor.bind(scope.integers(self.shape, "shape", least=1))


class Free(Step):
    """Frees buffers or tensors."""

    key = "free"
    free: References
    stream: Reference | None = Field(None, description="In whose order it is freed")

    def run(self, scope: Scope) -> None:
        for reference in self.free:
            target = scope.memory(reference, self.key)
            if isinstance(target, np.ndarray):
                scope.memories.pop(scope.name(reference, self.key), None)
            else:
                memory.free(target, scope.stream(self.stream))


class CreateView(Step):
    """Names a run of a tensor's elements, in another shape."""

    key = "create_view"
    create_view: Reference
    of: Reference
    shape: Formulas
    offset: Formula = Field(0, description="In elements of the flat tensor")

    def run(self, scope: Scope) -> None:
        view = memory.create_view(
            scope.tensor(self.of, "of"),
            scope.integer(self.offset, "offset"),
            scope.integers(self.shape, "shape", least=1),
        )
        scope.bind(self.create_view, self.key, view)


class Slice(Step):
    """Names a box of a tensor, from `start` up to but not including `end`."""

    key = "slice"
    slice: Reference
    of: Reference
    start: Formulas
    end: Formulas

    def run(self, scope: Scope) -> None:
        start, end = scope.integers(self.start, "start"), scope.integers(self.end, "end")
        scope.bind(self.slice, self.key, memory.slice(scope.tensor(self.of, "of"), start, end))


class Memcpy(Step):
    """Copies bytes. It blocks the host, unless it has a `stream` or is in a pipeline's stage."""

    key = "memcpy"
    memcpy: Reference = Field(description="The source")
    to: Reference
    size: Formula = Field(None, description="In bytes; the whole source if left out")
    stream: Reference | None = None

    def run(self, scope: Scope) -> None:
        source, target = scope.memory(self.memcpy, self.key), scope.memory(self.to, "to")
        direction = f"{_side(source)}2{_side(target)}"
        if direction == "h2h":
            raise scope.error(
                "to", f"'{self.memcpy}' and '{self.to}' are both on the host; use a `host` step"
            )
        size = size_of(source) if self.size is None else scope.integer(self.size, "size", least=1)
        arguments: list[Any] = [_whole(target, size), _whole(source, size), size]
        if self.stream is None and active.stream is None:
            getattr(copies, f"memcpy_{direction}")(*arguments)
        else:
            getattr(copies, f"memcpy_{direction}_async")(*arguments, scope.stream(self.stream))


def _side(place: Memory) -> str:
    if isinstance(place, np.ndarray):
        return "h"
    buffer = place if isinstance(place, Buffer) else place.buffer
    return "h" if buffer.placement == "pinned" else "d"


def _whole(side: Memory, size: int) -> Memory:
    """A stand-in is strided, and so can only be copied whole: this gives one of the copy's size."""
    if isinstance(side, np.ndarray) and size < side.nbytes and not side.flags.c_contiguous:
        dtype = DType.UINT8 if size % side.itemsize else as_dtype(side.dtype)
        return stand_in([dtype.elements_in(size)], dtype)
    return side
