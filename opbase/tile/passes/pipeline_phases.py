"""Decides how many iterations each statement of a pipelined loop runs behind.

The body falls into phases, which alternate between the cube core and its vector cores. A core
works on its second phase for an earlier iteration while the other core gets the next one ready:

    cube     scores(j)    weights @ values (j - 1)
    vector   softmax(j)   accumulate(j - 1)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from math import inf
from typing import Any

from opbase.tile.ir.expr import Expr, Int
from opbase.tile.ir.memory import Ref, Storage
from opbase.tile.ir.nodes import (
    Assign,
    Copy,
    Guard,
    Instruction,
    Loop,
    NextSlot,
    Read,
    ScalarLoad,
    Statement,
    When,
    walk,
)
from opbase.tile.ir.terms import sources_in

# From one unit to a later one, with the hand-overs between the cores: 0 or 1.
Edge = tuple[int, int, int]


@dataclass(eq=False)
class Unit:
    """A statement of the loop's body, which moves as a whole, and the conditions around it."""

    statement: Statement
    conditions: tuple[Int, ...]
    # Each buffer, tensor or scalar that it uses, with the sides that do: true for the vector cores.
    reads: dict[Hashable, set[bool]] = field(default_factory=lambda: defaultdict(set))
    writes: dict[Hashable, set[bool]] = field(default_factory=lambda: defaultdict(set))

    def __post_init__(self) -> None:
        numbers = [*self.conditions]
        for each in walk([self.statement]):
            side = isinstance(each, Instruction) and _is_on_vector_side(each)
            numbers += _numbers(each)
            for used in _read_by(each):
                self.reads[used].add(side)
            for made in _written_by(each):
                self.writes[made].add(side)
        self.reads |= {scalar.payload: set() for scalar in sources_in(numbers)}


def units_of(body: Sequence[Statement], conditions: tuple[Int, ...] = ()) -> Iterator[Unit]:
    for statement in body:
        if isinstance(statement, When):
            yield from units_of(statement.body, (*conditions, statement.condition))
        else:
            yield Unit(statement, conditions)


def phases_of(units: Sequence[Unit], loop: Loop, used_outside: set[Storage]) -> list[int]:
    """For each unit, the hand-overs that come before it in an iteration."""
    edges = [*_dependences(units, loop, used_outside)]
    reach = _reach(len(units), edges)
    # What one iteration needs from the last cannot run ahead, so a cycle stays in one phase.
    edges = [(a, b, 0 if a in reach[b] else handovers) for a, b, handovers in edges]
    earliest = [0] * len(units)
    while late := [(b, earliest[a] + n) for a, b, n in edges if earliest[b] < earliest[a] + n]:
        for b, phase in late:
            earliest[b] = max(earliest[b], phase)
    # Loads for a later phase wait for it, or they would hold their buffers all the while.
    phases: list[Any] = [
        phase or (inf if any(earliest[b] for b in reach[a]) else 0)
        for a, phase in enumerate(earliest)
    ]
    while early := [(a, phases[b] - n) for a, b, n in edges if phases[a] > phases[b] - n]:
        for a, phase in early:
            phases[a] = min(phases[a], phase)
    return phases


def _dependences(units: Sequence[Unit], loop: Loop, used_outside: set[Storage]) -> Iterator[Edge]:
    aged = {ref.storage for each in walk(loop.body) for ref in _refs(each) if ref.age}
    rotated = {each.storage for each in walk(loop.body) if isinstance(each, NextSlot)}
    for thing in {made for unit in units for made in unit.writes}:
        users = [n for n, unit in enumerate(units) if thing in unit.reads or thing in unit.writes]
        if isinstance(thing, Storage) and thing in loop.buffers and thing not in aged | rotated:
            for a, b in combinations(users, 2):
                written, read = (
                    each.get(thing, set()) for each in (units[a].writes, units[b].reads)
                )
                if written or thing in units[b].writes:
                    yield a, b, int(any(one != other for one in written for other in read))
            continue
        groups = [users]
        if isinstance(thing, Storage) and thing not in aged | used_outside:
            groups = _turns(thing, units, users)
        for a, b in (pair for group in groups for pair in pairwise(group)):
            yield from ((a, b, 0), (b, a, 0))


def _turns(buffer: Storage, units: Sequence[Unit], users: list[int]) -> list[list[int]]:
    """The users of a buffer in groups that each start on a slot of their own, if they all do."""
    groups: list[list[int]] = []
    for user in users:
        unit, first = units[user], units[groups[-1][0]] if groups else None
        if _starts_afresh([unit.statement], buffer):
            groups.append([user])
        elif first and isinstance(first.statement, NextSlot) and _is_under(unit, first):
            groups[-1].append(user)
        else:
            return [users]
    return groups


def _starts_afresh(body: Sequence[Statement], buffer: Storage) -> bool:
    for statement in body:
        if isinstance(statement, NextSlot) and statement.storage is buffer:
            break
        if isinstance(statement, When | Loop) and not _starts_afresh(statement.body, buffer):
            return False
        if any(ref.storage is buffer for ref in _refs(statement)):
            return False
    return True


def _is_under(unit: Unit, other: Unit) -> bool:
    return {*map(id, other.conditions)} <= {*map(id, unit.conditions)}


def _reach(count: int, edges: Sequence[Edge]) -> list[set[int]]:
    reach = [{b for a, b, _ in edges if a == unit} for unit in range(count)]
    for via in range(count):
        for reached in reach:
            if via in reached:
                reached |= reach[via]
    return reach


def _is_on_vector_side(instruction: Instruction) -> bool:
    """A coupled core has one pipe for all loads, so there the destination tells."""
    is_load = isinstance(instruction, Copy) and instruction.route == "gm_to_ub"
    return instruction.pipe.on_vector_side or is_load


def _refs(statement: Statement) -> Sequence[Ref]:
    if isinstance(statement, Instruction):
        return statement.reads + statement.writes
    return [statement.tile] if isinstance(statement, Guard) and statement.tile is not None else []


def _numbers(statement: Statement) -> list[Int]:
    numbers = [number for ref in _refs(statement) for number in ref.place]
    if isinstance(statement, Instruction):
        return [*numbers, *statement.sizes, *statement.scalars]
    return numbers + [value for value in vars(statement).values() if isinstance(value, Expr)]


def _read_by(statement: Statement) -> Sequence[Hashable]:
    if isinstance(statement, Read):
        return [statement.variable]
    refs = statement.reads if isinstance(statement, Instruction) else _refs(statement)
    return [ref.storage for ref in refs]


def _written_by(statement: Statement) -> Sequence[Hashable]:
    if isinstance(statement, Read | ScalarLoad):
        return [statement.value.payload]
    if isinstance(statement, Assign):
        return [statement.variable]
    if isinstance(statement, NextSlot):
        return [statement.storage]
    if isinstance(statement, Loop) and statement.early_exit is not None:
        return [statement.early_exit.running]
    return [ref.storage for ref in statement.writes] if isinstance(statement, Instruction) else []
