"""Checks data against a pydantic model, and words the first fault for the file's author."""

import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from opbase.core.documents import Keys, value_at
from opbase.core.errors import OpbaseError, unknown

Model = TypeVar("Model", bound=BaseModel)
_EXPECTED = {
    "dict_type": "keys and values",
    "model_type": "keys and values",
    "list_type": "a list, like [a, b]",
    "tuple_type": "a list, like [a, b]",
    "string_type": "text",
    "too_short": "at least one item",
}
_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


def quoted(value: object) -> str:
    """A user's value for a message, cut short if it is long."""
    return "nothing" if value is None else _short.repr(value)


class Form(BaseModel):
    """A part of a user's file. It refuses unknown keys, and an empty value counts as left out."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _without_empty_values(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = keys_of(cls)
        for key in data:
            if key not in known:
                raise Fault((key,), _stray(key, data[key], known))
        return {key: value for key, value in data.items() if value is not None}


def _stray(key: str, value: Any, known: list[str]) -> str:
    if value is None and (str(key)[:1].isdigit() or str(key).endswith(")")):
        return f"a comma cuts {key!r} from its value; write 1000 for 1,000, [a, b] or 'min(a, b)'"
    return unknown("key", key, known)


class Fault(ValueError):
    """Raised by a validator to blame a value inside the one that it checks."""

    def __init__(self, keys: Keys, message: str) -> None:
        super().__init__(message)
        self.keys = keys


def keys_of(model: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in model.__pydantic_fields__.items()]


def validated(model: type[Model], data: Any, blame: Callable[[Keys, str], OpbaseError]) -> Model:
    """`blame` makes the error, from the path of the faulty value and what is wrong with it."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        # A misspelt key also leaves one missing, and the spelling is the cause.
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    keys: Keys = tuple(key for key in fault["loc"] if key != "[key]")
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, Fault):
        raise blame((*keys, *cause.keys), str(cause))
    if fault["type"] == "extra_forbidden":
        raise blame(keys, unknown("key", keys[-1], keys_of(_model_at(model, keys[:-1]))))
    label = ".".join(key for key in keys[-2:] if isinstance(key, str))
    if fault["type"] == "missing":
        raise blame(keys, f"the key '{label}' is missing; add it")
    with suppress(LookupError, TypeError):  # the fault holds '-1 KiB' as -1024
        fault["input"] = value_at(data, keys)
    raise blame(keys, f"{label}: {cause or problem(fault)}".removeprefix(": "))


def problem(fault: Mapping[str, Any]) -> str:
    """One of pydantic's faults, with the value that it found."""
    expected = _EXPECTED.get(fault["type"])
    rule = f"expected {expected}" if expected else fault["msg"].replace("Input should", "must")
    return f"{rule.split(', unable')[0].split(', got')[0]}, not {quoted(fault['input'])}"


def _model_at(model: Any, keys: Keys) -> Any:
    for key in keys:
        is_model = isinstance(model, type) and issubclass(model, BaseModel)
        model = model.model_fields[key].annotation if is_model else get_args(model)[-1]
        if type(None) in get_args(model):
            model = get_args(model)[0]
    return model
