"""The chips and workloads that come with the package."""

import os
from pathlib import Path
from typing import Literal

from opbase.core.errors import OpbaseError, unknown

Kind = Literal["configs", "workloads"]
_PACKAGE = Path(__file__).parent.parent


def shipped_folder(kind: Kind) -> Path:
    """In a wheel the folder lies in the package, and in a checkout beside it."""
    return _PACKAGE / kind if (_PACKAGE / kind).is_dir() else _PACKAGE.parent / kind


def shipped_files(kind: Kind) -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped_folder(kind).rglob("*.yaml"))}


def find_file(kind: Kind, name: str | Path, relative_to: Path = Path()) -> Path:
    """The file at a path, or else the shipped one of that bare name."""
    path, noun = relative_to / name, "chip" if kind == "configs" else "workload"
    # Unlike Path.is_file, this does not raise on a name that is too long for a path.
    if os.path.isfile(path):
        return path
    shipped = shipped_files(kind)
    for spelling in (str(name).lower(), "".join(str(name).lower().split())):
        if spelling in shipped:
            return shipped[spelling]
    if str(name) and os.path.isdir(path):
        raise OpbaseError(f"'{path}' is a folder; name a {noun} file in it")
    if Path(name).suffix or os.sep in str(name):
        raise OpbaseError(f"no such {noun} file: '{path}'")
    raise OpbaseError(unknown(noun, str(name), shipped))
