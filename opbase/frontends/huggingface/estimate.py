"""The latency, throughput and memory of a deployment."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hwmodel.spec.chip import Chip
from opbase.core.chips import ChipLike, load_chip
from opbase.core.errors import OpbaseError, Status
from opbase.frontends.huggingface.architecture import Architecture
from opbase.frontends.huggingface.config import read_config
from opbase.frontends.huggingface.deployment import Deployment, deploy
from opbase.frontends.huggingface.memory import (
    Memory,
    does_not_fit,
    needed_memory,
    resident_memory,
)
from opbase.frontends.huggingface.sampling import sample_weights
from opbase.frontends.huggingface.server import Cost, Server
from opbase.frontends.huggingface.weights import count_parameters
from opbase.frontends.launching import model_error
from opbase.frontends.model_files import model_file
from opbase.frontends.result import VariantResult
from opbase.runtime.device import DEFAULT_CHIP

_US_PER_SECOND = 1e6
_MANY_TOKENS, _MANY_SCORES = 1 << 20, 1 << 32


@dataclass
class Estimate:
    model: Architecture
    plan: Deployment
    prefill: Cost  # up to the first token
    decode: Cost | None  # the mean of the steps
    memory: Memory
    simulated_steps: int
    run: VariantResult  # the prefill and the steps that were simulated, on the first rank

    @property
    def total_us(self) -> float:
        return self.prefill.time_us + (self.plan.decode * self.decode.time_us if self.decode else 0)

    @property
    def tokens_per_second(self) -> float | None:
        """While decoding, over the whole batch."""
        return self.plan.batch * _US_PER_SECOND / self.decode.time_us if self.decode else None

    @property
    def prefill_tokens_per_second(self) -> float:
        return self.plan.batch * self.plan.prompt * _US_PER_SECOND / self.prefill.time_us

    def to_json(self) -> dict[str, Any]:
        plan, decode = self.plan, self.decode
        return {
            "chip": self.run.trace.chip.name,
            "family": self.model.family,
            "parameters": count_parameters(self.model),
            **{key: getattr(plan, key) for key in ("batch", "prompt", "decode", "tp")},
            "dtype": plan.precision,
            "mode": plan.mode,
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
            "simulated_steps": self.simulated_steps,
            "notes": self.run.notes,
        }


def estimate(
    model: Architecture, plan: Deployment, chip: Chip, *, exact: bool = False, sampled: bool = True
) -> Estimate:
    """Without `sampled`, every decode step is simulated."""
    resident = resident_memory(model, plan)
    if resident.total > chip.ddr.size or (
        _is_huge(model, plan) and needed_memory(model, plan, chip).total > chip.ddr.size
    ):
        raise does_not_fit(model, plan, chip)
    try:
        server = Server(model, plan, chip, exact)
        prefill, steps = server.step(0), _decode(server, plan, sampled)
    except OpbaseError as error:
        if error.status is Status.OUT_OF_MEMORY:
            raise does_not_fit(model, plan, chip) from None
        raise model_error(f"this {model.family} model cannot run", error) from None
    device = server.device
    peak = device.memory.peak_bytes
    run = VariantResult(plan.mode, device.now_us, device.trace, peak)
    if model.positions and plan.tokens > model.positions:
        run.notes.append(
            f"{plan.tokens:,} tokens are past the model's {model.positions:,} positions"
        )
    if len(steps) < plan.decode:
        run.notes.append(f"{len(steps)} sampled decode steps stand for all {plan.decode:,}")
    memory = resident._replace(activations=peak - resident.total)
    return Estimate(model, plan, prefill, _mean(steps), memory, len(steps), run)


def _is_huge(model: Architecture, plan: Deployment) -> bool:
    """Such a prefill is slow to simulate, so it is sized first."""
    tokens = plan.batch * plan.prompt
    stored_scores = 0 if plan.fused else tokens * plan.prompt * model.heads // plan.tp
    return tokens > _MANY_TOKENS or stored_scores > _MANY_SCORES


def _decode(server: Server, plan: Deployment, sampled: bool) -> list[tuple[Cost, float]]:
    """The simulated steps, each with how many it stands for."""
    step, starts = cache(server.step), range(plan.prompt, plan.tokens)
    if not (sampled and starts):
        return [(step(start), 1) for start in starts]
    # The first step finds the prefill's data in L2, so it stands only for itself.
    first = step(starts[0])
    weights = sample_weights(lambda start: step(start).time_us, starts[0] + 1, starts[-1])
    return [(first, 1), *((step(start), weight) for start, weight in weights.items())]


def _mean(steps: list[tuple[Cost, float]]) -> Cost | None:
    count = sum(weight for _, weight in steps)
    operators: dict[str, float] = defaultdict(float)
    for cost, weight in steps:
        for name, time_us in cost.operators_us.items():
            operators[name] += time_us * weight / count
    time_us = sum(cost.time_us * weight / count for cost, weight in steps)
    return Cost(time_us, dict(operators)) if steps else None


def estimate_model(
    config: str | Path, chip: ChipLike = DEFAULT_CHIP, **deployment: Any
) -> Estimate:
    """`opbase model` for a config. It takes batch, prompt, decode, tp, dtype and fused."""
    model, chip = read_config(model_file(config)), load_chip(chip)
    return estimate(model, deploy(model, chip, **deployment), chip)
