"""Moves the scalar work of a vector kernel to the vector core's own scalar unit."""

from hwmodel.program.instructions import Pipe
from opbase.tile.ir.nodes import ScalarInstruction, TracedKernel
from opbase.tile.ir.plan import StagePlan


def assign_scalar_units(kernel: TracedKernel) -> None:
    """Which kind of core runs a stage is known only once all of it has been traced."""
    for stage in kernel.stages if kernel.chip.is_split and kernel.has_run_time_scalars else ():
        plan = StagePlan(stage, kernel.chip)
        for instruction in plan.instructions if plan.kind == "vector" else ():
            if isinstance(instruction, ScalarInstruction):
                instruction.pipe = Pipe.VECTOR_SCALAR
