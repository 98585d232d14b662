"""Whether the simulator ranks the tilings of one int8 product as a real chip does."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.stats import spearmanr

from hwmodel.spec.chip import Chip
from opbase.core.dtypes import DType
from opbase.core.errors import OpbaseError
from opbase.core.inputs import read_text
from opbase.core.layout import Layout
from opbase.runtime.launch.compiler import compile_kernel, infer
from opbase.runtime.operators.registry import freeze, make_operator
from opbase.studies.accuracy.ladders import cold_timing

_M, _N, _K = 256, 512, 1024
# Both inputs are column-major.
_INPUTS = (
    Layout((_M, _K), DType.INT8, (1, _M)),
    Layout.dense((_N, _K), DType.INT8),
    Layout.dense((_N,), DType.FLOAT32),
)


class Ranking(NamedTuple):
    tilings: int  # that fit the chip
    correlation: float  # Spearman's
    regret: float  # how much slower than the best the simulator's choice really is


def rank_tilings(path: Path, chip: Chip, every: int = 1) -> Ranking:
    operator = make_operator("quant_matmul", {"transpose_b": True, "out_dtype": "float16"})
    outputs, times = infer(operator, _INPUTS), []
    rows = list(csv.DictReader(read_text(path).splitlines()))[::every]
    for row in rows:
        tiles = {key: tuple(map(int, row[f"{key}_tile"].split("x"))) for key in ("l1", "l0")}
        try:
            compiled = compile_kernel(
                operator, chip, _INPUTS, outputs, freeze({**tiles, "swizzle": (3, 1)})
            )
        except OpbaseError:
            continue
        measured = (float(row["run1_us"]) + float(row["run2_us"])) / 2
        times.append((measured, cold_timing(compiled).duration_us))
    real, simulated = np.array(times).T
    correlation = float(spearmanr(real, simulated).statistic)
    return Ranking(len(times), correlation, float(real[simulated.argmin()] / real.min() - 1))
