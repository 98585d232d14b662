"""A workload as text again, with its settings and its chip written in."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from hwmodel.spec.chip import Chip
from opbase.core.chips import load_chip
from opbase.core.documents import Document, Keys, dump_yaml, is_dumped
from opbase.core.files import Kind, is_sealed
from opbase.core.shipped import shipped_files
from opbase.frontends.workload.spec import WorkloadSpec

WRITTEN_WORKLOAD = Kind(
    "a workload",
    lambda text: text.startswith("version: 1\nchip:") and (is_sealed(text) or is_dumped(text)),
)


class Writable(Protocol):
    @property
    def document(self) -> Document: ...
    @property
    def spec(self) -> WorkloadSpec: ...
    @property
    def chip(self) -> Chip: ...
    @property
    def settings(self) -> Mapping[str, Any]: ...
    def chip_of(self, variant: str) -> Chip: ...
    def file_names(self, kind: str) -> dict[Keys, str]: ...


def workload_yaml(workload: Writable, folder: Path) -> str:
    """Its paths lead from `folder` to the same files."""
    document, spec = workload.document, workload.spec
    params = {**spec.params, **workload.settings}
    variants = {name: dict(own or {}) for name, own in spec.variants.items()}
    for name, own in variants.items():
        if "chip" in own:
            own["chip"] = _written_chip(workload.chip_of(name))
    files: dict[Keys, str] = {
        ("tensors", k, "file"): t.file for k, t in spec.tensors.items() if t.file
    }
    for key in ("model", "script", "serve", "engine", "trace"):
        files |= workload.file_names(key)
    for holder in (params, *variants.values()):
        for param in holder.keys() & files.values():
            holder[param] = _moved(str(holder[param]), document.path.parent, folder)
    for keys, file in files.items():
        if file not in params:
            document = document.with_value(keys, _moved(file, document.path.parent, folder))
    data = {"version": spec.version, "chip": None, **document.data}
    data["chip"] = _written_chip(workload.chip)
    data |= {key: part for key, part in (("params", params), ("variants", variants)) if part}
    return dump_yaml(data)


def _moved(name: str, before: Path, after: Path) -> str:
    # What is not a file is the name of a shipped model.
    if not os.path.exists(before / name):
        return name
    return os.path.relpath((before / name).resolve(), after.resolve())


def _written_chip(chip: Chip) -> Any:
    """Its name if it is a shipped one, and otherwise all that it takes to rebuild it."""
    data = chip.model_dump(mode="json")
    if chip.name not in shipped_files("configs"):
        return data
    changes = _differences(load_chip(chip.name).model_dump(mode="json"), data)
    return {"extends": chip.name, **changes} if changes else chip.name


def _differences(base: Any, data: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(data, dict)):
        return data
    return {k: _differences(base.get(k), v) for k, v in data.items() if v != base.get(k)}
