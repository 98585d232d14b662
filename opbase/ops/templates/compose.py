"""Builds a kernel from the kernels of other operators."""

from collections.abc import Sequence
from typing import Any

import opbase.tile as tk
from opbase.core.layout import Layout
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import make_operator
from opbase.tile.checks.capacity import BufferOverflow, check_stages
from opbase.tile.language.builder import current


def inline(
    name: str,
    inputs: Sequence[tk.View],
    outputs: Sequence[tk.View] = (),
    tiling: Tiling | None = None,
    **attrs: Any,
) -> Sequence[tk.View]:
    """Traces an operator in place, as a stage of its own. Outputs not given are scratch tensors."""
    operator = make_operator(name, attrs)
    layouts = [Layout(view.dims, view.dtype, view.strides, view.format) for view in inputs]
    missing = operator.outputs_for(layouts)[len(outputs) :]
    results = [*outputs, *[tk.scratch(layout.shape, layout.dtype) for layout in missing]]
    given, builder = tiling or {}, current()
    chosen = operator.choose_tiling(builder.chip, layouts, given)
    tk.barrier()
    while any(view.size for view in results):
        stages, operands = len(builder.kernel.stages) - 1, len(builder.kernel.operands)
        operator.compute(*inputs, *results, **chosen)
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
