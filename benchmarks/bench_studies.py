"""Tuning, sweeps and reports. `--quality` also compares the tuner with exhaustive search."""

import sys
import tempfile
from pathlib import Path

from yardstick import best_of, report, timeout_seconds

import opbase as ob
from opbase.frontends.workload import load_workload, run_workload
from opbase.reporting.outputs import write_run
from opbase.runtime.compiler import forget_compiled

# None of these was used to choose the settings of the search.
SHAPES = [
    (6144, 6144, 6144, "float16"),
    (1500, 1500, 1500, "float16"),
    (8, 14336, 4096, "bfloat16"),
    (12000, 384, 1536, "float16"),
    (333, 2222, 1111, "float16"),
    (64, 256, 32768, "float16"),
    (2048, 5504, 2048, "int8"),
    (900, 700, 5000, "float32"),
    (4000, 4000, 128, "float16"),
    (200, 200, 200, "float16"),
]


def gemm(**settings):
    return load_workload("gemm", settings=settings).only("default")


def speed():
    timeout = timeout_seconds()

    def measure(name, limit, job, rounds=3):
        report(name, round(best_of(job, rounds, forget_compiled) / timeout), limit, "timeouts")

    measure("tune a 4096³ matmul", 500_000, lambda: ob.tune(gemm(n=4096), values=False))
    sides = {side: range(400, 4001, 400) for side in "mnk"}
    measure("sweep 1,000 matmul shapes", 15_000_000, lambda: ob.sweep(gemm(), sides), 1)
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
