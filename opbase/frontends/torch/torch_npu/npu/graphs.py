"""Captured graphs: the same kernels in the same order, for the cost of one launch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opbase.frontends.torch.context import context_of, has_npu, next_seed, npu, stream_of
from opbase.frontends.torch.modules import script_line
from opbase.frontends.torch.torch_npu.npu.streams import Stream
from opbase.graph.graph import Graph
from opbase.runtime.caller import called_from
from opbase.runtime.generator import Generator


class NPUGraph:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._graph = Graph(fuse=False, merge=False, streams=False)
        self._draws: int | None = None

    def pool(self) -> tuple[int, int]:
        return graph_pool_handle()

    def capture_begin(self, *_: Any, **__: Any) -> None:
        with called_from(script_line()):
            self._graph.__enter__()
        context_of(npu()).npu_graph_draws = 0

    def capture_end(self) -> None:
        self._end(None)

    def _end(self, error: BaseException | None) -> None:
        context = context_of(npu())
        self._draws, context.npu_graph_draws = context.npu_graph_draws, None
        self._graph.__exit__(None if error is None else type(error), error, None)

    def replay(self) -> None:
        device = npu()
        outer = device.generator
        if self._draws:  # so that `torch.manual_seed` decides them
            device.generator = Generator(next_seed() or 0)
        try:
            with called_from(script_line()):
                self._graph.replay(stream_of(device))
        finally:
            device.generator = outer


def graph_pool_handle() -> tuple[int, int]:
    """Each graph plans its own memory, so the handle stands for nothing."""
    return 0, 0


@contextmanager
def graph(
    npu_graph: NPUGraph, pool: Any = None, stream: Stream | None = None, **_: Any
) -> Iterator[None]:
    npu().synchronize()
    npu_graph.capture_begin()
    try:
        yield
    except BaseException as error:
        npu_graph._end(error)
        raise
    npu_graph.capture_end()


def is_current_stream_capturing() -> bool:
    return has_npu() and npu().streams.guard is not None
