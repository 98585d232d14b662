"""A CSV file as a profiler writes it or a spreadsheet saves it, with its columns found by name."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

from opbase.core.errors import OpbaseError
from opbase.core.inputs import read_text

MAX_FILE_BYTES = 1 << 30
_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 50
# Header generations, by their names in lower case with only letters and digits.
_ALIASES = {
    "type": "optype",
    "name": "opname",
    "acceleratorcore": "tasktype",
    "durationus": "taskdurationus",
    "duration": "taskdurationus",
    "taskduration": "taskdurationus",
    "averagedurationus": "taskdurationus",
    "us": "taskdurationus",
    "blockdim": "blocknum",
    "mixblockdim": "mixblocknum",
}
_LANDMARKS = {"optype", "opname", "inputshapes", "inputdatatypes", "taskdurationus"}
_LANDMARKS |= {"k", "numtokens"}  # of tables of whole calls
_MISSING = {"", "N/A", "NA", "#N/A", "NAN", "NULL", "NONE", "-"}
_TOTALS = {"total", "grand total", "合计", "总计"}
_DECIMAL_COMMA = re.compile(r"\.\d{3},|,(\d{1,2}|\d{4,})([eE].*)?$|(^0|\d{4}),")
_DECIMAL_POINT = re.compile(r",\d{3}[.,]|\.(\d{1,2}|\d{4,})([eE].*)?$|(^0|\d{4})\.")


def column_key(title: str) -> str:
    key = re.sub("[^a-z0-9]", "", re.sub("[µμ]", "u", title.lower()))
    return _ALIASES.get(key, key)


@dataclass
class Table:
    path: Path
    separator: str
    header: list[str]
    records: list[list[str]]
    lines: list[int]  # where each record ends in the file

    def has(self, title: str) -> bool:
        return column_key(title) in map(column_key, self.header)

    def column(self, title: str) -> list[str]:
        """A column's cells, with "" for those that are missing."""
        if not self.has(title):
            return [""] * len(self.records)
        at = [column_key(name) for name in self.header].index(column_key(title))
        cells = [normalize("NFKC", record[at]).strip() for record in self.records]
        return ["" if cell.upper() in _MISSING else cell for cell in cells]

    def numbers(self, title: str) -> list[float | None]:
        """A column of measurements. Its cells together show which mark is the decimal one."""
        cells = [re.sub(r"[\s']|[uµμ]s$", "", cell) for cell in self.column(title)]
        comma = any(map(_DECIMAL_COMMA.search, cells))
        point = any(map(_DECIMAL_POINT.search, cells))
        # Spreadsheets separate with semicolons where the comma is the decimal mark.
        comma |= self.separator == ";" and not any("." in cell for cell in cells)
        marks = str.maketrans({",": ".", ".": None} if comma and not point else {",": None})
        numbers: list[float | None] = []
        for number, cell in enumerate(cells):
            if "," in cell and comma == point:
                raise self.error(
                    number, f"{title} {cell!r} is ambiguous; save numbers with a decimal point"
                )
            try:
                numbers.append(_measurement(cell.translate(marks)) if cell else None)
            except ValueError:
                raise self.error(number, f"{title} {cell!r} is not a number of 0 or more") from None
        return numbers

    def error(self, record: int, cause: str) -> OpbaseError:
        return OpbaseError(f"{self.path}:{self.lines[record]}: {cause}")


def _measurement(text: str) -> float:
    value = float(text)
    if not 0 <= value < 1e30:
        raise ValueError(text)
    return value


def read_csv(path: Path) -> Table:
    text = read_text(path, MAX_FILE_BYTES, "export fewer steps")
    start, separator = _find_header(path, text)
    records = _records(path, text, start, separator)
    table = Table(path, separator, [title.strip() for title in next(records)[1]], [], [])
    while not table.header[-1]:
        table.header.pop()
    keys = [column_key(title) for title in table.header]
    for title, key in zip(table.header, keys, strict=True):
        if key in _LANDMARKS and keys.count(key) > 1:
            raise OpbaseError(f"{path}:{start + 1}: two columns mean {title!r}; remove one")
    width = len(keys)
    for line, record in records:
        if len(record) < width or any(map(str.strip, record[width:])):
            raise OpbaseError(
                f"{path}:{line}: the row has {len(record)} cells and the header has {width}; "
                "is the file cut short, or a shape not in quotes?"
            )
        cells = [cell.strip() for cell in record[:width]]
        if cells != table.header and next(filter(None, cells)).lower() not in _TOTALS:
            table.records.append(record[:width])
            table.lines.append(line)
    if not table.records:
        raise OpbaseError(f"{path}: there are no rows under the header")
    return table


def _find_header(path: Path, text: str) -> tuple[int, str]:
    """The number of lines above the header, and the separator."""
    for number, line in enumerate(text.split("\n", _MAX_TITLE_LINES)[:_MAX_TITLE_LINES]):
        for separator in _SEPARATORS:
            if len(_LANDMARKS.intersection(map(column_key, line.split(separator)))) > 1:
                return number, separator
    raise OpbaseError(
        f"{path}: found no header with the columns 'OP Type' (or 'Type') and 'Input Shapes'; "
        "give an op_summary or kernel_details CSV file, or msprof's .db"
    )


def _records(path: Path, text: str, start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    body = io.StringIO(text.split("\n", start)[-1])
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for record in reader:
            if any(map(str.strip, record)):
                yield start + reader.line_num, record
    except csv.Error as error:
        raise OpbaseError(
            f"{path}:{start + reader.line_num}: {error}; is the file cut short?"
        ) from None
