"""Rebuilds claims.md from the workloads in workloads/published. `make reports` runs it."""

from collections.abc import Callable
from math import log
from pathlib import Path
from typing import NamedTuple

from opbase.core.files import write_text
from opbase.frontends.workload import load_workload, run_workload

REPORT = Path(__file__).with_name("claims.md")
CHIPS = ("generic910", "ascend910b2")
CALIBRATED_WITHIN, REPRODUCED_WITHIN = 0.05, 0.15


class Figure(NamedTuple):
    text: str
    gain: float  # what is judged; more is better


def times(variants):
    before = variants.get("baseline") or variants["serial"]
    before_us, after_us = before.time_us, variants["default"].time_us
    return Figure(f"{before_us / 1e3:.3g} ms → {after_us / 1e3:.3g} ms", before_us / after_us)


def speedup(variants):
    gain = times(variants).gain
    return Figure(f"{gain:.2f}×" if gain < 10 else f"{gain:.0f}×", gain)


def memory(variants):
    before, after = (variants[name].peak_memory_bytes / 1e9 for name in ("baseline", "default"))
    return Figure(f"{before:.1f} GB → {after:.1f} GB", before / after)


def growth(variants):
    """The power of the length that memory grows by, from 2048 to 8192 tokens."""
    standard, flash = (
        log(variants[long].peak_memory_bytes / variants[short].peak_memory_bytes, 4)
        for long, short in (("baseline", "baseline_short"), ("default", "short"))
    )
    return Figure(f"length^{standard:.2f} → length^{flash:.2f}", 1 / flash)


def communication(variants):
    """The share of the time that is not the product's."""
    before, after = (
        1 - variants["compute_only"].time_us / variants[name].time_us
        for name in ("baseline", "default")
    )
    return Figure(f"{before:.0%} → {after:.0%}", before)


class Row(NamedTuple):
    workload: str
    change: str
    published: str
    gains: tuple[float, ...]  # the published one, or the ends of its range
    measure: Callable[[dict], Figure]
    reason: str
    is_calibrated: bool = False

    def verdict(self, figure):
        margin = CALIBRATED_WITHIN if self.is_calibrated else REPRODUCED_WITHIN
        if figure.gain < min(self.gains) * (1 - margin):
            return "not reproduced"
        if figure.gain > max(self.gains) * (1 + margin):
            return "exceeded"
        return "calibrated" if self.is_calibrated else "reproduced"


ROWS = [
    Row(
        "01_pooled_allocation",
        "Driver allocations → pooled",
        "50 ms → 5 ms",
        (10,),
        times,
        "A pooled call reuses memory with no driver; the real part's file assumes a cheaper "
        "pool and the same driver.",
        is_calibrated=True,
    ),
    Row(
        "02_pinned_copy",
        "Pageable copy → pinned",
        "2 ms → 0.5 ms",
        (4,),
        times,
        "Pageable memory is staged by the host before the DMA; a real host stages about as fast "
        "as its link moves, so pinning only halves the time.",
        is_calibrated=True,
    ),
    Row(
        "03_async_pipeline",
        "Serial → pipeline",
        "100 ms → 30 ms",
        (100 / 30,),
        times,
        "Four stages of equal length overlap, with sizes chosen to make them equal on "
        "`generic910`; on the real part the link is quick and the host's 25 ms of preparation "
        "sets the pace.",
    ),
    Row(
        "04_add_reduce",
        "Add, then sum → fused",
        "2.3×",
        (2.3,),
        speedup,
        "Fusion halves the bytes that reach DDR; the real part's L2 holds all three tensors, so "
        "less is saved.",
    ),
    Row(
        "05_reshape_cast",
        "Reshape and cast: host → device",
        "1.8×",
        (1.8,),
        speedup,
        "The baseline crosses the host link twice, and that link is far slower than DDR; 1.8× "
        "can hold only for a program that spends much of its time elsewhere.",
    ),
    Row(
        "06_slice_gather",
        "Slice and gather: host → device",
        "1.6×",
        (1.6,),
        speedup,
        "As in row 5: two crossings of the link against one small kernel.",
    ),
    Row(
        "07_create_on_device",
        "Create: host and copy → device",
        "1.5×",
        (1.5,),
        speedup,
        "The host writes every byte and the link moves it, where the device needs one small "
        "kernel.",
    ),
    Row(
        "08_memory_planning",
        "Eager → planned memory",
        "16 GB → 12 GB",
        (16 / 12,),
        memory,
        "Planning brings the activations down to their lower bound, but 13 GB of the peak is "
        "weights, which no plan can shrink.",
    ),
    Row(
        "09_fused_graph",
        "Eager model → fused graph",
        "1.8×",
        (1.8,),
        speedup,
        "The host keeps ahead of the device at this size, so fewer launches gain little, and the "
        "products and norms that take most of the time remain.",
    ),
    Row(
        "10_llama_layer",
        "Llama layer: eager → fused",
        "2× to 3×",
        (2, 3),
        speedup,
        "Nearly all of the gain is flash attention's, and the projections and the feed-forward "
        "half take as long as before; the gain grows with the length.",
    ),
    Row(
        "11_flash_memory",
        "Standard → flash attention",
        "Memory linear in length",
        (1,),
        growth,
        "Flash attention stores no matrix of scores, so its memory is that of q, k, v and the "
        "result.",
    ),
    Row(
        "12_overlapped_collective",
        "Matmul, then all-reduce → MC2",
        "Communication was 40% of the time",
        (0.4,),
        communication,
        "The figures are the share of the time that the product alone does not explain, and the "
        "verdict is on the first, which depends on the shape and the links; MC2 hides most of it "
        "behind later tiles.",
    ),
]

INTRODUCTION = """\
# Published claims

Popular articles about opbase state twelve figures for "an Ascend 910" with 512 KB of SRAM, and give
no method. `generic910` is the machine that they describe, and `ascend910b2` is a real part. Each
row is a workload in [workloads/published](../workloads/published), whose shape is our choice: run
one with `opbase run NAME`, and change its shape with `--set`.

`make reports` rebuilds this page, and a test fails when a simulated figure moves by more than 2%.

A verdict is **calibrated** where the host costs of `generic910` were set from the figure,
**reproduced** within 15% of the published gain, and otherwise **exceeded** or **not reproduced**.
One more published figure, 30% lower latency than a GPU, needs a model of a GPU and is left out.
"""


def report():
    table = [
        f"| # | Baseline → optimised | Published | On `{CHIPS[0]}` | Verdict | On `{CHIPS[1]}` | "
        f"Verdict |",
        "|---|---|---|---|---|---|---|",
    ]
    reasons = []
    for number, row in enumerate(ROWS, 1):
        workload, cells = load_workload(row.workload), [str(number), row.change, row.published]
        for chip in CHIPS:
            figure = row.measure(run_workload(workload.with_chip(chip), values=False).variants)
            judged = row._replace(is_calibrated=row.is_calibrated and chip == CHIPS[0])
            cells += [figure.text, judged.verdict(figure)]
        table.append(f"| {' | '.join(cells)} |")
        reasons.append(f"{number}. `{row.workload}`. {workload.spec.description}. {row.reason}")
    return "\n".join([INTRODUCTION, *table, "", "## Shapes and reasons", "", *reasons, ""])


if __name__ == "__main__":
    write_text(REPORT, report())
