"""Fills the page's template."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from opbase.core.files import write_text
from opbase.frontends.result import RunResult
from opbase.reporting.display import palette
from opbase.reporting.display.overview import Overview, Rows
from opbase.reporting.kinds import PAGE
from opbase.reporting.page.data import Labels, chart_data, view_data
from opbase.reporting.page.views import View, views_of
from opbase.reporting.runs.comparison import operator_rows, setting_rows
from opbase.reporting.runs.summary import AdviceByVariant, run_overview
from opbase.studies.explanation.explain import Explanation
from opbase.studies.gates.claims import Verdict

# For the whole file, whatever the number of views. Plotly takes half of the 10 MB allowed.
_SLICES = 100_000


def write_page(
    path: Path,
    result: RunResult,
    explained: Mapping[str, Explanation],
    claims: Sequence[Verdict] = (),
    advice: AdviceByVariant | None = None,
    overview: Overview | None = None,
    written: Mapping[str, str] | None = None,
) -> None:
    """`written` holds the checksums of the files beside it, for a later run to know them by."""
    comparison = {
        "What differs": setting_rows(result, explained),
        "Time and launches of each operator": operator_rows(explained),
    }
    views = views_of(result, explained, advice or {})
    _write(path, overview or run_overview(result, explained), views, comparison, claims, written)


def write_overview(path: Path, overview: Overview) -> None:
    """The page of a result that has no trace."""
    _write(path, overview, [], {}, (), None)


def page_data(path: Path) -> dict[str, Any]:
    """What a page was drawn from, or nothing if it is damaged."""
    found = re.search(rb'<script id="data"[^>]*>(.*)</script>', path.read_bytes())
    try:
        return dict(json.loads(found[1])) if found else {}
    except ValueError:
        return {}


def _write(
    path: Path,
    overview: Overview,
    views: Sequence[View],
    comparison: Mapping[str, Rows],
    claims: Sequence[Verdict],
    written: Mapping[str, str] | None,
) -> None:
    labels, budget = Labels(), max(_SLICES // max(len(views), 1), 100)
    drawn = [{"name": view.name, **view_data(view.explanation, labels, budget)} for view in views]
    page = _template().render(
        overview=overview,
        claims=Rows(
            ["claim", "result", "value", "limit", "why"],
            [[v.name, v.outcome, v.value, v.limit, v.reason] for v in claims],
        ),
        comparison=comparison,
        views=views,
        data={
            "files": written or {},
            "charts": list(map(chart_data, overview.charts)),
            "views": drawn,
            "labels": labels.to_json(),
            "colors": palette.COLORS,
            "categories": {key: name for key, (name, _) in palette.CATEGORIES.items()},
        },
        plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
    )
    write_text(path, page, PAGE)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("opbase.reporting.page", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.tests["indented"] = lambda cell: cell.startswith("  ")
    return environment.get_template("report.html")
