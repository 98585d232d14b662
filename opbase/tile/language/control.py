"""Loops, branches and barriers."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from math import prod
from types import FrameType
from typing import Any

from opbase.core.errors import Status
from opbase.core.source import is_ours
from opbase.tile.ir import expr
from opbase.tile.ir.errors import KernelError, here
from opbase.tile.ir.expr import Expr, Int
from opbase.tile.ir.nodes import Definition, EarlyExit, Loop, Variable, When
from opbase.tile.language.buffers import MAX_SLOTS
from opbase.tile.language.builder import Builder, Unroll, current
from opbase.tile.language.flags import pipe_barrier
from opbase.tile.language.scalars import assignment, read
from opbase.tile.language.watch.state import passes, refuse_else, start_watch

MAX_GRID_POINTS = 1 << 24
MAX_ITERATIONS = 1 << 26
MAX_WHILE_ITERATIONS = 1 << 18
MAX_STAGES = 4096
_WHEN_NEEDS_WITH = "tk.when decides nothing by itself; write `with tk.when(condition):`"


def loop(count: Int, *, stages: int = 1) -> Iterator[Int]:
    """`for k in tk.loop(n)`: n iterations in order on one core. The body is traced once.

    With `stages`, the cube and the vector cores each have that many iterations under way at once.
    """
    count = expr.integer(count, "the count of a loop")
    if type(stages) is not int or not 1 <= stages < MAX_SLOTS:
        raise KernelError(f"a loop has from 1 to {MAX_SLOTS - 1} stages, not {stages!r}")
    if not isinstance(count, Expr) and count > MAX_ITERATIONS:
        raise KernelError(f"a loop of {count:,} iterations is over the limit of {MAX_ITERATIONS:,}")
    call, builder = _call(sys._getframe(1)), current()
    if call in builder.unrolled and not isinstance(count, Expr):
        return _unrolled(builder, count)
    return _traced(builder, _new_loop(builder, count, stages=stages), call)


def while_(condition: Callable[[], Int], *, assume: int | None = None) -> Iterator[Int]:
    """`for k in tk.while_(lambda: low.value < high.value)`: iterates while the condition holds.

    Where unknown data decides it, timing takes the loop to run `assume` times.
    """
    if not callable(condition):
        raise KernelError("tk.while_ asks again each time, so it takes `lambda: condition`")
    builder = current()
    traced = _new_loop(builder, MAX_WHILE_ITERATIONS)
    running = Variable(here(), builder.loops[-1])
    builder.add(assignment(running, expr.truth(condition())))
    _let_end_early(builder, traced, running, is_while=True, assume=assume)

    def ask_again() -> None:
        with when(read(running)):
            builder.add(assignment(running, expr.truth(condition())))

    return _traced(builder, traced, _call(sys._getframe(1)), ask_again)


def break_() -> None:
    """Leaves the innermost `tk.loop` or `tk.while_`, where the `tk.when` around it holds."""
    builder = _in_loop("tk.break_")
    traced = builder.loops[-1]
    if traced.is_grid:
        raise KernelError("grid points are independent, so one can only tk.continue_()")
    refuse_else(traced.source)
    if traced.early_exit is None:
        running = Variable(here(), builder.loops[-2])
        around = builder.bodies[-len(builder.controls[-1].conditions) - 2]
        around.insert(-1, assignment(running, 1))
        _let_end_early(builder, traced, running, is_while=False, assume=None)
    assert traced.early_exit is not None
    builder.add(assignment(traced.early_exit.running, 0))
    continue_()


def continue_() -> None:
    """Skips the rest of the innermost loop's iteration, or of the grid point."""
    builder = _in_loop("tk.continue_")
    control = builder.controls[-1]
    leaves: Int = 1
    for condition in control.conditions:
        leaves = leaves & (condition != 0)
    control.left = control.left | leaves
    builder.bodies[-1] = []


def grid(*counts: Int, cores: int | None = None) -> Iterator[Any]:
    """`for i, j in tk.grid(m, n)`: independent points, dealt to the cores in turn.

    With one count it gives one index. `cores` limits how many cores take part.
    """
    builder, counts = current(), expr.integers(counts, "the count of a grid")
    if builder.grid is None:
        _unroll_open_loops(builder)
    nested = len(builder.loops) > 1 or any(map(_is_symbolic, builder.controls[-1].conditions))
    if nested or any(map(_is_symbolic, counts)):
        raise KernelError(
            "tk.grid takes plain numbers, and cannot be inside a loop whose count is not one, "
            "another grid, or a tk.when"
        )
    points = prod(max(expr.high(count), 0) for count in counts)
    if points > MAX_GRID_POINTS:
        raise KernelError(
            f"a grid of {points:,} points is over the limit of {MAX_GRID_POINTS:,}; use larger "
            f"tiles"
        )
    if cores is not None:
        (cores,) = expr.integers((cores,), "the number of cores")
        _check_blocks(cores)
    for point in _traced(builder, _new_loop(builder, points, is_grid=True, cores=cores)):
        indices = unravel(point, counts)
        yield indices[0] if len(counts) == 1 else indices


def blocks(count: int) -> Iterator[Int]:
    """A grid whose points are separate hardware blocks: a core drains its pipes between two."""
    _check_blocks(count)
    for block in grid(count):
        yield block
        current().bodies[-1] = current().loops[-1].body  # also after a tk.continue_
        pipe_barrier()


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


class when:
    """`with tk.when(k > 0):` runs its instructions only where the condition holds."""

    def __init__(self, condition: Int) -> None:
        self._condition = expr.truth(condition)
        if not is_ours(sys._getframe(1).f_code.co_filename):
            current().unentered[self] = here()

    def __bool__(self) -> bool:
        raise KernelError(_WHEN_NEEDS_WITH)

    def __enter__(self) -> None:
        builder, condition = current(), self._condition
        builder.unentered.pop(self, None)
        control = builder.controls[-1]
        self._was_dead, self._left = builder.is_dead, control.left
        always = expr.is_constant(condition, 1)
        self._watch = None if always else start_watch()
        branch = When(condition)
        if isinstance(condition, Expr):
            builder.add(branch)
        self._stage = builder.loops[0]
        builder.is_dead |= expr.is_constant(condition, 0)
        builder.bodies.append(builder.bodies[-1] if always else branch.body)
        control.conditions.append(condition)

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        builder = current()
        builder.is_dead = self._was_dead
        if error is not None or builder.loops[0] is not self._stage:
            return
        control = builder.controls[-1]
        if not control.conditions:
            raise _ended_early(builder)
        if self._watch is not None:
            self._watch.check()
        control.conditions.pop()
        builder.bodies.pop()
        if control.left is not self._left:
            rest = When(expr.apply("==", control.left, 0))
            builder.add(rest)
            builder.bodies[-1] = rest.body


def barrier() -> None:
    """Every core waits until all have come this far.

    Between two grids it ends all on-chip tiles. Inside a grid, which then needs a core for each of
    its points, they stay.
    """
    builder = current()
    if builder.is_dead:
        return
    _unroll_open_loops(builder)
    control = builder.controls[-1]
    if len(builder.loops) > 1 + (builder.grid is not None) or any(
        map(_is_symbolic, [*control.conditions, control.left])
    ):
        raise KernelError(
            "tk.barrier in a tk.when, or in a loop whose count is not a plain number, could leave "
            "cores waiting for others that never come; put it where all of them pass equally often",
            Status.DEADLOCK,
        )
    if len(builder.kernel.stages) > MAX_STAGES:
        raise KernelError(f"a kernel passes at most {MAX_STAGES:,} barriers; launch it in parts")
    if builder.grid is None:
        builder.begin_stage()
    elif builder.suspended and builder.grid is not builder.loops[0].body[0]:
        raise KernelError("put a tk.barrier() between two grids that both have barriers inside")
    else:
        builder.resume_in_new_stage()


def check_closed(builder: Builder) -> None:
    if len(builder.loops) > 1:
        raise _ended_early(builder)
    for source in builder.unentered.values():
        raise KernelError(_WHEN_NEEDS_WITH, source=source)


def _call(frame: FrameType | None) -> Hashable:
    """The same for a call that is made again from the same place."""
    assert frame is not None
    return frame.f_code, frame.f_lasti


def _is_symbolic(value: Int) -> bool:
    return isinstance(value, Expr)


def _new_loop(builder: Builder, count: Int, **fields: Any) -> Loop:
    level = len(builder.loops)
    return Loop(here(), level, expr.loop_index(level, count), count, **fields)


def _traced(
    builder: Builder, traced: Loop, call: Hashable = None, end: Callable[[], None] | None = None
) -> Iterator[Int]:
    if expr.high(traced.count) <= 0:
        return
    builder.open_loop(traced, call)
    operands = len(builder.kernel.operands)
    for is_repeat in passes(traced):
        if is_repeat:
            traced.body.clear()
            traced.buffers.clear()
            builder.drop_operands(operands)
        yield traced.index
        if len(builder.loops) != traced.level + 1:
            raise _ended_early(builder)
        builder.bodies[-1], builder.controls[-1].left = builder.loops[-1].body, 0
        if end is not None:
            end()
    builder.close_loop()


def _unrolled(builder: Builder, count: int) -> Iterator[int]:
    builder.open_unrolled.append(len(builder.loops))
    try:
        yield from range(count)
    finally:
        builder.open_unrolled.pop()


def _unroll_open_loops(builder: Builder) -> None:
    for traced, control in zip(builder.loops, builder.controls, strict=True):
        if control.call is not None and not isinstance(traced.count, Expr):
            raise Unroll(control.call)


def _let_end_early(
    builder: Builder, traced: Loop, running: Variable, is_while: bool, assume: int | None
) -> None:
    traced.early_exit = EarlyExit(running, traced.count, is_while)
    origin = Definition(traced.source, has_assumption=assume is not None)
    outer = [loop.index for loop in builder.loops[1 : traced.level]]
    assumed = 1 if assume is None else expr.integer(assume, "the assumed count of a loop")
    traced.count = Expr("trips", (0, assumed, *outer), 0, expr.high(traced.count), 1, origin)
    builder.kernel.has_run_time_scalars = True


def _in_loop(what: str) -> Builder:
    builder = current()
    if len(builder.loops) in builder.open_unrolled:
        raise KernelError(
            f"{what} in a loop with a barrier could leave other cores waiting", Status.DEADLOCK
        )
    if len(builder.loops) == 1:
        raise KernelError(f"{what} belongs inside a tk.loop, a tk.while_ or a tk.grid")
    return builder


def _ended_early(builder: Builder) -> KernelError:
    return KernelError(
        "a traced loop cannot end early by Python's break or return; use tk.break_() or "
        "tk.continue_() under a tk.when",
        source=builder.loops[-1].source,
    )
