"""A language model's latency and memory, as the terminal shows them."""

from collections.abc import Callable, Sequence

from rich.text import Text

from hwmodel.spec.units import format_size, format_time
from opbase.frontends.huggingface.estimate import Estimate
from opbase.frontends.huggingface.server import Cost
from opbase.frontends.huggingface.weights import count_parameters
from opbase.reporting.terminal import console, table


def print_estimates(name: str, estimates: Sequence[Estimate]) -> None:
    """They differ only in their mode."""
    out, first = console(), estimates[0]
    plan, chip = first.plan, first.run.trace.chip
    chips = chip.name if plan.tp == 1 else f"{plan.tp} × {chip.name}"
    count = count_parameters(first.model)
    size = f"{count / 1e9:.2f} B" if count >= 1e9 else f"{count / 1e6:.3g} M"
    out.print(Text.assemble((name, "bold"), f" on {chips}"))
    out.print(
        f"{first.model.family}, {size} parameters in {plan.precision}; batch {plan.batch:,}, "
        f"prompt {plan.prompt:,}, {plan.decode:,} decode steps\n"
    )
    out.print(table(["", *(f">{each.plan.mode}" for each in estimates)], _figures(estimates)))
    for each in estimates:
        out.print()
        out.print(
            table(
                [f"{each.plan.mode} operator", ">prefill", ">share", ">token", ">share"],
                _operators(each),
            )
        )
    for note in first.run.notes:
        out.print(note, style="dim", soft_wrap=True)


def _figures(estimates: Sequence[Estimate]) -> list[list[str]]:
    capacity = estimates[0].run.trace.chip.ddr.size
    rows: dict[str, Callable[[Estimate], str]] = {
        "time to first token": lambda e: format_time(e.prefill.time_us),
        "time per token": lambda e: format_time(e.decode.time_us) if e.decode else "-",
        "total time": lambda e: format_time(e.total_us),
        "prefill tokens a second": lambda e: f"{e.prefill_tokens_per_second:,.0f}",
        "decode tokens a second": lambda e: f"{e.tokens_per_second:,.1f}" if e.decode else "-",
        "weights on a chip": lambda e: format_size(e.memory.weights),
        "KV cache on a chip": lambda e: format_size(e.memory.cache),
        "activations on a chip": lambda e: format_size(e.memory.activations),
        f"peak memory, of {format_size(capacity)}": lambda e: format_size(e.memory.total),
    }
    return [[label, *map(figure, estimates)] for label, figure in rows.items()]


def _operators(estimate: Estimate) -> list[list[str]]:
    """The longest first, over the whole request."""
    prefill, decode = _with_gaps(estimate.prefill), _with_gaps(estimate.decode)
    names = sorted(
        prefill | decode, key=lambda n: -prefill.get(n, 0) - estimate.plan.decode * decode.get(n, 0)
    )
    return [[name, *_cells(prefill, name), *_cells(decode, name)] for name in names]


def _with_gaps(cost: Cost | None) -> dict[str, float]:
    if cost is None:
        return {}
    # Kernels that overlap on several streams may add up to more than the whole.
    idle_us = cost.time_us - sum(cost.operators_us.values())
    return cost.operators_us | ({"(between kernels)": idle_us} if idle_us > 0 else {})


def _cells(times: dict[str, float], name: str) -> list[str]:
    if name not in times:
        return ["-", "-"]
    return [format_time(times[name]), f"{times[name] / sum(times.values()):.0%}"]
