"""Judges a workload's claims against a run."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from opbase.core.errors import OpbaseError
from opbase.core.source import Source
from opbase.frontends.result import RunResult, VariantResult
from opbase.frontends.workload import Workload
from opbase.frontends.workload.claims import SERVING, Claim
from opbase.frontends.workload.evaluator import Evaluator
from opbase.studies.explanation.explain import explain
from opbase.studies.gates.metrics import UNITS, compare, measure

Outcome = Literal["passed", "failed", "skipped"]
# A bound that is met exactly must not fail on the last bit of a sum of floats.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Verdict:
    """The answer to one check: a claim, a baseline's figure, or a workload's values."""

    name: str
    source: Source
    outcome: Outcome
    limit: str = ""
    value: str = ""
    reason: str = ""  # the bottleneck behind a failure, or why it was skipped
    measured: float | None = None
    unit: str | None = None

    def __str__(self) -> str:
        finding = f" is {self.value}, and must be {self.limit}" if self.value else ""
        return f"{self.source}: {self.name}{finding}" + (f"\n{self.reason}" if self.reason else "")

    def to_json(self) -> dict[str, Any]:
        is_finite = self.measured is not None and math.isfinite(self.measured)
        measured = self.measured if is_finite else None
        return {**vars(self), "source": str(self.source), "measured": measured}


@dataclass(frozen=True)
class Bound:
    """A claim with its limits worked out."""

    claim: Claim
    source: Source
    low: float
    high: float
    text: str

    def judge(self, result: RunResult) -> Verdict:
        claim, variants = self.claim, result.variants
        if any(name not in variants for name in (claim.variant, claim.baseline) if name):
            return self.skipped("its variant was not run")
        variant = variants[claim.variant]
        if claim.metric == "output_difference" and not variant.outputs:
            return self.skipped("no values were computed")
        if claim.metric in SERVING and SERVING[claim.metric] not in variant.figures:
            raise OpbaseError(f"{self.source}: {claim.metric} needs a `serve` step that gives it")
        if claim.baseline is None:
            value = measure(claim.metric, variant, claim.resource or "")
        else:
            value = compare(claim.metric, variant, variants[claim.baseline])
        slack = _ROUNDING * abs(value) if math.isfinite(value) else 0
        holds = self.low - slack <= value <= self.high + slack
        unit = UNITS[claim.metric]
        return Verdict(
            claim.title,
            self.source,
            "passed" if holds else "failed",
            self.text,
            unit.format(value),
            "" if holds else bottleneck(claim.metric, variant),
            value,
            unit.name,
        )

    def skipped(self, reason: str) -> Verdict:
        return Verdict(self.claim.title, self.source, "skipped", self.text, reason=reason)


def bounds_of(workload: Workload) -> list[Bound]:
    """It runs nothing, so a faulty claim is found before the simulation starts."""
    bounds, params_of = [], cache(workload.params_of)
    for number, claim in enumerate(workload.spec.claims):
        reader = Evaluator(workload.document, params_of(claim.variant), ("claims", number))
        if claim.baseline == claim.variant:
            raise reader.error(
                "baseline", f"it compares '{claim.variant}' with itself; name another"
            )
        if reader.flag(claim.when, "when"):
            source = workload.document.locate(reader.keys)
            bounds.append(Bound(claim, source, *_limits(claim, reader)))
    return bounds


def bottleneck(metric: str, variant: VariantResult) -> str:
    """What to look at when this metric of this variant is off."""
    if metric == "output_difference":
        return f"compare the outputs of the variants: {', '.join(variant.outputs)}"
    if metric in SERVING:
        return "; ".join([*variant.notes, "`opbase serve` with latency limits finds a layout"])
    summary = f"{variant.name} is {explain(variant.trace, variant.time_us).summary}"
    if metric.startswith("memory") and variant.trace.memory:
        peak = max(variant.trace.memory, key=lambda sample: sample.live_bytes)
        start = UNITS["time"].format(peak.time_us)
        return f"memory peaks at {start}; {summary}"
    return summary


def _limits(claim: Claim, reader: Evaluator) -> tuple[float, float, str]:
    show = UNITS[claim.metric].format
    if claim.equals is not None:
        middle = _amount(claim, reader, "equals")
        below, _, text = _margin(claim, reader, middle, middle)
        return middle - below, middle + below, f"{show(middle)}{text}"
    low = -math.inf if claim.min is None else _amount(claim, reader, "min")
    high = math.inf if claim.max is None else _amount(claim, reader, "max")
    if low > high:
        raise reader.error("min", f"{show(low)} is above `max`, which is {show(high)}")
    below, above, text = _margin(claim, reader, low, high)
    if claim.min is None or claim.max is None:
        span = f"at most {show(high)}" if claim.min is None else f"at least {show(low)}"
    else:
        span = f"{show(low)} to {show(high)}"
    return low - below, high + above, span + text


def _margin(claim: Claim, reader: Evaluator, low: float, high: float) -> tuple[float, float, str]:
    """How far the tolerance reaches below `low` and above `high`, and how it reads."""
    if claim.tolerance is None:
        return 0, 0, ""
    if str(claim.tolerance).endswith("%"):
        share = reader.share(claim.tolerance, "tolerance")
        below, above = (share * abs(end) if math.isfinite(end) else 0 for end in (low, high))
        return below, above, f" ± {share * 100:g}%"
    if isinstance(claim.tolerance, float) and UNITS[claim.metric].dimension is not None:
        raise reader.error(
            "tolerance", f"{claim.tolerance} needs % or a unit, as in '{claim.tolerance * 100:g}%'"
        )
    amount = _amount(claim, reader, "tolerance")
    return amount, amount, f" ± {UNITS[claim.metric].format(amount)}"


def _amount(claim: Claim, reader: Evaluator, key: str) -> float:
    written, unit = getattr(claim, key), UNITS[claim.metric]
    if unit.dimension is not None:
        amount = reader.amount(written, key, unit.dimension)
    else:
        amount = reader.share(written, key)
    if amount < 0:
        raise reader.error(key, f"must not be negative, as {written!r} is")
    if claim.metric == "utilization" and amount > 1:
        raise reader.error(key, f"utilization is at most 1, so {written!r} needs a %: '{written}%'")
    return amount
