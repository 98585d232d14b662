"""Follows known values through launches, and finds the data that steers each one's work."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Iterable, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from opbase.core.dtypes import Array
from opbase.core.region import Region
from opbase.core.source import Source
from opbase.runtime.launch.compiler import Compiled, SteeringData, steering_data
from opbase.runtime.launch.execution import execute
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.contents import Contents
from opbase.runtime.memory.known import (
    WHAT_IS_KNOWN,
    Known,
    Lazy,
    UnknownValue,
    after_write,
    is_small,
)
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.operators.instances import is_trusted
from opbase.runtime.operators.operator import Operator
from opbase.tile.passes.steering import SteeringLoad


class Steering(NamedTuple):
    """The known contents of the operands that steer one launch."""

    known: tuple[tuple[int, Lazy[Contents], Region], ...] = ()

    @property
    def operands(self) -> set[int]:
        return {number for number, _, _ in self.known}

    def data(self) -> SteeringData:
        if not self.known:
            return ()
        return steering_data((n, lazy.get().flat(*region)) for n, lazy, region in self.known)


UNSTEERED = Steering()


class Forecast:
    """What will be known after some launches. Their buffers learn it only from `commit`."""

    __slots__ = ("_states",)

    def __init__(self) -> None:
        self._states: dict[Buffer, Known | None] = {}

    def through(self, launches: Iterable[Any]) -> list[Steering]:
        return [self.advance(launch) for launch in launches]

    def advance(self, launch: Any) -> Steering:
        """Takes one more launch. The results of one with no kernel, a collective, are unknown."""
        compiled: Compiled | None = getattr(launch, "compiled", None)
        tensors, steering = (*launch.inputs, *launch.outputs), UNSTEERED
        if compiled is not None and compiled.steering:
            found = [(n, self._known(tensors[n]), tensors[n].region) for n in compiled.steering]
            steering = Steering(tuple((n, k.contents, region) for n, k, region in found if k))
        results = self._results(compiled, tensors, launch.source) if compiled else None
        for number, tensor in enumerate(launch.outputs):
            buffer = tensor.buffer
            if (old := self._states.get(buffer, buffer.known)) or results:
                values = Lazy[Array](itemgetter(number), [results]) if results else None
                self._states[buffer] = after_write(old, buffer.size, tensor.region, values)
        return steering

    def commit(self) -> None:
        for buffer, known in self._states.items():
            buffer.known = known

    def _known(self, tensor: Tensor) -> Known | None:
        known = self._states.get(tensor.buffer, tensor.buffer.known)
        return known if known and known.covers(tensor.region) else None

    def _results(
        self, compiled: Compiled, tensors: Sequence[Tensor], source: Source
    ) -> Lazy[list[Array]] | None:
        for number in compiled.needed:
            if tensors[number].size and not self._known(tensors[number]):
                return None
        if not all(is_small(tensor.buffer.size, tensor.region) for tensor in tensors):
            return None
        states = [self._known(tensor) for tensor in tensors]
        if not is_trusted(compiled.operator):
            # A user's kernel may leave part of an output as it was.
            outputs = [*zip(tensors, states, strict=True)][len(compiled.inputs) :]
            if any(t.buffer.history.last_writes and not known for t, known in outputs):
                return None
        operands = [
            (tensor.buffer.size, tensor.region, known is not None)
            for tensor, known in zip(tensors, states, strict=True)
        ]
        evaluate = partial(_evaluate, compiled, operands, source)
        return Lazy(evaluate, [known.contents for known in states if known])


def steering_of(launches: Sequence[Any]) -> list[Steering]:
    """What will be known of the data that steers each launch, if they are the next to run."""
    if any(getattr(launch, "compiled", None) and launch.compiled.steering for launch in launches):
        return Forecast().through(launches)
    return [UNSTEERED] * len(launches)


def _evaluate(
    compiled: Compiled, operands: list[tuple[int, Region, bool]], source: Source, *known: Contents
) -> list[Array]:
    before = iter(known)
    bound = [
        (next(before).copy() if is_known else Contents(size), region)
        for size, region, is_known in operands
    ]
    execute(compiled, bound, source, None)
    return [contents.read(*region) for contents, region in bound[len(compiled.inputs) :]]


def assumptions(
    compiled: Compiled, known: set[int], source: Source, may_guess: bool = False
) -> tuple[str, ...]:
    """What stands in for the steering data that is not `known`. Raises if nothing does."""
    found: dict[str, None] = {}
    for load in compiled.steering_loads:
        if missing := load.operands - known:
            what = f"{compiled.operator.name} at {source}: its work depends on "
            what += " and ".join(f"'{_name(compiled, number)}'" for number in sorted(missing))
            if not (load.has_assumption or may_guess):
                remedy = f"give the load or loop at {load.source} an assume= to time it with, or "
                if compiled.operator.is_translated:
                    remedy = f"it is loaded at {load.source}, so "
                raise UnknownValue(
                    f"{what}, which is not known; {remedy}run with values. {WHAT_IS_KNOWN}"
                )
            assumed = _assumed(compiled.operator, load)
            found[f"{what}, which is not known, so it is timed with {assumed}"] = None
    return tuple(found)


def _name(compiled: Compiled, operand: int) -> str:
    names = compiled.operator.operand_names(len(compiled.inputs), len(compiled.outputs))
    return names[operand] if operand < len(names) else "scratch"


def _assumed(operator: Operator, load: SteeringLoad) -> str:
    """By convention, an operator takes what its loads assume as an attribute `assumed_...`."""
    if operator.is_translated:
        return f"zero for the value at {Path(load.source.file).name}:{load.source.line}"
    for key in inspect.signature(operator.init).parameters:
        if key.startswith("assumed_"):
            value = operator.attrs.get(key)
            return f"the default of {key}" if value is None else f"{key}={reprlib.repr(value)}"
    return f"the assume= at {Path(load.source.file).name}:{load.source.line}"
