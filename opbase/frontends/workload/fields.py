"""The kinds of value that the keys of a workload take."""

import keyword
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PlainValidator

from opbase.core.forms import quoted


def _formula(value: Any) -> Any:
    if not isinstance(value, int | float | str):
        raise ValueError(f"expected a number or arithmetic over params, not {quoted(value)}")
    return value


def _name(text: str) -> str:
    if not text.isidentifier() or keyword.iskeyword(text) or len(text.encode()) > 200:
        raise ValueError(f"{quoted(text)} cannot be a name; use a word of letters, digits and _")
    return text


def _label(text: str) -> str:
    if not re.fullmatch(r"\w([\w .+=-]*\w)?", text) or len(text.encode()) > 200:
        raise ValueError(
            f"{quoted(text)} cannot name a folder of results; use letters, digits, _ and -"
        )
    return text


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Formula = Annotated[Any, PlainValidator(_formula, json_schema_input_type=bool | float | str)]
# A list of formulas, or a param that holds one.
Formulas = Annotated[Any, PlainValidator(lambda v: v, json_schema_input_type=list[Any] | str)]
Name = Annotated[str, AfterValidator(_name)]
Label = Annotated[str, AfterValidator(_label)]
# `x`, a part of it such as `x[i, 0:4]`, or one of a family such as `lane[i % 2]`.
Reference = str
References = Annotated[
    list[Reference], BeforeValidator(_listed, json_schema_input_type=list[str] | str)
]
