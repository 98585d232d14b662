"""The files of `run --out`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from opbase.frontends.result import RunResult, VariantResult
from opbase.reporting.exports.op_summary import write_op_summary
from opbase.reporting.exports.perfetto import write_trace
from opbase.reporting.folder import file_names, staged
from opbase.reporting.page.render import write_page
from opbase.reporting.pictures.timeline import draw_timeline
from opbase.reporting.pictures.utilization import draw_utilization
from opbase.reporting.summary import AdviceByVariant, explanations
from opbase.studies.explanation.explain import Explanation
from opbase.studies.gates.claims import Verdict


def write_run(
    result: RunResult,
    folder: str | Path,
    claims: Sequence[Verdict] = (),
    advice: AdviceByVariant | None = None,
) -> None:
    """Writes a folder for each variant, and the report. After an error it has written nothing."""
    explained = explanations(result)
    with staged(Path(folder)) as draft:
        for name, subfolder in file_names(result.variants, ["report.html"]).items():
            variant = "" if len(result.variants) == 1 else f" ({name})"
            title = f"{result.name}{variant} on {result.chip.name}"
            _write_variant(draft / subfolder, title, result.variants[name], explained[name])
        write_page(draft / "report.html", result, explained, claims, advice or {})


def _write_variant(
    folder: Path, title: str, variant: VariantResult, explanation: Explanation
) -> None:
    folder.mkdir()
    draw_timeline(folder / "timeline.png", title, explanation)
    draw_utilization(folder / "utilization.png", title, variant.trace, variant.time_us)
    write_op_summary(folder / "op_summary.csv", variant.trace)
    write_trace(folder / "trace.json", explanation)
    for name, stem in file_names(variant.outputs).items():
        values = variant.outputs[name]
        if values.dtype.name == "bfloat16":  # which NumPy cannot read back
            values = values.astype(np.float32)
        np.save(folder / f"{stem}.npy", values)
