"""Finds the data that decides how much work a kernel does."""

from typing import NamedTuple

from opbase.core.source import Source
from opbase.tile.ir.footprints import sites
from opbase.tile.ir.nodes import Copy, Definition, TracedKernel
from opbase.tile.passes.dataflow import Dataflow, Node, nodes_of


class SteeringLoad(NamedTuple):
    """A `tk.load` or a `tk.while_` that decides sizes, loop counts or conditions."""

    operands: frozenset[int]  # whose contents at the kernel's start decide its value
    source: Source
    has_assumption: bool


def steering_loads(kernel: TracedKernel) -> list[SteeringLoad]:
    if not (roots := _control(kernel)):
        return []
    flow = Dataflow(kernel)

    def is_while(node: Node) -> bool:
        loop = flow.early_exits.get(node) if isinstance(node, Definition) else None
        return loop is not None and loop.early_exit is not None and loop.early_exit.is_while

    steering = flow.closure(roots, lambda node: node in flow.loads or is_while(node))
    found = [
        SteeringLoad(_operands(flow, {node}), node.source, node.has_assumption)
        for node in [*flow.loads, *filter(is_while, flow.early_exits)]
        if node in steering
    ]
    return [load for load in found if load.operands]


def steering_inputs(kernel: TracedKernel) -> tuple[list[int], list[str]]:
    """The operands and the launch scalars whose values lowering can use in place of assumptions."""
    if not kernel.has_run_time_scalars:
        return [], []
    flow, roots = Dataflow(kernel), _control(kernel)
    for site in (site for stage in kernel.stages for site in sites(stage.body)):
        is_copy = isinstance(site.instruction, Copy)  # whose mask changes no time
        roots |= nodes_of([site.view.offset]) if is_copy else flow.address_of(site)
    scalars = [name for name in flow.inputs(roots) if isinstance(name, str)]
    return sorted(_operands(flow, roots)), sorted(scalars)


def _control(kernel: TracedKernel) -> set[Node]:
    stages = kernel.stages if kernel.has_run_time_scalars else ()
    return nodes_of(number for stage in stages for number in stage.control)


def _operands(flow: Dataflow, roots: set[Node]) -> frozenset[int]:
    return frozenset(operand for operand in flow.inputs(roots) if isinstance(operand, int))
