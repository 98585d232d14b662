"""The files of `run --out`, and of every command that runs a program."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opbase.core.files import check_output, checksum, earlier_outputs, staged
from opbase.frontends.result import RunResult, VariantResult
from opbase.reporting import kinds
from opbase.reporting.display.overview import Overview
from opbase.reporting.exports.json_files import write_json
from opbase.reporting.exports.op_summary import write_op_summary
from opbase.reporting.exports.perfetto import write_trace
from opbase.reporting.page.render import page_data, write_page
from opbase.reporting.pictures.timeline import draw_timeline
from opbase.reporting.pictures.utilization import draw_utilization
from opbase.reporting.runs.summary import AdviceByVariant, explanations
from opbase.studies.explanation.explain import Explanation
from opbase.studies.gates.claims import Verdict

_PAGE = "report.html"
_VARIANT_FILES = {
    "timeline.png": kinds.PICTURE,
    "utilization.png": kinds.PICTURE,
    "op_summary.csv": kinds.OP_SUMMARY,
    "trace.json": kinds.TRACE,
}
_MAX_NAME = 60


def write_run(
    result: RunResult,
    folder: str | Path,
    claims: Sequence[Verdict] = (),
    advice: AdviceByVariant | None = None,
    *,
    overview: Overview | None = None,
    data: Mapping[str, Any] | None = None,
) -> None:
    """Writes a folder for each variant, and the report. After an error it has written nothing.

    `overview` takes the place of the table of variants. `data` holds further JSON files, by name.
    """
    folder, explained, data = Path(folder), explanations(result), data or {}
    subfolders = file_names(result.variants, [_PAGE, *data])
    check_output(folder / _PAGE, kinds.PAGE)
    with staged(folder, _earlier_run(folder, subfolders.values())) as draft:
        for name, subfolder in subfolders.items():
            variant = result.variants[name]
            title = result.name + ("" if len(result.variants) == 1 else f" ({name})")
            title += f" on {variant.trace.chip.name}"
            title += f", rank {next(iter(variant.ranks))}" if len(variant.ranks) > 1 else ""
            traced = overview.traced if overview else ""
            _write_variant(draft / subfolder, title, traced, variant, explained[name])
        for name, content in data.items():
            write_json(draft / name, content)
        written = (file for file in sorted(draft.rglob("*")) if file.is_file())
        files = {file.relative_to(draft).as_posix(): checksum(file) for file in written}
        write_page(draft / _PAGE, result, explained, claims, advice, overview, files)


def file_names(names: Iterable[str], reserved: Iterable[str] = ()) -> dict[str, str]:
    """For each name a distinct file name that stays in its folder, on any file system."""
    taken, chosen = set(reserved), {}
    for name in names:
        stem = re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$', "_", name[:_MAX_NAME]) or "_"
        chosen[name], copies = stem, 1
        while chosen[name].casefold() in taken:
            copies += 1
            chosen[name] = f"{stem}-{copies}"
        taken.add(chosen[name].casefold())
    return chosen


def _write_variant(
    folder: Path, title: str, traced: str, variant: VariantResult, explanation: Explanation
) -> None:
    folder.mkdir()
    draw_timeline(folder / "timeline.png", title, explanation, traced)
    draw_utilization(folder / "utilization.png", title, variant.trace, variant.time_us, traced)
    write_op_summary(folder / "op_summary.csv", variant.trace)
    write_trace(folder / "trace.json", explanation, variant.ranks)
    for name, stem in file_names(variant.outputs).items():
        values = variant.outputs[name]
        if values.dtype.name == "bfloat16":  # which NumPy cannot read back
            values = values.astype(np.float32)
        np.save(folder / f"{stem}.npy", values)


def _earlier_run(folder: Path, subfolders: Iterable[str]) -> set[Path]:
    """The page lists its files with their checksums. Others are known by their content."""
    found = earlier_outputs(folder, {_PAGE: kinds.PAGE, "estimate.json": kinds.ESTIMATE})
    page = page_data(folder / _PAGE) if folder / _PAGE in found else {}
    if "files" not in page:
        names = (variant["name"] for variant in page.get("variants", ()))
        subfolders = {*subfolders, *file_names(names, [_PAGE]).values()}
    listed = page.get("files", {})
    for subfolder in {*subfolders} - {name.partition("/")[0] for name in listed}:
        found |= _earlier_variant(folder / subfolder, folder / _PAGE)
    for name, expected in listed.items():
        file = folder / name
        is_inside = file.resolve().is_relative_to(folder.resolve())
        if is_inside and file.is_file() and checksum(file) == expected:
            found.add(file)
        else:
            found.discard(file)
    return found


def _earlier_variant(folder: Path, page: Path) -> set[Path]:
    found, trace = earlier_outputs(folder, _VARIANT_FILES), folder / "trace.json"
    if trace not in found or folder.is_symlink():
        return set()
    # An array bears no mark, but ours were saved right after the trace and before the page.
    first = trace.stat().st_mtime
    last = page.stat().st_mtime if page.exists() else first + 1
    arrays = filter(Path.is_file, folder.glob("*.npy"))
    return found | {
        file for file in arrays if first <= file.stat().st_mtime <= min(last, first + 60)
    }
