"""The tabs of a page: one for each variant, and for each of its ranks that differs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hwmodel.spec.units import format_time
from opbase.frontends.result import RunResult, VariantResult
from opbase.reporting.activity.tracks import Slice, range_tracks
from opbase.reporting.display.overview import Rows
from opbase.reporting.page.source import Listing, listing_of
from opbase.reporting.runs.comparison import rank_rows
from opbase.reporting.runs.modules import fallback_rows, module_rows
from opbase.reporting.runs.summary import AdviceByVariant, advice_rows, kernel_rows
from opbase.studies.explanation.explain import (
    Explanation,
    KernelGroup,
    explain,
    largest_first,
    shares_text,
)
from opbase.studies.grid import tiling_text

# Each is for the whole page.
_TABLE_ROWS, _LISTINGS = 600, 8
_MAX_RANKS, _MAX_REMARKS, _MAX_MODULES = 8, 50, 3000


class View(NamedTuple):
    name: str
    explanation: Explanation
    remarks: list[tuple[str, str]]  # each with its style
    tables: dict[str, Rows]
    more_operators: int
    sources: list[Listing]

    @property
    def verdict(self) -> str:
        return f"{format_time(self.explanation.time_us)}, {self.explanation.summary}"


def views_of(
    result: RunResult, explained: Mapping[str, Explanation], advice: AdviceByVariant
) -> list[View]:
    shown = [
        (title, variant, explanation, explanation is explained[name])
        for name, variant in result.variants.items()
        for title, explanation in _ranks(name, variant, explained[name])
    ]
    rows = max(_TABLE_ROWS // max(len(shown), 1), 5)
    listings = min(max(_LISTINGS // max(len(explained), 1), 1), 4)
    views = []
    for title, variant, explanation, is_first in shown:
        tables = {
            "Ranges": _range_rows(explanation),
            "Operators": _operator_rows(explanation, rows),
        }
        if title != variant.name:
            tables["Ranks"] = rank_rows(variant)
        if is_first:
            tables["Advice"] = advice_rows(advice.get(variant.name, ()))
            tables["Modules"] = module_rows(variant.modules[:_MAX_MODULES])
            tables["On the host"] = fallback_rows(variant)
        sources = map(listing_of, explanation.kernels[: listings * is_first])
        more = max(len(explanation.operators) - rows, 0)
        listed = [source for source in sources if source.files]
        views.append(View(title, explanation, _remarks(variant), tables, more, listed))
    return views


def _ranks(
    name: str, variant: VariantResult, first: Explanation
) -> Iterator[tuple[str, Explanation]]:
    """Ranks that did the same at the same times share a view. Of too many, the busiest stay."""
    alike: dict[object, list[int]] = {}
    for rank, trace in variant.ranks.items():
        alike.setdefault(tuple(span[:6] for span in trace.spans), []).append(rank)
    if len(alike) < 2:
        yield name, first
        return
    own, *others = alike.values()
    busiest = sorted(others, key=lambda ranks: -variant.ranks[ranks[0]].device_us)
    for ranks in [own, *sorted(busiest[: _MAX_RANKS - 1])]:
        title = f"{name}, rank {ranks[0]}" + (f" and {len(ranks) - 1} alike" if ranks[1:] else "")
        yield title, first if ranks is own else explain(variant.ranks[ranks[0]], variant.time_us)


def _operator_rows(explanation: Explanation, most: int) -> Rows:
    groups = explanation.operators[:most]
    columns, rows = kernel_rows(groups)
    tilings = [tiling_text(g.tiling) if isinstance(g, KernelGroup) else "" for g in groups]
    numbered = enumerate(zip(rows, tilings, strict=True), 1)
    rows = [[f"{n}. {name}", *rest, tiling] for n, ((name, *rest), tiling) in numbered]
    return Rows([*columns, "tiling"], rows)


def _range_rows(explanation: Explanation) -> Rows:
    """The outermost ranges by name, with what bounds the run while the host is in each."""
    by_name = defaultdict[str, list[Slice]](list)
    for track in range_tracks(explanation.trace)[:1]:
        for piece in track.slices:
            by_name[piece.name].append(piece)
    rows = []
    for name, pieces in [*by_name.items()][:_MAX_REMARKS]:
        total = sum(piece.end_us - piece.start_us for piece in pieces)
        parts = (part for p in pieces for part in explanation.critical_within(*p[:2]).items())
        bounds = shares_text(largest_first(parts), total, 4)
        rows.append([name, f"{len(pieces):,}", format_time(total), bounds])
    return Rows(["range", ">runs", ">total", "bound by"], rows)


def _remarks(variant: VariantResult) -> list[tuple[str, str]]:
    kinds: dict[str, Sequence[object]] = {
        "bad": variant.mismatches,
        "caution": variant.assumptions,
        "note": variant.notes,
    }
    return [
        (style, text)
        for style, remarks in kinds.items()
        for text in list(dict.fromkeys(map(str, remarks)))[:_MAX_REMARKS]
    ]
