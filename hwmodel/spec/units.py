"""Quantities with units, as people type them: `1.8 GHz`, `512KiB`, `600 µs`."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass

_QUANTITY = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(.*)")
_BYTES = {
    "B": 1.0,
    **{f"{prefix}B": 1000.0**power for power, prefix in enumerate("KMGT", 1)},
    **{f"{prefix}iB": 1024.0**power for power, prefix in enumerate("KMGT", 1)},
}
# Far beyond anything real, and near enough to 1 that products and quotients stay finite.
_LEAST, _MOST = 1e-18, 1e24


@dataclass(frozen=True)
class Dimension:
    """A kind of quantity. `scales` converts each unit to the one that the model computes in."""

    name: str
    example: str
    scales: Mapping[str, float]
    bare_numbers: bool = False

    def parse(self, value: object) -> float:
        """The value in the model's unit. Raises ValueError with the cause and an example."""
        match = _QUANTITY.fullmatch(unicodedata.normalize("NFKC", str(value)).strip())
        if match is None:
            raise ValueError(f"{value!r} is not a {self.name}; write it like '{self.example}'")
        number = float(match[1].replace("_", "")) * self._scale(match[2], value)
        if number and not _LEAST <= abs(number) <= _MOST:
            extreme = "small" if abs(number) < 1 else "large"
            raise ValueError(f"{value!r} is too {extreme} for a {self.name}")
        return number

    def _scale(self, unit: str, value: object) -> float:
        if not unit:
            if self.bare_numbers:
                return 1.0
            raise ValueError(f"{value!r} needs a unit; write it like '{self.example}'")
        if unit.startswith(","):
            raise ValueError(f"{value!r} has a comma; write numbers like 1500 or 1.5")
        if re.match(r"[KMGT]i?b(/s|ps|it)", unit):
            raise ValueError(f"{value!r} counts bits; give bytes, like '{self.example}'")
        spelled = unit.replace(" ", "").replace("μ", "u").lower()
        for name, scale in self.scales.items():
            if name.lower() == spelled:
                return scale
        raise ValueError(f"{value!r} is not a {self.name}; use one of {', '.join(self.scales)}")


# As in datasheets: 192 KB and 64 GB are 192 KiB and 64 GiB, while rates are decimal.
SIZE = Dimension(
    "size", "512 KiB", _BYTES | {f"{p}B": _BYTES[f"{p}iB"] for p in "KMGT"}, bare_numbers=True
)
TIME = Dimension("time", "600 us", {"ns": 1e-3, "us": 1.0, "ms": 1e3, "s": 1e6})
# Frequencies and bandwidths are held per microsecond, the unit of the simulation clock.
FREQUENCY = Dimension("frequency", "1.8 GHz", {"Hz": 1e-6, "kHz": 1e-3, "MHz": 1.0, "GHz": 1e3})
BANDWIDTH = Dimension("bandwidth", "1.6 TB/s", {f"{u}/s": n / 1e6 for u, n in _BYTES.items()})
CYCLES = Dimension("cycle count", "24 cycles", {"cycles": 1.0, "cycle": 1.0, "cy": 1.0})
WIDTH = Dimension("path width", "256 B/cycle", {"B/cycle": 1.0, "B/cy": 1.0})


def format_size(size: float) -> str:
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if abs(size) >= _BYTES[unit]:
            return f"{size / _BYTES[unit]:.4g} {unit}"
    return f"{size:.0f} B"


def format_time(microseconds: float) -> str:
    for unit in ("s", "ms"):
        if abs(microseconds) >= TIME.scales[unit]:
            return f"{microseconds / TIME.scales[unit]:.4g} {unit}"
    return f"{microseconds:.4g} us"
