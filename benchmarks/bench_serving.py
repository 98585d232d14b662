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
    """A load of one length, and then many lengths that come faster than they are served."""
    compare("one length", "--concurrency", 6, "--prompt", 300, "--decode", 12, "--requests", 12)
    rng = np.random.default_rng(0)
    rows = zip(rng.lognormal(6.3, 0.8, 40), rng.uniform(8, 80, 40), strict=True)
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.csv")
        trace.write_text("prompt,output\n" + "".join(f"{p:.0f},{o:.0f}\n" for p, o in rows))
        compare("a trace", "--trace", trace, "--rate", 20)


def compare(name, *load):
    quick, whole = (run("serve", "qwen3-8b", *load, *extra)[2] for extra in ([], ["--every-step"]))
    ratios = {key: quick[key]["mean"] / whole[key]["mean"] for key in ("ttft_us", "tpot_us")}
    ratios["throughput"] = quick["tokens_per_second"] / whole["tokens_per_second"]
    for key, ratio in ratios.items():
        report(f"Interpolated steps against all, {name}, {key}", 100 * abs(ratio - 1), 2, "%")


if __name__ == "__main__":
    speed(timeout_seconds() * 1e6)
    interpolation()
