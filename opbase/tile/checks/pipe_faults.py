"""The faults of explicit synchronisation, each with the way to mend it."""

from typing import NamedTuple

from hwmodel.program.instructions import Pipe
from hwmodel.spec.chip import Chip
from opbase.core.errors import Status
from opbase.core.region import Region
from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.memory import Storage
from opbase.tile.ir.nodes import PIPE_NAMES, Instruction, Sync


class Use(NamedTuple):
    instruction: Instruction
    lane: int  # the vector core
    storage: Storage
    age: int  # of its slot
    region: Region
    writes: bool


class Flag(NamedTuple):
    setter: Pipe
    waiter: Pipe
    id: int
    setter_lane: int
    waiter_lane: int

    def __str__(self) -> str:
        return f"flag {self.id} from {PIPE_NAMES[self.setter]} to {PIPE_NAMES[self.waiter]}"


def race(earlier: Use, later: Use, chip: Chip) -> KernelError:
    first, second, storage = earlier.instruction, later.instruction, later.storage
    setter, waiter = PIPE_NAMES[first.pipe], PIPE_NAMES[second.pipe]
    then, now = ("write" if use.writes else "read" for use in (earlier, later))
    call, ends, parties = "flag", f'"{setter}", "{waiter}"', "pipes"
    sides = [(use.instruction.pipe.on_vector_side, use.lane) for use in (earlier, later)]
    if chip.is_split and sides[0] != sides[1]:
        call, ends, parties = "core_flag", f'"{_core(first)}.{setter}", "{_core(second)}"', "cores"
    fix = f"tk.set_{call}({ends}) and tk.wait_{call}({ends})"
    if parties == "pipes" and setter == waiter:
        fix, parties = f'tk.pipe_barrier("{setter}")', "copies that overlap in time"
    return KernelError(
        f"{now}-after-{then} race between {parties} on '{storage.label}' in {storage.space}: "
        f"{waiter} {now}s it at {second.source} with no flag after {setter} {then}s it at "
        f"{first.source}; put {fix} between them, on every branch",
        Status.RACE,
        second.source,
    )


def set_twice(flag: Flag, first: Sync, second: Sync) -> KernelError:
    return KernelError(
        f"{flag} is set twice, at {first.source} and at {second.source}, with no wait between; "
        "wait for it first, or use another id",
        Status.RACE,
        second.source,
    )


def never_set(flag: Flag, wait: Sync) -> KernelError:
    return KernelError(
        f"deadlock: {PIPE_NAMES[flag.waiter]} waits at {wait.source} for {flag}, which is not set "
        "by then; each wait_flag needs a set_flag of its own before it, on every branch",
        Status.DEADLOCK,
        wait.source,
    )


def never_awaited(flag: Flag, sync: Sync) -> KernelError:
    return KernelError(
        f"unmatched flag: {flag} is set at {sync.source} and never waited for, so it would leak "
        "into the next kernel; add a wait_flag before the end",
        Status.RACE,
        sync.source,
    )


def _core(instruction: Instruction) -> str:
    named = "" if instruction.vector_core is None else instruction.vector_core
    return f"vector{named}" if instruction.pipe.on_vector_side else "cube"
