"""Chip files: finding them, following `extends`, and applying settings."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from hwmodel.spec.chip import Chip
from opbase.core.documents import Document, Keys, PlacedError, read_document, value_at
from opbase.core.errors import OpbaseError
from opbase.core.forms import validated
from opbase.core.shipped import find_file, shipped_folder

ChipLike = Chip | str | Path
MAX_EXTENDS = 32


def load_chip(chip: ChipLike, settings: Mapping[str, object] | None = None) -> Chip:
    """A chip by name or file. `settings` override dotted paths, as in {"ddr.size": "16 GiB"}."""
    if not isinstance(chip, ChipLike):
        raise OpbaseError(f"a chip is a name such as 'ascend910b2', or a file, not {chip!r}")
    if not isinstance(chip, Chip):
        chip = _load(find_file("configs", chip), ())
    if not settings:
        return chip
    return _changed(chip, settings, lambda _, problem: OpbaseError(f"chip setting: {problem}"))


def chip_in(document: Document, keys: Keys, extending: tuple[Path, ...] = ()) -> Chip:
    """The chip at a place in a file: a name, a path, or the keys of a chip file."""
    data = value_at(document.data, keys)
    if not isinstance(data, dict):
        try:
            path = find_file("configs", str(data), document.path.parent)
        except OpbaseError as error:
            raise document.error(keys, str(error)) from None
        if path.resolve() in extending or len(extending) > MAX_EXTENDS:
            raise document.error(
                keys, f"extending {data!r} goes in a circle, or over {MAX_EXTENDS} files deep"
            )
        return _load(path, extending)

    def blame(inner: Keys, problem: str) -> PlacedError:
        if "extends" not in data and problem.endswith("add it"):
            problem += ", or take the rest from a chip with 'extends: ascend910b2'"
        dotted = (*keys, ".".join(map(str, inner)))
        return document.error(dotted if dotted in document.lines else (*keys, *inner), problem)

    changes = {key: value for key, value in data.items() if key != "extends"}
    if not keys or "extends" not in data:
        changes = {"name": document.path.stem} | changes
    if "extends" not in data:
        return validated(Chip, changes, blame)
    base = chip_in(document, (*keys, "extends"), (*extending, document.path.resolve()))
    return _changed(base, changes, blame)


def _load(path: Path, extending: tuple[Path, ...]) -> Chip:
    if path.parent == shipped_folder("configs"):
        return _load_shipped(path)
    return chip_in(read_document(path), (), extending)


@cache
def _load_shipped(path: Path) -> Chip:
    return chip_in(read_document(path), ())


def _changed(
    chip: Chip, changes: Mapping[str, Any], blame: Callable[[Keys, str], OpbaseError]
) -> Chip:
    data = chip.model_dump()
    for dotted, value in changes.items():
        for key in reversed(dotted.split(".")):
            value = {key: value}
        data = _merged(data, value)
    return validated(Chip, data, blame)


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merged(base.get(key), value) for key, value in changes.items()}
