"""Recorded requests, as CSV or JSON lines."""

import csv
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from io import StringIO
from itertools import chain, islice
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError
from opbase.core.forms import quoted
from opbase.core.inputs import read_text

MOST_REQUESTS = 1_000_000
Row = Mapping[str, Any]
# Our own names, then those of Mooncake, Azure, BurstGPT, Vidur and OpenAI's API, as letters alone.
_PROMPT = r"prompt|(prompt|input|context|request|numprefill)(tokens|length|len)"
_OUTPUT = r"output|(output|generated|response|completion|numdecode)(tokens|length|len)|decode"
_ARRIVAL = r"(arrival|arrivaltime|arrivedat|timestamp|time)(?P<unit>s|sec|seconds|ms|us)?"
_MICROSECONDS = {"ms": 1e3, "us": 1.0}
_LATEST_US = 1e16  # three centuries


class Recorded(NamedTuple):
    prompts: Array
    decodes: Array
    arrivals_us: Array | None  # from the first, in order
    notes: list[str]


def read_trace(path: Path, positions: int, most: int | None = None) -> Recorded:
    """Its first `most` rows. A request may have up to `positions` tokens."""
    text = read_text(path, 1 << 30, "cut it down to the requests of interest").lstrip("\ufeff")
    rows = _json_rows(text, path) if text.lstrip().startswith(("{", "[")) else _csv_rows(text, path)
    if (first := next(rows, None)) is None:
        raise OpbaseError(f"{path}: it has no requests")
    names, notes = [*first[1]], list[str]()
    prompt, output, arrival = (_column(path, names, x) for x in (_PROMPT, _OUTPUT, _ARRIVAL))
    if prompt is None or output is None:
        raise _lacks_columns(path, names)
    unit_us = _unit_us(arrival, prompt, notes)
    requests, empty = [], 0
    for line, row in islice(chain([first], rows), most or MOST_REQUESTS + 1):
        try:
            # Only our own `decode` leaves out the first token.
            tokens, outputs = (
                _count(row, prompt),
                _count(row, output) + (_letters(output) == "decode"),
            )
            if tokens + outputs - 1 > positions:
                raise OpbaseError(
                    f"it needs {tokens + outputs - 1} positions, and the model has {positions}"
                )
            time_us = 0.0 if arrival is None else _time_us(row, arrival, unit_us)
        except OpbaseError as error:
            raise OpbaseError(f"{path}:{line}: {error}") from None
        if tokens and outputs:
            requests.append((time_us, tokens, outputs - 1))
        else:
            empty += 1
    if not requests or len(requests) + empty > MOST_REQUESTS:
        raise OpbaseError(f"{path}: a trace needs from 1 to {MOST_REQUESTS:,} requests with tokens")
    notes += [f"{empty:,} requests of the trace have no tokens, and are left out"] * bool(empty)
    times, prompts, decodes = np.array(sorted(requests, key=lambda each: each[0])).T
    arrivals_us = None if arrival is None else times - times[0]
    return Recorded(prompts.astype(int), decodes.astype(int), arrivals_us, notes)


def _lacks_columns(path: Path, names: list[str]) -> OpbaseError:
    wanted = "should name prompt_tokens and output_tokens"
    return OpbaseError(f"{path}: its first line {wanted}, and has {quoted(names)}")


def _json_rows(text: str, path: Path) -> Iterator[tuple[int, Row]]:
    for number, line in enumerate(StringIO(text), 1):
        if line.strip():
            row = None
            with suppress(ValueError, RecursionError):
                row = json.loads(line)
            if not isinstance(row, dict):
                raise OpbaseError(f"{path}:{number}: JSON lines have one whole {{...}} on a line")
            yield number, row


def _csv_rows(text: str, path: Path) -> Iterator[tuple[int, Row]]:
    header = text.lstrip().partition("\n")[0]
    reader = csv.reader(
        StringIO(text), delimiter=max(",;\t", key=header.count), skipinitialspace=True
    )
    rows = (cells for cells in reader if any(cell.strip() for cell in cells))
    try:
        names = next(rows, [])
        if len(names) == 1:
            raise _lacks_columns(path, names)
        if len({*filter(None, names)}) < len([*filter(None, names)]):
            raise OpbaseError(f"{path}: two columns have the same name; remove one")
        for cells in rows:
            if any(cells[len(names) :]):
                raise OpbaseError(f"{path}:{reader.line_num}: it has more cells than the header")
            yield reader.line_num, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise OpbaseError(f"{path}:{reader.line_num}: it is not CSV: {error}") from None


def _letters(name: str) -> str:
    return re.sub(r"[^a-z]", "", name.lower().replace("µ", "u"))


def _column(path: Path, names: list[str], pattern: str) -> str | None:
    found = [name for name in names if re.fullmatch(pattern, _letters(name))]
    # Beside a count, a bare `prompt` or `output` is the text itself.
    found = [name for name in found if _letters(name) not in ("prompt", "output")] or found
    if len(found) > 1:
        raise OpbaseError(f"{path}: {found[0]!r} and {found[1]!r} say the same; remove one")
    return found[0] if found else None


def _unit_us(arrival: str | None, prompt: str, notes: list[str]) -> float:
    match = re.fullmatch(_ARRIVAL, _letters(arrival or ""))
    if (arrival, prompt) == ("timestamp", "input_length"):
        notes.append("the trace has Mooncake's columns, so its timestamps are read as milliseconds")
        return _MICROSECONDS["ms"]
    return _MICROSECONDS.get(match["unit"] if match else "", 1e6)


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and isfinite(number := float(value)):
            return number
    return None


def _count(row: Row, name: str) -> int:
    number = _number(row.get(name))
    if number is None or number < 0 or number % 1:
        raise OpbaseError(f"{name} is {quoted(row.get(name))}: it should be a number of tokens")
    return int(number)


def _time_us(row: Row, name: str, unit_us: float) -> float:
    if (number := _number(row.get(name))) is not None:
        if abs(number * unit_us) > _LATEST_US:
            raise OpbaseError(
                f"{name} is {quoted(row[name])}, which is too late for its unit; end the column's "
                "name in _ms or _us"
            )
        return number * unit_us
    try:
        moment = datetime.fromisoformat(str(row.get(name)).strip())
    except ValueError:
        raise OpbaseError(
            f"{name} is {quoted(row.get(name))}: it should be a number, or a time such as "
            "2025-01-31 18:17:03.979"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1e6
