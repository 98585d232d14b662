import json
import math
from pathlib import Path

import pytest

import opbase as ob
from opbase.frontends.workload import load_workload
from opbase.runtime.operators import registry
from opbase.studies.tuning.search import search

KERNEL = """
import opbase as ob
import opbase.tile as tk

@ob.register_kernel("twice")
class Twice(ob.Operator):
    def compute(self, x, out, *, tile=256, slots=1, cores=None):
        assert tile % 16 == 0
        for i in tk.grid({tiles}, cores=cores):
            part = tk.copy(x.tiles(tile)[i], tk.UB(slots))
            tk.copy(tk.buffered(part + part, slots), out.tiles(tile)[i])

    def reference(self, x):
        return 2 * x

    def tiling_space(self, chip, inputs):
        return {{"tile": [256, 999, 3072, 1 << 20], "slots": [1, 2]}}
"""
USES_KERNEL = """
tensors:
  x: {shape: [65536], dtype: float32, init: normal}
steps:
  - {op: twice, in: x, out: y, tiling: {cores: 2}}
outputs: [y]
"""


@pytest.fixture
def own_kernel(opbase, monkeypatch):
    registry.operator_classes()
    monkeypatch.setattr(registry, "_operators", dict(registry._operators))
    monkeypatch.setattr("opbase.frontends.plugins._loaded", [])

    def write(tiles):
        Path("twice.py").write_text(KERNEL.format(tiles=tiles))
        Path("own.yaml").write_text(USES_KERNEL)
        return "own.yaml", "--plugin", "twice.py"

    return write


def test_search_prunes_by_bounds_and_accounts_for_every_point():
    simulated = []

    def simulate(batch):
        simulated.extend(point["x"] for point in batch)
        return ["too odd" if p["x"] == 39 else 10.0 + abs(p["x"] - 40) for p in batch]

    def bound(point):
        return math.inf if point["x"] > 90 else 7.0 + abs(point["x"] - 40)

    found = search({"x": range(1, 101)}, simulate, bound)
    assert found.trials[0].point == {"x": 40}
    assert set(range(38, 43)) <= set(simulated)
    assert (found.size, found.infeasible, found.untried) == (100, 11, 0)
    assert found.pruned == 90 - len(simulated) > 45
    assert len(search({"x": range(1, 101)}, simulate, None, budget=5).trials) == 5


def test_search_finds_one_good_value_among_smoothly_worse_ones():
    def simulate(batch):
        return [(5.0 if p["x"] == 37 else 10.0 + p["x"] / 10) + p["y"] for p in batch]

    found = search({"x": range(1, 41), "y": range(1, 11)}, simulate, None)
    assert found.trials[0].point == {"x": 37, "y": 1}
    assert found.untried > 200


@pytest.mark.parametrize("shape", [(130, 270, 500), (3, 2500, 1024)])
def test_bounds_are_sound_and_the_search_matches_an_exhaustive_one(shape):
    workload = load_workload("gemm", settings=dict(zip("mnk", shape, strict=True)))
    every = ob.tune(workload, values=False, exhaustive=True).steps[0].search
    assert every.pruned == every.untried == 0
    assert all(0 < trial.bound_us <= trial.time_us for trial in every.trials)
    assert ob.tune(workload, values=False).after.trace.device_us <= 1.01 * every.trials[0].time_us


def test_tuned_file_runs_as_fast_as_promised(opbase):
    words = ["--set", "n=384", "--set", "chip.cores=4", "--variant", "single", "--budget", "8"]
    tuning = json.loads(opbase("tune", "gemm", *words, "--json", "--out", "best").stdout)
    assert tuning["verified"] is True
    assert tuning["tuned_us"] < tuning["default_us"]
    again = json.loads(opbase("run", "best/tuned.yaml", "--json").stdout)["variants"]["default"]
    assert again["time_us"] == pytest.approx(tuning["tuned_us"])
    assert again["device_us"] == pytest.approx(tuning["steps"][0]["tuned_us"])
    assert Path("best/landscape.png").stat().st_size > 10_000


def test_steps_on_one_line_and_in_a_loop_are_tuned(tmp_path):
    slow = {"tile": 64, "buffers": 1}
    relu = {"op": "relu", "in": "x[0:4096 * (i + 1)]", "out": "y", "tiling": slow}
    relu["stream"] = "default"  # or the scheduler merges the three
    add = {"op": "add", "in": ["x", "x"], "out": "z", "tiling": slow, "stream": "default"}
    steps = [{"repeat": 3, "index": "i", "steps": [relu]}, add]
    tensors = {"x": {"shape": [1 << 20], "dtype": "float16"}}
    (tmp_path / "w.yaml").write_text(json.dumps({"tensors": tensors, "steps": steps}))
    tuning = ob.tune(tmp_path / "w.yaml", budget=6, values=False)
    assert [len(each.step.subject.cases) for each in tuning.steps] == [1, 3]
    assert all(span.detail.compiled.tiling["tile"] > 64 for span in tuning.after.trace.kernels)


def test_kept_keys_do_not_change():
    tuning = ob.tune("gemm", variant="single", keep=["buffers"], budget=4, values=False)
    assert {trial.point["buffers"] for trial in tuning.steps[0].search.trials} == {1}


def test_the_user_gives_values_for_a_tiling_key(opbase):
    words = ["--vary", "tiling.l1=[128,128,64],[64,64,64]", "--vary", "tiling.buffers=1,2"]
    opbase("tune", "gemm", "--set", "n=512", "--variant", "single", *words, "--out", "best")
    best = json.loads(Path("best/tuning.json").read_text())["steps"][0]["best"]
    assert {tuple(each["point"]["l1"]) for each in best} <= {(128, 128, 64), (64, 64, 64)}
    assert "null" not in Path("best/tuned.yaml").read_text()


def test_a_kernel_without_a_space_is_tuned_as_its_note_says(opbase, own_kernel):
    words = ["tune", *own_kernel("x.tiles(tile).count"), "--json"]
    Path("twice.py").write_text(Path("twice.py").read_text().replace("tiling_space", "unused"))
    (note,) = json.loads(opbase(*words).stdout)["notes"]
    tuning = json.loads(opbase(*words, *note.partition("as in ")[2].rstrip(".").split()).stdout)
    assert tuning["steps"][0]["tiling"]["tile"] == 1024
    assert tuning["speedup"] > 1.5 and tuning["verified"]


def test_params_are_tuned():
    vary = {"chunks": [1, 2, 30], "depth": [0, 2]}
    tuning = ob.tune("async_pipeline", vary, budget=6, values=False)
    assert tuning.chosen_params == {"chunks": 30, "depth": 2}
    assert tuning.params.infeasible == 3
    assert tuning.workload.params_of()["chunks"] == 30


def test_own_kernel_is_tuned_alike_in_parallel(opbase, own_kernel):
    words = ["tune", *own_kernel("x.tiles(tile).count"), "--json"]
    tuning = json.loads(opbase(*words).stdout)
    step = tuning["steps"][0]
    assert step["tiling"] == {"tile": 3072, "slots": 2, "cores": 2}
    assert step["candidates"]["infeasible"] == 4
    assert json.loads(opbase(*words, "--jobs", "2").stdout) == tuning


def test_a_winner_with_wrong_values_is_not_shipped(opbase, own_kernel):
    done = opbase("tune", *own_kernel("x.dims[0] // tile"), "--out", "best", status=1)
    assert "differs from its reference" in done.stderr
    assert not Path("best").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--keep", "bufers"], "did you mean 'buffers'"),
        (["--vary", "tiling.bufers=1,2"], "did you mean 'buffers'"),
        (["--budget", "0"], "at least 1"),
        (["--budget", "5", "--exhaustive"], "no budget"),
        (["--vary", "n=0,-1"], "none of the varied params can run"),
        (["--variant", "singel"], "did you mean 'single'"),
    ],
)
def test_bad_input(opbase, words, cause):
    assert cause in opbase("tune", "gemm", *words, "--out", "best", status=2).stderr
    assert not Path("best").exists()
