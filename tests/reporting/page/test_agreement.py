"""Every page and picture says what the terminal, the JSON and the CSV say."""

import csv
import json
import re
from html import unescape
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

import opbase as ob
from hwmodel.spec.units import format_time
from opbase.reporting import outputs
from opbase.reporting.activity.tracks import Slice, Track
from opbase.reporting.page.render import page_data
from opbase.reporting.pictures import timeline

PROFILE = Path(__file__).parents[2] / "released" / "0.1.0" / "op_summary.csv"
FIGURE = re.compile(r"[-+]?\d[\d,.]*(?: (?:us|ms|s|[KMG]iB)\b|%|×(?!\d))")
RANKS = """
params: {n: 256, buffers: 2}
ranks: 3
tensors:
  x: {shape: [n, n]}
  own: {shape: [n * (1 + 64 * (rank == 2)), 512]}
  large: {shape: [2048, 2048]}
steps:
  - {op: matmul, in: [x, x], out: y, tiling: {buffers: buffers}}
  - {op: gelu, in: own, out: g}
  - {op: all_reduce, in: large, out: z}
variants:
  other: {chip: ascend910b4, buffers: 1}
"""
SMALL = "qwen3-8b --set num_hidden_layers=2 --prompt 1024 --decode 200"
SCRIPT = """
import torch, torch_npu
layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).npu()
layers(torch.ones(8, 64).npu()).sum().backward()
"""
# Each command, where its page goes, and the keys of the times that its JSON leads with.
COMMANDS = {
    "run ranks.yaml --timing-only": ("o", "o/report.html", ["variants.other.time_us"]),
    "tune gemm --set n=700 --timing-only --budget 3": (
        "o",
        "o/tuning.html",
        ["default_us", "tuned_us"],
    ),
    f"replay {PROFILE} --chip ascend910b4": ("p.csv", "p.html", ["predicted_us"]),
    f"model {SMALL} --batch 3 --tp 2": (
        "o",
        "o/report.html",
        ["prefill_us", "decode_us_per_token", "total_us"],
    ),
    f"serve {SMALL} --rate 50 --requests 9": (
        "o",
        "o/report.html",
        ["ttft_us.p99", "tpot_us.mean"],
    ),
    "exec script.py": ("o", "o/report.html", ["variants.default.time_us"]),
}


@pytest.fixture
def run(opbase, monkeypatch):
    Path("ranks.yaml").write_text(RANKS)
    for draw in ("draw_timeline", "draw_utilization"):
        monkeypatch.setattr(outputs, draw, lambda path, *_: path.touch())
    return lambda line: opbase(*line.split()).stdout


def text_of(page):
    body = Path(page).read_text(encoding="utf-8").partition("<script")[0].partition("<body>")[2]
    return " ".join(unescape(re.sub("<[^>]*>", " ", body)).split())


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line.split()[0])
def test_the_page_has_every_figure_of_the_terminal_and_the_json(run, line):
    out, page, keys = COMMANDS[line]
    command, _, rest = line.partition(" ")
    if command == "exec":
        pytest.importorskip("torch")
        Path("script.py").write_text(SCRIPT)
    printed = run(f"{command} --out {out} {rest}")
    data = json.loads(run(f"{command} --json {rest}"))
    text = text_of(page)
    figures = set(FIGURE.findall(printed))
    assert len(figures) > 5 and figures - set(FIGURE.findall(text)) == set()
    assert re.match(r"\S+ on [\w, ×-]+", printed)[0].strip() in text
    for key in keys:
        value = data
        for part in key.split("."):
            value = value[part]
        assert format_time(value) in text


def test_a_models_page_does_not_pass_its_sample_off_as_the_request(run):
    bounds_us = json.loads(run(f"model {SMALL} --out o --json"))["bounds_us"]["request"]
    text = text_of("o/report.html")
    assert f"request is bound by DDR ({bounds_us['ddr'] / sum(bounds_us.values()):.0%})" in text
    assert "batch 1, prompt 1,024, 200 decode steps" in text
    assert "2 of the 200 decode steps" in text
    sampled_us = page_data(Path("o/report.html"))["views"][0]["time_us"]
    assert format_time(sampled_us) not in text


def test_collectives_ranks_and_differences_are_shown(run):
    printed = run("run ranks.yaml --timing-only --out o")
    variant = json.loads(run("run ranks.yaml --timing-only --json"))["variants"]["default"]
    (collective,) = variant["explain"]["collectives"]
    assert variant["explain"]["bottleneck"] == "chip link" and collective["waiting_us"] > 0
    assert variant["utilization"]["link"] == pytest.approx(
        collective["total_us"] / variant["time_us"]
    )
    text = text_of("o/report.html")
    for shown in (" ".join(printed.split()), text):
        assert f"all_reduce 8 MiB 1 {format_time(collective['total_us'])} chip link" in shown
    views = page_data(Path("o/report.html"))["views"]
    assert [view["name"] for view in views][:2] == [
        "default, rank 0 and 1 alike",
        "default, rank 2",
    ]
    assert ["link", "chip link"] in views[0]["resources"]
    assert "buffers 2 1 chip ascend910b2 ascend910b4" in text and "chip.cores 24 20" in text
    assert "Streams of rank 2" in Path("o/default/trace.json").read_text()


def test_a_users_kernel_is_listed_with_its_hot_line(run):
    def square(x, out):
        for i in ob.tile.grid(x.tiles(4096).count):
            part = ob.tile.copy(x.tiles(4096)[i], ob.tile.UB(2))
            result = ob.tile.exp(ob.tile.exp(ob.tile.exp(part)))
            ob.tile.copy(result, out.tiles(4096)[i])

    with ob.Device(values=False) as device:
        x, out = (ob.create_tensor([1 << 22], "float32") for _ in range(2))
        ob.launch_kernel(square, x, out=out)
    ob.report(device, "o")
    shares = re.findall(r"exp\(part\)\)\) vector (\d+)%", text_of("o/report.html"))
    with open("o/default/op_summary.csv", encoding="utf-8") as file:
        ratio = float(next(csv.DictReader(file))["aiv_vec_ratio"])
    assert [int(share) / 100 for share in shares] == pytest.approx([ratio], abs=0.05)


def test_the_pictures_pipe_shares_are_those_of_the_csv(run):
    with ob.Device(values=False) as device:
        x = ob.create_tensor([1500, 1500], "float16")
        ob.ops.matmul(x, x, tiling={"realign": False})
    ob.report(device, "o")
    with open("o/default/op_summary.csv", encoding="utf-8") as file:
        (row,) = csv.DictReader(file)
    shares = timeline.pipe_panel(ob.explain(device).kernels[0]).shares
    for name, column in {"cube": "mac", "MTE1": "mte1", "MTE2": "mte2", "FIX": "fixpipe"}.items():
        assert shares[name] == pytest.approx(float(row[f"aic_{column}_ratio"]), abs=0.001)


@pytest.mark.parametrize(("count", "share"), [(400, 0.05), (4000, 0.05), (100, 0.8), (450, 0.8)])
def test_the_ink_of_a_row_is_its_busy_share(tmp_path, count, share):
    def ink(name, slices):
        panel = timeline.Panel("", [Track("row", slices)], count)
        timeline.draw_panels(tmp_path / name, "", "", [panel])
        red = imread(tmp_path / name)[:85, 190:1350, 0]
        return np.sum(np.maximum(0.96 - red, 0))

    slices = [Slice(n, n + share, "a long name " * 20, "cube") for n in range(count)]
    solid = [Slice(0, count, "a long name " * 20, "cube")]
    empty = ink("empty.png", [])
    drawn = (ink("some.png", slices) - empty) / (ink("solid.png", solid) - empty)
    assert drawn == pytest.approx(share, abs=0.03)
