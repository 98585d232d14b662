"""The figures of a run that claims and baselines speak of."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hwmodel.spec import units
from opbase.frontends.result import VariantResult
from opbase.frontends.workload.claims import JSON_KEYS, SERVING


class Unit(NamedTuple):
    name: str  # of the number in JSON
    dimension: units.Dimension | None  # None for a plain number
    format: Callable[[float], str]


_TIME = Unit("us", units.TIME, units.format_time)
_RATIO = Unit("ratio", None, "{:.4g}×".format)
_COUNT = Unit("count", None, "{:,.0f}".format)
UNITS = {
    "time": _TIME,
    "device_time": _TIME,
    "cycles": _COUNT,
    "instructions": _COUNT,
    "memory": Unit("bytes", units.SIZE, units.format_size),
    "utilization": Unit("share", None, "{:.1%}".format),
    "bandwidth": Unit("bytes/us", units.BANDWIDTH, lambda rate: f"{rate / 1e3:.4g} GB/s"),
    "speedup": _RATIO,
    "memory_ratio": _RATIO,
    "output_difference": Unit("value", None, "{:.4g}".format),
    **{
        metric: _TIME if key.endswith("_us") else Unit("count", None, "{:,.5g}".format)
        for metric, key in SERVING.items()
    },
}


def measure(metric: str, variant: VariantResult, resource: str = "") -> float:
    if not resource:
        return float(variant.to_json()[JSON_KEYS.get(metric, metric)])
    share, chip = variant.utilization.get(resource, 0.0), variant.trace.chip
    if metric == "utilization":
        return share
    peaks = {"ddr": chip.ddr.bandwidth, "sram": chip.sram.bandwidth}
    return share * peaks.get(resource, chip.host_link.bandwidth)


def compare(metric: str, variant: VariantResult, baseline: VariantResult) -> float:
    if metric == "speedup":
        return _ratio(baseline.time_us, variant.time_us)
    if metric == "memory_ratio":
        return _ratio(variant.peak_memory_bytes, baseline.peak_memory_bytes)
    shapes = [{name: out.shape for name, out in v.outputs.items()} for v in (variant, baseline)]
    if shapes[0] != shapes[1]:
        return math.inf
    largest = 0.0
    for name, ours in variant.outputs.items():
        theirs = baseline.outputs[name]
        differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
        # float64 cannot tell large integers apart, and int64 cannot hold every difference.
        exact = object if ours.dtype.kind in "iu" and theirs.dtype.kind in "iu" else np.float64
        gaps = np.abs(ours[differs].astype(exact) - theirs[differs].astype(exact)).astype(
            np.float64
        )
        largest = max(largest, float(np.where(np.isnan(gaps), np.inf, gaps).max(initial=0)))
    return largest


def _ratio(above: float, below: float) -> float:
    return above / below if below else math.inf if above else 1.0
