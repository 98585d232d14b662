"""Finds the variables that a graph's block carries from one run to the next, as in `h = 2 * h`."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from types import FrameType, ModuleType
from typing import Any, NamedTuple
from weakref import ProxyTypes, ref

from opbase.core.python_objects import OURS, attributes, is_followed, package_of
from opbase.core.region import Region
from opbase.core.source import PACKAGE_FOLDER
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.tensor import Tensor

Path = tuple[Any, ...]  # a variable, and then keys, positions and attributes
# Limits on the search: how deep it goes, the objects that it follows, and all members that it sees.
_DEPTH, _MOST_VALUES, _MOST_SEEN = 12, 20_000, 1_000_000
# These hold no tensor. A dead proxy would raise at any question.
_SKIPPED = frozenset({int, float, bool, str, bytes, type(None), *ProxyTypes})


class Rebinding(NamedTuple):
    old: ref[Buffer]  # a strong one would keep it reachable
    region: Region
    new: Tensor


class Variables:
    """Which tensor each variable of a running function names."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame
        self._before = {path: (ref(t.buffer), t.region) for path, t in self._tensors()}

    def rebound(self) -> list[Rebinding]:
        """Those that now name another tensor of the same shape and type."""
        found = {}  # an old tensor feeds one new one at most, and the other way round
        for path, new in self._tensors():
            if (old := self._before.get(path)) and old[0]() not in (None, new.buffer):
                layout = old[1].layout
                if (layout.shape, layout.dtype) == (new.shape, new.dtype):
                    found[old[0]] = Rebinding(*old, new)
        return [*{each.new.buffer: each for each in found.values()}.values()]

    def _tensors(self) -> list[tuple[Path, Tensor]]:
        frame = self._frame
        if frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
            return []
        own = frame.f_locals
        shared = {name: value for name, value in frame.f_globals.items() if name[:2] != "__"}
        found = [
            (path, value)
            for path, value in islice(_values({**shared, **own}), _MOST_VALUES)
            if isinstance(value, Tensor)
        ]
        if type(own) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            own.clear()  # a copy that the frame keeps, and that would keep its tensors alive
        return found


def _values(variables: Mapping[str, Any]) -> Iterator[tuple[Path, Any]]:
    """Breadth first, so that a long list hides no plain variable."""
    level: list[tuple[Path, Any]] = [((), variables)]
    seen, left = set[int](), _MOST_SEEN
    for _ in range(_DEPTH):
        outer, level = level, []
        for path, holder in outer:
            if id(holder) in seen:
                continue
            seen.add(id(holder))
            members = [*islice(_members(holder), min(_MOST_VALUES, left))]
            left -= len(members)
            for key, value in members:
                if type(value) not in _SKIPPED:
                    level.append(((*path, key), value))
                    yield level[-1]


def _members(value: Any) -> Any:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    if isinstance(value, type | ModuleType):
        return attributes(value).items() if is_followed(value, ()) else ()
    return () if package_of(type(value)) in OURS else attributes(value).items()
