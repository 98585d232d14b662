"""A graph over a workload's names. Each replay does what its steps would do if they ran eagerly.

A graph works on fixed tensors, but a name may pass to another tensor between two replays. The new
one is then copied into an input of the graph's own, as frameworks do. Where no copy will do, such
as for another shape or another value of a param, the steps are captured again.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from opbase.core.documents import Keys, value_at
from opbase.frontends.workload.scope import Memory, Scope
from opbase.graph.graph import Graph
from opbase.runtime.calls.memory import create_tensor
from opbase.runtime.calls.operators import call_operator
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.operators.registry import make_operator


class _Input(NamedTuple):
    memory: Memory | None  # None if the name was free
    is_result: bool  # so `out` gives the name to a new tensor, and does not write into this one
    shape: tuple[int, ...] | None


class _Capture(NamedTuple):
    graph: Graph
    params: str
    inputs: dict[str, _Input]  # each name as the steps first found it
    staged: dict[str, Tensor]  # the graph's own copies of inputs
    bindings: dict[str, Memory]  # the names that the steps give
    results: set[str]
    own: set[Buffer]  # what each replay overwrites, where eager steps would make new tensors


class NamedGraph:
    def __init__(
        self, scope: Scope, run: Callable[[], None], options: dict[str, bool], replays_at_once: bool
    ) -> None:
        self._scope, self._run, self._options = scope, run, options
        data = scope.document.data
        self._words = _free_words(value_at(data, (*scope.keys, "steps")))
        self._words_outside = {
            word
            for key in ("steps", "outputs")
            for word in _words(data.get(key), (key,), scope.keys)
        }
        self._changing: set[str] = set()  # inputs whose names pass from tensor to tensor
        self._capture, self._is_fresh = self._captured(), replays_at_once

    def replay(self) -> None:
        scope = self._scope
        if not self._is_fresh and not self._fits():
            self._capture = self._captured()
        capture, self._is_fresh = self._capture, False
        for name, staged in capture.staged.items():
            call_operator(make_operator("copy", {}), [scope.tensor(name, "steps")], [staged])
        capture.graph.replay()
        scope.memories.update(capture.bindings)
        scope.results.difference_update(capture.bindings)
        scope.results.update(capture.results)

    def _fits(self) -> bool:
        """Whether the capture still stands for the steps. It notes the inputs that changed."""
        scope, capture = self._scope, self._capture
        fits = capture.params == self._params() and not any(b.freed_at for b in capture.own)
        for name, (memory, is_result, shape) in capture.inputs.items():
            now = scope.memories.get(name)
            fits &= memory is None or (name in scope.results) == is_result
            if name in capture.staged:
                fits &= _can_copy(now, capture.staged[name])
                fits &= _buffer(now) in capture.own or not capture.graph.writes(_buffer(now))
            elif memory is None:
                # The steps only give this name. They would write into a tensor that is no result.
                fits &= now is None or name in scope.results or now is capture.bindings.get(name)
            elif now is not memory:
                fits = False
                if _can_copy(now, memory) and not capture.graph.writes(_buffer(memory)):
                    self._changing.add(name)
            else:
                # What a host array holds is uploaded during the capture.
                fits &= not isinstance(now, np.ndarray) and _shape(now) == shape
        others = (memory for name, memory in scope.memories.items() if name not in capture.bindings)
        return fits and capture.own.isdisjoint(map(_buffer, others))

    def _captured(self) -> _Capture:
        scope, graph = self._scope, Graph(**self._options)
        memories, results = dict(scope.memories), set(scope.results)
        staged = {
            name: create_tensor(tensor.shape, tensor.dtype, tensor.format)
            for name in sorted(self._changing)
            if type(tensor := memories.get(name)) is Tensor
        }
        scope.memories.update(staged)
        at_start, shapes = dict(scope.memories), {n: _shape(m) for n, m in memories.items()}
        outer, scope.lookups = scope.lookups, (lookups := dict[str, Memory | None]())
        try:
            with graph:
                self._run()
                bindings = {n: m for n, m in scope.memories.items() if m is not at_start.get(n)}
                read = {n for n, memory in lookups.items() if memory is at_start.get(n, lookups)}
                kept = {n: m for n, m in bindings.items() if n in read or self._is_named(n)}
                graph.keep(*[memory for memory in kept.values() if isinstance(memory, Tensor)])
            made = scope.results & bindings.keys()
        finally:
            scope.memories, scope.results, scope.lookups = memories, results, outer
        if not set(lines := graph.report.lines()) <= set(scope.notes):
            scope.notes += lines
        # A copy will not do for a tensor that the steps write into, or take a lasting view of.
        viewed = {*map(_buffer, kept.values())}
        if shared := {
            name
            for name, copy in staged.items()
            if copy.buffer in viewed
            or any(map(graph.writes, (copy.buffer, _buffer(memories[name]))))
        }:
            self._changing -= shared
            return self._captured()
        inputs = {name: _Input(None, False, None) for name in bindings}
        inputs |= {name: _Input(memories[name], name in results, shapes[name]) for name in read}
        own = {_buffer(m) for m in kept.values()} - {_buffer(m) for m in memories.values()}
        staged = {name: tensor for name, tensor in staged.items() if name in read}
        return _Capture(
            graph, self._params(), inputs, staged, kept, made & kept.keys(), own - {None}
        )

    def _is_named(self, name: str) -> bool:
        """A result can be needed after the graph only if the rest of the file names it."""
        return self._words_outside.issuperset(_words(name.partition("[")[0], (), None))

    def _params(self) -> str:
        return repr([item for item in self._scope.params.items() if item[0] in self._words])


def _can_copy(source: Memory | None, target: Memory) -> bool:
    if type(source) is not Tensor or type(target) is not Tensor:
        return False
    return source.desc == target.desc and source.buffer.placement != "pinned"


def _buffer(memory: Memory | None) -> Any:
    return (
        memory.buffer if isinstance(memory, Tensor) else memory if type(memory) is Buffer else None
    )


def _shape(memory: Memory | None) -> tuple[int, ...] | None:
    return memory.shape if isinstance(memory, Tensor) else None


def _free_words(node: Any) -> set[str]:
    """Without the indices of loops inside it, on which no outer loop has any effect."""
    if isinstance(node, list):
        return {word for child in node for word in _free_words(child)}
    if not (isinstance(node, dict) and "steps" in node):
        return set(_words(node, (), None))
    index = {node.get("index") or "i"} if "repeat" in node else set()
    return {*_words(node | {"steps": None}, (), None)} | (_free_words(node["steps"]) - index)


def _words(node: Any, path: Keys, skipped: Keys | None) -> Iterator[str]:
    if isinstance(node, str):
        yield from re.findall(r"\w+", node)
    elif path != skipped and isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            if key != "op" or skipped is None:
                yield from _words(child, (*path, key), skipped)
