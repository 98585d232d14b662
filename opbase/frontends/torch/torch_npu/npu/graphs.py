"""Captured graphs: the same kernels in the same order, for the cost of one launch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opbase.core.errors import OpbaseError
from opbase.frontends.torch.context import context_of, has_npu, npu, stream_of
from opbase.frontends.torch.modules import script_line
from opbase.frontends.torch.torch_npu.npu.streams import Stream
from opbase.graph.graph import Graph
from opbase.runtime.caller import called_from


class NPUGraph:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._graph = Graph(fuse=False, merge=False, streams=False)

    def capture_begin(self, *_: Any, **__: Any) -> None:
        self._impure_calls = context_of(npu()).impure_calls
        with called_from(script_line()):
            self._graph.__enter__()

    def capture_end(self) -> None:
        self._graph.__exit__(None, None, None)
        if context_of(npu()).impure_calls != self._impure_calls:
            raise OpbaseError(
                f"the graph that ends at {script_line()} draws random numbers or copies from the "
                "host, which opbase cannot replay; move those calls out of it"
            )

    def replay(self) -> None:
        with called_from(script_line()):
            self._graph.replay(stream_of(npu()))


@contextmanager
def graph(
    npu_graph: NPUGraph, pool: Any = None, stream: Stream | None = None, **_: Any
) -> Iterator[None]:
    npu().synchronize()
    npu_graph.capture_begin()
    try:
        yield
    except BaseException as error:
        npu_graph._graph.__exit__(type(error), error, None)
        raise
    npu_graph.capture_end()


def is_current_stream_capturing() -> bool:
    return has_npu() and npu().streams.guard is not None
