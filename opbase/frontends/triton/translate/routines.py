"""What the compiler's library costs the scalar unit.

It makes each operation a call of a general routine, which checks sizes and alignments and works
out an instruction's fields before it issues any. A hand-written kernel does that when compiled.
"""

from collections.abc import Collection
from math import prod

import opbase.tile as tk
from opbase.core.layout import ceil_div
from opbase.tile.ir import expr
from opbase.tile.ir.nodes import Compute, Copy, Instruction, Loop, Mmad, instructions, walk
from opbase.tile.language.builder import current

# Scalar operations for one call, all fitted to vllm-ascend's kernels (see docs/accuracy.md).
_VECTOR_CALL = 27
_COPY_CALL = 60
_CUBE_COPY_CALL = 300
_MATMUL_CALL = 300
# For each element of a scalar loop, beyond the chip's own cost. Derived from Triton-Ascend's guide.
_LOOP_STEP = 10
# Fitted: before a core's first program, it reads the arguments and its code from memory.
_START = 1400

_ONE_AXIS_ONLY = frozenset(
    {"where", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
)


def add_start() -> None:
    builder = current()
    tk.var(0)
    instructions(builder.bodies[-1])[-1].setup = _START


def add_calls(stage: Loop, padded_widths: Collection[int], lanes: int) -> None:
    """Tiles of those widths have gaps between their rows. `lanes` cores share a tile's rows."""
    for statement in walk(stage.body):
        if isinstance(statement, Compute) and statement.name in ("fmax", "fmin"):
            statement.passes = statement.passes[: 1 + 3 * len(statement.reads)]  # tests for NaN
        if isinstance(statement, Instruction):
            statement.setup += _setup(statement, padded_widths, lanes)


def _setup(instruction: Instruction, padded_widths: Collection[int], lanes: int) -> int:
    spaces = {ref.space for ref in instruction.reads + instruction.writes}
    if isinstance(instruction, Copy):
        is_part_of_matmul = spaces & {"L0A", "L0B"}
        return 0 if is_part_of_matmul else _COPY_CALL if "UB" in spaces else _CUBE_COPY_CALL
    if isinstance(instruction, Mmad):
        return _MATMUL_CALL
    if not isinstance(instruction, Compute):
        return 0
    *outer, width = [*map(expr.high, instruction.sizes)] or [1]
    rows = ceil_div(prod(outer), lanes)
    if "scalar" in instruction.passes:
        return rows * width * _LOOP_STEP
    by_rows = instruction.name in _ONE_AXIS_ONLY or instruction.reduces is not None
    calls = rows if by_rows and width in padded_widths else 1
    return _VECTOR_CALL * calls * max(len(instruction.passes), 1)
