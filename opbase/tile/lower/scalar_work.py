"""Describes the scalar unit's instructions, and the copies that it issues one by one."""

from math import gcd, prod

from hwmodel.program.instructions import ScalarWork, Transfer
from hwmodel.spec.chip import RouteName
from opbase.core.layout import ceil_div
from opbase.tile.ir.expr import SOURCES
from opbase.tile.ir.nodes import Gather, Indexed, ScalarInstruction, ScalarLoad
from opbase.tile.ir.terms import parts


def scalar_work(instruction: ScalarInstruction) -> ScalarWork:
    """An address is part of the cost of issue, so only a new value's arithmetic counts."""
    spaces = [ref.space for ref in instruction.reads + instruction.writes]
    steps = () if isinstance(instruction, ScalarLoad) else parts([instruction.value])
    operations = sum(
        step.op not in ("index", "float32", "bounded", "wrap", *SOURCES) for step in steps
    )
    return ScalarWork(spaces.count("GM"), 0, spaces.count("UB"), operations)


def indexed_work(move: Indexed, sizes: tuple[int, ...], lanes: int, access: int | None) -> Transfer:
    """One copy for each index, or for each contiguous run of the row that it names."""
    table, axes = move.table, move.indices.ndim
    count, run = prod(sizes[:axes]), 1
    for size, stride in reversed([*zip(sizes[axes:], table.strides[1:], strict=True)]):
        count, run = (count, run * size) if stride == run else (count * size, run)
    lanes = min(lanes, sizes[0]) if len(sizes) > 1 else 1
    alignment = gcd(512, *[table.dtype.nbytes(n) for n in (table.strides[0], run)])
    route: RouteName = "gm_to_ub" if isinstance(move, Gather) else "ub_to_gm"
    return Transfer(
        route, ceil_div(count, lanes), table.dtype.nbytes(run), alignment, access,
        lanes=lanes, scattered=True,
    )  # fmt: skip
