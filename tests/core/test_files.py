"""No command or call destroys a user's file, and none leaves stale files of its own."""

import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import opbase as ob
from opbase.reporting import outputs
from opbase.reporting.pictures import canvas

# What release 0.1.0 wrote into one folder. Pictures, arrays, JSON and the page are cut short.
RELEASED = Path(__file__).parents[1] / "released" / "0.1.0"
WORKLOAD = """# my notes
params: {n: 32}
tensors: {a: {shape: [n, n], dtype: float16}}
steps: [{op: matmul, in: [a, a], out: c}]
outputs: [c]
"""
RUN = "run w.yaml --out o"
TUNE = "tune w.yaml --timing-only --budget 2 --out o"
SWEEP = "sweep w.yaml --vary n=16,32 --out o"
CHECK = "check w.yaml --out o"
REPLAY = "replay profile.csv --chip ascend910b4 --out o/predicted.csv"
CALIBRATE = "calibrate profile.csv --chip ascend910b4 --out o/card.yaml"
WRITTEN = {
    RUN: ["report.html", "default/c.npy", "default/op_summary.csv", "default/timeline.png"],
    TUNE: ["tuned.yaml", "tuning.json", "landscape.png", "tuning.html"],
    SWEEP: ["sweep.csv", "sweep.png", "sweep.unfinished.jsonl"],
    CHECK: ["junit.xml", "claims.md"],
    REPLAY: ["predicted.csv", "predicted.png", "predicted.html"],
    CALIBRATE: ["card.yaml"],
}


def draw_blank(path, *_):
    with canvas.drawing(path, 0.1, 0.1):
        pass


@pytest.fixture
def run(opbase, monkeypatch):
    Path("w.yaml").write_text(WORKLOAD)
    shutil.copy(RELEASED / "op_summary.csv", "profile.csv")
    for draw in ("draw_timeline", "draw_utilization"):
        monkeypatch.setattr(outputs, draw, draw_blank)
    return lambda line, status=0: opbase(*line.split(), status=status)


def contents():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refused(run, line, cause):
    before = contents()
    assert cause in run(line, status=2).stderr
    assert contents() == before


@pytest.mark.parametrize("line", WRITTEN)
def test_a_users_file_is_kept_and_an_earlier_output_is_replaced(run, line):
    for name in WRITTEN[line]:
        mine = Path("o", name)
        mine.parent.mkdir(parents=True, exist_ok=True)
        mine.write_text("mine")
        refused(run, line, f"will not overwrite '{mine}'")
        mine.unlink()
    run(line)
    first = contents()
    run(line)
    assert contents().keys() == first.keys()


@pytest.mark.parametrize(
    ("line", "name"),
    [(TUNE, "tuned.yaml"), (CALIBRATE, "card.yaml"), (CHECK, "claims.md"), (RUN, "default/c.npy")],
)
def test_an_edited_output_is_the_users(run, line, name):
    run(line)
    path = Path("o", name)
    path.write_bytes(path.read_bytes().replace(b"32", b"64") + b"# mine\n" * (line != TUNE))
    refused(run, line, "will not overwrite")


def test_an_input_is_kept_even_if_it_is_an_earlier_output(run):
    for line in (RUN, TUNE, REPLAY, CALIBRATE):
        run(line)
    Path("link.yaml").symlink_to("o/tuned.yaml")
    Path("child.yaml").write_text("extends: o/card.yaml")
    Path("again.yaml").write_text(WORKLOAD.replace("dtype: float16", "file: o/default/c.npy"))
    for line in (
        "check w.yaml --junit w.yaml",
        "tune link.yaml --timing-only --out o",
        "replay o/predicted.csv --chip ascend910b4 --out o/../o/predicted.csv",
        "calibrate profile.csv --chip child.yaml --out o/card.yaml",
        "run again.yaml --out o",
    ):
        refused(run, line, "would overwrite an input")
    run("run again.yaml --timing-only --out o")
    assert Path("o/default/c.npy").exists()


def test_two_outputs_cannot_share_a_file(run):
    refused(run, "check w.yaml --junit x --markdown ./x", "cannot be both")
    refused(run, "check w.yaml --baseline x --update --junit x", "cannot be both")


def test_an_empty_file_may_be_filled_through_a_link(run):
    Path("summary").touch(mode=0o600)
    Path("link").symlink_to("summary")
    run("check w.yaml --markdown link")
    assert Path("summary").read_text().startswith("## Claims: 1 passed")
    assert Path("summary").stat().st_mode & 0o777 == 0o600


def test_python_calls_keep_users_files(run):
    workload = ob.load_workload("w.yaml")
    Path("o").mkdir()
    for name in ("tuned.yaml", "sweep.csv", "report.html"):
        Path("o", name).write_text(WORKLOAD)
    workload.write("copy.yaml")
    workload.with_settings({"n": 48}).write("copy.yaml")
    before = contents()
    for call in (
        lambda: workload.write("w.yaml"),
        lambda: workload.write("o/tuned.yaml"),
        lambda: ob.load_workload("copy.yaml").write("copy.yaml"),
        lambda: ob.tune(workload, out="o"),
        lambda: ob.sweep(workload, {"n": [16]}, "o"),
        lambda: ob.report(ob.Device(), "o"),
    ):
        with pytest.raises(ob.OpbaseError, match="overwrite"):
            call()
    assert contents() == before


def test_a_rerun_removes_our_stale_files_and_no_others(run):
    Path("v.yaml").write_text(WORKLOAD + "variants: {old: {n: 16}, kept: {n: 48}}")
    run("run v.yaml --out o")
    Path("o/kept").rename("o/before")
    shutil.copy2("o/default/c.npy", "o/default/golden.npy")
    run("run w.yaml --timing-only --out o")
    assert sorted(os.listdir("o")) == ["before", "default", "report.html"]
    assert [path.name for path in Path("o/default").glob("*.npy")] == ["golden.npy"]
    assert np.load("o/before/c.npy").shape == (48, 48)


def test_a_replay_without_measurements_removes_the_old_plot(run):
    run(REPLAY)
    text = Path("profile.csv").read_text()
    Path("profile.csv").write_text(text.replace("Task Duration(us)", "Other"))
    run(REPLAY)
    assert not Path("o/predicted.png").exists()


def test_outputs_of_the_first_release_count_as_ours(run):
    shutil.copytree(RELEASED / "results", "o")
    shutil.copy(RELEASED / "calibrated_chip.yaml", "o/card.yaml")
    np.save("o/default/mine.npy", np.ones(3))
    written_at = time.time() - 100
    for path in Path("o").rglob("*"):
        if path.name != "mine.npy":
            os.utime(path, (written_at, written_at))
    for line in WRITTEN:
        run(line)
    assert {str(path) for path in Path("o").rglob("*.npy")} == {
        "o/default/c.npy",
        "o/default/mine.npy",
    }
    assert not Path("o/small").exists()
    assert json.loads(Path("o/tuning.json").read_text())["steps"][0]["op"] == "matmul"
