"""A language model's latency and memory for a static batch, as the terminal and the page show."""

from collections.abc import Callable, Sequence

from hwmodel.spec.units import format_size, format_time
from opbase.frontends.huggingface.deployment import Deployment
from opbase.frontends.serving.estimate import Estimate
from opbase.frontends.serving.step import Cost
from opbase.reporting.display.overview import Chart, Overview, Rows, Series
from opbase.reporting.display.palette import RESOURCE_NAMES

_BOUND_NAMES = RESOURCE_NAMES | {"links": RESOURCE_NAMES["link"]}


def describe_estimates(name: str, estimates: Sequence[Estimate]) -> Overview:
    """They differ only in their mode."""
    first = estimates[0]
    plan, batch = first.plan, first.batch
    tables = {
        "Latency and memory": Rows(
            ["", *(f">{e.plan.mode}" for e in estimates)], _figures(estimates)
        )
    }
    for each in estimates:
        columns = [f"{each.plan.mode} operator", ">prefill", ">share", ">token", ">share"]
        tables[f"Time by operator, {each.plan.mode}"] = Rows(columns, _operators(each))
    sizes = f"batch {batch.size:,}, prompt {batch.prompt:,}, {batch.decode:,} decode steps"
    subtitle = f"{describe_model(plan)}; {sizes}"
    notes = [*first.notes, str(first.validation)]
    return Overview(name, describe_chips(plan), subtitle, tables, notes, [_shares(estimates)])


def describe_chips(plan: Deployment) -> str:
    chips, name = plan.parallel.chips, plan.chip.name
    return name if chips == 1 else f"{chips} × {name} ({plan.parallel})"


def describe_model(plan: Deployment) -> str:
    count = plan.model.parameters
    size = f"{count / 1e9:.2f} B" if count >= 1e9 else f"{count / 1e6:.3g} M"
    return (
        f"{plan.model.family}, {size} parameters in {plan.precision}, engine {plan.framework.name}"
    )


def _shares(estimates: Sequence[Estimate]) -> Chart:
    phases = {
        f"{each.plan.mode} {phase}": _with_gaps(cost)
        for each in estimates
        for phase, cost in (("prefill", each.prefill), ("decode", each.decode))
        if cost
    }
    names = dict.fromkeys(name for times in phases.values() for name in times)
    series = [
        Series(name, [*phases], [100 * t.get(name, 0) / sum(t.values()) for t in phases.values()])
        for name in names
    ]
    return Chart("Where the time goes", "bars", "", "share of the time (%)", series)


def _figures(estimates: Sequence[Estimate]) -> list[list[str]]:
    capacity = estimates[0].plan.framework.usable_bytes(estimates[0].plan.chip)
    rows: dict[str, Callable[[Estimate], str]] = {
        "time to first token": lambda e: format_time(e.prefill.time_us),
        "time per token": lambda e: format_time(e.decode.time_us) if e.decode else "-",
        "total time": lambda e: format_time(e.total_us),
        "the request is bound by": lambda e: _bound(e.whole),
        "prefill is bound by": lambda e: _bound(e.prefill),
        "a token is bound by": lambda e: _bound(e.decode) if e.decode else "-",
        "prefill tokens a second": lambda e: f"{e.prefill_tokens_per_second:,.0f}",
        "decode tokens a second": lambda e: f"{e.tokens_per_second:,.1f}" if e.decode else "-",
        "weights on a chip": lambda e: format_size(e.memory.weights),
        "KV cache on a chip": lambda e: format_size(e.memory.cache),
        "activations on a chip": lambda e: format_size(e.memory.activations),
        f"peak memory, of {format_size(capacity)} usable": lambda e: format_size(e.memory.total),
    }
    return [[label, *map(figure, estimates)] for label, figure in rows.items()]


def _bound(cost: Cost) -> str:
    name, time_us = next(iter(cost.bounds_us.items()))
    return f"{_BOUND_NAMES.get(name, name)} ({time_us / cost.time_us:.0%})"


def _operators(estimate: Estimate) -> list[list[str]]:
    """The longest first, over the whole request."""
    prefill, decode = _with_gaps(estimate.prefill), _with_gaps(estimate.decode)
    names = sorted(
        prefill | decode,
        key=lambda n: -prefill.get(n, 0) - estimate.batch.decode * decode.get(n, 0),
    )
    return [[name, *_cells(prefill, name), *_cells(decode, name)] for name in names]


def _with_gaps(cost: Cost | None) -> dict[str, float]:
    if cost is None:
        return {}
    return cost.operators_us | {"(host and gaps)": cost.idle_us}


def _cells(times: dict[str, float], name: str) -> list[str]:
    if name not in times:
        return ["-", "-"]
    return [format_time(times[name]), f"{times[name] / sum(times.values()):.0%}"]
