"""`opbase model` and the workload step, as users meet them."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from benchmarks.networks import Builder
from opbase.cli.main import app
from opbase.frontends.onnx.importer import CONVERTERS
from opbase.frontends.workload import load_workload, run_workload

SMALL = ["--set", "n_layer=2", "--prompt", "32", "--decode", "2"]
WEIGHT = np.linspace(-1, 1, 32).reshape(8, 4)


def opbase(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    b = Builder()
    onnx.save(b.model(y=b.Relu(b.MatMul(b.input("x", ["rows", 8]), WEIGHT))), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", np.arange(24.0).reshape(3, 8))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_config_gives_latency_and_memory_as_json():
    data = json.loads(opbase("model", "gpt2", *SMALL, "--mode", "both", "--json").stdout)
    assert data["total_us"] == pytest.approx(data["prefill_us"] + 2 * data["decode_us_per_token"])
    assert data["peak_memory_bytes"] == sum(data["memory_bytes"].values())
    assert data["memory_bytes"]["weights"] == 2 * data["parameters"]
    assert data["eager"]["decode_us_per_token"] > data["decode_us_per_token"]


def test_a_config_gives_a_table():
    printed = opbase("model", "gpt2", *SMALL, "--tp", 2, "--chip", "ascend910b4").stdout
    for words in (
        "gpt2 on 2 × ascend910b4 (--tp 2)",
        "time to first token",
        "KV cache",
        "all_reduce",
    ):
        assert words in printed


@pytest.mark.parametrize("given", ["x=x.npy", "x.npy"])
def test_an_onnx_file_gives_its_outputs(folder, given):
    result = opbase("model", "m.onnx", "--input", given, "--json", "--out", "out")
    assert json.loads(result.stdout)["variants"]["default"]["verified"] is True
    x, y = (np.load(f"out/default/{name}.npy") for name in "xy")
    np.testing.assert_allclose(y, np.maximum(x @ WEIGHT, 0), rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["llama-3.1-70b", "--prompt", 8, "--decode", 0], "--tp 4 would fit"),
        (["gpt2", "--set", "n_layers=2"], "did you mean 'n_layer'"),
        (["gpt2", "--input", "x=x.npy"], "--input does not apply"),
        (["m.onnx", "--tp", 2], "--tp does not apply"),
        (["m.onnx", "--dtype", "w8a8"], "cannot run in 'w8a8'"),
        (["m.onnx", "--input", "x=m.onnx"], "not a whole .npy file"),
        (["qwen3-8b", "--prompt", 40961], "the model has 40960"),
        (["gpt2", "--engine", "vlm"], "did you mean 'vllm'"),
        (["gpt2", "--set", "engine.page=0"], "engine setting: page"),
        (["m.onnx", "--ep", 2], "--ep does not apply"),
        (["x.npy"], "not an .onnx file"),
        (["qwen"], "no such file: 'qwen'"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(folder, arguments, message):
    result = opbase("model", *arguments, "--out", "out")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert not (folder / "out").exists()


@pytest.mark.parametrize("engine", [None, "vllm", "vllm-eager"])
def test_a_config_step_takes_the_time_that_the_command_gives(folder, engine):
    step = {"model": "qwen3-8b", "set": {"n_layer": 3}, "prompt": 32, "decode": 2, "engine": engine}
    Path("w.yaml").write_text(json.dumps({"ranks": 2, "steps": [step]}))
    variant = json.loads(opbase("run", "w.yaml", "--json").stdout)["variants"]["default"]
    options = "--tp", 2, "--engine", engine or "none", "--json"
    alone = json.loads(opbase("model", "qwen3-8b", *SMALL, "--set", "n_layer=3", *options).stdout)
    assert variant["time_us"] == pytest.approx(alone["total_us"], rel=0.03)
    assert variant["assumptions"] == []
    assert variant["verified"] is None


def test_a_config_step_that_does_not_fit_says_what_would(folder):
    Path("w.yaml").write_text("ranks: 2\nsteps: [{model: llama-3.1-70b, prompt: 8}]")
    result = opbase("run", "w.yaml")
    assert result.exit_code == 2
    assert "more than its 64 GiB" in result.stderr
    assert "--tp 4 would fit" in result.stderr


def test_an_onnx_step_joins_the_other_steps_and_survives_a_move(folder):
    Path("w.yaml").write_text(
        "tensors: {a: {file: x.npy, dtype: float32}}\n"
        "steps:\n"
        "  - {repeat: 2, steps: [{model: m.onnx, in: {x: a}, out: {y: b}}]}\n"
        "  - {op: add, in: [b, b], out: c}\n"
        "outputs: [c]\n"
    )
    load_workload("w.yaml").write(folder / "elsewhere" / "moved.yaml")
    variant = run_workload(load_workload("elsewhere/moved.yaml")).variants["default"]
    expected = 2 * np.maximum(np.load("x.npy") @ WEIGHT, 0)
    np.testing.assert_allclose(variant.outputs["c"], expected, rtol=1e-5)


def test_a_repeated_onnx_step_holds_its_weights_and_inputs_once(folder):
    def peak(count):
        Path("w.yaml").write_text(
            f"steps: [{{repeat: {count}, steps: [{{model: m.onnx, batch: 4096}}, synchronize]}}]"
        )
        return (
            run_workload(load_workload("w.yaml"), values=False)
            .variants["default"]
            .peak_memory_bytes
        )

    assert peak(2) == peak(6)


def test_the_manual_lists_every_onnx_operator():
    manual = (Path(__file__).parents[3] / "docs" / "models.md").read_text()
    assert set(CONVERTERS) <= set(manual.replace(",", " ").split())
