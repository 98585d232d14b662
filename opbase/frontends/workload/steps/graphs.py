"""Steps that capture operators as a graph, and replay it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from pydantic import Field

from opbase.frontends.workload.fields import Formula, Name, Reference
from opbase.frontends.workload.scope import Scope
from opbase.frontends.workload.steps.base import Step, Steps
from opbase.graph.options import Optimizations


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
        keys = scope.keys
        run: Callable[[], None] = partial(scope.run, self.steps, "steps")
        if self.graph is None or scope.flag(self.graph, self.key):
            # It comes with the optimiser, which most runs never need.
            from opbase.frontends.workload.named_graph import NamedGraph

            with scope.inside("optimize"):
                options = {key: scope.flag(value, key) for key, value in self.optimize.items()}
                Optimizations.checked(options)
            run = NamedGraph(scope, run, options, replays_at_once=count > 0).replay

        def replay() -> None:
            with _at(scope, keys):
                run()

        if self.name is not None:
            scope.graphs[self.name] = replay
        for done in range(1, count + 1):
            run()
            scope.expect_steps((before - scope.steps_left) // done * (count - done), "replays")


class Replay(Step):
    """Replays a graph on what its inputs now hold."""

    key = "replay"
    replay: Reference

    def run(self, scope: Scope) -> None:
        scope.named(scope.graphs, "graph", self.replay, self.key)()


@contextmanager
def _at(scope: Scope, keys: tuple[str | int, ...]) -> Iterator[None]:
    outer, scope.keys = scope.keys, keys
    try:
        yield
    finally:
        scope.keys = outer
