"""Two kernels that the vendor's samples optimise step by step, with each pipe's busy time."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hwmodel.program.instructions import Pipe
from hwmodel.program.timing import CacheState, KernelTiming
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import DType
from opbase.core.inputs import read_text
from opbase.core.layout import Layout
from opbase.frontends.msprof.rows import Protocol
from opbase.runtime.launch.compiler import Compiled, compile_kernel
from opbase.runtime.operators.registry import freeze, make_operator
from opbase.studies.replay import benchmarked

_SQUARE = Layout.dense((8192, 8192), DType.FLOAT16)
_BASE = {"l1": (128, 256, 64), "l0": (128, 256, 64)}
_ALONE = {"buffers": 1, "cores": 1, "swizzle": 0}
_SPLIT = _BASE | {"split": (4, 6)}
TILINGS: dict[tuple[str, int], dict[str, Any]] = {
    ("matmul", 0): {"l1": (64, 64, 64), "l0": (64, 64, 64), **_ALONE},
    ("matmul", 1): _BASE | _ALONE,
    ("matmul", 3): {**_SPLIT, "buffers": 1},
    ("matmul", 4): {**_SPLIT, "depth_a": 128},
    ("matmul", 5): {**_SPLIT, "depth_a": 512, "depth_b": 256},
    ("add", 1): {"tile": 4096, "buffers": 1, "cores": 1},
    ("add", 2): {"tile": 4096, "buffers": 1},
    ("add", 3): {"tile": 16384, "buffers": 1},
    ("add", 4): {"tile": 16384, "buffers": 2},
    ("add", 5): {"tile": 16384, "buffers": 2, "bypass": (0, 1)},
    ("add", 6): {"tile": 16256, "buffers": 2, "bypass": (0, 1)},
}
_PIPES = {
    "matmul": {"cube": Pipe.CUBE, "scalar": Pipe.SCALAR, "mte1": Pipe.MTE1, "mte2": Pipe.MTE2,
               "fix": Pipe.FIX},
    "add": {"vector": Pipe.VECTOR, "scalar": Pipe.VECTOR_SCALAR, "mte2": Pipe.VECTOR_MTE2,
            "mte3": Pipe.MTE3},
}  # fmt: skip


class Rung(NamedTuple):
    ladder: str
    step: int
    compiled: Compiled
    measured_us: float
    measured_pipes: dict[str, float]

    @property
    def timing(self) -> KernelTiming:
        return cold_timing(self.compiled)

    @property
    def error(self) -> float:
        return self.timing.duration_us / self.measured_us - 1

    @property
    def pipes(self) -> dict[str, float]:
        """Busy time on the average core."""
        timing = self.timing
        cores = timing.source.cube_cores or timing.source.vector_cores
        return {name: timing.busy_us[pipe] / cores for name, pipe in _PIPES[self.ladder].items()}


def busiest(pipes: Mapping[str, float]) -> str:
    return max(pipes, key=pipes.__getitem__)


def cold_cache(compiled: Compiled) -> CacheState:
    return benchmarked(compiled, Protocol())


def cold_timing(compiled: Compiled) -> KernelTiming:
    return compiled.timed.timing(cold_cache(compiled))


def rungs(path: Path, chip: Chip) -> list[Rung]:
    table = csv.DictReader(read_text(path).splitlines())
    rows = {(row["ladder"], int(row["step"])): row for row in table}
    found = []
    for (ladder, step), tiling in TILINGS.items():
        operator = make_operator(ladder, {"transpose_b": True} if ladder == "matmul" else {})
        compiled = compile_kernel(operator, chip, (_SQUARE, _SQUARE), (_SQUARE,), freeze(tiling))
        row = rows[ladder, step]
        pipes = {name: float(row[f"{name}_us"]) for name in _PIPES[ladder]}
        found.append(Rung(ladder, step, compiled, float(row["task_us"]), pipes))
    return found
