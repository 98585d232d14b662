"""Explicit synchronisation between the pipes of one core, for kernels with `sync="manual"`."""

from typing import Literal

from hwmodel.program.instructions import Pipe
from opbase.core.errors import unknown
from opbase.tile.ir import expr
from opbase.tile.ir.errors import KernelError, here
from opbase.tile.ir.expr import Int
from opbase.tile.ir.nodes import Sync
from opbase.tile.language.builder import current

_PIPES = {"M": Pipe.CUBE, "V": Pipe.VECTOR} | {
    pipe.name: pipe for pipe in Pipe if "SCALAR" not in pipe.name
}


def set_flag(setter: str, waiter: str, flag: Int = 0) -> None:
    """Raises the flag once `setter` has finished all that it was given so far."""
    _flag("set", setter, waiter, flag)


def wait_flag(setter: str, waiter: str, flag: Int = 0) -> None:
    """Holds `waiter` until the flag is raised, and lowers it."""
    _flag("wait", setter, waiter, flag)


def pipe_barrier() -> None:
    """No pipe starts another instruction until all have finished theirs."""
    for pipe in dict.fromkeys(_PIPES.values()):
        current().add(Sync(here(), "pipe_barrier", pipe, kind="barrier", drains=tuple(Pipe)))


def _flag(kind: Literal["set", "wait"], setter: str, waiter: str, flag: Int) -> None:
    ids = current().chip.limits.flag_ids
    if expr.low(flag) < 0 or expr.high(flag) >= ids:
        raise KernelError(f"flag id {flag} is out of range: this chip has ids 0 to {ids - 1}")
    source, target = _pipe(setter, waiter), _pipe(waiter, setter)
    pipe = source if kind == "set" else target
    current().add(
        Sync(here(), f"{kind}_flag", pipe, kind=kind, setter=source, waiter=target, flag=flag)
    )


def _pipe(name: str, other: str) -> Pipe:
    """On a split chip, "MTE2" is the vector core's when the other pipe is there too."""
    if name.upper() not in _PIPES:
        raise KernelError(unknown("pipe", name, _PIPES))
    pipe, beside = _PIPES[name.upper()], _PIPES.get(other.upper(), Pipe.SCALAR)
    if pipe in (Pipe.MTE2, Pipe.VECTOR_MTE2):
        vector_side = pipe is Pipe.VECTOR_MTE2 or beside.on_vector_side
        return Pipe.VECTOR_MTE2 if current().chip.is_split and vector_side else Pipe.MTE2
    return pipe
