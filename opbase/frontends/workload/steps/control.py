"""Steps that hold other steps."""

from collections.abc import Iterator

from pydantic import Field

from opbase.frontends.workload.fields import Formula, Name
from opbase.frontends.workload.scope import Scope
from opbase.frontends.workload.steps.base import Block


class Group(Block):
    """Steps that share one `when`."""

    key = "steps"

    def rounds(self, scope: Scope) -> Iterator[object]:
        yield


class Repeat(Block):
    """Runs its steps a number of times."""

    key = "repeat"
    repeat: Formula
    index: Name = Field("i", description="The param that counts from 0")

    def rounds(self, scope: Scope) -> Iterator[object]:
        count = scope.integer(self.repeat, self.key)
        with scope.given(**{self.index: 0}):
            for index in range(count):
                before = scope.steps_left
                scope.expect_steps(count - index, self.key)
                scope.params[self.index] = index
                yield
                if index == 0:
                    # Nested loops are refused after one round, and not when the limit is reached.
                    scope.expect_steps((before - scope.steps_left) * (count - 1), self.key)
