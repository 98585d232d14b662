"""Whether a batch fits in memory, and what would if it does not."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hwmodel.spec.units import format_size
from opbase.core.errors import OpbaseError, Status
from opbase.frontends.huggingface.deployment import Deployment
from opbase.frontends.huggingface.parts.delta import GatedDelta
from opbase.frontends.huggingface.precision import in_precision
from opbase.frontends.serving.batch import Batch
from opbase.frontends.serving.costs import StepCosts
from opbase.frontends.serving.memory import Memory, resident_memory
from opbase.frontends.serving.step import Chunk, Step

# Past this many tokens in a step, activations are measured on fewer prompts and scaled.
_PROBE_TOKENS = 1 << 16
# The allocator rounds sizes up and leaves gaps, so advice keeps this share of the memory free.
_SLACK = 0.02


def needed_memory(costs: StepCosts, batch: Batch) -> Memory:
    """`batch` is that of one data-parallel rank. Its largest steps set the activations."""
    plan, lane = costs.plan, batch.divided(min(costs.plan.parallel.pp, batch.size))
    tokens, count = lane.prefill_step(plan)
    probed = min(max(_PROBE_TOKENS // tokens, 1), count)
    last_whole = (lane.prompt // tokens - 1) * tokens
    resident = resident_memory(plan, batch.size, batch.tokens)
    heads = max((m.heads for m in plan.model.mixers if not isinstance(m, GatedDelta)), default=0)
    scores = count * heads // plan.parallel.tp * tokens * (last_whole + tokens)
    if not plan.fused and plan.dtype.nbytes(scores) > plan.chip.ddr.size:
        # Eager attention stores them all. That alone is too much, and would be slow to simulate.
        return resident._replace(activations=plan.dtype.nbytes(scores))
    peaks = [costs.peak_bytes(Step([Chunk(tokens, last_whole, probed)])) * count // probed]
    if batch.decode and resident.total <= plan.chip.ddr.size:
        peaks.append(costs.peak_bytes(Step((), np.full(lane.size, batch.tokens - 1))))
    return resident._replace(activations=max(peaks))


def check_fits(plan: Deployment, batch: Batch, need: Memory) -> None:
    """`batch` is the whole one."""
    chip, usable = plan.chip, plan.framework.usable_bytes(plan.chip)
    if need.total <= usable:
        return
    limit = f"its {format_size(chip.ddr.size)}"
    if usable < chip.ddr.size:
        limit = f"the {format_size(usable)} that {plan.framework.name} may use of {limit}"
    remedies = "; ".join(f"{each} would fit" for each in _remedies(plan, batch, need))
    raise OpbaseError(
        f"the model does not fit in the memory of {chip.name} with {plan.parallel}: each chip "
        f"needs {format_size(need.total)}, {format_size(need.total - usable)} more than {limit} "
        f"(weights {format_size(need.weights)}, KV cache {format_size(need.cache)}, activations "
        f"{format_size(need.activations)}); "
        + (remedies or "lower --batch, --prompt or --decode, or choose a chip with more memory"),
        Status.OUT_OF_MEMORY,
    )


def _remedies(plan: Deployment, batch: Batch, need: Memory) -> Iterator[str]:
    """More chips and narrower weights need no more activations, so those are taken as they are."""
    room = int(plan.framework.usable_bytes(plan.chip) * (1 - _SLACK))
    parallel, own = plan.parallel, batch.divided(plan.parallel.dp)

    def fits(other: Deployment) -> bool:
        return resident_memory(other, own.size, own.tokens).total + need.activations <= room

    if plan.chip.cluster:
        wider = (n for n in plan.model.rank_counts if n > parallel.tp and n % parallel.ep == 0)
        deeper = range(parallel.pp + 1, min(len(plan.model.blocks), 16) + 1)
        for key, sizes in (("tp", wider), ("pp", deeper)):
            splits = (replace(plan, parallel=replace(parallel, **{key: n})) for n in sizes)
            if found := next(filter(fits, splits), None):
                yield f"--{key} {getattr(found.parallel, key)}"
                break
    # Unless they are prefilled in chunks, fewer sequences also need fewer activations.
    fixed = need.activations if plan.framework.batch_tokens else 0
    count = (room - need.weights - fixed) * own.size // (need.total - need.weights - fixed)
    if count > 0:
        yield f"--batch {count * parallel.dp}"
    if plan.precision == plan.dtype.label:
        model, dtype = in_precision(plan.model, plan.chip, "w8a8")
        if fits(replace(plan, model=model, dtype=dtype)):
            yield "--dtype w8a8"
