"""Loops, conditions, barriers, and integers that come from data."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from types import FrameType
from typing import Any

import numpy as np

from hwmodel.program.instructions import Pipe
from opbase.core.errors import Status
from opbase.tile.ir import expr
from opbase.tile.ir.errors import KernelError, here
from opbase.tile.ir.expr import Expr, Int
from opbase.tile.ir.memory import Storage
from opbase.tile.ir.nodes import Guard, Loop, ScalarLoad, Sync, When, instructions
from opbase.tile.language.builder import current
from opbase.tile.language.view import View

MAX_GRID_POINTS = 1 << 24
MAX_ITERATIONS = 1 << 26


def loop(count: Int) -> Iterator[Int]:
    """`for k in tk.loop(n)`: n iterations in order on one core. The body is traced once."""
    count = expr.integer(count, "the count of a loop")
    if not isinstance(count, Expr) and count > MAX_ITERATIONS:
        raise KernelError(f"a loop of {count:,} iterations is over the limit of {MAX_ITERATIONS:,}")
    return _watched(_traced_loop(count, is_grid=False), sys._getframe(1))


def _watched(indices: Iterator[Int], caller: FrameType) -> Iterator[Int]:
    """Catches `total = total + x`: traced once, every iteration would start from the old tile."""
    for index in indices:
        traced = current().loops[-1]
        before = {name: v.storage for name, v in caller.f_locals.items() if isinstance(v, View)}
        yield index
        for name, view in caller.f_locals.items() if isinstance(index, Expr) else ():
            old = before.get(name)
            if isinstance(view, View) and old and old.owner and _follows(view, old, traced):
                raise KernelError(
                    f"a loop is traced once, so assigning to `{name}` does not reach the next "
                    f"iteration; update the tile with += or out={name}, or use another name",
                    source=view.storage.source,
                )


def _follows(view: View, old: Storage, traced: Loop) -> bool:
    """Whether the loop makes the view's tile from the old one, which it never changes."""
    if view.storage.owner is not traced:
        return False
    derived = {old}
    for instruction in instructions(traced.body):
        if any(written.storage is old for written in instruction.writes):
            return False
        if any(read.storage in derived for read in instruction.reads):
            derived.update(written.storage for written in instruction.writes)
    return view.storage in derived


def grid(*counts: Int, cores: int | None = None) -> Iterator[Any]:
    """`for i, j in tk.grid(m, n)`: independent points, dealt to the cores in turn.

    With one count it gives one index. `cores` limits how many cores take part.
    """
    builder, counts = current(), expr.integers(counts, "the count of a grid")
    if len(builder.bodies) > 1 or any(isinstance(count, Expr) for count in counts):
        raise KernelError("tk.grid takes plain numbers, and cannot be inside a loop or a tk.when")
    points = prod(max(expr.high(count), 0) for count in counts)
    if points > MAX_GRID_POINTS:
        raise KernelError(
            f"a grid of {points:,} points is over the limit of {MAX_GRID_POINTS:,}; use larger "
            f"tiles"
        )
    if cores is not None:
        (cores,) = expr.integers((cores,), "the number of cores")
        _check_blocks(cores)
    for point in _traced_loop(points, is_grid=True, cores=cores):
        indices = unravel(point, counts)
        yield indices[0] if len(counts) == 1 else indices


def blocks(count: int) -> Iterator[Int]:
    """A grid whose points are separate hardware blocks: a core drains its pipes between two."""
    _check_blocks(count)
    for block in grid(count):
        yield block
        for pipe in Pipe:
            if pipe not in (Pipe.SCALAR, Pipe.VECTOR_SCALAR):
                current().add(
                    Sync(here(), "end of block", pipe, kind="barrier", drains=tuple(Pipe))
                )


def unravel(point: Int, counts: Sequence[Int]) -> tuple[Int, ...]:
    """The indices of a flat position in a row-major box."""
    indices = []
    for count in reversed(counts[1:]):
        indices.append(point % count)
        point = point // count
    return (point, *reversed(indices))


def _check_blocks(count: int) -> None:
    limit = current().chip.limits.blocks
    if not 0 < count <= limit:
        raise KernelError(
            f"{count:,} blocks: a launch has from 1 to the limit of {limit:,}; "
            "tk.grid deals any number of tiles to the cores"
        )


def _traced_loop(count: Int, is_grid: bool, cores: int | None = None) -> Iterator[Int]:
    if expr.high(count) <= 0:
        return
    builder = current()
    level = len(builder.loops)
    traced = Loop(here(), level, expr.loop_index(level, count), count, is_grid, cores=cores)
    builder.add(traced)
    builder.loops.append(traced)
    builder.bodies.append(traced.body)
    yield traced.index
    if builder.loops[-1] is not traced:
        raise KernelError(
            "a traced loop cannot end early; use tk.when", source=builder.loops[-1].source
        )
    builder.bodies.pop()
    builder.loops.pop().is_open = False


@contextmanager
def when(condition: Int) -> Iterator[None]:
    """`with tk.when(k > 0):` runs its instructions only where the condition holds."""
    if isinstance(condition, View):
        raise KernelError("tk.when takes a condition on indices; choose by a tile with tk.where")
    builder, branch = current(), When(condition if isinstance(condition, Expr) else int(condition))
    if not expr.is_constant(branch.condition, 0):
        builder.add(branch)
    builder.bodies.append(branch.body)
    yield
    builder.bodies.pop()


def require(condition: Int, message: str, quoted: Int = 0) -> None:
    """Fails with the message where the condition does not hold. One on data needs values.

    A `{}` in the message becomes the value that `quoted` has there.
    """
    current().add(Guard(here(), expr.apply("==", condition, 0), 1, "", message, quoted))


def barrier() -> None:
    """Every core waits until all have come this far. On-chip tiles do not outlive it."""
    builder = current()
    if len(builder.bodies) > 1:
        raise KernelError(
            "tk.barrier inside a loop or a tk.when would leave cores waiting for others that never "
            "come; put it between two grids",
            Status.DEADLOCK,
        )
    builder.begin_stage()


def load(element: View, *, assume: Int | None = None, most: int = 2**31 - 1) -> Int:
    """Reads one integer from a tensor, to use as an index, a size or a loop count.

    Timing without data takes it to be `assume`, by default the element's own position. `most`
    bounds it, which matters where it sizes a tile.
    """
    if element.space != "GM" or element.size != 1 or element.dtype.is_float:
        raise KernelError(f"tk.load reads one integer from global memory, not {element}")
    assumed = expr.minimum(element.offset if assume is None else assume, most)
    value = Expr("load", (element.offset, assumed), -(2**31), most, payload=element.storage.operand)
    current().add(
        ScalarLoad(
            here(), "load", Pipe.SCALAR, (element,), value=value, has_assumption=assume is not None
        )
    )
    return value


def lookup(table: Sequence[int], index: Int) -> Int:
    """An entry of a list that is known when the kernel is traced, such as a group's size."""
    values = np.asarray(table, np.int64)
    if not isinstance(index, Expr):
        return int(values[index])
    least, most = int(values.min()), int(values.max())
    return (
        least
        if least == most
        else Expr("lookup", (index,), least, most, int(np.gcd.reduce(values)), values)
    )
