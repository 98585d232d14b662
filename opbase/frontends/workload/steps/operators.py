"""The step that launches an operator."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic import Field

from opbase.core.errors import OpbaseError, Status
from opbase.core.forms import quoted
from opbase.frontends.plugins import describe_failure
from opbase.frontends.workload.fields import Reference, References
from opbase.frontends.workload.scope import Scope
from opbase.frontends.workload.signatures import conformed
from opbase.frontends.workload.steps.base import Step
from opbase.runtime.caller import call_site
from opbase.runtime.calls.operators import call_operator
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.operators.registry import make_operator, operator_class


class OpStep(Step):
    """Launches an operator: through the scheduler, or by hand on `stream`."""

    key = "op"
    op: str
    inputs: References = Field([], alias="in")
    out: References = Field(description="New names, or tensors to write into")
    attrs: dict[str, Any] = Field({})
    tiling: dict[str, Any] = Field({})
    stream: Reference | None = None

    def run(self, scope: Scope) -> None:
        kind = scope.choice(self.op, "op", operator_class)
        attrs = _settings(scope, self.attrs, "attrs", kind.init)
        tiling = _with_integers(_settings(scope, self.tiling, "tiling", kind.compute))
        inputs = [scope.tensor(reference, "in") for reference in self.inputs]
        targets = [_target(scope, reference) for reference in self.out]
        stream = scope.stream(self.stream)
        try:
            with scope.inside("attrs"):
                operator = make_operator(kind.name, attrs)
            results = call_operator(operator, inputs, targets, tiling, stream)
        except OpbaseError as error:
            place = scope.document.locate((*scope.keys, "tiling"))
            if place == call_site() or not _concerns(error, tiling):
                raise
            raise OpbaseError(f"{error} (the tiling is at {place})", error.status) from None
        except MemoryError:
            raise
        except Exception as error:
            # An operator, which may be a user's own, need not foresee every value in a file.
            raise OpbaseError(_refusal(kind.name, inputs, attrs | tiling, error)) from error
        for reference, target, result in zip(self.out, targets, results, strict=False):
            if target is None:
                name = scope.name(reference, "out")
                scope.memories[name] = result
                scope.results.add(name)


def _settings(
    scope: Scope, written: dict[str, Any], part: str, function: Callable[..., Any]
) -> dict[str, Any]:
    """A key that is empty, or whose param is, takes the operator's default."""
    if not written:
        return {}
    with scope.inside(part):
        settings = {
            key: scope.choice(value, key, partial(conformed, function, key))
            for key, value in written.items()
        }
    return {key: value for key, value in settings.items() if value is not None}


def _with_integers(value: Any) -> Any:
    """A tiling counts things, so `n / 4` and `1e3` are integers there."""
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _concerns(error: OpbaseError, tiling: dict[str, Any]) -> bool:
    words = set(re.findall(r"\w+", str(error)))
    return error.status is Status.INVALID_PARAM and not words.isdisjoint({"tiling", *tiling})


def _target(scope: Scope, reference: str) -> Tensor | None:
    """The tensor to write into. The name of an earlier result is given to the new one instead."""
    if scope.name(reference, "out") in scope.results or scope.find(reference, "out") is None:
        return None
    return scope.tensor(reference, "out")


def _refusal(name: str, inputs: list[Tensor], settings: dict[str, Any], error: Exception) -> str:
    given = ", ".join([*map(str, inputs), *(f"{k}: {quoted(v)}" for k, v in settings.items())])
    return f"{name} cannot run with {given}: {describe_failure(error)}"
