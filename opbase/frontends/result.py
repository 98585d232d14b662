"""What running a workload or a model gives."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from hwmodel.spec.chip import Chip
from hwmodel.system.trace import Trace
from opbase.core.dtypes import Array
from opbase.core.validation import Validation, validation_of
from opbase.frontends.modules import ModuleCost
from opbase.runtime.device import Device
from opbase.runtime.memory.known import assumptions_in
from opbase.runtime.operators.checking import Mismatch

SERVING_FIGURES = (
    *(f"{name}{rank}_us" for name in ("ttft", "tpot") for rank in ("", "_p50", "_p90", "_p99")),
    "requests_per_second",
    "tokens_per_second",
    "chips",
)


class HostFallback(NamedTuple):
    calls: int
    reason: str


@dataclass
class VariantResult:
    name: str
    time_us: float  # from the first step to the end of the last, host costs included
    trace: Trace
    peak_memory_bytes: int
    verified: bool | None = None  # None if some result was not checked
    mismatches: list[Mismatch] = field(default_factory=list)
    outputs: dict[str, Array] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # such as what was fused, and why
    # Of a script; `host_fallbacks` is None if none ran.
    host_fallbacks: dict[str, HostFallback] | None = None
    modules: list[ModuleCost] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)  # values that it read, and nothing knew
    params: dict[str, Any] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)  # SERVING_FIGURES, if it served
    ranks: dict[int, Trace] = field(default_factory=dict)  # of a cluster, all that were simulated

    @property
    def cycles(self) -> int:
        return round(self.time_us * self.trace.chip.clock)

    @property
    def utilization(self) -> dict[str, float]:
        return self.trace.utilization(self.time_us)

    @property
    def assumptions(self) -> list[str]:
        """What stood in for unknown data that steers work."""
        return assumptions_in(self.trace.spans) + self.assumed

    @property
    def validation(self) -> Validation:
        times = defaultdict[str, float](float)
        for span in self.trace.spans:
            if span.kind in ("kernel", "collective"):
                times[span.name] += span.duration_us
        return validation_of(self.trace.chip, times)

    def to_json(self) -> dict[str, Any]:
        data: dict[str, Any] = {
            "time_us": self.time_us,
            **self.figures,
            "device_us": self.trace.device_us,
            "cycles": self.cycles,
            "instructions": self.trace.instructions,
            "verified": self.verified,
            "assumptions": self.assumptions,
            "validation": self.validation.to_json(),
            "peak_memory_bytes": self.peak_memory_bytes,
            "utilization": self.utilization,
        }
        if self.host_fallbacks is not None:
            data["host_fallbacks"] = sorted(self.host_fallbacks)
            data["modules"] = [asdict(module) for module in self.modules]
            data["notes"] = self.notes
        return data


def result_of(name: str, devices: Sequence[Device]) -> VariantResult:
    """Of one device, or of the ranks of a cluster, whose work is finished."""
    mismatches = [mismatch for device in devices for mismatch in device.mismatches]
    unchecked = {note: None for device in devices for note in device.checks.unchecked}
    return VariantResult(
        name,
        max(device.now_us for device in devices),
        devices[0].trace,
        max(device.memory.peak_bytes for device in devices),
        verified=False if mismatches else None if unchecked else devices[0].verified,
        mismatches=mismatches,
        notes=[*unchecked],
        ranks={device.rank: device.trace for device in devices},
    )


@dataclass
class RunResult:
    name: str
    chip: Chip
    variants: dict[str, VariantResult]

    def to_json(self) -> dict[str, Any]:
        variants = {name: variant.to_json() for name, variant in self.variants.items()}
        return {"chip": self.chip.name, "variants": variants}
