"""The table of steps. A subclass of Step with a `key` adds itself to it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import Field, PlainValidator

from opbase.core.errors import unknown
from opbase.core.forms import Fault, Form, keys_of, quoted
from opbase.frontends.workload.fields import Formula
from opbase.frontends.workload.scope import Scope

STEP_KINDS: dict[str, type[Step]] = {}


class Step(Form):
    key: ClassVar[str]  # the key that says what kind of step this is
    when: Formula = Field(True, description="The step runs only if this holds")

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "key" in vars(cls):
            STEP_KINDS[cls.key] = cls

    def run(self, scope: Scope) -> None:
        raise NotImplementedError

    def expected_steps(self, scope: Scope) -> int:
        """About how many steps running it takes, so that too many are refused at the start."""
        return 1


def _step(data: Any) -> Step:
    if isinstance(data, str) and data in STEP_KINDS:
        data = {data: None}
    if not isinstance(data, dict) or not data:
        raise Fault((), f"a step is keys and values, like 'op: matmul', not {quoted(data)}")
    kinds = [STEP_KINDS[key] for key in data if key in STEP_KINDS]
    if not kinds:
        common = {key for kind in STEP_KINDS.values() for key in keys_of(kind)}
        stray = next((key for key in data if key not in common), None)
        if stray is None:
            raise Fault((), f"the step has none of the keys {', '.join(sorted(STEP_KINDS))}")
        raise Fault((stray,), unknown("step", stray, STEP_KINDS))
    # One kind's key may be an option of another, as `steps` is of `repeat`.
    kind = max(kinds, key=lambda kind: sum(other.key in keys_of(kind) for other in kinds))
    return kind.model_validate(data)


STEP_SCHEMA_MARK = "a step"
Steps = list[
    Annotated[
        Step,
        PlainValidator(
            _step, json_schema_input_type=Annotated[Any, Field(description=STEP_SCHEMA_MARK)]
        ),
    ]
]


class CompoundStep(Step):
    """A step that only says when its inner steps run, so that ranks can take them in turn."""

    steps: Steps = Field(min_length=1)

    def rounds(self, scope: Scope) -> Iterator[None]:
        """Yields each time that the inner steps should run."""
        raise NotImplementedError

    def expected_steps(self, scope: Scope) -> int:
        total = 0
        for number, step in enumerate(self.steps):
            with scope.inside("steps", number):
                total += step.expected_steps(scope) if scope.flag(step.when, "when") else 1
        return total

    def run(self, scope: Scope) -> None:
        for _ in self.rounds(scope):
            scope.run(self.steps, "steps")
