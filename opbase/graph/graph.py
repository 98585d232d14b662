"""Graph mode: capture calls once, optimise them, and replay them for the cost of one launch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import Self

from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.source import Source
from opbase.graph.capture import Capture
from opbase.graph.dependencies import is_barrier
from opbase.graph.fusion.dataflow import name_of
from opbase.graph.optimizer import Program, optimize
from opbase.graph.options import Optimizations
from opbase.graph.report import Report
from opbase.runtime import ordering
from opbase.runtime.buffer import Buffer
from opbase.runtime.device import Device, call_site, current_device
from opbase.runtime.launch import Launch, load_kernel
from opbase.runtime.stream import Stream
from opbase.runtime.streams import stream_or_default
from opbase.runtime.tensor import Tensor


class Graph:
    """`with Graph() as graph:` records the block's operators, and `graph.replay()` runs them.

    Keywords switch off the fields of `Optimizations`, as in `Graph(fuse=False)`.
    """

    def __init__(self, **switches: bool) -> None:
        self.optimizations = Optimizations.checked(switches)
        self._capture: Capture | None = None
        self._kept: set[Buffer] | None = None
        self._program: Program | None = None
        self._prepared_from: list[int] | None = None

    def __enter__(self) -> Self:
        if self._capture is not None or self._program is not None:
            raise OpbaseError("this graph has been captured already; make a new one")
        self._device, self._source = current_device(), call_site()
        with self._device.lock:
            self._capture = Capture(self._device, self._source)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        capture, self._capture = self._capture, None
        assert capture is not None
        with self._device.lock:
            capture.stop()
            if error is None:
                self._build(capture)

    def keep(self, *tensors: Tensor) -> None:
        """Names the outputs. Other results become invalid, so that they can be fused away."""
        if self._capture is None:
            raise OpbaseError("call keep inside the graph's `with` block")
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise invalid_tensor(f"keep takes tensors, not {type(tensor).__name__}")
        self._kept = (self._kept or set()) | {tensor.buffer for tensor in tensors}

    @property
    def report(self) -> Report:
        return self._built().report

    def replay(self, stream: Stream | None = None) -> None:
        """Queues the whole graph on what its inputs then hold. It overwrites its outputs."""
        program, device, source = self._built(), self._device, call_site()
        with device.lock, device.current():
            stream = stream_or_default(stream)
            device.flush()
            stream.prepare((), "replay", source)
            device.spend("launch graph", device.chip.host.launch)
            with _free_host(device):
                self._prepare(program.preparation, stream)
                program.schedule.issue(stream, lambda n, s: program.launches[n].submit(s), source)
            if program.schedule.lanes > 1:
                # Whoever waits for one output then waits for the whole replay.
                ordering.record(stream, self._writes, "replay", source)

    def _built(self) -> Program:
        if self._program is None:
            raise OpbaseError("this graph is not captured yet; its `with` block must end first")
        return self._program

    def _build(self, capture: Capture) -> None:
        device = self._device
        if not capture.launches:
            raise OpbaseError(f"the graph at {self._source} has no operators; launch some in it")
        results = capture.results(self._kept)
        program = optimize(device, capture.launches, results, self.optimizations)
        for buffer in results.held - results.outputs:
            buffer.freed_at = Source(f"the end of the graph at {self._source}, unkept", 0)
        for launch in (*program.preparation, *program.launches):
            if not is_barrier(launch) and name_of(launch) not in device.loaded_kernels:
                load_kernel(device, name_of(launch))
            for tensor in (*launch.outputs, *(() if is_barrier(launch) else launch.scratch)):
                if tensor.buffer.block is None:
                    device.memory.place(tensor.buffer, device.host)
        written = {t.buffer: t for launch in program.launches for t in launch.outputs}
        self._writes = [(buffer, tensor.region, True) for buffer, tensor in written.items()]
        self._program, self._kept = program, None

    def _prepare(self, launches: Sequence[Launch], stream: Stream) -> None:
        writes = [
            next(reversed(accesses.values())).tick
            for launch in launches
            for (_, wrote), accesses in launch.inputs[0].buffer.history.items()
            if wrote
        ]
        if writes != self._prepared_from:
            for launch in launches:
                launch.submit(stream)
            self._prepared_from = writes


@contextmanager
def _free_host(device: Device) -> Iterator[None]:
    """A graph's tasks are on the device already, so the host does not issue them one by one."""
    spend, device.spend = device.spend, lambda name, duration_us: None
    try:
        yield
    finally:
        device.spend = spend
