"""Finds the data that decides how much work a kernel does."""

from typing import NamedTuple

from opbase.core.source import Source
from opbase.tile.ir.nodes import ScalarLoad, TracedKernel, walk
from opbase.tile.ir.terms import loads_in


class SteeringLoad(NamedTuple):
    """A `tk.load` that decides sizes, loop counts or conditions."""

    operands: frozenset[int]  # whose contents at the kernel's start decide its value
    source: Source
    has_assumption: bool


def steering_loads(kernel: TracedKernel) -> list[SteeringLoad]:
    steering = set(loads_in(number for stage in kernel.stages for number in stage.control))
    return [
        SteeringLoad(frozenset([load.value.payload]), load.source, load.has_assumption)
        for stage in (kernel.stages if steering else ())
        for load in walk(stage.body)
        if isinstance(load, ScalarLoad) and load.value in steering
    ]


def steering_operands(kernel: TracedKernel) -> list[int]:
    """The operands whose contents lowering can use in place of assumptions."""
    operands = {operand for load in steering_loads(kernel) for operand in load.operands}
    return sorted(operands - kernel.written.keys())
