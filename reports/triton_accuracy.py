"""Times vllm-ascend's Triton kernels against the `scored` rows of a table of measurements.

Usage: python -m reports.triton_accuracy triton-times.csv [PART OF A KERNEL'S NAME] [--rows]
"""

import csv
import re
import sys
from collections import defaultdict
from importlib import import_module
from statistics import mean

import torch

import opbase as ob
import opbase.torch
import opbase.triton
from opbase.frontends.triton.driver import do_bench_npu
from tests.frontends.triton.wheels import importable

HEAD = 128
# Where a row names no chip, it is taken to be the commonest one with 48 vector cores.
CHIPS = {"910C": "ascend910c"}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(*shape, dtype=dtype, device="npu")


def number(name, text):
    return int(re.search(rf"\b{name}=(\d+)", text)[1])


def gated_delta_rule(name, row):
    """The arguments of one step of the chunked gated delta rule."""
    tokens, heads = number("T", row["shapes"]), number("H", row["shapes"])
    chunk, single = number("BT", row["blocks"]), torch.float32
    starts = {"cu_seqlens": torch.arange(0, tokens + 1, tokens // 16).npu()}
    k, v = empty(1, tokens, 16, HEAD), empty(1, tokens, heads, HEAD)
    g, beta = empty(1, tokens, heads, dtype=single), empty(1, tokens, heads)
    if name == "chunk_local_cumsum":
        return (g, chunk), starts
    if name == "chunk_scaled_dot_kkt_fwd":
        return (k, beta, g), starts | {"chunk_size": chunk}
    if name == "solve_tril":
        return (empty(1, tokens, heads, chunk, dtype=single),), starts
    if name == "recompute_w_u_fwd":
        return (k, v, beta, g, empty(1, tokens, heads, chunk)), starts
    if name == "chunk_gated_delta_rule_fwd_h":
        return (k, torch.empty_like(v), v, g), starts | {"chunk_size": chunk}
    states = empty(1, tokens // chunk, heads, HEAD, HEAD)
    return (torch.empty_like(k), k, v, states, g), starts | {"chunk_size": chunk}


def arguments(name, row):
    if row["shapes"].startswith("T="):
        return gated_delta_rule(name, row)
    rows, width = map(int, re.search(r"\((\d+),(\d+)\)", row["shapes"]).groups())
    if name == "fused_gdn_gating_patch":
        logs, biases = (empty(width, dtype=torch.float32) for _ in range(2))
        return (logs, empty(rows, width), empty(rows, width), biases), {}
    if name == "triton_q_rms":
        return (empty(rows, 1, width), 1e-6), {}
    return (empty(rows, 2 * width),), {}


def predicted_us(row):
    """By the row's own timer: the profiler's duration, or events round the Python call."""
    module, name = row["entry_point"].split(":")
    version = row["version_or_commit"] if row["version_or_commit"][:2] == "0." else "0.23.0"
    chip = CHIPS.get(row["chip"][:4], "ascend910b2")
    # Unchecked, since one kernel's offsets overflow 32 bits at its largest sizes.
    with ob.Device(chip, values=False, sanitize=False), importable(row["package"], version):
        import_module("vllm_ascend.ops.triton.triton_utils").init_device_properties_triton()
        function, (args, named) = getattr(import_module(module), name), arguments(name, row)
        if row["timer"].startswith("profiler"):
            return 1000 * do_bench_npu(lambda: function(*args, **named))
        function(*args, **named)
        if "L2 flushed" in row["timer"]:
            empty(192 << 20, dtype=torch.int8).zero_()
        start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
        torch.npu.synchronize()
        start.record()
        function(*args, **named)
        end.record()
        torch.npu.synchronize()
        return 1000 * start.elapsed_time(end)


def main(path, *options):
    wanted, errors = [each for each in options if each != "--rows"], defaultdict(list)
    with open(path, encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["scored"] == "yes"]
    for row in (row for row in rows if all(part in row["kernel"] for part in wanted)):
        predicted, measured = predicted_us(row), float(row["us"])
        errors[row["kernel"]].append(predicted / measured - 1)
        if "--rows" in options:
            print(f"{row['shapes'][:48]:<48} {row['blocks'][:8]} {measured:9.1f} {predicted:9.1f}")
    print("| Kernel | Rows | Mean error | Bias |\n|---|--:|--:|--:|")
    for kernel, each in errors.items():
        print(f"| `{kernel}` | {len(each)} | {mean(map(abs, each)):.0%} | {mean(each):+.0%} |")
    overall = mean(mean(map(abs, each)) for each in errors.values())
    print(f"| **Mean over kernels** | {sum(map(len, errors.values()))} | **{overall:.0%}** | |")


if __name__ == "__main__":
    main(*sys.argv[1:])
