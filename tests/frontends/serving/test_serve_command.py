"""`opbase serve`, its traces and its workload step, as users meet them."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from opbase import OpbaseError
from opbase.cli.main import app
from opbase.frontends.serving.traces import read_trace

SMALL = ["gpt2", "--set", "n_layer=2", "--set", "engine.batch_tokens=32"]
LOAD = ["--prompt", 32, "--decode", 2, "--requests", 8]


def opbase(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "arrival,prompt,decode\n1.5,30,4\n1,20,0\n",
        "Arrival (ms),Prompt tokens,Output tokens\n\n1500, 30, 5\n1000,20,1\n,,\n",
        "Timestamp,Model,Request tokens,Response tokens\n5,A,20,1\n5.2,A,9,0\n5.5,B,30,5\n",
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2023-11-16 18:15:46.6805900,20,1\n2023-11-16 18:15:47.1805900,30,5\n",
        '{"timestamp": 0, "input_length": 20, "output_length": 1, "hash_ids": [0]}\n'
        '{"timestamp": 500, "input_length": 30, "output_length": 5, "hash_ids": [0]}\n',
        "arrival;prompt;output\n0;20;1\n0.5;30;5\n",
        "arrival\tprompt\toutput\n0\t20\t1\n0.5\t30\t5\n",
    ],
)
def test_traces_as_their_sources_write_them(text):
    Path("trace").write_text(text, "utf-8-sig", newline="\r\n")
    prompts, decodes, arrivals_us, _ = read_trace(Path("trace"), 99)
    assert (prompts.tolist(), decodes.tolist()) == ([20, 30], [0, 4])
    assert arrivals_us == pytest.approx([0, 5e5], abs=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt|output\n1|2\n", "should name prompt_tokens and output_tokens"),
        ("prompt,output\n1,2\n1,000,2\n", "trace:3: it has more cells"),
        ("prompt,output\n1,2\n3\n", "trace:3: output is nothing"),
        ("prompt,output\n90,11\n", "trace:2: it needs 100 positions"),
        ("time,prompt,output\nnoon,1,2\n", "trace:2: time is 'noon'"),
        ("timestamp,prompt,output\n1700000000000,1,2\n", "name in _ms or _us"),
        ("input_tokens,prompt_tokens,output\n1,1,2\n", "say the same"),
        ('[\n{"prompt": 1, "output": 2}]', "trace:1: JSON lines"),
        ("prompt,output\n", "no requests"),
    ],
)
def test_bad_traces_name_the_line(text, message):
    Path("trace").write_text(text)
    with pytest.raises(OpbaseError, match=message):
        read_trace(Path("trace"), 99)


def test_a_search_gives_layouts_a_picture_and_the_command():
    limits = "--ttft", "2s", "--tpot", "50ms", "--max-chips", 2
    result = opbase("serve", *SMALL, *LOAD, "--rate", 10, *limits, "--out", "out")
    assert "vllm serve gpt2 --tensor-parallel-size 1 " in result.stdout
    data = json.loads(Path("out/serve.json").read_text())
    assert [(each["chips"], each["tp"]) for each in data["layouts"]] == [(1, 1), (2, 2)]
    assert data["ttft_us"]["p50"] <= data["ttft_us"]["p99"] < 2e6
    assert Path("out/layouts.png").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "give a load"),
        (["--rate", 1, "--concurrency", 2], 2, "not both"),
        (["--rate", 0], 2, "rate must be a number"),
        (["--rate", 1, "--tpot", 50], 2, "needs a unit"),
        (["--rate", 1, "--ttft", "1s", "--prefill-dp", 1], 2, "--prefill-dp is for a given layout"),
        (["--rate", 1, "--ttft", "1s", "--tp", 5], 2, "tp 5 does not split"),
        (["--rate", 1, "--set", "chip.ddr.size=3GiB"], 2, "does not fit"),
        (["--rate", 1, "--tpot", "1us", "--tp", 1], 1, "even one request alone"),
    ],
)
def test_what_cannot_be_served_says_why(arguments, status, message):
    result = opbase("serve", *SMALL, *LOAD, *arguments)
    assert result.exit_code == status
    assert message in result.output


def test_a_workload_claims_and_sweeps_the_figures_of_the_command():
    Path("engine.yaml").write_text("extends: vllm\nbatch_tokens: 32\n")
    Path("w.yaml").write_text(
        "params: {load: 10}\n"
        "steps:\n"
        "  - {serve: gpt2, set: {n_layer: 2}, engine: engine.yaml, rate: load, prompt: 32,\n"
        "     decode: 2, requests: 8}\n"
        "claims: [{metric: ttft_p99, max: 1 s}, {metric: tokens_per_second, min: 1e6}]\n"
    )
    alone = json.loads(opbase("serve", *SMALL, *LOAD, "--rate", 900, "--json").stdout)
    rows = json.loads(opbase("sweep", "w.yaml", "--vary", "load=10,900", "--json").stdout)["rows"]
    assert rows[0]["ttft_p99_us"] < rows[1]["ttft_p99_us"] == alone["ttft_us"]["p99"]
    checked = opbase("check", "w.yaml")
    assert checked.exit_code == 1
    assert "tokens_per_second of default is" in checked.stdout
    assert "ttft_p99 of default is" not in checked.stdout
