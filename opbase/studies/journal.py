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

    def __init__(self, path: Path | None, workload: Workload, options: object) -> None:
        self.path = path
        self._study = _digest(workload, options) if path else ""

    def read(self) -> dict[str, Any]:
        """The results so far, by key. Those of another workload or other options do not count."""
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


def _digest(workload: Workload, options: object) -> str:
    parts = [workload.document.data, workload.settings, workload.chip.fingerprint, options]
    parts += [plugin.read_bytes() for plugin in loaded_plugins()]
    params = {**workload.spec.params, **workload.settings}
    for tensor in workload.spec.tensors.values():
        file = workload.document.path.parent / str(params.get(tensor.file or "", tensor.file))
        if tensor.file is not None and file.is_file():
            parts += [file.stat().st_size, file.stat().st_mtime_ns]
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:16]
