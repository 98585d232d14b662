"""Saved figures of earlier runs, which later runs may exceed only by a threshold."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from opbase.core.documents import read_document
from opbase.core.errors import OpbaseError
from opbase.core.files import update_text
from opbase.core.forms import Form, validated
from opbase.core.source import Source
from opbase.frontends.result import RunResult, VariantResult
from opbase.frontends.workload import Workload
from opbase.frontends.workload.claims import JSON_KEYS
from opbase.studies.gates.claims import Verdict, bottleneck
from opbase.studies.gates.metrics import UNITS, measure

_VERSION = 1
_GUARDED = ("time", "device_time", "memory")
_Figure = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Figures(Form):
    time_us: _Figure
    device_us: _Figure
    peak_memory_bytes: int = Field(ge=0)


class _Saved(Form):
    version: Literal[1]
    workloads: dict[str, dict[str, _Figures]]


@dataclass
class Baseline:
    path: Path
    threshold: float
    figures: dict[str, Any]  # by workload, variant and key

    def entry_for(self, workload: Workload) -> dict[str, Any]:
        """A workload whose settings have no entry of their own is held to the plain one's."""
        on_plain_chip = replace(workload, chip_settings={})
        labels = workload.label, on_plain_chip.label, replace(on_plain_chip, settings={}).label
        return next((self.figures[label] for label in labels if label in self.figures), {})

    def judge(self, workload: Workload, result: RunResult, source: Source) -> list[Verdict]:
        verdicts = []
        for name, variant in result.variants.items():
            saved = self.entry_for(workload).get(name)
            if saved is None:
                reason = (
                    f"'{self.path}' has no figures for it; if it is new or renamed, use --update"
                )
                verdicts.append(Verdict(f"baseline of {name}", source, "failed", reason=reason))
            else:
                verdicts += [self._judge(m, saved[JSON_KEYS[m]], variant, source) for m in _GUARDED]
        return verdicts

    def record(self, label: str, result: RunResult) -> None:
        self.figures[label] = {
            name: {JSON_KEYS[metric]: variant.to_json()[JSON_KEYS[metric]] for metric in _GUARDED}
            for name, variant in result.variants.items()
        }

    def save(self) -> None:
        saved = {"version": _VERSION, "workloads": dict(sorted(self.figures.items()))}
        update_text(self.path, json.dumps(saved, indent=2, ensure_ascii=False) + "\n")

    def _judge(self, metric: str, before: float, variant: VariantResult, source: Source) -> Verdict:
        value, unit = measure(metric, variant), UNITS[metric]
        holds = value <= before * (1 + self.threshold + 1e-9)
        change = f" ({value / before - 1:+.1%})" if before else ""
        return Verdict(
            f"{metric} of {variant.name} against the baseline",
            source,
            "passed" if holds else "failed",
            f"at most {unit.format(before)} + {self.threshold * 100:g}%",
            unit.format(value) + change,
            "" if holds else bottleneck(metric, variant),
            value,
            unit.name,
        )


def parse_threshold(text: str) -> float:
    if not re.fullmatch(r"\d+(\.\d+)? *%|0", text):
        raise OpbaseError(f"a threshold is a percentage with its sign, such as 2%, not {text!r}")
    return float(text.rstrip("%")) / 100


def open_baseline(
    path: Path, threshold: float, workloads: Sequence[Workload], updating: bool
) -> Baseline:
    """`threshold` is the share by which a figure may grow."""
    label, count = Counter(workload.label for workload in workloads).most_common(1)[0]
    if count > 1:
        raise OpbaseError(
            f"{count} workloads are '{label}', and a baseline tells them apart by name; "
            "give each its own `name:`"
        )
    if not path.exists():
        if updating:
            return Baseline(path, threshold, {})
        raise OpbaseError(f"no such baseline: '{path}'; make it with --update")
    document = read_document(path)
    saved = validated(_Saved, document.data, document.error)
    baseline = Baseline(path, threshold, saved.model_dump()["workloads"])
    if not updating and not any(map(baseline.entry_for, workloads)):
        raise OpbaseError(
            f"'{path}' would guard nothing: it has no figures for '{label}'; add them with --update"
        )
    return baseline
