"""The finished points of a sweep, kept on disk so that an interrupted sweep resumes."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from opbase.frontends.plugins import loaded_plugins
from opbase.frontends.workload import Workload


class Journal:
    """One line of JSON for each point. With no path it keeps nothing."""

    def __init__(self, path: Path | None, options: object) -> None:
        self.path = path
        self._study = _hashed([options, *map(Path.read_bytes, loaded_plugins())]) if path else ""

    def read(self) -> dict[str, Any]:
        """The results so far, by key. Those of other options or plugins do not count."""
        if self.path is None or not self.path.is_file():
            return {}
        found = {}
        for line in self.path.read_bytes().splitlines():
            with suppress(ValueError, TypeError):  # a line that the interruption cut short
                study, key, result = json.loads(line)
                if study == self._study:
                    found[key] = result
        return found

    def add(self, key: str, result: Any) -> None:
        if self.path is not None:
            with self.path.open("a", encoding="utf-8") as file:
                # Starting with the line break sets this entry apart from one that was cut short.
                file.write("\n" + json.dumps([self._study, key, result]))

    def discard(self) -> None:
        if self.path is not None:
            self.path.unlink(missing_ok=True)


def digest(workload: Workload) -> str:
    """Changes with the workload, its chip, and the data and model files that it reads."""
    parts: list[object] = [workload.document.data, workload.chip.fingerprint]
    parts += sorted(workload.settings.items())
    params = {**workload.spec.params, **workload.settings}
    names = [tensor.file for tensor in workload.spec.tensors.values() if tensor.file]
    for name in [*names, *workload.model_names().values()]:
        with suppress(OSError, ValueError):  # a shipped model, or a point that cannot run
            status = (workload.document.path.parent / str(params.get(name, name))).stat()
            parts += [status.st_size, status.st_mtime_ns]
    return _hashed(parts)


def _hashed(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:16]
