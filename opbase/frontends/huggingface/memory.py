"""The memory that a deployment needs on each chip, and what would fit if it does not."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from hwmodel.spec.chip import Chip
from hwmodel.spec.units import format_size
from opbase.core.chips import load_chip
from opbase.core.errors import OpbaseError, Status
from opbase.frontends.huggingface.architecture import Architecture
from opbase.frontends.huggingface.deployment import Deployment
from opbase.frontends.huggingface.server import Server
from opbase.frontends.huggingface.shard import cache_layout, stored_layouts
from opbase.frontends.huggingface.weights import layer_weights, outer_weights

# Past this many prompt tokens, activations are measured on part of the batch and scaled.
_PROBE_TOKENS = 1 << 16
# The allocator rounds sizes up and leaves gaps, so advice keeps this share of the memory free.
_SLACK = 0.02


class Memory(NamedTuple):
    """Bytes on each chip."""

    weights: int
    cache: int
    activations: int = 0  # the peak of all else

    @property
    def total(self) -> int:
        return sum(self)


def resident_memory(model: Architecture, plan: Deployment) -> Memory:
    weights = sum(layout.nbytes for _, layout in stored_layouts(outer_weights(model), plan))
    cache = 0
    for block, count in Counter(model.blocks).items():
        layouts = stored_layouts(layer_weights(model, block), plan)
        weights += count * sum(layout.nbytes for _, layout in layouts)
        cache += count * 2 * cache_layout(model, block, plan).nbytes
    return Memory(weights, cache)


def needed_memory(model: Architecture, plan: Deployment, chip: Chip) -> Memory:
    """Activations come from two layers of each kind, on a chip with room for anything."""
    short = replace(model, blocks=tuple(dict.fromkeys(model.blocks)) * 2)
    part = replace(plan, batch=max(min(plan.batch, _PROBE_TOKENS // plan.prompt), 1))
    server = Server(short, part, load_chip(chip, {"ddr.size": "1000000 TB"}))
    tables = server.device.memory.live_bytes - resident_memory(short, part).total
    passes = max(map(server.pass_bytes, (0, plan.tokens - 1) if plan.decode else (0,)))
    activations = tables + passes * plan.batch // part.batch
    return resident_memory(model, plan)._replace(activations=activations)


def does_not_fit(model: Architecture, plan: Deployment, chip: Chip) -> OpbaseError:
    need, size = needed_memory(model, plan, chip), chip.ddr.size
    verdict = (
        f"{format_size(need.total - size)} more than its {format_size(size)}"
        if need.total > size
        else f"too near its {format_size(size)} to leave room for the allocator's gaps"
    )
    return OpbaseError(
        f"the model does not fit in the memory of {chip.name} with --tp {plan.tp}: each chip needs "
        f"{format_size(need.total)}, {verdict} (weights {format_size(need.weights)}, KV cache "
        f"{format_size(need.cache)}, activations {format_size(need.activations)}); "
        f"{_remedies(model, plan, chip, need)}",
        Status.OUT_OF_MEMORY,
    )


def _remedies(model: Architecture, plan: Deployment, chip: Chip, need: Memory) -> str:
    room = int(chip.ddr.size * (1 - _SLACK))

    def fits(other: Deployment) -> bool:
        return (
            resident_memory(model, other).total <= room
            and needed_memory(model, other, chip).total <= room
        )

    counts = model.rank_counts if chip.cluster else []
    tp = next((n for n in counts if n > plan.tp and fits(replace(plan, tp=n))), None)
    remedies = [f"--tp {tp} would fit" if tp else "no --tp would fit"]
    batch = min(
        (room - need.weights) * plan.batch // (need.cache + need.activations), plan.batch - 1
    )
    if batch > 0 and fits(replace(plan, batch=batch)):
        remedies.append(f"--batch {batch} would fit")
    if not plan.quantized and fits(replace(plan, quantized=True)):
        remedies.append("--dtype w8a8 would fit")
    if tp is None and len(remedies) == 1:
        remedies.append("lower --batch, --prompt or --decode, or choose a chip with more memory")
    return "; ".join(remedies)
