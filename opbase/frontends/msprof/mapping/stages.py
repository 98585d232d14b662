"""One launch that runs several of the library's kernels, with a barrier between them."""

from collections.abc import Sequence

import opbase.tile as tk
from opbase.core.layout import Layout
from opbase.frontends.msprof.mapping.rules import Call
from opbase.ops.templates.compose import inline
from opbase.runtime.operators.operator import Operator
from opbase.runtime.operators.registry import Frozen, make_operator

# An operator's name, its attributes, and the shapes of its inputs.
_Stage = tuple[str, Frozen, tuple[tuple[int, ...], ...]]


class _Stages(Operator):
    """Each stage after the first takes the result of the one before as its first input."""

    name, fetches_tiling = "kernels in stages", True

    def init(self, *, stages: Sequence[_Stage]) -> None:
        self.stages = stages
        self.name = " and ".join(name for name, _, _ in stages)

    def infer(self, *inputs: Layout) -> Sequence[Layout]:
        left, outputs = iter(inputs), list[Layout]()
        for name, attrs, shapes in self.stages:
            own = [Layout.dense(shapes[0], result.dtype) for result in outputs[:1]]
            own += [next(left) for _ in shapes[len(own) :]]
            outputs = [*make_operator(name, dict(attrs)).outputs_for(own)]
        return outputs

    def compute(self, *operands: tk.View) -> None:
        left, results = iter(operands), list[tk.View]()
        for number, (name, attrs, shapes) in enumerate(self.stages, 1):
            own = [result.reshape(*shapes[0]) for result in results[:1]]
            own += [next(left) for _ in shapes[len(own) :]]
            outputs = [*left] if number == len(self.stages) else []
            results = [*inline(name, own, outputs, **dict(attrs))]


def in_stages(first: Call, *later: Call) -> Call:
    calls = (first, *later)
    stages = tuple((c.operator, c.attrs, tuple(x.shape for x in c.inputs)) for c in calls)
    inputs = (*first.inputs, *[x for each in later for x in each.inputs[1:]])
    guess = next((each.guess for each in calls if each.guess), "")
    return Call(_Stages, inputs, (("stages", stages),), guess=guess)
