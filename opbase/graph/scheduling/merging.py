"""Merges small independent launches of one operator, which then pay for one launch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.layout import Layout
from opbase.graph.scheduling.dependencies import Dependencies, is_barrier
from opbase.graph.scheduling.estimates import estimate_of
from opbase.runtime.launch.compiler import Compiled, compile_kernel
from opbase.runtime.launch.launch import Launch
from opbase.runtime.operators.operator import Operator

Groups = list[list[int]]
_MOST_PARTS = 8
# A launch moves up past at most this many others, with results of at most this size, so merging
# keeps no more than 64 MiB alive ahead of its turn.
_REACH, _MOST_RESULT_BYTES = 64, 1 << 20
# Each new mix of shapes is a new kernel to compile, so longer queues merge equal shapes only.
_MOST_LAUNCHES_FOR_MIXED_SHAPES = 64


class Merged(Operator):
    """The kernels of its parts, which have one operator, one after another in one launch."""

    def __init__(self, parts: Sequence[Compiled]) -> None:
        super().__init__()
        self.parts, self.name = parts, f"merged_{parts[0].operator.name}"
        self.fused_operators = [part.operator for part in parts]
        self.ulps = parts[0].operator.ulps  # type: ignore[misc]

    @property
    def binary(self) -> str:
        return self.parts[0].operator.binary

    def infer(self, *inputs: Layout) -> list[Layout]:
        return [layout for part in self.parts for layout in part.outputs]

    def compute(self, *operands: tk.View) -> None:
        outputs = iter(operands[sum(len(part.inputs) for part in self.parts) :])
        for part, inputs in self._with_inputs(operands):
            part.operator.trace_into(*inputs, *[next(outputs) for _ in part.outputs], **part.tiling)

    def explained(self, message: str) -> str:
        return self.parts[0].operator.explained(message)

    @property
    def checks_values(self) -> bool:
        return self.parts[0].operator.checks_values

    def check_values(self, *inputs: Array) -> None:
        for part, own in self._with_inputs(inputs):
            part.operator.check_values(*own)

    def ulps_in(self, dtype: DType) -> float:
        return self.parts[0].operator.ulps_in(dtype)

    def rows_in_use(self, output: int, *inputs: Array) -> int | None:
        for part, own in self._with_inputs(inputs):
            if output < len(part.outputs):
                return part.operator.rows_in_use(output, *own)
            output -= len(part.outputs)
        return None

    def reference(self, *inputs: Array) -> Any:
        results: list[Array] = []
        for part, own in self._with_inputs(inputs):
            if part.is_outdated:
                return NotImplemented
            result = part.operator.reference_for(part.inputs)(*own)
            if result is NotImplemented:
                return result
            results += result if isinstance(result, tuple | list) else [result]
        return results

    def reduction_length(self, *inputs: Array) -> int:
        return max(part.operator.reduction_length(*own) for part, own in self._with_inputs(inputs))

    def absolute_error(self, *inputs: Array) -> list[Any]:
        errors: list[Any] = []
        for part, own in self._with_inputs(inputs):
            error = part.operator.absolute_error(*own)
            errors += error if isinstance(error, list) else [error] * len(part.outputs)
        return errors

    def _with_inputs(self, operands: Sequence[Any]) -> Iterator[tuple[Compiled, list[Any]]]:
        remaining = iter(operands)
        return ((part, [next(remaining) for _ in part.inputs]) for part in self.parts)


def merge_groups(launches: Sequence[Launch], after: Dependencies) -> Groups:
    """Launches that can go as one, in an order that they can go in. Most groups have one member."""
    mixes_shapes = len(launches) <= _MOST_LAUNCHES_FOR_MIXED_SHAPES
    groups: Groups = []
    group_of: list[int] = []
    latest: dict[object, int] = {}
    kinds: dict[Compiled, object] = {}  # None for one that does not merge
    for number, launch in enumerate(launches):
        group, kind = len(groups), None
        if not is_barrier(launch):
            if launch.compiled not in kinds:
                kinds[launch.compiled] = _kind(launch.compiled, mixes_shapes)
            kind = kinds[launch.compiled]
        if kind is not None:
            other = latest.get(kind, -1)
            is_open = other >= 0 and len(groups[other]) < _MOST_PARTS
            is_near = is_open and number - groups[other][0] <= _REACH
            if is_near and not (after[number] and any(group_of[n] >= other for n in after[number])):
                group = other
            latest[kind] = group
        if group == len(groups):
            groups.append([])
        groups[group].append(number)
        group_of.append(group)
    return groups


def _kind(compiled: Compiled, mixes_shapes: bool) -> object:
    """Equal for kernels that may merge with each other."""
    if not _is_mergeable(compiled) or compiled.is_outdated:
        return None
    return (compiled.operator, compiled.timed.program.kind) if mixes_shapes else compiled


def merged(launches: Sequence[Launch], groups: Groups) -> list[Launch]:
    return [
        launches[group[0]] if len(group) == 1 else _as_one([launches[n] for n in group])
        for group in groups
    ]


def _as_one(parts: Sequence[Launch]) -> Launch:
    return Launch(
        _compile(tuple([part.compiled for part in parts])),
        [tensor for part in parts for tensor in part.inputs],
        [tensor for part in parts for tensor in part.outputs],
        parts[0].source,
    )


@lru_cache(maxsize=2048)
def _compile(parts: tuple[Compiled, ...]) -> Compiled:
    inputs = tuple(layout for part in parts for layout in part.inputs)
    outputs = tuple(layout for part in parts for layout in part.outputs)
    timed = parts[0].timed
    return compile_kernel(Merged(parts), timed.chip, inputs, outputs, (), timed.exact)


@lru_cache(maxsize=2048)
def _is_mergeable(compiled: Compiled) -> bool:
    """Launching is much of its cost, and its kernel is one grid that asks for nothing special."""
    operator, kernel, chip = compiled.operator, compiled.kernel, compiled.timed.chip
    statements = [statement for stage in kernel.stages for statement in stage.body]
    return (
        len(statements) == 1
        and getattr(statements[0], "is_grid", False)
        and not (compiled.given_tiling or operator.needs_seed)
        and not (operator.updates(len(compiled.inputs)) or kernel.waits_at_atomics)
        and type(operator).unspecified is Operator.unspecified
        and not (compiled.scratch or compiled.steering or kernel.bypass or kernel.manual_sync)
        and sum(layout.nbytes for layout in compiled.outputs) <= _MOST_RESULT_BYTES
        and estimate_of(compiled).duration_us <= 2 * chip.host.launch
    )
