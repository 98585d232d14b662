"""Loops, branches, calls and early returns."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from graphlib import TopologicalSorter
from operator import or_

import opbase.tile as tk
from opbase.frontends.triton.translate.analysis import Key
from opbase.frontends.triton.translate.dot import Accumulation
from opbase.frontends.triton.translate.elementwise import arithmetic, as_int64
from opbase.frontends.triton.translate.merging import Carried, Mismatch, Path, merged
from opbase.frontends.triton.translate.translator import TRANSLATIONS, Translator, translates
from opbase.frontends.triton.translate.values import (
    BlockPointer,
    Pointer,
    Scalar,
    Tensor,
    Unsupported,
    Value,
)
from opbase.frontends.triton.ttir import Block, Op, symbol_of
from opbase.tile.ir import expr
from opbase.tile.language.builder import current

_STEPS = ("tt.addptr", "tt.advance", "arith.addi", "arith.subi")


class TranslateAgain(Exception):
    """The translation has learnt something, which its choices now hold."""


@translates("scf.if")
def _if(t: Translator, op: Op, condition: Scalar) -> list[Value]:
    paths = []
    for holds, region in zip((condition != 0, condition == 0), op.regions, strict=False):
        if not expr.is_constant(holds, 0):
            with tk.when(holds):
                values = t.run(region[0])
                paths.append(Path(holds, current().bodies[-1], values))
    return merged(paths) if op.results else []


@translates("tt.call")
def _call(t: Translator, op: Op, *arguments: Value) -> list[Value]:
    return run_function(t, t.module.functions[symbol_of(op)], arguments)


def run_function(t: Translator, blocks: list[Block], arguments: Sequence[Value]) -> list[Value]:
    """An early return makes several blocks. Each runs under the condition that it is reached."""
    jumps = {
        block: t.uses.branches(block.ops[-1], blocks)
        if block.ops[-1].name.startswith("cf.")
        else []
        for block in blocks
    }
    order = TopologicalSorter({b: [x for x in blocks if b in dict(jumps[x])] for b in blocks})
    arrivals: dict[Block | None, list[Path]] = defaultdict(list)
    arrivals[blocks[0]].append(Path(1, current().bodies[-1], arguments))
    for block in order.static_order():
        if not arrivals[block]:
            continue
        reached, given = (
            reduce(or_, [p.condition for p in arrivals[block]]),
            merged(arrivals[block]),
        )
        with tk.when(reached):
            ends = t.run(block, given)
            conditions = (ends[0] != 0, ends[0] == 0) if len(jumps[block]) == 2 else (1,)
            targets: list[tuple[Block | None, list[Value]]]
            targets = [(target, [t.values[key] for key in keys]) for target, keys in jumps[block]]
            for holds, (target, values) in zip(conditions, targets or [(None, ends)], strict=True):
                if not expr.is_constant(holds, 0):
                    with tk.when(holds if values else 1):
                        arrivals[target].append(Path(reached & holds, current().bodies[-1], values))
    return merged(arrivals[None])


@translates("scf.for")
def _for(
    t: Translator, op: Op, start: Scalar, stop: Scalar, step: Scalar, *firsts: Value
) -> list[Value]:
    block, count = op.regions[0][0], tk.maximum(tk.ceil_div(stop - start, step), 0)
    if expr.high(count) <= 0:
        return [*firsts]
    states: list[Carried | Accumulation | list[Op]] = []
    for number, first in enumerate(firsts):
        key, last = (block, number + 1), t.uses.inputs[block.ops[-1]][number]
        states.append(
            _steps(t, key, last)
            or Accumulation.of(t, key, last, first)
            or _carried(t, key, first, t.reusable(op, 3 + number), last)
        )
    carried = [(n, state) for n, state in enumerate(states) if isinstance(state, Carried)]

    def values_after(trips: Scalar, is_inside: bool) -> list[Value]:
        values = []
        for state, first in zip(states, firsts, strict=True):
            if isinstance(state, Accumulation):
                values.append(state.continue_at(trips) if is_inside else state.total(trips))
            else:
                values.append(
                    _read(t, state)
                    if isinstance(state, Carried)
                    else _stepped(t, state, first, trips)
                )
        return values

    for index in tk.loop(count):
        counter = start + index * step
        if expr.low(step) > 0:
            counter = tk.bounded(counter, expr.low(start), expr.high(stop) - 1)
        lasts = t.run(block, [counter, *values_after(index, True)])
        _write(
            t,
            [each for _, each in carried],
            [lasts[n] for n, _ in carried],
            [(block, n + 1) for n, _ in carried],
        )
    return values_after(count, False)


@translates("scf.while")
def _while(t: Translator, op: Op, *firsts: Value) -> list[Value]:
    (before,), (after,) = op.regions
    keys: list[Key] = [(before, number) for number in range(len(firsts))]
    state = [_carried(t, key, first) for key, first in zip(keys, firsts, strict=True)]
    # What the condition hands on is mostly the loop's own arguments, which need no second place.
    handed = t.uses.inputs[before.ops[-1]][1:]
    others: dict[Key, Carried] = {}

    def holds() -> Scalar:
        condition, *values = t.run(before, [each.read() for each in state])
        new = {key: value for key, value in zip(handed, values, strict=True) if key not in keys}
        if others:
            _write(t, [*others.values()], [*new.values()], [*new])
        else:
            others.update({key: _carried(t, key, value) for key, value in new.items()})
        return condition

    def handed_on() -> list[Value]:
        return [(others.get(key) or state[key[1]]).read() for key in handed]

    for _ in tk.while_(holds):
        _write(t, state, t.run(after, handed_on()), keys)
    return handed_on()


def _steps(t: Translator, key: Key, last: Key) -> list[Op]:
    """The operations by which each iteration adds the same to a value, if that is all it does."""
    steps: list[Op] = []
    while last != key:
        step = last[0]
        if not isinstance(step, Op) or step.name not in _STEPS:
            return []
        last, *amounts = t.uses.inputs[step]
        is_inside = any(t.uses.block_of[maker] is key[0] for maker, _ in amounts)
        values = [t.values.get(amount) for amount in amounts]
        if is_inside or any(isinstance(x, Tensor) and x.uniform is None for x in values):
            return []
        steps.append(step)
    return steps


def _stepped(t: Translator, steps: list[Op], value: Value, trips: Scalar) -> Value:
    for step in steps:
        amounts = [t.values[key] for key in t.uses.inputs[step][1:]]
        totals = [
            arithmetic("muli", [x, trips], x.dtype if isinstance(x, Tensor) else tk.i64)
            for x in amounts
        ]
        value = TRANSLATIONS[step.name](t, step, value, *totals)
    return value


def _carried(
    t: Translator, key: Key, first: Value, own_tile: tk.View | None = None, last: Key | None = None
) -> Carried:
    between = t.choices.carried_between.get(key, ())
    carried = Carried(_widened(t, key, first), key in t.choices.carried_as_tiles, between, own_tile)
    is_made_inside = last is not None and t.uses.block_of[last[0]] is key[0]
    if last and is_made_inside and isinstance(first, Tensor) and carried.tile is not None:
        t.destinations[last] = carried.tile
    return carried


def _read(t: Translator, carried: Carried) -> Value:
    value = carried.read()
    if isinstance(value, Tensor) and carried.tile is not None:
        t.owned.add(value)
    return value


def _write(t: Translator, carried: list[Carried], values: list[Value], keys: list[Key]) -> None:
    values = [_widened(t, key, value) for key, value in zip(keys, values, strict=True)]
    try:
        Carried.write_all(carried, values)
    except Mismatch as mismatch:
        number = carried.index(mismatch.args[0])
        key, choices = keys[number], t.choices
        between = _operands_of(carried[number].first) | _operands_of(values[number])
        if len(between) > 1 and not between <= choices.carried_between.get(key, frozenset()):
            choices.carried_between[key] = between.union(choices.carried_between.get(key, ()))
        elif key not in choices.carried_as_tiles:
            choices.carried_as_tiles.add(key)
        elif key not in choices.carried_wide:
            choices.carried_wide.add(key)
        else:
            raise Unsupported("a pointer that a loop carries has to keep its strides") from None
        raise TranslateAgain from None


def _widened(t: Translator, key: Key, value: Value) -> Value:
    if key in t.choices.carried_wide and isinstance(getattr(value, "offset", None), Tensor):
        return value._replace(offset=as_int64(value.offset, value.offset.dtype))
    return value


def _operands_of(value: Value) -> frozenset[int]:
    pointer = value.base if isinstance(value, BlockPointer) else value
    return frozenset(dict(pointer.operands) if isinstance(pointer, Pointer) else ())
