"""How much memory this computer can give to a simulation's values."""

from contextlib import suppress
from pathlib import Path

from hwmodel.spec.units import format_size
from opbase.core.errors import OpbaseError, Status

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def available_bytes() -> int:
    """What is free, within the limits of the process and of its container."""
    import psutil

    process = psutil.Process()
    used, room = process.memory_info(), [psutil.virtual_memory().available]
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        room.append(limit - used.vms)
    with suppress(OSError, ValueError):  # there is no such file, or it says "max"
        room.append(int(_CONTAINER_LIMIT.read_text()) - used.rss)
    return int(min(room))


def require_host_memory(size: int, what: str) -> None:
    if size > (available := available_bytes()):
        raise OpbaseError(
            f"the values of {what} need about {format_size(size)} of this computer's memory, and "
            f"{format_size(available)} is free; add --timing-only, which needs none",
            Status.OUT_OF_MEMORY,
        )
