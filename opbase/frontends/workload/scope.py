"""What the steps of one run share: params, named things, and the place in the file."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import numpy as np

from opbase.core.documents import Document, PlacedError
from opbase.core.errors import OpbaseError, Status, unknown
from opbase.core.forms import quoted
from opbase.core.source import Source
from opbase.frontends.workload import expressions
from opbase.frontends.workload.evaluator import Evaluator
from opbase.frontends.workload.params import dependents
from opbase.runtime.caller import called_from
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.tensor import Tensor, as_tensor
from opbase.runtime.stream import Event, Stream

T = TypeVar("T")
Memory = Tensor | Buffer | np.ndarray[Any, Any]
MAX_STEPS = 2_000_000
MAX_FAMILY = 100_000


class Runnable(Protocol):
    @property
    def when(self) -> Any: ...
    def run(self, scope: Scope) -> None: ...


class Scope(Evaluator):
    def __init__(
        self,
        document: Document,
        params: dict[str, Any],
        formulas: dict[str, Any],
        outputs: Sequence[str],
    ) -> None:
        super().__init__(document, dict(params))
        self._formulas = formulas  # of the params that no loop has taken over
        self._dependents: dict[tuple[str, ...], list[str]] = {}
        self.outputs = outputs  # the names that are read when the run ends
        self.memories: dict[str, Memory] = {}
        self.results: set[str] = set()  # the memories that an operator made
        self.streams: dict[str, Stream] = {}
        self.events: dict[str, Event] = {}
        self.graphs: dict[str, Callable[[], None]] = {}  # how to replay each
        # While a graph is captured: what each name stood for when it was first looked up.
        self.lookups: dict[str, Memory | None] | None = None
        self.notes: list[str] = []
        self.figures: dict[str, float] = {}  # of a `serve` step
        self.models: dict[object, Any] = {}  # those whose weights are on the device
        self.host_bytes = 0  # of all host and pinned tensors so far
        self.steps_left = MAX_STEPS
        self._sources: dict[tuple[str | int, ...], Source] = {}

    def run(self, steps: Sequence[Runnable], *keys: str | int) -> None:
        """Runs the list of steps that lies at `keys` inside the current step."""
        for number, step in enumerate(steps):
            with self.inside(*keys, number):
                if self.admits(step):
                    step.run(self)

    def admits(self, step: Runnable) -> bool:
        self.steps_left -= 1
        return step.when is True or self.flag(step.when, "when")

    def expect_steps(self, count: int, key: str) -> None:
        if count > self.steps_left:
            raise self.error(
                key, f"{count:,} more steps would pass the limit of {MAX_STEPS:,} in a run"
            )

    @contextmanager
    def inside(self, *keys: str | int) -> Iterator[None]:
        """Blames the calls of the block, and its errors, on a part of the current place."""
        outer = self.keys
        self.keys = here = (*outer, *keys)
        if (source := self._sources.get(here)) is None:
            source = self._sources[here] = self.document.locate(here)
        try:
            with called_from(source):
                yield
        except PlacedError:
            raise
        except OpbaseError as error:
            raise _placed(error, source) from None
        finally:
            self.keys = outer

    @contextmanager
    def given(self, **params: Any) -> Iterator[None]:
        """More params for the block, such as the index of a loop."""
        outer, formulas, known = self.params, self._formulas, self._dependents
        self._formulas = {name: text for name, text in formulas.items() if name not in params}
        self.params, self._dependents = dict(outer), {}
        try:
            self.update(**params)
            yield
        finally:
            self.params, self._formulas, self._dependents = outer, formulas, known

    def update(self, **params: Any) -> None:
        """Sets params, and works out again those that are written in terms of them."""
        self.params.update(params)
        if (names := tuple(params)) not in self._dependents:
            self._dependents[names] = dependents(self._formulas, names)
        for name in self._dependents[names]:
            self.params[name] = self.value(self._formulas[name], name)

    def name(self, reference: str, key: str) -> str:
        """The reference with its indices worked out: `lane[i % 2]` may give `lane[1]`."""
        name, subscripts = self._split(reference, key)
        return name + "".join(map(_spelled, subscripts))

    def family(self, name: str, count: Any, key: str) -> list[str]:
        size = self.integer(count, key, least=1)
        if size > MAX_FAMILY:
            raise self.error(key, f"{size:,} is over the limit of {MAX_FAMILY:,} in a family")
        return [f"{name}[{number}]" for number in range(size)]

    def bind(self, reference: str, key: str, memory: Memory) -> None:
        name = self.name(reference, key)
        self.memories[name] = memory
        self.results.discard(name)

    def find(self, reference: str, key: str) -> Memory | None:
        """The tensor, buffer or host array of that name. Indices beyond its name take a view."""
        name, subscripts = (
            (reference, []) if reference in self.memories else self._split(reference, key)
        )
        while name not in self.memories and subscripts:
            name += _spelled(subscripts.pop(0))
        memory = self.memories.get(name)
        if self.lookups is not None:
            self.lookups.setdefault(name, memory)
        for subscript in subscripts if memory is not None else ():
            memory = self._blamed(key, _part, memory, subscript)
        return memory

    def memory(self, reference: str, key: str) -> Memory:
        memory = self.find(reference, key)
        if memory is None:
            raise self.error(key, unknown("tensor", self.name(reference, key), self.memories))
        return memory

    def tensor(self, reference: str, key: str) -> Tensor:
        memory = self.memory(reference, key)
        if isinstance(memory, Buffer):
            raise self.error(key, f"'{reference}' is raw bytes; make it with `create_tensor`")
        if not isinstance(memory, Tensor):
            raise self.error(key, f"'{reference}' is on the host; `memcpy` it to a device tensor")
        return memory

    def stream(self, reference: str | None, key: str = "stream") -> Stream | None:
        return None if reference is None else self.named(self.streams, "stream", reference, key)

    def named(self, things: dict[str, T], kind: str, reference: str, key: str) -> T:
        if reference in self.params and reference not in things:
            reference = str(self.params[reference])
        name = self.name(reference, key)
        if name not in things:
            raise self.error(key, unknown(kind, name, things))
        return things[name]

    def _split(self, reference: str, key: str) -> tuple[str, list[tuple[int | slice, ...]]]:
        name, bracket, indices = reference.partition("[")
        if not bracket:
            return name, []
        node, subscripts = self._blamed(key, expressions.parse, f"_[{indices}"), []
        while isinstance(node, ast.Subscript):
            parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            subscripts.append(tuple(self._blamed(key, self._index, p, reference) for p in parts))
            node = node.value
        if not (name and isinstance(node, ast.Name)):
            raise self.error(key, f"expected a name, like x or x[i], not {quoted(reference)}")
        return name.rstrip(), subscripts[::-1]

    def _index(self, node: ast.expr, text: str) -> int | slice:
        if isinstance(node, ast.Slice):
            bounds = (node.lower, node.upper, node.step)
            return slice(*[bound and self._index(bound, text) for bound in bounds])
        return expressions.whole(expressions.evaluate_tree(node, self.params, text))


def _placed(error: OpbaseError, source: Source) -> PlacedError:
    """Launches are deferred, so an error may surface steps after the line that it names."""
    named = re.search(rf"{re.escape(source.file)}:\d+", str(error))
    place = named[0] if named and error.status is Status.OUT_OF_MEMORY else source
    message = str(error).removeprefix(f"{place}: ").replace(f" wanted at {place},", " wanted,")
    return PlacedError(f"{place}: {message}", error.status)


def size_of(memory: Memory) -> int:
    return memory.size if isinstance(memory, Buffer) else memory.nbytes


def _spelled(subscript: tuple[int | slice, ...]) -> str:
    return f"[{', '.join(map(str, subscript))}]"


def _part(memory: Any, subscript: tuple[int | slice, ...]) -> Any:
    memory = as_tensor(memory) if isinstance(memory, Buffer) else memory
    for index, size in zip(subscript, memory.shape, strict=False):
        for bound in (index.start, index.stop) if isinstance(index, slice) else ():
            if bound is not None and abs(bound) > size:
                raise OpbaseError(f"the bound {bound} lies outside an axis of size {size}")
    try:
        return memory[(*subscript, ...)]
    except (IndexError, ValueError) as error:
        raise OpbaseError(str(error)) from None
