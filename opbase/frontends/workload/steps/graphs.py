"""Steps that capture operators as a graph, and replay it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from pydantic import Field

from opbase.frontends.workload.fields import Formula, Name, Reference
from opbase.frontends.workload.scope import Scope
from opbase.frontends.workload.steps.base import Step, Steps
from opbase.runtime.memory.tensor import Tensor


class GraphStep(Step):
    """Captures its steps, optimises them, and replays them for one launch each time."""

    key = "graph"
    graph: Formula = Field(None, description="If false, the steps run eagerly instead")
    name: Name | None = Field(None, description="What a later `replay` step calls it")
    replays: Formula = 1
    optimize: dict[str, Formula] = Field({}, description="Switches, such as `fuse: false`")
    steps: Steps = Field(min_length=1)

    def run(self, scope: Scope) -> None:
        count, before = scope.integer(self.replays, "replays"), scope.steps_left
        if self.graph is None or scope.flag(self.graph, self.key):
            replay = self._captured(scope)
        else:
            replay = partial(self._eagerly, scope, scope.keys)
        if self.name is not None:
            scope.graphs[self.name] = replay
        for done in range(1, count + 1):
            replay()
            scope.expect_steps((before - scope.steps_left) // done * (count - done), "replays")

    def _captured(self, scope: Scope) -> Callable[[], None]:
        from opbase.graph.graph import Graph  # with its optimiser, which most runs never need

        with scope.inside("optimize"):
            graph = Graph(**{key: scope.flag(value, key) for key, value in self.optimize.items()})
        needed = _words_outside(scope.document.data, scope.keys)
        with graph:
            scope.run(self.steps, "steps")
            graph.keep(*_tensors(scope, needed))
        lines = graph.report.lines()
        if not set(lines) <= set(scope.notes):
            scope.notes += lines
        return graph.replay

    def _eagerly(self, scope: Scope, keys: tuple[str | int, ...]) -> None:
        outer, scope.keys = scope.keys, keys
        try:
            scope.run(self.steps, "steps")
        finally:
            scope.keys = outer


class Replay(Step):
    """Replays a graph on what its inputs now hold."""

    key = "replay"
    replay: Reference

    def run(self, scope: Scope) -> None:
        scope.named(scope.graphs, "graph", self.replay, self.key)()


def _tensors(scope: Scope, names: set[str]) -> list[Tensor]:
    return [
        memory
        for name, memory in scope.memories.items()
        if isinstance(memory, Tensor) and name.partition("[")[0] in names
    ]


def _words_outside(data: Any, keys: tuple[str | int, ...]) -> set[str]:
    """A result can be needed after the graph only if the rest of the file names it."""

    def words(node: Any, path: tuple[str | int, ...]) -> Iterator[str]:
        if isinstance(node, str):
            yield from re.findall(r"\w+", node)
        elif path != keys and isinstance(node, dict | list):
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                yield from words(child, (*path, key)) if key != "op" else ()

    return {word for key in ("steps", "outputs") for word in words(data.get(key), (key,))}
