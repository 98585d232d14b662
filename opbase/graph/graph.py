"""Graph mode: capture calls once, optimise them, and replay them for the cost of one launch."""

from __future__ import annotations

import gc
import sys
from contextlib import ExitStack
from types import TracebackType
from typing import Self

from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.garbage import collection_paused
from opbase.core.source import Source
from opbase.graph.capture.carried import Variables
from opbase.graph.capture.optimizer import OptimizedGraph, optimize
from opbase.graph.capture.player import Player
from opbase.graph.capture.recorder import Recorder
from opbase.graph.options import Optimizations
from opbase.graph.report import Report
from opbase.runtime.caller import call_site
from opbase.runtime.calls.streams import stream_or_default
from opbase.runtime.device import current_device
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.stream import Stream


class Graph:
    """`with Graph() as graph:` records the block's operators, and `graph.replay()` runs them.

    Keywords switch off the fields of `Optimizations`, as in `Graph(fuse=False)`.
    """

    def __init__(self, **switches: bool) -> None:
        self.optimizations = Optimizations.checked(switches)
        self._capture: Recorder | None = None
        self._kept: set[Buffer] | None = None
        self._player: Player | None = None
        self._variables: Variables | None = None
        self._pause = ExitStack()

    def __enter__(self) -> Self:
        if self._capture is not None or self._player is not None:
            raise OpbaseError("this graph has been captured already; make a new one")
        self._device, self._source = current_device(), call_site()
        with self._device.lock:
            self._capture = Recorder(self._device, self._source)
        self._variables = Variables(sys._getframe(1))
        # All that the block makes stays in the youngest generation, which is quick to collect.
        gc.collect(0)
        self._pause.enter_context(collection_paused())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        capture, self._capture = self._capture, None
        assert capture is not None
        with self._pause, self._device.lock:
            capture.stop()
            variables, self._variables = self._variables, None
            if error is None and variables is not None:
                self._build(capture, variables)

    def keep(self, *tensors: Tensor) -> None:
        """Names the outputs. Other results become invalid, so that they can be fused away."""
        if self._capture is None:
            raise OpbaseError("call keep inside the graph's `with` block")
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise invalid_tensor(f"keep takes tensors, not {type(tensor).__name__}")
        self._kept = (self._kept or set()) | {tensor.buffer for tensor in tensors}

    @property
    def program(self) -> OptimizedGraph:
        return self._built().program

    @property
    def report(self) -> Report:
        return self.program.report

    def preload(self) -> None:
        """Stacks weights now and in no time, as loading a model would, not in the first replay."""
        with self._device.lock:
            self._built().preload()

    def replay(self, stream: Stream | None = None) -> None:
        """Queues the whole graph on what its inputs then hold. It overwrites its outputs."""
        player = self._built()
        with self._device.lock, self._device.current():
            self._shapes.check(self._source, call_site())
            player.play(stream_or_default(stream), call_site())
            self._shapes.advance()

    def writes(self, buffer: Buffer) -> bool:
        return self._built().writes(buffer)

    def _built(self) -> Player:
        if self._player is None:
            raise OpbaseError("this graph is not captured yet; its `with` block must end first")
        return self._player

    def _build(self, capture: Recorder, variables: Variables) -> None:
        if not capture.launches:
            raise OpbaseError(f"the graph at {self._source} has no operators; launch some in it")
        capture.check()
        capture.carry(variables.rebound())
        results, self._shapes = capture.results(self._kept), capture.shapes
        program = optimize(self._device, capture.launches, results, self.optimizations)
        for buffer in results.held - results.outputs:
            buffer.freed_at = Source(f"the end of the graph at {self._source} (see keep)", 0)
        self._player, self._kept = Player(self._device, program), None
