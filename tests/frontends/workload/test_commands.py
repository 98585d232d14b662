import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from opbase import load_chip
from opbase.core.documents import read_document
from opbase.core.shipped import shipped_files
from opbase.runtime.operators import registry

SCHEMAS = Path(__file__).parents[3] / "schemas"


def test_run_prints_only_json_and_writes_the_outputs(opbase, save):
    a, b = np.random.default_rng(0).integers(-4, 4, (2, 33, 33)).astype("float16")
    np.save("a.npy", a)
    np.save("b.npy", b)
    text = """
        tensors: {a: {file: a.npy}, b: {file: b.npy}}
        steps: [{op: matmul, in: [a, b], out: c}]
        outputs: [c]
    """
    done = opbase("run", save(text), "--json", "--chip", "ascend910b4", "--out", "out")
    report = json.loads(done.stdout)
    run = report["variants"]["default"]
    assert (done.exit_code, report["chip"], run["verified"]) == (0, "ascend910b4", True)
    assert 0 < run["device_us"] < run["time_us"]
    np.testing.assert_array_equal(np.load("out/default/c.npy"), a.astype(int) @ b.astype(int))


LARGE_PRODUCT = """
    chip: ascend910b2
    params: {n: 4096, buffers: 2}
    tensors:
      a: {shape: [n, n], dtype: float16, init: normal}
      b: {file: b.npy}
    steps:
      - op: matmul
        in: [a, b]
        out: c
        attrs: {transpose_b: false}
        tiling: {l1: [128, 256, 256], l0: [128, 256, 64], buffers: buffers}
    outputs: [c]
    variants:
      single: {buffers: 1}
    claims:
      - {metric: time, max: 600 us}
      - {metric: speedup, baseline: single, min: 1.5}
"""


def test_the_claims_of_a_large_product_hold(opbase, save):
    np.save("b.npy", np.zeros((4096, 4096), "float16"))
    done = opbase("check", save(LARGE_PRODUCT), "--timing-only", "--json")
    assert (done.exit_code, json.loads(done.stdout)["passed"]) == (0, 3)


def test_timing_only_checks_nothing_and_takes_the_same_time(opbase):
    words = ("run", "gemm", "--json", "--set", "n=300", "--variant", "single")
    full, timed = (
        json.loads(opbase(*words, *more).stdout)["variants"] for more in ((), ("--timing-only",))
    )
    assert timed == {"single": full["single"] | {"verified": None}}


PLUGIN = """
    import opbase as ob
    import opbase.tile as tk

    print("loading")

    @ob.register_kernel("triple")
    class Triple(ob.Operator):
        def init(self, *, factor=3):
            self.factor = 1 * factor + 0

        def compute(self, x, out):
            for _ in tk.grid(1):
                tk.copy(tk.mul(tk.copy(x, tk.UB()), self.factor), out)

        def reference(self, x):
            return 3 * x
"""
USING_PLUGIN = """
    params: {factor: 3}
    tensors: {x: {shape: [64]}}
    steps: [{op: triple, in: x, out: y, attrs: {factor: factor}}]
"""


def test_a_plugin_kernel_is_checked_against_its_reference(opbase, save, monkeypatch):
    registry.operator_classes()
    monkeypatch.setattr(registry, "_operators", dict(registry._operators))
    run = ("run", save(USING_PLUGIN), "--json", "--plugin", save(PLUGIN, "kernels.py"))
    assert json.loads(opbase(*run).stdout)["variants"]["default"]["verified"]
    wrong = opbase(*run, "--set", "factor=2")
    assert wrong.exit_code == 1 and "w.yaml:3: triple differs from its reference" in wrong.stderr
    crashed = opbase(*run, "--set", "factor=word")
    assert crashed.exit_code == 2 and "TypeError at kernels.py:9" in crashed.stderr
    broken = opbase("run", "w.yaml", "--plugin", save("\n".join(["x = 1", "1 / 0"]), "bad.py"))
    assert broken.exit_code == 2 and "ZeroDivisionError at bad.py:2" in broken.stderr


def test_chips_are_listed_and_each_prints_as_a_chip_file(opbase, save):
    listed = {chip["name"]: chip for chip in json.loads(opbase("chips", "--json").stdout)}
    assert listed["ascend310p3"]["validation"] == "datasheet only"
    assert round(listed["ascend910a"]["float16_tflops"]) == 262
    assert all(name in opbase("chips").stdout for name in listed)
    assert load_chip(save(opbase("chips", "generic910").stdout)) == load_chip("generic910")


def test_help_loads_none_of_the_simulator():
    command = [sys.executable, "-X", "importtime", "-m", "opbase", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "check" in done.stdout
    heavy = ("numpy", "simpy", "yaml", "rich.console")
    assert not [name for name in heavy if f" {name}\n" in done.stderr]


@pytest.mark.parametrize("kind", ["workload", "chip"])
def test_the_published_schema_is_current(opbase, kind):
    published = json.loads((SCHEMAS / f"{kind}.schema.json").read_text(encoding="utf-8"))
    assert published == json.loads(opbase("schema", kind).stdout), "run `make schemas`"


@pytest.mark.parametrize(("kind", "folder"), [("workload", "workloads"), ("chip", "configs")])
def test_the_schema_accepts_the_shipped_files_and_no_stray_key(opbase, kind, folder):
    jsonschema = pytest.importorskip("jsonschema")
    validator = jsonschema.Draft202012Validator(json.loads(opbase("schema", kind).stdout))
    for path in shipped_files(folder).values():
        data = read_document(path).data
        validator.validate(data)
        assert not validator.is_valid(data | {"steps": [{"op": "add", "out": "y", "inn": "x"}]})


TALKATIVE = """
    import opbase as ob
    import opbase.tile as tk

    @ob.register_kernel("talkative")
    class Talkative(ob.Operator):
        def compute(self, x, out):
            print("tracing")
            for _ in tk.grid(1):
                tk.copy(tk.copy(x, tk.UB()), out)

        def reference(self, x):
            return x if x.size == 8 else x.typo
"""


def test_a_kernels_prints_and_exceptions_stay_out_of_the_json(opbase, save, monkeypatch):
    registry.operator_classes()
    monkeypatch.setattr(registry, "_operators", dict(registry._operators))
    save("params: {n: 8}\ntensors: {x: {shape: [n]}}\nsteps: [{op: talkative, in: x, out: y}]")
    run = ("run", "w.yaml", "--json", "--plugin", save(TALKATIVE, "k.py"))
    done = opbase(*run)
    assert json.loads(done.stdout)["variants"]["default"]["verified"] and "tracing" in done.stderr
    done = opbase(*run, "--set", "n=16")
    assert (done.exit_code, done.stdout) == (2, "") and "k.py:12" in done.stderr
