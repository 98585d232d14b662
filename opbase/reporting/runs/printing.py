"""A run, as the terminal shows it."""

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from opbase.frontends.result import RunResult, VariantResult
from opbase.reporting.display.terminal import console, table
from opbase.reporting.runs.comparison import first_rows, rank_rows
from opbase.reporting.runs.hot_lines import KERNELS_WITH_LINES, hot_line_rows
from opbase.reporting.runs.modules import fallback_rows, largest_modules, module_rows
from opbase.reporting.runs.summary import (
    VERDICTS,
    AdviceByVariant,
    advice_rows,
    chip_names,
    explanations,
    kernel_rows,
    operator_title,
    variant_rows,
)
from opbase.studies.explanation.explain import Explanation

_STYLES = {VERDICTS[True]: "green", VERDICTS[False]: "bold red", VERDICTS[None]: "dim"}
_MAX_KERNELS = 8
_MAX_MODULES, _MAX_RANKS = 16, 16
_MAX_REMARKS = 8


def print_run(result: RunResult, advice: AdviceByVariant | None = None) -> None:
    out = console()
    out.print(Text.assemble((result.name, "bold"), f" on {', '.join(chip_names(result))}\n"))
    columns, rows = variant_rows(result)
    out.print(table(columns, ([*row[:-1], Text(row[-1], _STYLES[row[-1]])] for row in rows)))
    for name, explanation in explanations(result).items():
        _print_variant(out, result.variants[name], explanation)
        if advice and name in advice:
            _print_hot_lines(out, explanation)
        if advice and advice.get(name):
            _print_indented(out, table(*advice_rows(advice[name])), above=1)
    out.print()
    for line in dict.fromkeys(str(variant.validation) for variant in result.variants.values()):
        out.print(line, style="dim", soft_wrap=True)


def _print_hot_lines(out: Console, explanation: Explanation) -> None:
    for group in explanation.kernels[:KERNELS_WITH_LINES]:
        timing = group.timing
        cycles = (timing.duration_us - timing.launch_us) * timing.source.chip.clock
        out.print(Text(f"\n  Hot lines of {operator_title(group)}, in {cycles:,.0f} cycles:"))
        _print_indented(out, table(*hot_line_rows(group)))


def _print_variant(out: Console, variant: VariantResult, explanation: Explanation) -> None:
    out.print(Text.assemble("\n", (variant.name, "bold"), f": {explanation.headline}"))
    groups = explanation.operators
    if groups:
        _print_indented(out, table(*kernel_rows(groups[:_MAX_KERNELS])))
    if len(groups) > _MAX_KERNELS:
        out.print(f"  and {len(groups) - _MAX_KERNELS:,} shorter kernels", style="dim")
    ranks = rank_rows(variant)
    if len({tuple(row[1:]) for row in ranks.rows}) > 1:
        _print_indented(
            out, table(*ranks._replace(rows=first_rows(ranks.rows, _MAX_RANKS))), above=1
        )
    if variant.modules:
        rows = module_rows(largest_modules(variant.modules, _MAX_MODULES))
        _print_indented(out, table(*rows), above=1)
    if variant.host_fallbacks:
        _print_indented(out, table(*fallback_rows(variant)), above=1)
    for remarks, style in (
        (variant.notes, "dim"),
        (variant.assumptions, "yellow"),
        (variant.mismatches, "red"),
    ):
        distinct = list(dict.fromkeys(map(str, remarks)))
        for remark in distinct[:_MAX_REMARKS]:
            out.print(f"  {remark}", style=style, soft_wrap=True)
        if len(distinct) > _MAX_REMARKS:
            out.print(f"  and {len(distinct) - _MAX_REMARKS:,} more", style=style)


def _print_indented(out: Console, rows: Table, above: int = 0) -> None:
    out.print(Padding(rows, (above, 0, 0, 2), expand=False))
