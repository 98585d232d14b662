"""Builds a kernel from the kernels of other operators."""

from collections.abc import Sequence
from typing import Any

import opbase.tile as tk
from opbase.core.layout import Layout
from opbase.runtime.operator import Tiling
from opbase.runtime.registry import make_operator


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
    operator.compute(*inputs, *results, **operator.choose_tiling(tk.chip(), layouts, tiling or {}))
    tk.barrier()
    return results
