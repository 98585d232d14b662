import csv
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import opbase as ob
from opbase.core.shipped import shipped_folder
from opbase.frontends.workload import load_workload
from opbase.runtime.launch import compiler
from opbase.studies.grid import parse_axes
from opbase.studies.sweeps.sweep import Sweeper
from opbase.studies.workers import Workers, workers

GRID = {"n": range(64, 64 * 13, 64), "buffers": [1, 2, 99]}


def interrupted(journal, after, workload="gemm", **settings):
    def stop(task, done, total):
        if done == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Sweeper(load_workload(workload, settings=settings), GRID, journal=journal).run(
            Workers(), stop
        )


def test_axes_as_people_type_them():
    typed = ["a=1, 2,", "b=0..8:4,9", "c=3..24:x2", "d=[1, 2],[3, 4]", "e = 1 TB/s，2TB/s"]
    assert parse_axes(typed) == {
        "a": [1, 2],
        "b": [0, 4, 8, 9],
        "c": [3, 6, 12, 24],
        "d": [[1, 2], [3, 4]],
        "e": ["1 TB/s", "2TB/s"],
    }


def test_rows_equal_single_runs_and_give_reasons(opbase):
    vary = ["--vary", "chip.cores=2,8", "--vary", "dtype=float16,=SUM(A1)"]
    opbase("sweep", "gemm", "--set", "n=512", *vary, "--out", "out")
    assert sorted(os.listdir("out")) == ["sweep.csv", "sweep.png"]
    rows = list(csv.DictReader(Path("out/sweep.csv").read_text(encoding="utf-8").splitlines()))
    assert [row["status"] for row in rows] == ["ok", "infeasible"] * 2
    assert rows[1]["dtype"] == "'=SUM(A1)"
    assert rows[1]["reason"]
    alone = opbase(
        "run", "gemm", "--set", "n=512", "--set", "chip.cores=8", "--timing-only", "--json"
    )
    assert float(rows[2]["time_us"]) == json.loads(alone.stdout)["variants"]["default"]["time_us"]


def test_frame_with_variants_chips_values_and_a_heat_map(tmp_path):
    vary = {"n": [16, 32, 48, 64, 80], "k": [16, 32, 48, 64, 80], "chip": ["ascend910b4"]}
    frame = ob.sweep("gemm", vary, tmp_path, variants=["default", "single"], values=True)
    assert list(frame.columns[:4]) == ["variant", "n", "k", "chip"]
    assert len(frame) == 50
    assert frame.verified.all()
    assert (tmp_path / "sweep.png").exists()


def test_an_interrupted_sweep_resumes(tmp_path):
    journal = tmp_path / "journal"
    interrupted(journal, 10)
    journal.write_bytes(journal.read_bytes()[:-20])  # as if killed in the middle of a write
    interrupted(journal, 20)
    resumed = Sweeper(load_workload("gemm"), GRID, journal=journal).run(Workers())
    assert resumed.resumed == 20
    assert resumed.rows == Sweeper(load_workload("gemm"), GRID).run(Workers()).rows


def test_points_of_another_workload_are_not_resumed(tmp_path):
    interrupted(tmp_path / "journal", 10, k=32)
    assert (
        Sweeper(load_workload("gemm"), GRID, journal=tmp_path / "journal").run(Workers()).resumed
        == 0
    )


def test_points_of_an_edited_base_chip_are_not_resumed(tmp_path, monkeypatch):
    # With operators that other tests have registered, every file that was opened would count.
    monkeypatch.setattr("opbase.studies.sweeps.sweep.users_operators", dict)
    (tmp_path / "mine.yaml").write_text("extends: base.yaml")

    def resumed(cores):
        (tmp_path / "base.yaml").write_text(f"{{extends: ascend910b4, cores: {cores}}}")
        vary = {"n": [64], "chip": [str(tmp_path / "mine.yaml"), "ascend910b1"]}
        sweeper = Sweeper(load_workload("gemm"), vary, journal=tmp_path / "journal")
        return sweeper.run(Workers()).resumed

    assert [resumed(7), resumed(7), resumed(5)] == [0, 2, 1]


def test_processes_and_a_cluster_that_loses_a_worker_agree(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    start = os.getcwd()
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text("{extends: ascend910b4, cores: 7}")
    sweeper = Sweeper(load_workload("gemm"), {**GRID, "chip": ["mine.yaml"]})
    monkeypatch.chdir(start)  # workers have a working folder of their own
    expected = sweeper.run(Workers()).rows
    with workers(jobs=2) as pool:
        assert sweeper.run(pool).rows == expected
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 2}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with distributed.LocalCluster(n_workers=2, **options) as cluster:
        victim, killed = cluster.workers[0].pid, []

        def kill_midway(task, done, total):
            if done == total // 3:
                os.kill(victim, signal.SIGKILL)
                killed.append(victim)

        with workers(scheduler=cluster.scheduler_address) as pool:
            assert sweeper.run(pool, kill_midway).rows == expected
        assert killed


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "something to vary"),
        (["--vary", "n"], "KEY=A,B"),
        (["--vary", "bufers=1,2"], "did you mean 'buffers'"),
        (["--vary", "chip.ddr.bandwidth=1,2"], "needs a unit"),
        (["--vary", "n=1", "--vary", "n=2"], "twice"),
        (["--vary", "n=9..1"], "does not rise"),
        (["--vary", "n=1..999999999999"], "over the limit"),
        (["--vary", "n=1..999", "--vary", "k=1..999"], "over the limit"),
        (["--vary", "buffers=98,99"], "no point of the sweep can run"),
        (["--vary", "n=64", "--metric", "time"], "time_us"),
        (["--vary", "n=64", "--jobs", "0"], "jobs is 0"),
    ],
)
def test_bad_input(opbase, words, cause):
    assert cause in opbase("sweep", "gemm", *words, "--out", "out", status=2).stderr
    assert not Path("out").exists()


def edit_in_place(path, old, new):
    """As `cp -p` would: the size and the time stay."""
    status = os.stat(path)
    Path(path).write_bytes(Path(path).read_bytes().replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [("m/config.json", b'layers": 1', b'layers": 2'), ("x.npy", b"(8, 4)", b"(4, 8)")],
)
def test_points_are_run_again_when_a_file_that_they_read_changes(opbase, file, old, new):
    config = json.loads((shipped_folder("workloads") / "models/qwen3-8b.json").read_text())
    Path("m").mkdir()
    Path("m/config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    np.save("x.npy", np.ones((8, 4), np.float16))
    Path("w.yaml").write_text(
        "params: {b: 1}\ntensors: {x: {file: x.npy}}\n"
        "steps: [{op: relu, in: x, out: y}, {model: m, batch: b, prompt: 8}]"
    )

    def resumed():
        sweeper = Sweeper(load_workload("w.yaml"), {"b": [1]}, journal=Path("journal"))
        return sweeper.run(Workers()).resumed

    assert [resumed(), resumed()] == [0, 1]
    edit_in_place(file, old, new)
    assert resumed() == 0


def test_a_cluster_with_one_thread_does_the_work():
    distributed = pytest.importorskip("distributed")
    options = {"processes": False, "protocol": "tcp://", "n_workers": 1, "threads_per_worker": 1}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with (
        distributed.LocalCluster(host="127.0.0.1", dashboard_address=None, **options) as cluster,
        workers(scheduler=cluster.scheduler_address) as pool,
    ):
        threads = dict(pool.each(lambda _: threading.get_ident(), range(3)))
    assert len(threads) == 3 and threading.get_ident() not in threads.values()


PLUGIN = """
import pathlib, sys
import opbase as ob, opbase.tile as tk
sys.path.insert(0, ".")
FIRST = int(pathlib.Path("first.txt").read_text())

@ob.register_kernel("copying")
class Copying(ob.Operator):
    def compute(self, x, out):
        import helper
        tile = FIRST * helper.FACTOR * int(pathlib.Path("second.txt").read_text())
        for i in tk.grid(x.tiles(tile).count):
            tk.copy(tk.copy(x.tiles(tile)[i], tk.UB()), out.tiles(tile)[i])
"""
RESUME = """
from pathlib import Path
from opbase.frontends.plugins import load_plugins
from opbase.frontends.workload import load_workload
from opbase.studies.sweeps.sweep import Sweeper
from opbase.studies.workers import Workers
load_plugins([Path("plugin.py")])
print(Sweeper(load_workload("w.yaml"), {"n": [64, 128]}, journal=Path("j")).run(Workers()).resumed)
"""


def test_a_new_process_notices_whatever_a_users_kernel_read(tmp_path):
    files = {"plugin.py": PLUGIN, "helper.py": "FACTOR = 4", "first.txt": "4", "second.txt": "4"}
    files["w.yaml"] = (
        "params: {n: 1}\ntensors: {x: {shape: [n]}}\nsteps: [{op: copying, in: x, out: y}]"
    )
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    def resumed(changed=None):
        if changed:
            (tmp_path / changed).write_text(files[changed].replace("4", "16"))
        return int(subprocess.check_output([sys.executable, "-c", RESUME], cwd=tmp_path))

    counts = map(resumed, [None, None, "helper.py", "first.txt", "second.txt"])
    assert list(counts) == [0, 2, 0, 0, 0]


def test_chips_of_other_speeds_share_traces_whatever_the_order_of_the_keys(monkeypatch):
    traced, trace = [], compiler.trace_operator
    monkeypatch.setattr(compiler, "trace_operator", lambda *call: traced.append(1) or trace(*call))
    compiler.forget_compiled()
    rates, sizes = ["300 GB/s", "500 GB/s", "700 GB/s"], [48, 80, 112, 144, 176]
    frame = ob.sweep("gemm", {"chip.ddr.bandwidth": rates, "chip.cores": [4, 5, 6], "n": sizes})
    assert frame["n"].tolist() == sizes * 9
    assert len(traced) <= 3 * (len(sizes) + 1)  # the kernels may be forgotten once on the way
