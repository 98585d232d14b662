"""Reading users' files, and the record of which ones a job has read.

The record keeps outputs from replacing inputs, and tells a resumed sweep what may have changed.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf
from pathlib import Path

from hwmodel.spec.units import format_size
from opbase.core.errors import OpbaseError

_ENCODINGS = ["utf_8", "utf_16", "gb18030"]
_records: ContextVar[tuple[set[Path], ...]] = ContextVar("records", default=())


def read_text(path: Path, limit: int = 1 << 30, remedy: str = "is it the right file?") -> str:
    """`remedy` ends the message for a file of more than `limit` bytes."""
    from charset_normalizer import from_bytes

    try:
        with note_input(path).open("rb") as file:
            content = file.read(min(path.stat().st_size, limit) + 1)
    except OSError as error:
        raise OpbaseError(f"cannot read '{path}': {error.strerror}") from None
    if len(content) > limit:
        raise OpbaseError(f"{path}: the file is over the limit of {format_size(limit)}; {remedy}")
    # The library's own ranking, by how natural a text looks, takes some UTF-8 for GB18030.
    matches = from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=inf, preemptive_behaviour=False
    )
    if not matches:
        raise OpbaseError(f"{path}: it is not text in UTF-8, UTF-16 or GBK; save it as UTF-8")
    text = str(min(matches, key=lambda match: _ENCODINGS.index(match.encoding)))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def note_input(path: Path) -> Path:
    """For a file that is not read by `read_text`. Call it each time, outside any cache."""
    for record in _records.get():
        record.add(path.absolute())
    return path


@contextmanager
def recording_inputs() -> Iterator[set[Path]]:
    """The files that the block reads. A block around this one records them too."""
    record: set[Path] = set()
    token = _records.set((*_records.get(), record))
    try:
        yield record
    finally:
        _records.reset(token)


def is_input(path: Path) -> bool:
    """Under any name: links and other spellings count."""
    known = set().union(*_records.get())
    return path.exists() and any(os.path.exists(each) and path.samefile(each) for each in known)
