"""The chips and workloads that come with the package."""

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
    if (relative_to / name).is_file():
        return relative_to / name
    shipped = shipped_files(kind)
    if str(name).lower() in shipped:
        return shipped[str(name).lower()]
    if Path(name).suffix:
        raise OpbaseError(f"no such file: '{relative_to / name}'")
    raise OpbaseError(unknown("chip" if kind == "configs" else "workload", str(name), shipped))
