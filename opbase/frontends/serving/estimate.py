"""The latency, throughput and memory of a static batch."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from opbase.core.chips import ChipLike, load_chip
from opbase.core.validation import Validation, validation_of
from opbase.frontends.huggingface.config.reading import read_config
from opbase.frontends.huggingface.decoder import Decoder
from opbase.frontends.huggingface.deployment import Deployment, deploy
from opbase.frontends.huggingface.parts.forward import Group
from opbase.frontends.model_files import model_file
from opbase.frontends.result import VariantResult
from opbase.frontends.serving.batch import Batch, run_step
from opbase.frontends.serving.capacity import check_fits, needed_memory
from opbase.frontends.serving.costs import STRETCH, StepCosts
from opbase.frontends.serving.memory import Memory
from opbase.frontends.serving.passes import open_devices
from opbase.frontends.serving.step import US_PER_SECOND, Chunk, Cost, Step
from opbase.runtime.device import DEFAULT_CHIP


@dataclass
class Estimate:
    plan: Deployment
    batch: Batch
    prefill: Cost  # until every sequence has its first token
    decode: Cost | None  # the mean for each later token
    memory: Memory
    simulated_steps: int
    notes: list[str]

    @property
    def total_us(self) -> float:
        return self.prefill.time_us + (
            self.batch.decode * self.decode.time_us if self.decode else 0
        )

    @property
    def tokens_per_second(self) -> float | None:
        """While decoding, over the whole batch."""
        return self.batch.size * US_PER_SECOND / self.decode.time_us if self.decode else None

    @property
    def prefill_tokens_per_second(self) -> float:
        return self.batch.size * self.batch.prompt * US_PER_SECOND / self.prefill.time_us

    @property
    def whole(self) -> Cost:
        steps = [(self.prefill, 1), *([(self.decode, self.batch.decode)] if self.decode else [])]
        return Cost.total(self.total_us, [(cost.kernels_us, times) for cost, times in steps])

    @property
    def validation(self) -> Validation:
        return validation_of(self.plan.chip, self.whole.operators_us)

    def to_json(self) -> dict[str, Any]:
        batch, decode = self.batch, self.decode
        return {
            **self.plan.to_json(),
            "batch": batch.size,
            "prompt": batch.prompt,
            "decode": batch.decode,
            "prefill_us": self.prefill.time_us,
            "decode_us_per_token": decode and decode.time_us,
            "total_us": self.total_us,
            "tokens_per_second": self.tokens_per_second,
            "prefill_tokens_per_second": self.prefill_tokens_per_second,
            "peak_memory_bytes": self.memory.total,
            "memory_bytes": self.memory._asdict(),
            "operators_us": {
                "prefill": self.prefill.operators_us,
                "decode": decode.operators_us if decode else {},
            },
            "bounds_us": {
                "request": self.whole.bounds_us,
                "prefill": self.prefill.bounds_us,
                "decode": decode.bounds_us if decode else {},
            },
            "simulated_steps": self.simulated_steps,
            "notes": self.notes,
            "validation": self.validation.to_json(),
        }

    def traced(self) -> tuple[VariantResult, str]:
        """A few steps with all their layers, on the first chip, and which they are."""
        plan = self.plan
        batch = self.batch.divided(plan.parallel.dp * plan.parallel.pp)
        (device,) = open_devices(
            load_chip(plan.chip, {"ddr.size": "1000 TB"}), plan.parallel.ranks, False
        )
        starts = sorted({batch.prompt, batch.tokens - 1}) if batch.decode else []
        with device.current():
            decoder = Decoder(plan, batch.cache_capacity(plan))
            for group in (
                next(batch.prefills(plan)),
                *(Group(1, (n,) * batch.size) for n in starts),
            ):
                run_step(decoder, plan, group, batch.prompt)
        device.trace.chip = plan.chip
        run = VariantResult(plan.mode, device.now_us, device.trace, self.memory.total)
        return (
            run,
            f"the first prefill step, and {len(starts)} of the {batch.decode:,} decode steps",
        )


def estimate(
    plan: Deployment, batch: Batch, *, every_step: bool = False, exact: bool = False
) -> Estimate:
    """The batch is shared among the data-parallel ranks, and cut up to fill a pipeline."""
    own = batch.divided(plan.parallel.dp)
    recurring = own.divided(min(plan.parallel.pp, own.size)).recurring_sizes(plan)
    costs = StepCosts(plan, recurring)
    memory = needed_memory(costs, own)
    check_fits(plan, batch, memory)
    if every_step or exact:
        costs = StepCosts(plan, recurring, every_step, exact)
    prefill, decode = static_costs(costs, own)
    steps = ceil(batch.decode / plan.tokens_a_step)
    notes = plan.notes
    if own.size > (most := plan.framework.batch_sequences or own.size):
        notes.append(f"{own.size:,} sequences at once need a limit above the engine's {most:,}")
    simulated = steps if costs.every_step else min(steps, costs.decode_lengths)
    return Estimate(plan, batch, prefill, decode, memory, simulated, notes)


def static_costs(costs: StepCosts, batch: Batch) -> tuple[Cost, Cost | None]:
    """Of the prefill and of a token, for one data-parallel rank's batch."""
    plan = costs.plan
    lanes, gain = min(plan.parallel.pp, batch.size), plan.tokens_a_step
    lane = batch.divided(lanes)
    chunks = [Chunk(group.tokens, group.starts[0], group.count) for group in lane.prefills(plan)]
    prefill = _summed(costs, lanes, ((Step([c]), times) for c, times in Counter(chunks).items()))
    prefill = prefill._replace(time_us=prefill_us(costs, lanes, chunks, batch.prompt))
    if not batch.decode:
        return prefill, None
    steps, most = ceil(batch.decode / gain), 1 if costs.every_step else STRETCH
    stretches = [(done, min(most, steps - done)) for done in range(0, steps, most)]
    decodes = (
        (Step((), np.full(lane.size, batch.prompt + (done + (n - 1) / 2) * gain)), n / batch.decode)
        for done, n in stretches
    )
    return prefill, _summed(costs, lanes, decodes)


def prefill_us(costs: StepCosts, lanes: int, chunks: list[Chunk], prompt: int) -> float:
    """Each lane sends these chunks. In a pipeline, it waits only for those that end prompts."""
    durations = {chunk: costs.duration(Step([chunk])) for chunk in {*chunks}}
    free_us, ready_us = [0.0] * costs.plan.parallel.pp, [0.0] * lanes
    for chunk, lane in product(chunks, range(lanes)):
        now_us = ready_us[lane]
        for stage, time_us in enumerate(durations[chunk].stages_us):
            now_us = free_us[stage] = max(now_us, free_us[stage]) + time_us
        waits = chunk.start + chunk.tokens == prompt or len(free_us) == 1
        ready_us[lane] = now_us + durations[chunk].host_us if waits else free_us[0]
    return max(ready_us)


def _summed(costs: StepCosts, lanes: int, steps: Iterable[tuple[Step, float]]) -> Cost:
    listed = [*steps]
    time_us = sum(costs.duration(step).turn_us(lanes) * times for step, times in listed)
    return Cost.total(time_us, ((costs.cost(step).kernels_us, times) for step, times in listed))


def estimate_model(config: str | Path, chip: ChipLike = DEFAULT_CHIP, **options: Any) -> Estimate:
    """`opbase model` for a config.

    It takes batch, prompt, decode, tp, dp, pp, ep, dtype, kv_dtype, fused, engine, mtp and
    acceptance.
    """
    sizes = {key: options.pop(key, None) for key in ("batch", "prompt", "decode")}
    plan = deploy(read_config(model_file(config)), load_chip(chip), **options)
    return estimate(plan, Batch.checked(plan, **sizes))
