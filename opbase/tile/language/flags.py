"""Explicit synchronisation, for kernels with `sync="manual"`: between pipes, and between cores."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from hwmodel.program.instructions import Pipe, issuing_pipe
from opbase.core.errors import unknown
from opbase.tile.ir import expr
from opbase.tile.ir.errors import KernelError, here
from opbase.tile.ir.expr import Int
from opbase.tile.ir.nodes import PIPE_NAMES, Sync
from opbase.tile.language.builder import current

Kind = Literal["set", "wait"]
_PIPES = {pipe.name: pipe for pipe in Pipe} | {"M": Pipe.CUBE, "V": Pipe.VECTOR, "S": Pipe.SCALAR}
_ON_VECTOR_CORE = {Pipe.MTE2: Pipe.VECTOR_MTE2, Pipe.SCALAR: Pipe.VECTOR_SCALAR}
# Whom each pipe can signal, after `HardEvent` in Ascend C. A split chip has those within one core.
_WAITERS = {
    "MTE2": ("MTE1", "M", "FIX", "V", "MTE3", "S"),
    "MTE1": ("MTE2", "M", "FIX", "V", "MTE3"),
    "M": ("MTE2", "MTE1", "FIX", "V", "S"),
    "FIX": ("MTE2", "MTE1", "M", "FIX", "MTE3", "S"),
    "V": ("MTE2", "MTE1", "M", "V", "MTE3", "S"),
    "MTE3": ("MTE2", "MTE1", "V", "S"),
    "S": ("MTE2", "V", "MTE3"),
}


def set_flag(setter: str, waiter: str, flag: Int = 0) -> None:
    """Raises the flag once `setter` has finished all that it was given so far."""
    _pipe_flag("set", setter, waiter, flag)


def wait_flag(setter: str, waiter: str, flag: Int = 0) -> None:
    """Holds `waiter` until the flag is raised, and lowers it."""
    _pipe_flag("wait", setter, waiter, flag)


def set_core_flag(setter: str, waiter: str, flag: Int = 0) -> None:
    """The same from a core's pipe, such as "cube.FIX" or "vector0.MTE3", to another core."""
    _core_flag("set", setter, waiter, flag)


def wait_core_flag(setter: str, waiter: str, flag: Int = 0) -> None:
    """Holds up the whole core: "cube", "vector0", "vector1", or each "vector"."""
    _core_flag("wait", setter, waiter, flag)


def pipe_barrier(pipe: str | None = None) -> None:
    """The pipe finishes what it has before it starts more. By default all wait for each other."""
    builder = current()
    pipes = tuple(Pipe)
    if pipe is not None:
        pipes = (named := _pipe(pipe), _ON_VECTOR_CORE.get(named, named))
    if builder.vector_core is not None:
        pipes = tuple(each for each in pipes if each.on_vector_side)
    for each in dict.fromkeys(pipes):
        builder.add(Sync(here(), "pipe_barrier", each, kind="barrier", drains=pipes))


def vector_cores() -> Iterator[int]:
    """`for v in tk.vector_cores():` traces its body once for each that is beside a cube core."""
    for number in range(max(current().chip.vector_cores_per_core, 1)):
        with vector_core(number):
            yield number


@contextmanager
def vector_core(number: int) -> Iterator[None]:
    """In the block, one vector core does all the vector work, on whole tiles in its own UB."""
    builder = current()
    count = max(builder.chip.vector_cores_per_core, 1)
    if not isinstance(number, int) or number not in range(count) or builder.vector_core is not None:
        raise KernelError(
            f"tk.vector_core takes a plain number from 0 to {count - 1} on {builder.chip.name}, "
            "and cannot be nested; tk.vector_cores() goes through all"
        )
    builder.vector_core = number if builder.chip.is_split else None
    try:
        yield
    finally:
        builder.vector_core = None


def _pipe_flag(kind: Kind, setter: str, waiter: str, flag: Int) -> None:
    builder, source, target = current(), _pipe(setter), _pipe(waiter)
    chip, names = builder.chip, (PIPE_NAMES[source], PIPE_NAMES[target])
    _check_id(flag, chip.limits.flag_ids, chip.limits.reserved_flag_ids)
    if chip.is_split and _is_on_vector_core(source, target):
        source, target = (_ON_VECTOR_CORE.get(pipe, pipe) for pipe in (source, target))
    if chip.is_split and source.on_vector_side != target.on_vector_side:
        raise KernelError(
            f"{chip.name} has no flag from {names[0]} to {names[1]}, which are on different cores; "
            'use tk.set_core_flag and tk.wait_core_flag, as from "cube.FIX" to "vector"'
        )
    if names[1] not in _WAITERS[names[0]]:
        raise KernelError(
            f"{chip.name} has no flag from {names[0]} to {names[1]}; {names[0]} signals "
            f"{', '.join(_WAITERS[names[0]])}, and tk.pipe_barrier orders a pipe after itself"
        )
    pipe = source if kind == "set" else target
    builder.add(
        Sync(here(), f"{kind}_flag", pipe, kind=kind, setter=source, waiter=target, flag=flag)
    )


def _is_on_vector_core(*pipes: Pipe) -> bool:
    """Both kinds of core have an MTE2 and a scalar unit, so the other pipe or the tiles decide."""
    if set(pipes) <= _ON_VECTOR_CORE.keys():
        spaces = {storage.space for loop in current().loops for storage in loop.buffers}
        return "UB" in spaces or spaces <= {"workspace"}
    return any(pipe.on_vector_side for pipe in pipes)


def _core_flag(kind: Kind, setter: str, waiter: str, flag: Int) -> None:
    builder = current()
    chip, (core, _, pipe_name) = builder.chip, setter.partition(".")
    _check_id(flag, chip.limits.core_flag_ids)
    (sets_on_vector, sets_on), (waits_on_vector, waits_on) = _core(core), _core(waiter)
    source = _pipe(pipe_name)
    if sets_on_vector and chip.is_split:
        source = _ON_VECTOR_CORE.get(source, source)
    is_one_core = sets_on_vector == waits_on_vector and (
        None in (sets_on, waits_on) or sets_on == waits_on
    )
    if chip.is_split and (is_one_core or source.on_vector_side != sets_on_vector):
        raise KernelError(f"a flag between cores cannot go from {setter} to {waiter}")
    target = issuing_pipe(chip, Pipe.VECTOR if waits_on_vector else Pipe.CUBE)
    pipe, lane = (source, sets_on) if kind == "set" else (target, waits_on)
    builder.bodies[-1].append(
        Sync(
            here(), f"{kind}_core_flag", pipe, vector_core=lane,
            kind=kind, setter=source, waiter=target, flag=flag, cores=(sets_on, waits_on),
        )
    )  # fmt: skip


def _core(name: str) -> tuple[bool, int | None]:
    """Whether it is a vector core, and which one if not all."""
    chip = current().chip
    numbered = {f"vector{n}": n for n in range(chip.vector_cores_per_core)}
    if name not in (known := ["cube", "vector", *(numbered or ["vector0"])]):
        raise KernelError(unknown("core", name, known))
    return name != "cube", numbered.get(name)


def _check_id(flag: Int, count: int, reserved: tuple[int, ...] = ()) -> None:
    flag = expr.integer(flag, "a flag's id")
    usable = min([count, *reserved])
    if expr.low(flag) < 0 or expr.high(flag) >= usable:
        problem = (
            "reserved for the system" if expr.high(flag) in range(usable, count) else "out of range"
        )
        raise KernelError(f"flag id {flag} is {problem}: kernels have ids 0 to {usable - 1}")


def _pipe(name: str) -> Pipe:
    if name.upper() not in _PIPES:
        raise KernelError(unknown("pipe", name, _WAITERS))
    return _PIPES[name.upper()]
