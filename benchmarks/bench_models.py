"""`opbase model`, as whole processes. Limits are for a machine that does 1M timeouts a second."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from yardstick import report, timeout_seconds

COMMAND = [sys.executable, "-c", "from opbase.cli.main import main; main()"]


def run(*arguments):
    """The command's CPU seconds, its peak memory in MB, and what it prints."""
    process = subprocess.Popen([*COMMAND, *map(str, arguments), "--json"], stdout=subprocess.PIPE)
    printed = json.load(process.stdout)
    _, _, usage = os.wait4(process.pid, 0)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, printed


def best(*arguments):
    return min((run(*arguments) for _ in range(3)), key=lambda result: result[0])


def main():
    scale = timeout_seconds() * 1e6
    seconds, _, _ = best("model", "qwen3-8b", "--prompt", 2048)
    report("Qwen3-8B, 2048-token prompt, 128 steps", seconds, round(2 * scale, 2), "s")

    seconds, megabytes, _ = best(
        "model", "llama-3.1-70b", "--tp", 8, "--prompt", 2048, "--decode", 1000
    )
    report("Llama 70B on 8 chips, 1,000 steps", seconds, round(10 * scale, 2), "s")
    report("Llama 70B on 8 chips, 1,000 steps", megabytes, 500, "MB")

    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, since a child's peak memory starts from its parent's.
        path = Path(folder, "resnet50.onnx")
        save = f"import networks, onnx; onnx.save(networks.resnet(), {str(path)!r})"
        subprocess.run([sys.executable, "-c", save], cwd=Path(__file__).parent, check=True)
        seconds, _, _ = best("model", path, "--timing-only")
    report("ResNet-50, timing only", seconds, round(1.5 * scale, 2), "s")

    job = ("model", "qwen3-8b", "--batch", 32, "--prompt", 500, "--decode", 200)
    sampled, every = (
        run(*job, *extra)[2]["decode_us_per_token"] for extra in ([], ["--every-step"])
    )
    report("Sampled decode steps against all 200", 100 * abs(sampled / every - 1), 1, "%")


if __name__ == "__main__":
    main()
