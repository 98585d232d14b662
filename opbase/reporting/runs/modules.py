"""A script's results by module, and the operators that ran on the host."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from hwmodel.spec.units import format_size, format_time
from opbase.frontends.modules import ModuleCost
from opbase.frontends.result import VariantResult
from opbase.reporting.display.overview import Rows

_PHASES = ("forward", "backward", "optimizer")


def module_rows(modules: Sequence[ModuleCost]) -> Rows:
    """A row for each, indented by its depth. Phases that never ran have no column."""
    phases = [p for p in _PHASES if any(getattr(each, f"{p}_us") for each in modules)]
    columns = ["module", *[f">{phase}" for phase in phases], ">weights", ">kept", ">peak"]
    rows = [
        [
            "  " * each.depth + _label(each),
            *[format_time(t) if (t := getattr(each, f"{p}_us")) else "-" for p in phases],
            *[
                format_size(size) if size else "-"
                for size in (each.parameter_bytes, each.kept_bytes, each.peak_bytes)
            ],
        ]
        for each in modules
    ]
    return Rows(columns, rows)


def _label(module: ModuleCost) -> str:
    name = module.path.rpartition(".")[2]
    return name if name.startswith(module.kind) else f"{name} ({module.kind})"


def largest_modules(modules: Sequence[ModuleCost], count: int) -> list[ModuleCost]:
    """For the terminal: numbered layers of one kind are added up, and the slowest `count` kept."""
    keys: dict[str, str] = {}
    summed: dict[str, ModuleCost] = {}
    members = Counter[str]()
    for each in modules:
        parent, dot, name = each.path.rpartition(".")
        name = f"* {each.kind}" if name.isdigit() else name
        key = keys[each.path] = keys.get(parent, parent) + dot + name
        members[key] += 1
        if (total := summed.get(key)) is None:
            summed[key] = replace(each)
            continue
        for field in (*[f"{phase}_us" for phase in _PHASES], "parameter_bytes", "kept_bytes"):
            setattr(total, field, getattr(total, field) + getattr(each, field))
        total.peak_bytes = max(total.peak_bytes, each.peak_bytes)
    for key, total in summed.items():
        parent, _, name = total.path.rpartition(".")
        if name.isdigit() and (repeats := members[key] // members[keys[parent]]) > 1:
            total.path = f"{parent}.{repeats} ×"
    kept = sorted(summed, key=lambda key: -summed[key].total_us)[:count]
    order = {key: number for number, key in enumerate(summed)}

    def place(key: str) -> list[int]:
        return [*place(key.rpartition(".")[0]), order[key]] if key in order else []

    return [summed[key] for key in sorted(kept, key=place)]


def fallback_rows(variant: VariantResult) -> Rows:
    fallbacks = (variant.host_fallbacks or {}).items()
    rows = [[name, f"{each.calls:,}", each.reason] for name, each in fallbacks]
    return Rows(["ran on the host", ">calls", "because"], rows)
