"""Whether a prediction's chip and main operators were checked against silicon, and to what error.

The figures are in `validation.json`, which `opbase accuracy --record` writes. They describe
predictions, and play no part in making them.
"""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from hwmodel.spec.chip import Chip
from opbase.core.chips import load_chip

RECORD = Path(__file__).with_suffix(".json")
WHOLE_CHIP = "*"
# The main operators are the longest, until they make up this share of the time.
_MAIN_SHARE, _MOST_MAIN = 0.9, 6
# Operators that are another under a second name.
_SAME_KERNEL = {"linear": "matmul"}


class Evidence(NamedTuple):
    chip: str  # that was measured
    kernels: int  # distinct ones
    mean_error: float


Record = dict[str, dict[str, Evidence]]  # by chip, and then by operator or WHOLE_CHIP


class Validation(NamedTuple):
    """An operator that was not measured on this chip has the evidence of another, if any."""

    chip: str
    evidence: Evidence | None  # of the stock chip of that name
    is_changed: bool  # from that stock chip
    operators: dict[str, tuple[float, Evidence | None]]  # each with its share of the time

    def holds(self, evidence: Evidence | None) -> bool:
        return evidence is not None and evidence.chip == self.chip and not self.is_changed

    def to_json(self) -> dict[str, Any]:
        def entry(evidence: Evidence | None) -> dict[str, Any]:
            return {"validated": self.holds(evidence), "measured": evidence and evidence._asdict()}

        operators = {name: {"share": s, **entry(e)} for name, (s, e) in self.operators.items()}
        return {"chip": entry(self.evidence), "operators": operators}

    def __str__(self) -> str:
        if self.evidence is None:
            chip = f"{self.chip} is not validated"
        else:
            chip = f"{self.chip} is off by {self.evidence.mean_error:.0%} on average over "
            chip += f"{self.evidence.kernels:,} kernels"
            chip = f"this chip is not validated; the stock {chip}" if self.is_changed else chip
        measured = [
            f"{name} {found.mean_error:.0%}" + f" on {found.chip}" * (found.chip != self.chip)
            for name, (_, found) in self.operators.items()
            if found
        ]
        never = [name for name, (_, found) in self.operators.items() if not found]
        parts = [chip, ", ".join(measured), "not validated: " * bool(never) + ", ".join(never)]
        return f"Against silicon: {'; '.join(filter(None, parts))}."


def validation_of(chip: Chip, operators_us: Mapping[str, float]) -> Validation:
    record, total = read_record(), sum(operators_us.values())
    main: dict[str, tuple[float, Evidence | None]] = {}
    for name in sorted(operators_us, key=lambda name: -operators_us[name])[:_MOST_MAIN]:
        if total and sum(share for share, _ in main.values()) < _MAIN_SHARE:
            kernel = _SAME_KERNEL.get(name, name)
            found = [each[kernel] for each in record.values() if kernel in each]
            best = max(found, key=lambda e: (e.chip == chip.name, e.kernels), default=None)
            main[name] = operators_us[name] / total, best
    evidence = record.get(chip.name, {}).get(WHOLE_CHIP)
    is_changed = evidence is not None and chip.fingerprint != load_chip(chip.name).fingerprint
    return Validation(chip.name, evidence, is_changed, main)


@cache
def read_record() -> Record:
    return {
        chip: {name: Evidence(chip, *figures) for name, figures in operators.items()}
        for chip, operators in json.loads(RECORD.read_bytes()).items()
    }


def record_text(record: Record) -> str:
    """JSON with a line for each operator: its count of kernels, and their mean error."""
    chips = [
        f'"{chip}": {{\n'
        + ",\n".join(
            f'  "{name}": [{found.kernels}, {found.mean_error:.3f}]'
            for name, found in sorted(operators.items())
        )
        for chip, operators in sorted(record.items())
    ]
    return "{" + "\n},\n".join(chips) + "\n}}\n"
