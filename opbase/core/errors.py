"""Status codes, and the one exception that carries them."""

import difflib
import unicodedata
from collections.abc import Iterable
from enum import IntEnum


class Status(IntEnum):
    SUCCESS = 0
    INVALID_PARAM = 1
    OUT_OF_MEMORY = 2
    INVALID_TENSOR = 3
    DEVICE_ERROR = 4
    RACE = 5
    DEADLOCK = 6


_MEANINGS = {
    Status.SUCCESS: "success",
    Status.INVALID_PARAM: "invalid parameter",
    Status.OUT_OF_MEMORY: "out of memory",
    Status.INVALID_TENSOR: "invalid tensor",
    Status.DEVICE_ERROR: "device error",
    Status.RACE: "race: two accesses to the same bytes with no order between them",
    Status.DEADLOCK: "deadlock: a wait that nothing can end",
}


class OpbaseError(Exception):
    def __init__(self, message: str, status: Status = Status.INVALID_PARAM) -> None:
        super().__init__(message)
        self.status = status


def get_error_msg(status: Status | int) -> str:
    try:
        return _MEANINGS[Status(status)]
    except ValueError:
        raise OpbaseError(f"{status!r} is not a status code") from None


def invalid_tensor(message: str) -> OpbaseError:
    return OpbaseError(message, Status.INVALID_TENSOR)


def unknown(kind: str, name: object, choices: Iterable[str]) -> str:
    """The message for a name that is not one of the choices."""
    known = sorted(choices)
    close = difflib.get_close_matches(unicodedata.normalize("NFKC", str(name)).lower(), known, n=1)
    close = close or [choice for choice in known if choice[1:] and str(name).startswith(choice)]
    guess = f"did you mean '{close[0]}'? " if close else ""
    listed = ", ".join(known[:24]) + (", ..." if len(known) > 24 else "")
    return f"unknown {kind} {name!r}; {guess}" + (
        f"choose from {listed}" if known else "there are none"
    )
