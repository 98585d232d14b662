"""From captured launches to the program that a graph replays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opbase.graph.fusion import fuse
from opbase.graph.fusion.dataflow import Dataflow
from opbase.graph.memory.planning import MemoryPlan, eager_peak, footprint, plan_memory
from opbase.graph.options import Optimizations
from opbase.graph.report import Decision, MemoryFigures, Report
from opbase.graph.scheduler import Plan, promising_plans
from opbase.graph.scheduling.dry_run import Baseline, dry_run
from opbase.graph.scheduling.lanes import HostCosts
from opbase.graph.scheduling.merging import merged
from opbase.graph.scheduling.schedule import Schedule
from opbase.runtime.device import Device
from opbase.runtime.launch.launch import Launch
from opbase.runtime.launch.steering import steering_of
from opbase.runtime.memory.buffer import Buffer


class Results(NamedTuple):
    """The buffers that the captured launches make."""

    made: set[Buffer]
    held: set[Buffer]  # those that the program still referred to when the capture ended
    outputs: set[Buffer]  # those that outlive a replay
    are_named: bool  # by `keep`


class OptimizedGraph(NamedTuple):
    preparation: list[Launch]  # runs first, and again only when its inputs have changed
    launches: list[Launch]
    unplanned: Sequence[Launch]  # the same, with a buffer for each intermediate
    schedule: Schedule
    arena: Buffer
    report: Report


def optimize(
    device: Device, captured: Sequence[Launch], results: Results, options: Optimizations
) -> OptimizedGraph:
    flow = Dataflow(device, captured, results.made, results.outputs)
    fuse(flow, options)
    launches = flow.launches()
    plan, memory = _fastest(device, launches, flow.temporaries, options)
    decisions = flow.decisions + [
        _merge_decision([launches[number] for number in group], result)
        for group, result in zip(plan.groups, memory.launches, strict=True)
        if len(group) > 1
    ]
    lasting = footprint(results.outputs | {t.buffer for p in flow.preparation for t in p.outputs})
    figures = MemoryFigures(
        eager_peak(captured, results.made, results.held),
        lasting + memory.arena.size,
        lasting + memory.least_bytes,
    )
    if flow.preparation and device.memory.live_bytes + figures.planned_bytes > device.chip.ddr.size:
        program = optimize(device, captured, results, options._replace(fuse_qkv=False))
        reason = "the device has no room for stacked copies of the weights"
        program.report.decisions += [
            each._replace(result=None, reason=reason) for each in decisions if each.kind == "qkv"
        ]
        return program
    read = {tensor.buffer for launch in captured for tensor in launch.inputs}
    unnamed = 0 if results.are_named else len(results.outputs & read)
    report = Report(
        len(captured), len(plan.groups), plan.schedule.lanes, decisions, figures, unnamed
    )
    return OptimizedGraph(
        flow.preparation, memory.launches, memory.unplanned, plan.schedule, memory.arena, report
    )


def _fastest(
    device: Device, launches: list[Launch], temporaries: set[Buffer], options: Optimizations
) -> tuple[Plan, MemoryPlan]:
    def planned(plan: Plan) -> MemoryPlan:
        fewer = merged(launches, plan.groups)
        return plan_memory(device, fewer, plan.schedule, temporaries, options.plan_memory)

    in_order = Plan.in_order(len(launches))
    plain = planned(in_order)
    baseline = Baseline(device, plain.launches, (), True, steering_of(plain.unplanned))
    for plan in promising_plans(launches, HostCosts(), options.streams, options.merge):
        memory = planned(plan)
        if baseline.is_beaten_by(
            dry_run(device, memory.launches, plan.schedule, (), True, steering_of(memory.unplanned))
        ):
            return plan, memory
    return in_order, plain


def _merge_decision(parts: Sequence[Launch], result: Launch) -> Decision:
    names = tuple(part.compiled.operator.name for part in parts)
    reason = "they are independent, and cost less to run than to launch"
    return Decision("merge", names, result.compiled.operator.name, reason, result.source)
