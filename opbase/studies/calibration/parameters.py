"""What calibration may change, and how far."""

from functools import reduce
from math import isclose
from operator import getitem
from typing import Any, NamedTuple

from hwmodel.spec.chip import Chip
from opbase.frontends.msprof.card import PLAUSIBLE_CLOCKS


def written_value(chip: Chip, dotted: str) -> str:
    dump: Any = chip.model_dump()
    return str(reduce(getitem, dotted.split("."), dump))


class Parameter(NamedTuple):
    path: str
    low: float  # bounds, in the unit that a chip file is written in
    high: float
    spread: float  # how much cards and software releases plausibly differ, as a log ratio
    relative: bool = False  # the bounds are multiples of the base chip's value

    def written(self, chip: Chip) -> tuple[float, str]:
        """The chip's value and its unit."""
        number, _, unit = written_value(chip, self.path).partition(" ")
        return float(number), unit

    def bounds(self, base: float) -> tuple[float, float]:
        scale = base if self.relative else 1.0
        return min(self.low * scale, base), max(self.high * scale, base)

    def is_at_bound(self, chip: Chip, base: Chip) -> bool:
        value, bounds = self.written(chip)[0], self.bounds(self.written(base)[0])
        return any(isclose(value, bound, rel_tol=0.005) for bound in bounds)


PARAMETERS = (
    Parameter("clock", *PLAUSIBLE_CLOCKS, 0.3, relative=True),
    Parameter("ddr.read_efficiency", 0.3, 1.0, 0.3),
    Parameter("ddr.write_efficiency", 0.3, 1.0, 0.3),
    Parameter("ddr.turnaround", 0.1, 2.5, 0.4),
    Parameter("ddr.core_width", 16, 128, 0.3),
    Parameter("ddr.latency", 50, 1500, 0.4),
    Parameter("sram.bandwidth", 0.35, 1.5, 0.3, relative=True),
    Parameter("sram.reformat_width", 32, 160, 0.2),
    Parameter("routes.gm_to_ub.width", 24, 128, 0.3),
    Parameter("routes.ub_to_gm.width", 24, 128, 0.3),
    Parameter("routes.l0c_to_gm.width", 24, 128, 0.3),
    Parameter("vector.startup", 8, 80, 0.3),
    Parameter("scalar.issue", 4, 100, 0.4),
    Parameter("scalar.fetch", 0.002, 0.15, 0.5),
    Parameter("launch.cube", 0.3, 25, 0.7),
    Parameter("launch.vector", 0.3, 25, 0.7),
    Parameter("launch.mixed", 0.5, 40, 0.7),
    Parameter("launch.per_cube_core", 0.005, 0.5, 0.5),
    Parameter("launch.per_vector_core", 0.005, 0.5, 0.5),
    Parameter("launch.tiling", 0.005, 0.5, 0.5),
    Parameter("launch.handover", 50, 5000, 0.7),
)
# Only measurements taken with events show these.
EVENT_PARAMETERS = (Parameter("launch.gap", 0.1, 2, 0.7), Parameter("host.launch", 1, 100, 0.7))


def parameters_for(chip: Chip, has_events: bool) -> list[Parameter]:
    """Those that the chip has. A value of 0 says that it lacks the mechanism."""
    wanted = [*PARAMETERS, *(EVENT_PARAMETERS if has_events else ())]
    routed = [
        p for p in wanted if p.path.split(".")[0] != "routes" or p.path.split(".")[1] in chip.routes
    ]
    return [parameter for parameter in routed if parameter.written(chip)[0] > 0]
