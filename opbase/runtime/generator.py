"""A device's random generator, for the random operators that are given no seed."""

from opbase.runtime.operators.operator import Operator
from opbase.runtime.operators.registry import make_operator


class Generator:
    def __init__(self, seed: int = 0) -> None:
        self.seed, self.offset = seed, 0

    def seeded(self, operator: Operator) -> Operator:
        """The operator on the next sequence of the seed, which no other launch draws from."""
        self.offset += 1
        numbers = {"seed": self.seed, "offset": self.offset - 1}
        return make_operator(operator.name, operator.attrs | numbers)
