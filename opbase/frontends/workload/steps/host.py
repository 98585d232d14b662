"""Steps on the host: its own work, and named ranges of its time."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from opbase.core.forms import Fault
from opbase.frontends.workload.fields import Formula, References
from opbase.frontends.workload.scope import Memory, Scope, size_of
from opbase.frontends.workload.steps.base import CompoundStep, Step
from opbase.runtime.calls.host import host_work, profile_range
from opbase.runtime.device import current_device
from opbase.runtime.transfer import check_same_dtype, copy_known


class Host(Step):
    """Keeps the host busy, by default for as long as it takes to touch the bytes."""

    key = "host"
    host: str = Field(description="What the timeline calls the work")
    time: Formula = None
    reads: References = Field([], description="Host or pinned memory")
    writes: References = Field([], description="Host or pinned memory")
    copies: Formula = Field(False, description="Each of `writes` gets the bytes of its `reads`")

    @model_validator(mode="after")
    def _has_a_length(self) -> Self:
        if self.time is None and not (self.reads or self.writes):
            raise Fault((), "host work needs a `time`, or memory that it `reads` or `writes`")
        return self

    def run(self, scope: Scope) -> None:
        reads = [scope.memory(reference, "reads") for reference in self.reads]
        writes = [scope.memory(reference, "writes") for reference in self.writes]
        copies = scope.flag(self.copies, "copies")
        if copies and list(map(size_of, reads)) != list(map(size_of, writes)):
            raise scope.error(
                "copies",
                f"it reads {list(map(size_of, reads))} bytes and writes "
                f"{list(map(size_of, writes))}",
            )
        for source, target in zip(reads, writes if copies else (), strict=False):
            check_same_dtype(target, source, f"'{self.host}'")
        if self.time is None:
            duration = (
                sum(map(size_of, reads + writes)) / current_device().chip.host.memory_bandwidth
            )
        else:
            duration = scope.duration_us(self.time, "time")

        def work(*pinned: Any) -> None:
            rest = iter(pinned)
            arrays = [m if isinstance(m, np.ndarray) else next(rest) for m in reads + writes]
            for source, target in zip(arrays, arrays[len(reads) :], strict=False):
                target[...] = np.ravel(source).view(target.dtype).reshape(target.shape)

        function = work if copies else None
        host_work(
            self.host, duration, reads=_pinned(reads), writes=_pinned(writes), function=function
        )
        device = current_device()
        for source, target in zip(reads, writes if copies else (), strict=False):
            copy_known(target, source, device.host, device.values)


class Range(CompoundStep):
    """Names the host's time over its steps, in the timeline."""

    key = "range"
    range: str

    def rounds(self, scope: Scope) -> Iterator[None]:
        with profile_range(self.range):
            yield


def _pinned(memories: list[Memory]) -> list[Any]:
    """Copies with pageable memory block the host, so only the rest can race."""
    return [memory for memory in memories if not isinstance(memory, np.ndarray)]
