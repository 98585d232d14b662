"""A launch of the simulator's own, written as an `Op Name`: `matmul(transpose_b=True)`."""

import ast
import re
from collections.abc import Mapping
from enum import Enum
from typing import Any

from opbase.core.dtypes import Format
from opbase.core.layout import Layout
from opbase.frontends.msprof.mapping import Call
from opbase.frontends.msprof.mapping.matmul import matrix
from opbase.frontends.msprof.rows import Row
from opbase.runtime.registry import freeze

_WRITTEN = re.compile(r"\w+\(.*\)")


def write_call(operator: str, attrs: Mapping[str, Any], tiling: Mapping[str, Any]) -> str:
    settings = {**attrs, "tiling": dict(tiling)} if tiling else attrs
    plain = {
        k: str(v) if isinstance(v, Enum | float) and not _is_finite(v) else v
        for k, v in settings.items()
    }
    return f"{operator}({', '.join(f'{key}={value!r}' for key, value in plain.items())})"


def _is_finite(value: object) -> bool:
    return isinstance(value, float) and abs(value) < float("inf")


def is_written_call(name: str) -> bool:
    return _WRITTEN.fullmatch(name) is not None


def read_call(row: Row) -> Call:
    """Only literals are read; nothing is run."""
    try:
        parsed = ast.parse(row.name, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        parsed = None
    if not isinstance(parsed, ast.Call):
        raise ValueError(f"{row.name[:80]!r} is not a call")
    attrs = {str(word.arg): ast.literal_eval(word.value) for word in parsed.keywords}
    tiling = dict(attrs.pop("tiling", {}))
    inputs = [
        Layout.dense(slot.shape, slot.dtype, Format(slot.format))
        if slot.format in ("NCHW", "NHWC")
        else matrix(slot)
        for slot in row.inputs
    ]
    return Call(row.name.partition("(")[0], tuple(inputs), freeze(attrs), freeze(tiling))
