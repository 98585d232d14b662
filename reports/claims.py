"""Rebuilds claims.md from the workloads in workloads/published. `make reports` runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from math import log
from pathlib import Path
from typing import NamedTuple

from opbase.core.files import update_text
from opbase.frontends.workload import load_workload, run_workload

REPORT = Path(__file__).with_name("claims.md")
CHIPS = ("generic910", "ascend910b2")
CALIBRATED_WITHIN, REPRODUCED_WITHIN = 0.05, 0.15


class Figure(NamedTuple):
    text: str
    gain: float  # what is judged; more is better


def times(variants):
    before_us, after_us = (variants[name].time_us for name in ("baseline", "default"))
    return Figure(f"{before_us / 1e3:.3g} ms → {after_us / 1e3:.3g} ms", before_us / after_us)


def speedup(variants):
    gain = times(variants).gain
    return Figure(f"{gain:.2f}×" if gain < 10 else f"{gain:.3g}×", gain)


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
    return Figure(f"{before:.1%} → {after:.1%}", before)


@dataclass
class Row:
    workload: str
    change: str
    published: str
    gains: tuple[float, ...]  # the published one, or the ends of its range
    measure: Callable[[dict], Figure]
    reason: str
    other_shapes: tuple[dict, ...] = ()  # which show how much the figure owes to the chosen one
    is_calibrated: bool = False
    is_constructed: bool = False
    above: str = "exceeded"

    def figures(self, **settings):
        workloads = (load_workload(self.workload, chip, settings) for chip in CHIPS)
        return [self.measure(run_workload(each, values=False).variants) for each in workloads]

    def verdict(self, gain, chip):
        is_calibrated = self.is_calibrated and chip == CHIPS[0]
        margin = CALIBRATED_WITHIN if is_calibrated else REPRODUCED_WITHIN
        if gain < min(self.gains) * (1 - margin):
            return "not reproduced"
        if gain > max(self.gains) * (1 + margin):
            return self.above
        if self.is_constructed:
            return "constructed"
        return "calibrated" if is_calibrated else "reproduced"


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
        "`generic910`; on the real part the copies are quick, so only two long stages are left "
        "and the gain is about 2×.",
        is_constructed=True,
    ),
    Row(
        "04_add_reduce",
        "Add, then sum → fused",
        "2.3×",
        (2.3,),
        speedup,
        "Fusion halves the bytes that reach DDR, which bounds the gain near 2×; the real part "
        "saves less while its L2 holds the tensors.",
        ({"n": 8192},),
    ),
    Row(
        "05_reshape_cast",
        "Reshape and cast: host → device",
        "1.8×",
        (1.8,),
        speedup,
        "The baseline crosses the host link twice and makes a pass over host memory, and both "
        "are far slower than DDR; 1.8× can hold only for a program that spends much of its time "
        "elsewhere.",
    ),
    Row(
        "06_slice_gather",
        "Slice and gather: host → device",
        "1.6×",
        (1.6,),
        speedup,
        "As in row 5: two crossings of the link and a pass of the host, against one small kernel.",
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
        "weights, which no plan can shrink; the published quarter is saved only where "
        "activations are most of the peak.",
        ({"batch": 64},),
    ),
    Row(
        "09_fused_graph",
        "Eager model → fused graph",
        "1.8×",
        (1.8,),
        speedup,
        "The host keeps ahead of the device at this size, so fewer launches gain little; on "
        "`generic910` the matrix products, which fusion hardly shortens, are over half of the "
        "eager time, and on the real part a kernel on both kinds of core starts too slowly for "
        "epilogues to pay.",
        ({"batch": 1, "length": 16}, {"length": 512}),
    ),
    Row(
        "10_llama_layer",
        "Llama layer: eager → fused",
        "2× to 3×",
        (2, 3),
        speedup,
        "Nearly all of the gain is flash attention's, so it grows with the length; on "
        "`generic910` the matrix products are half of the eager time, and 2× would need "
        "attention to be free.",
        ({"length": 8192},),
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
        "The figures are the share of the time that the product alone does not explain, and MC2 "
        "hides most of it behind later tiles; the verdict is on the first, which is a property "
        "of the shape and the links, and on `generic910` eight chips span two servers, over a "
        "link whose speed is assumed.",
        ({"chips": 4},),
        above="not reproduced",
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
**constructed** where the workload's sizes were chosen to give it, **reproduced** within 15% of the
published gain, and otherwise **exceeded** or **not reproduced**. The first two confirm nothing.
Row 12 is a share and no gain, so it is not reproduced on either side.
One more published figure, 30% lower latency than a GPU, needs a model of a GPU and is left out.

The workloads of rows 4, 8, 9, 10 and 12 claim less than was published. Those claims are regression
floors: `opbase check` passing on them says only that the simulated gain has not shrunk."""

OTHER_SHAPES = """\
## Other shapes

The articles name no shapes, and these rows depend on them. No verdict uses the figures below."""


def report():
    table = [
        f"| # | Baseline → optimised | Published | On `{CHIPS[0]}` | Verdict | On `{CHIPS[1]}` | "
        "Verdict |",
        "|---|---|---|---|---|---|---|",
    ]
    others = [f"| # | Shape | On `{CHIPS[0]}` | On `{CHIPS[1]}` |", "|---|---|---|---|"]
    reasons = []
    for number, row in enumerate(ROWS, 1):
        cells = [number, row.change, row.published]
        for chip, figure in zip(CHIPS, row.figures(), strict=True):
            cells += [figure.text, row.verdict(figure.gain, chip)]
        table.append(table_row(*cells))
        shape = load_workload(row.workload).spec.description
        reasons.append(f"{number}. `{row.workload}`. {shape}. {row.reason}")
        for settings in row.other_shapes:
            options = " ".join(f"--set {key}={value}" for key, value in settings.items())
            texts = [figure.text for figure in row.figures(**settings)]
            others.append(table_row(number, f"`{options}`", *texts))
    sections = [table, ["## Shapes and reasons"], reasons, [OTHER_SHAPES], others]
    return "\n\n".join([INTRODUCTION, *map("\n".join, sections)]) + "\n"


def table_row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    update_text(REPORT, report())
