"""All the checks of a kernel's order and bounds, in one call."""

from opbase.core.errors import Status
from opbase.tile.checks.core_races import check_cores
from opbase.tile.checks.guards import check_guards
from opbase.tile.checks.pipe_races import check_pipes
from opbase.tile.checks.unwritten import check_unwritten
from opbase.tile.evaluate.recording import resolve
from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.nodes import Loop, TracedKernel
from opbase.tile.ir.plan import StagePlan
from opbase.tile.ir.scope import Data


def check_kernel(kernel: TracedKernel, given: Data | None = None, with_rows: bool = True) -> None:
    """Without the data of a launch it checks what holds for all, and with it what data decides."""
    data = resolve(kernel, given or {}, with_rows and given is not None)
    for stage in kernel.stages:
        plan = StagePlan(stage, kernel.chip)
        check_pipes(plan, kernel.manual_sync, data)
        check_guards(stage, data)
        check_cores(kernel, plan, data)
        if stage.resumes and isinstance(grid := stage.body[0], Loop) and grid.count > plan.cores:
            raise KernelError(
                f"deadlock: a grid with a tk.barrier inside needs a core for each of its "
                f"{grid.count} points, and has {plan.cores}; use fewer points with a tk.loop in "
                "each, or put the barrier between two grids",
                Status.DEADLOCK,
                stage.source,
            )
    if given is None:
        check_unwritten(kernel)
