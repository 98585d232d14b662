"""How a deployment served a load."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opbase.core.dtypes import Array
from opbase.core.validation import Validation, validation_of
from opbase.frontends.huggingface.deployment import Deployment
from opbase.frontends.serving.load import Load
from opbase.frontends.serving.memory import Memory

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99}


class Latencies(NamedTuple):
    each_us: Array  # of each request

    @property
    def summary(self) -> dict[str, float | None]:
        """Nones if there are no requests of the kind."""
        if not self.each_us.size:
            return dict.fromkeys(("mean", *PERCENTILES))
        ranks = np.percentile(self.each_us, [*PERCENTILES.values()]).tolist()
        return {"mean": float(self.each_us.mean()), **dict(zip(PERCENTILES, ranks, strict=True))}

    @property
    def p99(self) -> float:
        return self.summary["p99"] or 0.0


@dataclass(frozen=True, eq=False)
class Service:
    plan: Deployment
    prefill_plan: Deployment | None  # if prefill has a pool of its own
    load: Load
    ttft: Latencies  # from a request's arrival to its first token
    tpot: Latencies  # the mean time between its later tokens
    latency: Latencies  # from its arrival to its last token
    seconds: float  # from the first arrival to the last token
    tokens_per_second: float  # that come out, the first ones included
    memory: Memory  # with all that is left for the cache
    peak_cache: float  # the largest share of that in use
    preemptions: int
    overload: str | None

    @property
    def chips(self) -> int:
        return sum(each.parallel.chips for each in (self.plan, self.prefill_plan) if each)

    @property
    def peak_bytes(self) -> int:
        """On a chip, with the part of the cache that was used."""
        return self.memory.total - round(self.memory.cache * (1 - self.peak_cache))

    @property
    def requests_per_second(self) -> float:
        return self.tokens_per_second / (float(self.load.decodes.mean()) + 1)

    @property
    def chip_hours_per_million_tokens(self) -> float:
        return self.chips * 1e6 / self.tokens_per_second / 3600

    @property
    def notes(self) -> list[str]:
        return [*self.plan.notes, *self.load.notes, *filter(None, [self.overload])]

    @property
    def validation(self) -> Validation:
        return validation_of(self.plan.chip, {})

    @property
    def figures(self) -> dict[str, float]:
        """Those of SERVING_FIGURES that it has, for claims and sweeps."""
        latencies = {
            f"{name}_us" if key == "mean" else f"{name}_{key}_us": time_us
            for name, each in (("ttft", self.ttft), ("tpot", self.tpot))
            for key, time_us in each.summary.items()
            if time_us is not None
        }
        others = ("requests_per_second", "tokens_per_second", "chips")
        return latencies | {name: getattr(self, name) for name in others}

    def to_json(self) -> dict[str, Any]:
        prefill = self.prefill_plan and self.prefill_plan.parallel
        return {
            **self.plan.to_json(),
            "chips": self.chips,
            "prefill_pool": prefill
            and {"chips": prefill.chips, "tp": prefill.tp, "dp": prefill.dp},
            "requests": len(self.load),
            "ttft_us": self.ttft.summary,
            "tpot_us": self.tpot.summary,
            "latency_us": self.latency.summary,
            "requests_per_second": self.requests_per_second,
            "tokens_per_second": self.tokens_per_second,
            "chip_hours_per_million_tokens": self.chip_hours_per_million_tokens,
            "memory_bytes": self.memory._asdict(),
            "peak_cache_share": self.peak_cache,
            "preemptions": self.preemptions,
            "overload": self.overload,
            "notes": self.notes,
            "validation": self.validation.to_json(),
        }
