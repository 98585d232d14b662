"""The step that launches an operator."""

from typing import Any

from pydantic import Field

from opbase.frontends.workload.fields import Reference, References
from opbase.frontends.workload.scope import Scope
from opbase.frontends.workload.steps.base import Step
from opbase.runtime.calls import call_operator
from opbase.runtime.registry import make_operator, operator_class
from opbase.runtime.tensor import Tensor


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
        name = scope.choice(self.op, "op", lambda word: operator_class(word).name)
        operator = make_operator(name, scope.value(self.attrs, "attrs"))
        results = call_operator(
            operator,
            [scope.tensor(reference, "in") for reference in self.inputs],
            [_target(scope, reference) for reference in self.out],
            scope.value(self.tiling, "tiling"),
            scope.stream(self.stream),
        )
        for reference, result in zip(self.out, results, strict=False):
            if _target(scope, reference) is None:
                bound = scope.name(reference, "out")
                scope.memories[bound] = result
                scope.results.add(bound)


def _target(scope: Scope, reference: str) -> Tensor | None:
    """The tensor to write into. The name of an earlier result is given to the new one instead."""
    if scope.name(reference, "out") in scope.results or scope.find(reference, "out") is None:
        return None
    return scope.tensor(reference, "out")
