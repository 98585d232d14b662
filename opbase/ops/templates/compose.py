"""Builds a kernel from the kernels of other operators."""

from collections.abc import Sequence
from typing import Any

import opbase.tile as tk
from opbase.core.layout import Layout
from opbase.runtime.operators.operator import Operator, Tiling
from opbase.runtime.operators.registry import make_operator
from opbase.tile.checks.capacity import BufferOverflow, check_stages
from opbase.tile.language.builder import current
from opbase.tile.passes.pipelining import pipeline_loops


def inline(
    name: str,
    inputs: Sequence[tk.View],
    outputs: Sequence[tk.View] = (),
    tiling: Tiling | None = None,
    **attrs: Any,
) -> Sequence[tk.View]:
    """Traces an operator in place, as a stage of its own. Outputs not given are scratch tensors."""
    operator, given, builder = make_operator(name, attrs), tiling or {}, current()
    results, chosen = _prepared(operator, inputs, outputs, given)
    tk.barrier()
    while any(view.size for view in results):
        stages, operands = len(builder.kernel.stages) - 1, len(builder.kernel.operands)
        operator.trace_into(*inputs, *results, **chosen)
        pipeline_loops(builder.kernel)
        try:
            check_stages(builder.kernel, stages)
            break
        except BufferOverflow as overflow:
            smaller = operator.shrink_tiling(chosen, given, overflow)
            if smaller is None or smaller == chosen:
                raise
            chosen = smaller
            builder.rewind(stages, operands)
    tk.barrier()
    return results


def alongside(
    name: str,
    inputs: Sequence[tk.View],
    outputs: Sequence[tk.View] = (),
    tiling: Tiling | None = None,
    **attrs: Any,
) -> Sequence[tk.View]:
    """As `inline`, but in the stage at hand, for work that is independent of the rest of that."""
    operator = make_operator(name, attrs)
    results, tiling = _prepared(operator, inputs, outputs, tiling or {})
    operator.trace_into(*inputs, *results, **tiling)
    return results


def _prepared(
    operator: Operator, inputs: Sequence[tk.View], outputs: Sequence[tk.View], given: Tiling
) -> tuple[list[tk.View], Tiling]:
    layouts = [Layout(view.dims, view.dtype, view.strides, view.format) for view in inputs]
    missing = operator.outputs_for(layouts)[len(outputs) :]
    results = [*outputs, *[tk.scratch(x.shape, x.dtype, x.format) for x in missing]]
    return results, operator.choose_tiling(tk.chip(), layouts, given)
