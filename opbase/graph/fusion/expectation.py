"""What a part of a fused kernel should give."""

from collections.abc import Sequence

from opbase.core.dtypes import Array, as_dtype
from opbase.core.layout import Layout
from opbase.core.region import Region
from opbase.core.source import Source
from opbase.runtime.launch.compiler import Compiled, compile_kernel, infer
from opbase.runtime.launch.execution import execute
from opbase.runtime.memory.contents import Contents
from opbase.runtime.operators.checking import Expectation


def trusted_result(part: Compiled, inputs: Sequence[Array]) -> Array:
    """The result of the part's own kernel if it agrees with the part's reference, else that.

    References alone will not do: a later part, such as a comparison, can turn a difference in the
    last place into any difference at all.
    """
    operator = part.operator
    if part.is_outdated:
        raise NotImplementedError
    layouts = tuple(Layout.dense(array.shape, as_dtype(array.dtype)) for array in inputs)
    outputs = infer(operator, layouts)
    compiled = compile_kernel(operator, part.timed.chip, layouts, outputs, part.given_tiling)
    operands = [(Contents(layout.nbytes), Region(0, layout)) for layout in layouts + outputs]
    for (contents, region), array in zip(operands, inputs, strict=False):
        contents.write(*region, array)
    execute(compiled, operands, Source(operator.name, 0), None)
    contents, region = operands[-1]
    result, expected = contents.read(*region), Expectation(operator, inputs)
    if expected.outputs is None:
        raise NotImplementedError  # so the fused kernel has no reference either
    if not any(expected.problems([result])):
        return result
    return expected.outputs[0].astype(result.dtype)
