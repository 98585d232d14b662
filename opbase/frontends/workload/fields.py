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
    """The name of a variant, tensor or stream. Some become names of files."""
    if not (text.strip() and text.isprintable() and len(text.encode()) <= 200):
        raise ValueError(f"{quoted(text)} cannot be a name; use one short line of text")
    if re.search(r"^[/\\]|(^|[/\\])\.\.?($|[/\\])", text):
        raise ValueError(f"{quoted(text)} cannot be a name, since it reads as a path")
    return text


def _indexable(text: str) -> str:
    if "[" in text:
        raise ValueError(f"{quoted(text)} cannot be a name, since [ starts an index")
    return _label(text)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Formula = Annotated[Any, PlainValidator(_formula, json_schema_input_type=bool | float | str)]
# A list of formulas, or a param that holds one.
Formulas = Annotated[Any, PlainValidator(lambda v: v, json_schema_input_type=list[Any] | str)]
# What expressions can use.
Name = Annotated[str, AfterValidator(_name)]
Label = Annotated[str, AfterValidator(_label)]
# What a Reference starts with.
Indexable = Annotated[str, AfterValidator(_indexable)]
# `x`, a part of it such as `x[i, 0:4]`, or one of a family such as `lane[i % 2]`.
Reference = Label
References = Annotated[
    list[Reference], BeforeValidator(_listed, json_schema_input_type=list[str] | str)
]
