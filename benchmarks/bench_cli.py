"""Start-up of the command line, and how the cost of a workload grows with its size."""

import os
import resource
import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

from yardstick import best_of, report, timeout_seconds

from opbase.frontends.workload import load_workload, run_workload

ONE_TENSOR = "tensors: {x: {shape: [4096]}}\n"
GROWING = {
    "steps written out": lambda n: f"{ONE_TENSOR}steps:\n" + "- {op: relu, in: x, out: y}\n" * n,
    "steps in a loop": lambda n: (
        f"{ONE_TENSOR}steps: [{{repeat: {n}, steps: [{{op: relu, in: x, out: 'y[i % 4]'}}]}}]"
    ),
    "tensors": lambda n: (
        "steps: [synchronize]\ntensors:\n" + "".join(f"  t{i}: {{shape: [99]}}\n" for i in range(n))
    ),
    "pipeline chunks": lambda n: (
        f"{ONE_TENSOR}steps: [{{chunks: {n}, pipeline: ["
        "{name: a, steps: [{op: relu, in: x, out: 'y[slot]'}]},"
        "{name: b, steps: [{op: relu, in: 'y[slot]', out: z}]}]}]"
    ),
}


def command_seconds(folder, *words, rounds=7):
    """The least CPU time of a new process, with compiled bytecode as an installed package has."""
    environment = os.environ | {"PYTHONPYCACHEPREFIX": str(folder), "PYTHONDONTWRITEBYTECODE": ""}
    times = []
    for _ in range(rounds):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        command = [sys.executable, "-m", "opbase", *words]
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
        times.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    return min(times)


def simulate(path):
    run_workload(load_workload(path), values=False)


def peak_bytes(job):
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main(folder):
    timeout = timeout_seconds()
    for words, limit, rounds in [
        (["--help"], 300_000, 7),
        (["run", "vector_add", "--timing-only"], 600_000, 7),
        (["run", "async_pipeline", "--out", str(folder / "out")], 15_000_000, 2),
    ]:
        seconds = command_seconds(folder, *words, rounds=rounds)
        name = f"opbase {' '.join(words[:3])} ({seconds:.2f} s)"
        report(name, round(seconds / timeout), limit, "timeouts")
    for name, text_of in GROWING.items():
        costs = []
        for size in (1_000, 10_000):
            (path := folder / "growing.yaml").write_text(text_of(size))
            job = partial(simulate, path)
            costs.append((best_of(job, rounds=2), peak_bytes(job)))
        (small, few), (large, many) = costs
        report(f"10x the {name} ({large * 100:.0f} us each): time", large / small, 13, "times")
        report(f"10x the {name}: memory", many / few, 13, "times")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
