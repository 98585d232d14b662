"""Finds the tiles that stay on chip across the barriers inside a grid."""

from opbase.tile.ir.memory import Storage
from opbase.tile.ir.nodes import TracedKernel, instructions, phases


def mark_kept_tiles(kernel: TracedKernel) -> None:
    for stages in (group for group in phases(kernel.stages) if len(group) > 1):
        spans: dict[Storage, tuple[int, int]] = {}
        for number, stage in enumerate(stages):
            for instruction in instructions(stage.body):
                for ref in instruction.reads + instruction.writes:
                    spans[ref.storage] = spans.get(ref.storage, (number, number))[0], number
        for storage, (first, last) in spans.items():
            for stage in stages[first : last + 1] if storage.owner and first < last else ():
                stage.kept.append(storage)
