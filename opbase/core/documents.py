"""YAML files that remember the line of each value."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from opbase.core.errors import OpbaseError, Status
from opbase.core.inputs import read_text
from opbase.core.source import Source

Keys = tuple[str | int, ...]
MAX_FILE_BYTES = 16 << 20
MAX_DEPTH = 40
MAX_VALUES = 1_000_000  # with aliases expanded

_WORDS: dict[str, Any] = {"": None, "~": None, "null": None, "true": True, "false": False}
_WORDS |= {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf}
_INTEGER = re.compile(r"[-+]?\d[\d_]{0,63}(?<!_)", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_TEXT_TAG = "tag:yaml.org,2002:str"


class PlacedError(OpbaseError):
    """An error whose message already starts with the place to mend."""


@dataclass(frozen=True)
class Document:
    path: Path
    data: dict[str, Any]
    lines: dict[Keys, int] = field(default_factory=dict)

    def locate(self, keys: Sequence[str | int]) -> Source:
        """The line of the value at a path of keys, or of the nearest value that holds it."""
        path = tuple(keys)
        while path and path not in self.lines:
            path = path[:-1]
        return Source(str(self.path), self.lines.get(path, 0))

    def with_value(self, keys: Keys, value: Any) -> Document:
        return Document(self.path, _replaced(self.data, keys, value), self.lines)

    def error(
        self, keys: Sequence[str | int], message: str, status: Status = Status.INVALID_PARAM
    ) -> PlacedError:
        return PlacedError(f"{self.locate(keys)}: {message}", status)


def value_at(data: Any, keys: Keys) -> Any:
    for key in keys:
        data = data[key]
    return data


def _replaced(data: Any, keys: Keys, value: Any) -> Any:
    copy = data.copy()
    copy[keys[0]] = _replaced(data[keys[0]], keys[1:], value) if keys[1:] else value
    return copy


def read_document(path: Path) -> Document:
    text = read_text(path, MAX_FILE_BYTES, "keep data in .npy files, and loops in `repeat` steps")
    reader = _Reader(text.encode(), str(path))
    data = reader.read()
    if not isinstance(data, dict):
        raise PlacedError(f"{path}:1: expected keys and values, such as 'chip: ascend910b2'")
    return Document(path, data, reader.lines)


def parse_value(text: str) -> Any:
    """A value from the command line, read as it would be in a file."""
    if not text.lstrip().startswith(("[", "{", '"', "'")):
        return _plain(text.strip())
    return _Reader(text.encode(errors="replace"), repr(text)).read()


def dump_yaml(data: Any, inline: bool = True) -> str:
    """With `inline`, the innermost lists and mappings each take one line."""
    style = None if inline else False
    text: str = yaml.safe_dump(
        data, sort_keys=False, allow_unicode=True, default_flow_style=style, width=100
    )
    return text


def is_dumped(text: str) -> bool:
    """Whether it is just as `dump_yaml` would write it, with no comment or layout of a user's."""
    try:
        return dump_yaml(yaml.load(text, yaml.CSafeLoader)) == text
    except yaml.YAMLError:
        return False


def _plain(text: str) -> Any:
    """An unquoted scalar by the rules of YAML 1.2, where 1e3 is a number and `off` is a word."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"0\d+", text):
        return text  # so that [4,096] is an error, and not 4 and 96
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    if len(text) <= 64 and _FLOAT.fullmatch(text):
        return float(text)
    return text


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


class _Reader:
    """Builds plain data from the parser's events, so that limits hold before memory is spent."""

    def __init__(self, content: bytes, name: str) -> None:
        self.lines: dict[Keys, int] = {(): 1}
        self._content, self._name = content, name
        self._events: Iterator[Any] = yaml.parse(content, yaml.CSafeLoader)
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # value, size and height
        self._values = self._deepest = 0

    def read(self) -> Any:
        documents = []
        try:
            for event in self._events:
                if isinstance(event, yaml.DocumentStartEvent):
                    value = self._value(next(self._events), ())
                    if value is not None:
                        documents.append(value)
                    if len(documents) > 1:
                        raise self._error(event, "a second document starts here; keep one a file")
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except yaml.reader.ReaderError as error:
            line = self._content.count(b"\n", 0, error.position) + 1
            raise PlacedError(
                f"{self._name}:{line}: {error.reason}; save it as plain text in UTF-8"
            ) from None
        return documents[0] if documents else None

    def _value(self, event: Any, keys: Keys) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"*{event.anchor} names no finished &{event.anchor}")
            value, size, height = self._anchors[event.anchor]
            self._count(event, size, len(keys) + height)
            return value
        if event.tag not in (None, _TEXT_TAG):
            raise self._error(event, f"the tag {event.tag!r} is not allowed; use plain values")
        values_before, deepest_outside, self._deepest = self._values, self._deepest, 0
        self._count(event, 1, len(keys))
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag else _plain(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._sequence(keys)
        else:
            value = self._mapping(keys)
        if event.anchor:
            size, height = self._values - values_before, self._deepest - len(keys)
            self._anchors[event.anchor] = value, size, height
        self._deepest = max(self._deepest, deepest_outside)
        return value

    def _sequence(self, keys: Keys) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            here = (*keys, len(items))
            self.lines[here] = _line(event)
            items.append(self._value(event, here))
        return items

    def _mapping(self, keys: Keys) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "a key must be a plain name; quote text that has { or [")
            here = (*keys, event.value)
            if event.value in entries:
                raise self._error(
                    event,
                    f"duplicate key {event.value!r}, first on line {self.lines[here]}; keep one",
                )
            self.lines[here] = _line(event)
            entries[event.value] = self._value(next(self._events), here)
        merged = entries.pop("<<", [])
        for base in merged if isinstance(merged, list) else [merged]:
            if not isinstance(base, dict):
                raise self._error(event, f"<< merges keys and values, not {base!r}")
            entries = base | entries
        return entries

    def _count(self, event: Any, values: int, depth: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise self._error(event, f"nested deeper than the limit of {MAX_DEPTH} levels")
        if self._values > MAX_VALUES:
            raise self._error(
                event,
                f"over the limit of {MAX_VALUES:,} values, aliases expanded; use a `repeat` step",
            )

    def _error(self, event: Any, message: str) -> PlacedError:
        return PlacedError(f"{self._name}:{_line(event)}: {message}")

    def _syntax_error(self, error: Any) -> PlacedError:
        line = error.problem_mark.line
        lines = self._content.decode(errors="replace").splitlines()
        text = lines[line] if line < len(lines) else ""
        remedy = "check the indentation, brackets and quotes"
        if "\t" in text:
            remedy = "indent with spaces, not tabs"
        elif text.startswith("```"):
            remedy = "remove the ``` lines of Markdown"
        elif re.search(r"\w\[", text):
            remedy = 'inside [ ] or { }, quote a name that has an index, as in ["x[i]", w]'
        elif odd := re.search(
            r"(?m)^[^#\n]*?([：，\xa0\u3000])", "\n".join(lines[: line + 1][-2:])
        ):
            remedy = f"type plain punctuation and spaces, not {unicodedata.name(odd[1]).lower()}"
        context = ""
        if error.context and error.context_mark and error.context_mark.line != line:
            context = f" {error.context} from line {error.context_mark.line + 1}"
        return PlacedError(f"{self._name}:{line + 1}: not YAML: {error.problem}{context}; {remedy}")
