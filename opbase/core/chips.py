"""Chip files: finding them, following `extends`, and applying settings."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hwmodel.chip import Chip
from opbase.core.documents import read_document
from opbase.core.errors import OpbaseError
from opbase.core.shipped import find_file, shipped_folder

ChipLike = Chip | str | Path


def load_chip(chip: ChipLike, settings: Mapping[str, object] | None = None) -> Chip:
    """A chip by name or file. `settings` override dotted paths, as in {"ddr.size": "16 GiB"}."""
    if not isinstance(chip, Chip):
        chip = _load(find_file("configs", chip), ())
    if not settings:
        return chip
    data = chip.model_dump()
    for dotted, value in settings.items():
        for key in reversed(dotted.split(".")):
            value = {key: value}
        data = _merged(data, value)
    return _validated(data, "chip setting")


def _load(path: Path, extending: tuple[Path, ...]) -> Chip:
    if path.parent == shipped_folder("configs"):
        return _load_shipped(path)
    return _read(path, extending)


@cache
def _load_shipped(path: Path) -> Chip:
    return _read(path, ())


def _read(path: Path, extending: tuple[Path, ...]) -> Chip:
    document = read_document(path)
    data = {"name": path.stem, **document.data}
    if "extends" in data:
        if path.resolve() in extending:
            raise OpbaseError(f"{document.locate(['extends'])}: the chip extends itself")
        base = find_file("configs", str(data.pop("extends")), path.parent)
        data = _merged(_load(base, (*extending, path.resolve())).model_dump(), data)
    return _validated(data, str(path))


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merged(base.get(key), value) for key, value in changes.items()}


def _validated(data: dict[str, Any], where: str) -> Chip:
    try:
        return Chip.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise OpbaseError(f"{where}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
