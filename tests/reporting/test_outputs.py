import json
import re
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import opbase as ob
from hwmodel.system.trace import Span, Trace
from opbase.frontends.result import RunResult, VariantResult
from opbase.reporting import outputs
from opbase.reporting.activity import tracks
from opbase.reporting.exports.perfetto import write_trace
from opbase.reporting.page.render import page_data, write_page
from opbase.reporting.runs.printing import print_run
from opbase.reporting.runs.summary import explanations

ODD_NAME = "矩阵 $\\frac$ [/red] <b>x</b></script>"


def two_streams():
    x = ob.create_tensor([512, 512], "float16")
    with ob.profile_range("outer"):
        for stream in (ob.create_stream(ODD_NAME), ob.create_stream()):
            with ob.profile_range(ODD_NAME):
                for _ in range(3):
                    ob.ops.matmul(x, x, stream=stream, tiling={"cores": 2})


def test_run_writes_every_file(opbase):
    opbase("run", "gemm", "--set", "n=96", "--set", "dtype=bfloat16", "--out", "out")
    names = {"timeline.png", "utilization.png", "trace.json", "op_summary.csv", "c.npy"}
    expected = {f"{variant}/{name}" for variant in ("default", "single") for name in names}
    written = {path.relative_to("out").as_posix() for path in Path("out").rglob("*.*")}
    assert written == expected | {"report.html"}
    values = np.load("out/default/c.npy")
    assert (values.dtype, values.shape) == (np.float32, (96, 96))
    assert "<h2>Claims</h2>" in Path("out/report.html").read_text(encoding="utf-8")


def test_trace_has_named_tracks_and_no_overlaps(timed, tmp_path):
    variant = timed(two_streams).variants["default"]
    write_trace(tmp_path / "trace.json", ob.explain(variant.trace))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    slices = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            slices[event["tid"]].append(event)
    assert {ODD_NAME, "host", "ranges (2)", "cube kernels (2)", "MTE2", "MTE1"} <= {
        names[t] for t in slices
    }
    for track in slices.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(track))
        nanoseconds = [(round(e["ts"] * 1000), round(e["dur"] * 1000)) for e in track]
        assert all(start + length <= after for (start, length), (after, _) in pairwise(nanoseconds))
    own = next(track for tid, track in slices.items() if names[tid] == ODD_NAME)
    kernels = [span for span in variant.trace.kernels if span.stream == ODD_NAME]
    assert [e["dur"] for e in own] == pytest.approx([s.duration_us for s in kernels], abs=0.002)
    counted = [event["args"]["live bytes"] for event in events if event["ph"] == "C"]
    assert max(counted) == variant.peak_memory_bytes


def test_binning_by_hand():
    starts, ends, rates = np.array([[0.5, 1.0], [2.0, 1.5], [1.0, 0.5]])
    assert tracks.binned(starts, ends, rates, np.arange(4.0)).tolist() == [0.5, 1.25, 0]


def test_names_stay_text_and_files_stay_inside(timed, tmp_path, capsys):
    result = timed(two_streams, f"../{ODD_NAME}")
    next(iter(result.variants.values())).outputs = {
        "../y": np.ones(1),
        "Y": np.ones(2),
        "y": np.ones(3),
    }
    outputs.write_run(result, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert sorted(len(np.load(path)) for path in tmp_path.glob("out/*/*.npy")) == [1, 2, 3]
    assert "<b>x</b>" not in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    print_run(result)
    assert ODD_NAME in capsys.readouterr().out


def test_an_error_leaves_earlier_results_and_nothing_else(timed, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(outputs, "draw_timeline", lambda path, *_: path.touch())
    monkeypatch.setattr(outputs, "draw_utilization", interrupt)
    (tmp_path / "notes.txt").write_text("earlier")
    for folder in (tmp_path, tmp_path / "new" / "deeper"):
        with pytest.raises(KeyboardInterrupt):
            outputs.write_run(timed(two_streams), folder)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_a_python_program_gets_the_same_report(tmp_path, capsys):
    with ob.Device(check=True) as device:
        ob.ops.relu(ob.from_numpy(np.ones(100, np.float16)))
        ob.report({"mine": device, "idle": ob.Device()}, tmp_path)
    assert re.search(r"mine .* correct", capsys.readouterr().out)
    assert {path.parent.name for path in tmp_path.glob("*/timeline.png")} == {"mine", "idle"}


def test_a_long_run_is_aggregated_and_says_so(tmp_path):
    count = 80_000
    spans = [Span("copy", f"copy {n % 7}", "s", "h2d", 2.0 * n, 2.0 * n + 1) for n in range(count)]
    trace = Trace(ob.load_chip("generic910"), spans)
    result = RunResult(
        "long", trace.chip, {"default": VariantResult("default", 2.0 * count, trace, 0)}
    )
    write_page(tmp_path / "report.html", result, explanations(result), (), {})
    text = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert len(text.encode()) < 10e6
    assert "aggregated on these tracks: critical path, s, H2D copy" in text
    stream = page_data(tmp_path / "report.html")["views"][0]["streams"][0]["slices"]
    assert sum(piece[3] if len(piece) > 3 else 1 for piece in stream) == count
