"""Whole models under vllm-ascend: predictions against measurements, and the engines' fit."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opbase.core.chips import load_chip
from opbase.core.dtypes import Array
from opbase.core.frameworks import load_framework
from opbase.core.inputs import read_text
from opbase.frontends.huggingface.config.reading import read_config
from opbase.frontends.huggingface.deployment import Deployment, deploy
from opbase.frontends.model_files import model_file
from opbase.frontends.serving.batch import Batch
from opbase.frontends.serving.costs import StepCosts
from opbase.frontends.serving.estimate import static_costs
from opbase.frontends.serving.instance import Instance
from opbase.frontends.serving.load import Load, make_load
from opbase.frontends.serving.simulation import Pool, simulate

FILE = "llm-latency.csv"
_ENGINES = {"graph": "vllm", "eager": "vllm-eager"}
_WHOLE_SERVER = 8  # which the rows without a `tp` probably used
# Two rounds of fitting: the times that show on one chip, and then those that need several.
_ROUNDS = {
    ("call", "step", "sequence"): (60.0, 200.0, 60.0),
    ("collective", "experts", "worker"): (400.0, 2000.0, 2000.0),
}
# First tokens scatter: they depend on how many requests a run sent, which is not known.
_TTFT_WEIGHT = 0.25


class Row(NamedTuple):
    model: str
    chip: str
    tp: int
    batch: int  # or the concurrency
    prompt: int
    generate: int  # with the first token
    engine: str
    metric: str  # total, serving_ttft or serving_tpot
    measured_us: float

    @property
    def weight(self) -> float:
        """In the fit."""
        return _TTFT_WEIGHT if self.metric == "serving_ttft" else 1


def read_rows(folder: Path) -> list[Row]:
    """Those measured under vllm-ascend."""
    return [
        Row(
            model=each["model"],
            chip=each["chip"],
            tp=int(each["tp"] or _WHOLE_SERVER),
            batch=int(each["batch"]),
            prompt=int(each["prompt"]),
            generate=int(each["generate"]),
            engine=_ENGINES[each["mode"]],
            metric=each["metric"],
            measured_us=float(each["value_ms"]) * 1e3,
        )
        for each in csv.DictReader(read_text(folder / FILE).splitlines())
        if each["engine"] == "vllm-ascend"
    ]


class Predictor:
    """It simulates the kernels once, so other host costs are quick to try."""

    def __init__(self) -> None:
        self._costs, self._instance = cache(self._new_costs), cache(self._new_instance)

    def predict_us(self, rows: Sequence[Row], host_us: Mapping[str, float] | None = None) -> Array:
        """`host_us` replaces times of the engine files."""
        served = cache(self._served)
        times = tuple((key, f"{time_us:.3f} us") for key, time_us in (host_us or {}).items())
        predicted = []
        for row in rows:
            case = row._replace(metric="", measured_us=0)
            if row.metric == "total":
                costs = _with_times(self._costs(case._replace(generate=0)), times)
                prefill, decode = static_costs(
                    costs, Batch(row.batch, row.prompt, row.generate - 1)
                )
                predicted.append(
                    prefill.time_us + (row.generate - 1) * (decode.time_us if decode else 0)
                )
            else:
                predicted.append(served(case, times)[row.metric.removeprefix("serving_") + "_us"])
        return np.array(predicted)

    def _served(self, case: Row, times: tuple[tuple[str, str], ...]) -> dict[str, float]:
        instance, load = self._instance(case)
        return simulate(load, Pool(instance, _with_times(instance.costs, times).plan)).figures

    def _new_costs(self, case: Row) -> StepCosts:
        plan = _deployed(case)
        return StepCosts(plan, Batch(case.batch, case.prompt, 128).recurring_sizes(plan))

    def _new_instance(self, case: Row) -> tuple[Instance, Load]:
        plan = _deployed(case)
        load = make_load(plan, concurrency=case.batch, prompt=case.prompt, decode=case.generate - 1)
        return Instance(plan, load), load

    def fit(self, rows: Sequence[Row]) -> dict[str, float]:
        """The host's times, in microseconds, that give the least squared relative error."""
        times: dict[str, float] = {}
        for (names, start), is_split in zip(_ROUNDS.items(), (False, True), strict=True):
            own = [row for row in rows if (row.tp > 1) == is_split]
            times |= self._fit(own, times, names, np.array(start)) if own else {}
        return times

    def held_out_us(self, rows: Sequence[Row]) -> dict[Row, float]:
        """Each model's static batches, with times fitted to those of the other models."""
        static, predicted = [row for row in rows if row.metric == "total"], dict[Row, float]()
        for model in dict.fromkeys(row.model for row in static):
            own = [row for row in static if row.model == model]
            times = self.fit([row for row in static if row.model != model])
            predicted |= zip(own, self.predict_us(own, times).tolist(), strict=True)
        return predicted

    def _fit(
        self, rows: Sequence[Row], known: dict[str, float], names: Sequence[str], start: Array
    ) -> dict[str, float]:
        from scipy.optimize import least_squares

        measured, weights = np.array([(row.measured_us, row.weight) for row in rows]).T

        def errors(factors: Array) -> Array:
            times = known | dict(zip(names, factors * start, strict=True))
            return np.asarray((self.predict_us(rows, times) / measured - 1) * weights)

        best = least_squares(
            errors, np.ones(len(start)), bounds=(0, 10), diff_step=[0.03] * len(start), max_nfev=4
        )
        return dict(zip(names, (best.x * start).tolist(), strict=True))


def _deployed(case: Row) -> Deployment:
    model = read_config(model_file(case.model))
    return deploy(model, load_chip(case.chip), engine=case.engine, tp=case.tp)


def _with_times(costs: StepCosts, times: tuple[tuple[str, str], ...]) -> StepCosts:
    framework = load_framework(costs.plan.framework.name, dict(times))
    costs.plan = replace(costs.plan, framework=framework)
    return costs
