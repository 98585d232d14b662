"""Steps that hold other steps."""

from collections.abc import Iterator

from pydantic import Field

from opbase.frontends.workload.fields import Formula, Name
from opbase.frontends.workload.scope import Scope
from opbase.frontends.workload.steps.base import CompoundStep


class Group(CompoundStep):
    """Steps that share one `when`."""

    key = "steps"

    def rounds(self, scope: Scope) -> Iterator[None]:
        yield


class Repeat(CompoundStep):
    """Runs its steps a number of times."""

    key = "repeat"
    repeat: Formula
    index: Name = Field("i", description="The param that counts from 0")

    def expected_steps(self, scope: Scope) -> int:
        count = scope.integer(self.repeat, self.key)
        with scope.given(**{self.index: 0}):
            return count and count * super().expected_steps(scope)

    def rounds(self, scope: Scope) -> Iterator[None]:
        scope.expect_steps(self.expected_steps(scope), self.key)
        count = scope.integer(self.repeat, self.key)
        with scope.given(**{self.index: 0}):
            for index in range(count):
                scope.expect_steps(1, self.key)
                scope.update(**{self.index: index})
                yield
