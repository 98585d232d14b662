"""Tuning, sweeps and reports. `--quality` also compares the tuner with exhaustive search."""

import sys
import tempfile
from pathlib import Path

from yardstick import report, timeouts

import opbase as ob
from opbase.frontends.workload import load_workload, run_workload
from opbase.reporting.outputs import write_run
from opbase.runtime.launch.compiler import forget_compiled

# None of these was used to choose the settings of the search.
SHAPES = [
    (5120, 5120, 5120, "float16"),
    (1300, 1700, 900, "float16"),
    (4, 12288, 5120, "bfloat16"),
    (10000, 448, 1280, "float16"),
    (555, 1999, 1234, "float16"),
    (96, 192, 30000, "float16"),
    (3072, 4608, 1536, "int8"),
    (1200, 600, 2500, "float32"),
    (3600, 4400, 96, "float16"),
    (240, 180, 300, "float16"),
]


def gemm(**settings):
    return load_workload("gemm", settings=settings).only("default")


def speed():
    def measure(name, limit, job, rounds=3):
        report(name, round(timeouts(job, rounds, forget_compiled)), limit, "timeouts")

    measure("tune a 4096³ matmul", 250_000, lambda: ob.tune(gemm(n=4096), values=False))
    sides = {side: range(400, 4001, 400) for side in "mnk"}
    measure("sweep 1,000 matmul shapes", 8_000_000, lambda: ob.sweep(gemm(), sides), 1)
    chips = {
        "chip.ddr.bandwidth": [f"{rate} GB/s" for rate in range(400, 2400, 50)],
        "chip.cores": range(8, 33),
    }
    measure("sweep 1,000 chips", 15_000_000, lambda: ob.sweep(gemm(n=4096), chips), 1)


def report_size():
    result = run_workload(gemm(n=8704), values=False)
    instructions = result.variants["default"].trace.instructions
    with tempfile.TemporaryDirectory() as folder:
        write_run(result, folder)
        size = Path(folder, "report.html").stat().st_size
    report(f"report.html of {instructions:,} instructions", round(size / 1e6, 2), 10, "MB")


def quality():
    for m, n, k, dtype in SHAPES:
        forget_compiled()
        found, best = (
            ob.tune(gemm(m=m, n=n, k=k, dtype=dtype), values=False, exhaustive=everything)
            for everything in (False, True)
        )
        gap = 100 * (found.after.trace.device_us / best.after.trace.device_us - 1)
        counts = " of ".join(str(len(each.steps[0].search.trials)) for each in (found, best))
        report(f"{m}×{n}×{k} {dtype}, {counts} simulated", round(gap, 2), 1, "% slower")


if __name__ == "__main__":
    speed()
    report_size()
    if "--quality" in sys.argv:
        quality()
