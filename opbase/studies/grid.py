"""Grids of settings, as `--vary` gives them."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from opbase.core.documents import parse_value
from opbase.core.errors import OpbaseError

if TYPE_CHECKING:
    from opbase.frontends.workload import Workload

Axes = dict[str, list[Any]]
Point = dict[str, Any]

MAX_POINTS = 100_000
_RANGE = re.compile(r"(-?\d{1,18})\s*\.\.\s*(-?\d{1,18})(?:\s*:\s*([x*]?)(\d{1,18}))?")


def parse_axes(assignments: Iterable[str]) -> Axes:
    """From texts such as `n=256,512`, `n=256..4096:256` and `n=256..4096:x2`."""
    axes: Axes = {}
    for assignment in assignments:
        key, _, text = (part.strip() for part in assignment.partition("="))
        if not key or not text:
            raise OpbaseError(f"--vary needs KEY=A,B,..., such as n=512,1024, not {assignment!r}")
        if key in axes:
            raise OpbaseError(f"--vary gives {key!r} twice; list all its values in one")
        try:
            items = parse_value(f"[{unicodedata.normalize('NFKC', text)}]")
        except OpbaseError:
            raise OpbaseError(
                f"cannot read --vary {assignment!r}; put one comma between values, close every "
                "bracket, and quote text that has either"
            ) from None
        axes[key] = [value for item in items for value in _expanded(item)]
    return axes


def _expanded(item: Any) -> list[Any]:
    match = _RANGE.fullmatch(item) if isinstance(item, str) else None
    if match is None:
        return [item]
    first, last, step = int(match[1]), int(match[2]), int(match[4] or 1)
    if last < first or step < 1 or (match[3] and (step < 2 or first < 1)):
        raise OpbaseError(f"the range {item!r} does not rise; write 1..8, 0..64:16 or 1..64:x2")
    if match[3]:
        return [v for power in range(last.bit_length()) if (v := first * step**power) <= last]
    values = range(first, last + 1, step)
    check_size(len(values))
    return list(values)


def check_size(points: int) -> None:
    if points > MAX_POINTS:
        raise OpbaseError(f"{points:,} points are over the limit of {MAX_POINTS:,}; vary less")


def checked_axes(workload: Workload, vary: Mapping[str, Iterable[Any]]) -> Axes:
    """Drops repeated values. A key that takes none of its values is a mistake, not a result."""
    axes = distinct_axes(vary)
    for key, values in axes.items():
        _check_key(workload, key, values)
    return axes


def distinct_axes(vary: Mapping[str, Iterable[Any]]) -> Axes:
    axes: Axes = {}
    for key, given in vary.items():
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise OpbaseError(f"{key} needs a list of values to vary over, not {given!r}")
        plain = [v.tolist() if isinstance(v, np.generic | np.ndarray) else v for v in given]
        axes[key] = list({repr(value): value for value in plain}.values())
        if not axes[key]:
            raise OpbaseError(f"{key} has no values to vary over")
    check_size(prod(map(len, axes.values())))
    return axes


def _check_key(workload: Workload, key: str, values: list[Any]) -> None:
    errors = []
    for value in values:
        try:
            workload.with_settings({key: value})
            return
        except OpbaseError as error:
            errors.append(error)
    raise errors[0]


def points(axes: Mapping[str, Iterable[Any]]) -> list[Point]:
    """The last key varies fastest."""
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def value_text(value: Any) -> str:
    return "unset" if value is None else str(list(value) if isinstance(value, tuple) else value)


def settings_text(settings: Mapping[str, Any]) -> str:
    """As in "l1: [128, 256, 256], buffers: 2"."""
    return ", ".join(f"{key}: {value_text(value)}" for key, value in settings.items())


def tiling_text(tiling: Mapping[str, Any]) -> str:
    """A complete tiling has many keys that are not in use."""
    return settings_text({key: value for key, value in tiling.items() if value not in (None, ())})
