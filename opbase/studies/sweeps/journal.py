"""The finished points of a sweep, kept on disk so that an interrupted sweep resumes."""

import hashlib
import json
import os
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

import opbase
from opbase.core.files import Kind, check_output, checksum
from opbase.core.python_state import Snapshot
from opbase.frontends.workload import Workload
from opbase.runtime.operators.registry import users_operators

_JOURNAL = Kind.starting("an unfinished sweep", r'\n(\[("[0-9a-f]{0,16}("|$)|$)|$)')
_LARGEST_HASHED = 64 << 20
_WRITING = os.O_WRONLY | os.O_RDWR
_NOT_INPUTS = (
    "/proc/",
    "/sys/",
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(str(Path(opbase.__file__).parents[1] / name) + os.sep for name in ("opbase", "hwmodel")),
)


class Journal:
    """A line of JSON for each point and the files that it read. With no path it keeps nothing."""

    def __init__(self, path: Path | None, options: object) -> None:
        self.path = path
        self._stamp = cache(_stamp)  # as first seen, so an edit during the sweep is noticed too
        if path is not None:
            check_output(path, _JOURNAL)
            installed_at = os.stat(opbase.__file__).st_mtime_ns
            kernels = Snapshot(users_operators()).describe()
            self._study = _hashed([options, installed_at, kernels])

    def read(self) -> dict[str, Any]:
        """The results so far, by key, but for those of other options or of files that changed."""
        if self.path is None or not self.path.is_file():
            return {}
        found, stamp = {}, cache(_stamp)
        for line in self.path.read_bytes().splitlines():
            with suppress(ValueError, TypeError):  # a line that the interruption cut short
                study, key, result, files = json.loads(line)
                if study == self._study and all(stamp(f) == was for f, was in files.items()):
                    found[key] = result
        return found

    def add(self, key: str, result: Any, inputs: Iterable[Path]) -> None:
        if self.path is not None:
            files = {
                name: self._stamp(name) for name in map(str, {*inputs} - {self.path.absolute()})
            }
            with self.path.open("a", encoding="utf-8") as file:
                # Starting with the line break sets this entry apart from one that was cut short.
                file.write("\n" + json.dumps([self._study, key, result, files]))

    def discard(self) -> None:
        if self.path is not None:
            self.path.unlink(missing_ok=True)


def digest(workload: Workload) -> str:
    """Changes with the workload, its place and its chip."""
    document, settings = workload.document, sorted(workload.settings.items())
    return _hashed([document.path, document.data, workload.chip.fingerprint, settings])


@cache
def opened_files() -> set[Path]:
    """From now on, all that this process reads outside libraries: users' code may open anything."""
    files: set[Path] = set()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | Path) and not arguments[2] & _WRITING:
            name = os.path.abspath(arguments[0])
            if not name.startswith(_NOT_INPUTS):
                is_cached = "__pycache__" in name and name.endswith(".pyc")
                files.add(Path(source_from_cache(name) if is_cached else name))

    sys.addaudithook(note)
    return files


def _stamp(name: str) -> str:
    if not os.path.isfile(name):
        return "folder" if os.path.isdir(name) else "missing"
    status = os.stat(name)
    if status.st_size <= _LARGEST_HASHED:
        return checksum(Path(name))
    # Every write changes `ctime`, even one that keeps the size and restores `mtime`.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _hashed(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:16]
