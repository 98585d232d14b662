"""Language models, as whole processes. Limits are for a machine that does 1M timeouts a second."""

import tempfile
from pathlib import Path

import numpy as np
from bench_models import best, run
from yardstick import report, timeout_seconds

LOAD = ("qwen3-32b", "--prompt", 2048, "--decode", 500, "--rate", 2)


def speed(scale):
    jobs = {
        "model: Qwen3-32B on 4 chips": (0.8, "model", "qwen3-32b", "--tp", 4),
        "model: DeepSeek-V3 on 16 chips": (2, "model", "deepseek-v3", "--tp", 8, "--ep", 16),
        "serve: 1,000 requests of 2048 + 500": (5, "serve", *LOAD, "--tp", 4, "--requests", 1000),
        "serve: a search over 8 chips": (
            6,
            "serve",
            *LOAD,
            "--ttft",
            "2s",
            "--tpot",
            "50ms",
            "--max-chips",
            8,
        ),
    }
    seconds = {}
    for name, (limit, *arguments) in jobs.items():
        seconds[name] = best(*arguments)[0]
        report(name, seconds[name], round(limit * scale, 2), "s")
    more = run("serve", *LOAD, "--tp", 4, "--requests", 10_000)[0]
    report(
        "serve: ten times the requests",
        more / seconds["serve: 1,000 requests of 2048 + 500"],
        10,
        "×",
    )


def interpolation():
    """Requests of many lengths, which come quickly enough to share their steps."""
    rng = np.random.default_rng(0)
    rows = zip(rng.lognormal(6.3, 0.8, 40), rng.uniform(8, 80, 40), strict=True)
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.csv")
        trace.write_text("prompt,output\n" + "".join(f"{p:.0f},{o:.0f}\n" for p, o in rows))
        job = ("serve", "qwen3-8b", "--trace", trace, "--rate", 20)
        quick, whole = (run(*job, *extra)[2] for extra in ([], ["--every-step"]))
    for key in ("ttft_us", "tpot_us"):
        error = quick[key]["mean"] / whole[key]["mean"] - 1
        report(f"Interpolated steps against all, mean {key}", 100 * abs(error), 2, "%")
    error = quick["tokens_per_second"] / whole["tokens_per_second"] - 1
    report("Interpolated steps against all, throughput", 100 * abs(error), 2, "%")


if __name__ == "__main__":
    speed(timeout_seconds() * 1e6)
    interpolation()
