"""Fills the page's template."""

import json
import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from opbase.core.files import write_text
from opbase.frontends.result import RunResult
from opbase.reporting import palette
from opbase.reporting.overview import Overview, Rows
from opbase.reporting.page.data import Labels, variant_data
from opbase.reporting.summary import AdviceByVariant, advice_rows, kernel_rows, variant_rows
from opbase.studies.explanation.explain import Explanation
from opbase.studies.gates.claims import Verdict
from opbase.studies.grid import tiling_text

# For the whole file, whatever the number of variants. Plotly takes half of the 10 MB allowed.
_SLICES = 100_000
_TABLE_ROWS = 600
_REMARKS = 50


def write_page(
    path: Path,
    result: RunResult,
    explained: Mapping[str, Explanation],
    claims: Sequence[Verdict],
    advice: AdviceByVariant,
    overview: Overview | None = None,
    written: Mapping[str, str] | None = None,
) -> None:
    labels, count = Labels(), max(len(explained), 1)
    variants = [
        {"name": name, **variant_data(explanation, labels, max(_SLICES // count, 100))}
        for name, explanation in explained.items()
    ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("opbase.reporting.page", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = environment.get_template("report.html").render(
        result=result,
        summary=next(iter(overview.tables.values())) if overview else variant_rows(result),
        claims=Rows(
            ["result", "claim", "value", "limit", "why"],
            [[v.outcome, v.name, v.value, v.limit, v.reason] for v in claims],
        ),
        advice={name: advice_rows(pieces) for name, pieces in advice.items() if pieces},
        sections=[
            _section(result, name, explanation, max(_TABLE_ROWS // count, 5))
            for name, explanation in explained.items()
        ],
        data={
            "files": written or {},
            "variants": variants,
            "labels": list(labels.numbers),
            "colors": palette.COLORS,
            "boundColors": palette.BOUND_COLORS,
        },
        plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
    )
    write_text(path, page)


def page_data(path: Path) -> dict[str, Any]:
    """What a page was drawn from, or nothing if it is damaged."""
    found = re.search(rb'<script id="data"[^>]*>(.*)</script>', path.read_bytes())
    try:
        return dict(json.loads(found[1])) if found else {}
    except ValueError:
        return {}


def _section(
    result: RunResult, name: str, explanation: Explanation, most: int
) -> dict[str, object]:
    variant, groups = result.variants[name], explanation.kernels[:most]
    columns, rows = kernel_rows(groups)
    rows = [[*row, tiling_text(group.tiling)] for row, group in zip(rows, groups, strict=True)]
    return {
        "name": name,
        "time": palette.time_text(variant.time_us),
        "summary": explanation.summary,
        "kernels": Rows([*columns, "tiling"], rows),
        "more_kernels": len(explanation.kernels) - len(groups),
        "notes": list(dict.fromkeys(variant.notes))[:_REMARKS],
        "mismatches": variant.mismatches[:_REMARKS],
    }
