"""Profiles and kernel tables: from cells of text to launches."""

import json
import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import zip_longest
from math import prod
from pathlib import Path

from opbase.core.dtypes import DType, as_dtype
from opbase.core.errors import OpbaseError, unknown
from opbase.core.layout import Shape
from opbase.frontends.msprof.database import is_database, read_database
from opbase.frontends.msprof.rows import Protocol, Row, Slot
from opbase.frontends.msprof.table import Table, read_csv
from opbase.runtime.operators.registry import Frozen, freeze

DURATION = "Task Duration(us)"
MAX_ELEMENTS = 1 << 36
MAX_ROTATION = 1024
# Types that the simulator lacks move like one of the same width. They are matched by prefix.
_STAND_INS = {
    ("qint16", "quint16"): DType.INT16,
    ("double", "float64", "uint64", "complex64", "complex128", "string"): DType.INT64,
    ("complex32", "qint32"): DType.INT32,
    ("int2", "uint2", "qint8", "quint8", "hifloat8", "float6", "dual"): DType.INT8,
    ("float4",): DType.FLOAT4_E2M1FN,
    ("bfloat",): DType.BFLOAT16,
    ("undefined", "unknown", "null", "resource", "variant"): DType.FLOAT32,
}
# MindSpore's names, which msprof also ends with an underscore.
_DTYPES = {"int": DType.INT32, "uint": DType.UINT32, "uint1": DType.UINT8}
_FORMATS = {
    "FRACZ": "FRACTAL_Z", "FRAC_Z": "FRACTAL_Z", "FRACTALZ": "FRACTAL_Z", "NZ": "FRACTAL_NZ",
    "FRAC_NZ": "FRACTAL_NZ", "FRACTALNZ": "FRACTAL_NZ", "FRACTAL_Z_G": "FRACTAL_Z",
}  # fmt: skip
# A size of -1, as the profiler's unsigned field holds it.
_DYNAMIC_SIZE = 2**32 - 1
_ROW_COLUMNS = (
    "OP Type", "Op Name", "Task Type", "HF32 Eligible", "Attributes", "Device_id", "Input Shapes",
    "Input Data Types", "Input Formats", "Output Shapes", "Output Data Types", "Output Formats",
)  # fmt: skip


@dataclass
class Profile:
    table: Table
    rows: list[Row]
    protocols: list[Protocol] | None  # None for a profile, whose rows ran one after another

    @cached_property
    def measured_us(self) -> list[float | None]:
        return self.table.numbers(DURATION)


def read_table(path: str | Path) -> Table:
    return read_database(Path(path)) if is_database(Path(path)) else read_csv(Path(path))


def read_profile(source: str | Path | Table) -> Profile:
    table = source if isinstance(source, Table) else read_table(source)
    path = table.path
    if not any(shapes.strip('";') for shapes in table.column("Input Shapes")) and not any(
        table.column("Output Shapes")
    ):
        raise OpbaseError(
            f"{path}: the profile has no 'Input Shapes', so there is nothing to predict from; "
            "record it again at profiler level 1 or above (msprof --task-time=l1, or "
            "ProfilerLevel.Level1 with record_shapes=True)"
        )
    if not table.has("Input Data Types"):
        raise OpbaseError(f"{path}: the column 'Input Data Types' is missing")
    if not table.has("OP Type") and not table.has("Op Name"):
        raise OpbaseError(f"{path}: the column 'OP Type' (or 'Type') is missing")
    rows, protocols = [], []
    cells = zip(*map(table.column, ("Rotation", "Timer", *_ROW_COLUMNS)), strict=True)
    for number, (rotation, timer, *described) in enumerate(cells):
        try:
            rows.append(_row(*described))
            protocols.append(_protocol(rotation, timer))
        except OpbaseError as error:
            raise table.error(number, str(error)) from None
    if all(row.flaw for row in rows):
        raise table.error(0, rows[0].flaw)
    is_table = table.has("Rotation") or table.has("Timer") or not table.has("Output Shapes")
    return Profile(table, rows, protocols if is_table else None)


def _row(
    op_type: str, name: str, task: str, hf32: str, attrs: str, device: str, *tensors: str
) -> Row:
    (inputs, flaw), (outputs, later_flaw) = _slots(*tensors[:3]), _slots(*tensors[3:])
    op_type = op_type or name.rpartition("_")[2] or name
    flaw = flaw or later_flaw if op_type else "the row has no 'OP Type'"
    uses_hf32 = hf32.upper() in ("YES", "TRUE")
    return Row(op_type, inputs, outputs, _attributes(attrs), name, task, uses_hf32, device, flaw)


@lru_cache(maxsize=4096)
def _slots(shapes: str, dtypes: str, formats: str) -> tuple[tuple[Slot, ...], str]:
    """The tensors, and the first flaw. A tensor that cannot be read counts as absent."""
    if not shapes and not dtypes:
        return (), ""
    parts = [
        [part.strip() for part in text.strip('"').split(";")] for text in (shapes, dtypes, formats)
    ]
    slots, flaw = [], ""
    for shape, dtype, format in zip_longest(*parts, fillvalue=""):
        format = re.sub(r"^FORMAT_|(_C0_\d+|_)?(:.*)?$", "", format.upper()) or "ND"
        try:
            if shape and not dtype:
                raise OpbaseError(f"the shapes {shapes!r} outnumber the data types {dtypes!r}")
            slot = Slot(_shape(shape), _dtype(dtype or "undefined"), _FORMATS.get(format, format))
        except OpbaseError as error:
            slot, flaw = Slot(), flaw or str(error)
        slots.append(slot)
    return tuple(slots), flaw


def _shape(text: str) -> Shape:
    sizes = [size.strip() for size in text.strip("[]()").split(",")] if text.strip("[]()") else []
    if not all(size.isdecimal() and len(size) < 20 for size in sizes):
        raise OpbaseError(f"{text!r} is not a shape; expected whole sizes, such as 128,4096")
    shape = tuple(map(int, sizes))
    if _DYNAMIC_SIZE in shape:
        raise OpbaseError(f"the shape {text!r} has a size that was not known at launch")
    if prod(filter(None, shape)) > MAX_ELEMENTS or len(shape) > 32:
        raise OpbaseError(f"the shape {text!r} is past the limit of 2^36 elements in 32 axes")
    return shape


def _dtype(text: str) -> DType:
    name = text.lower().removeprefix("dt_").removesuffix("_")
    for prefixes, dtype in _STAND_INS.items():
        if name.startswith(prefixes):
            return dtype
    return _DTYPES.get(name) or as_dtype(name)


@lru_cache(maxsize=4096)
def _attributes(text: str) -> Frozen:
    try:
        attrs = json.loads(text or "{}")
        if isinstance(attrs, dict):
            return freeze({key: _unquoted(value) for key, value in attrs.items()})
    except (ValueError, RecursionError):
        pass
    raise OpbaseError(f'Attributes {text[:80]!r} is not a JSON object, such as {{"dim": -1}}')


def _unquoted(value: object) -> object:
    """Tables made from YAML have numbers, lists and booleans as text, such as "1e-5"."""
    try:
        return json.loads(value.lower()) if isinstance(value, str) else value
    except ValueError:
        return value


def _protocol(rotation: str, timer: str) -> Protocol:
    if timer.lower() not in ("", "profiler", "event"):
        raise OpbaseError(unknown("Timer", timer, ("profiler", "event")))
    whole, _, fraction = rotation.replace(",", ".").partition(".")
    if rotation and not (whole.isdecimal() and len(whole) < 9 and not fraction.strip("0")):
        raise OpbaseError(f"Rotation {rotation!r} is not a count of copies")
    if int(whole or 0) > MAX_ROTATION:
        raise OpbaseError(f"Rotation {rotation} is past the limit of {MAX_ROTATION} copies")
    return Protocol(int(whole or 0), timer.lower() == "event")
