"""Files as people save them give the clean result, and bad ones a message with place and cause."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from opbase import OpbaseError, load_chip
from opbase.core.documents import read_document
from opbase.frontends.workload import load_workload, run_workload
from opbase.studies.gates.claims import bounds_of

CLEAN = """\
chip: ascend910b3
params: {n: 1000, buffers: 2}
tensors:
  a: {shape: [n, n], dtype: float16}
  b: {shape: [n, 64], dtype: float16}
steps:
  - op: matmul
    in: [a, b]
    out: c
    attrs: {transpose_b: false}
    tiling: {buffers: buffers}
outputs: [c]
variants:
  single: {buffers: 1}
claims:
  - {metric: time, max: 600 us}
"""


def timing(name="w.yaml"):
    workload = load_workload(name)
    result = run_workload(workload, values=False)
    return result.to_json(), [bound.judge(result).limit for bound in bounds_of(workload)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("chip", "\ufeffchip"),
        ("\n", "\r\n"),
        ("chip", "---\n# 矩阵乘法\ndescription: 测试\nchip"),
        ("ascend910b3", "Ascend910B3"),
        ("ascend910b3", "910B3"),
        ("float16", "FP16"),
        ("float16", "torch.float16"),
        ("metric: time", "metric: time_us"),
        ("matmul", "MatMul"),
        ("1000", "1e3"),
        ("1000", "'1000'"),
        ("64", "128 / 2"),
        ("600 us", "600us"),
        ("600 us", "600 µs"),
        ("false", "no"),
        ("false", "FALSE"),
        ("buffers: 2", "buffers: 2.0"),
        ("{transpose_b: false}", ""),
        ("[c]", "c"),
        ("a: {shape: [n, n], dtype: float16}\n  b: {", "a: &a {shape: [n, n]}\n  b: {<<: *a, "),
    ],
)
def test_other_spellings_give_the_clean_result(save, old, new):
    Path("typed.yaml").write_bytes(CLEAN.replace(old, new).encode())
    assert timing("typed.yaml") == timing(save(CLEAN))


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("ascend910b3", "ascend910b9", 1, "unknown chip 'ascend910b9'; did you mean"),
        ("tensors", "tensor", 3, "unknown key 'tensor'; did you mean 'tensors'"),
        ("tiling", "tilling", 11, "did you mean 'tiling'"),
        ("op:", "opp:", 7, "unknown step 'opp'; did you mean 'op'"),
        ("matmul", "matmull", 7, "did you mean 'matmul'"),
        ("[a, b]", "[a, bb]", 8, "unknown tensor 'bb'"),
        ("[a, b]", "[b, a]", 7, "64"),
        ("[a, b]", "[a[0], b]", 8, "quote a name that has an index"),
        ("[n, 64]", "[m, 64]", 5, "unknown param 'm'"),
        ("[n, 64]", "[4,096]", 5, "'096' starts with 0"),
        ("[n, 64]", "[n, 0]", 5, "at least 1, not 0"),
        ("[n, 64]", "[n, -4]", 5, "at least 1, not -4"),
        ("[n, 64]", "[n, n / 3]", 5, "whole number, not 333.3"),
        ("[n, 64]", "[n, 2**30]", 5, "'b', [1000, 1073741824] float16: out of memory"),
        ("[n, 64]", "[n, 4b]", 5, "'4b' is neither"),
        ("in:", "inputs:", 8, "did you mean 'in'"),
        ("transpose_b", "transposeb", 10, "did you mean 'transpose_b'"),
        ("600 us", "1,000 us", 16, "a comma cuts '000 us'"),
        ("out: c", "out: ../c", 9, "'../c' cannot be a name"),
        ("n: 1000", "n: buffers * k, k: n", 2, "depends on itself"),
        ("  b:", "  a:", 5, "duplicate key 'a', first on line 4"),
        ("    out: c", "\tout: c", 9, "spaces, not tabs"),
        ("    out: c\n", "", 7, "'out' is missing"),
        ("false", "[1]", 10, "transpose_b: must be a valid boolean, not [1]"),
        ("buffers: buffers", "buffers: many", 7, "'many'"),
        ("buffers: buffers", "l1: [256, 256, 4096]", 7, "(the tiling is at w.yaml:11)"),
        ("[c]", "[d]", 12, "unknown tensor 'd'"),
        ("single: {buffers", "single: {bufers", 14, "did you mean 'buffers'"),
        ("single: {buffers: 1", "single: {n: -1", 4, "(n = -1) (in the variant 'single')"),
        ("single", "../single", 14, "'../single' cannot be a name"),
        ("  a:", "  ../a:", 4, "'../a' cannot be a name"),
        ("metric: time", "metric: tme", 16, "did you mean 'time'"),
        ("600 us", "600 MB", 16, "'600 MB' is not a time"),
        ("chip", "version: 2\nchip", 1, "not 2; upgrade"),
        ("1000", "!!python/object/apply:print [1]", 2, "is not allowed"),
    ],
)
def test_a_fault_exits_2_with_line_and_cause_and_writes_nothing(
    opbase, save, old, new, line, cause
):
    done = opbase("run", save(CLEAN.replace(old, new, 1)), "--timing-only", "--out", "out")
    assert (done.exit_code, done.stdout, Path("out").exists()) == (2, "", False)
    assert done.stderr.startswith(f"error: w.yaml:{line}: ") and cause in done.stderr


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("n", "KEY=VALUE"),
        ("nn=3", "did you mean 'n'"),
        ("n=abc", "'abc'"),
        ("n=-5", "n = -5"),
        ("n=[1", "not YAML"),
        ("chip.ddr.bandwith=1 TB/s", "did you mean 'bandwidth'"),
        ("chip.ddr.bandwidth=0 GB/s", "'0 GB/s'"),
        ("chip.ddr.bandwidth=5 ms", "'5 ms' is not a bandwidth"),
        ("chip.sram.size=-1 KiB", "'-1 KiB'"),
        ("chip.cores=true", "not true"),
        ("chip.clock.fast=1", "fast"),
    ],
)
def test_bad_settings(opbase, save, setting, cause):
    done = opbase("run", save(CLEAN), "--timing-only", "--set", setting)
    assert done.exit_code == 2 and cause in done.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: ascend910b2\nddr:\n  sise: 1 GB", "c.yaml:3: unknown key 'sise'; did you"),
        ("extends: ascend910b2\nroutes:\n  gm_to_l1: {wide: 1}", "c.yaml:3: .*'width'"),
        ("extends: ascend910b2\n\nclock: 1800", "c.yaml:3: clock: 1800 needs a unit"),
        ("extends: ascend910b2\n\nddr.size: 0", "c.yaml:3: ddr.size: must be greater than 0"),
        ("\nextends: c.yaml", "c.yaml:2: .* circle"),
        ("clock: 1 GHz", "c.yaml:1: the key 'cores' is missing.*extends"),
    ],
)
def test_bad_chip_files(save, text, message):
    Path("c.yaml").write_text(text)
    with pytest.raises(OpbaseError, match=message):
        load_chip("c.yaml")


def test_sizes_are_binary_and_rates_decimal_as_in_datasheets():
    chip = load_chip("Ascend910B3", {"sram.size": "512KB", "ddr.bandwidth": "1TB/s"})
    assert (chip.sram.size, chip.ddr.bandwidth) == (512 * 1024, 1e12 / 1e6)


@pytest.mark.parametrize(
    ("array", "kept", "cause"),
    [
        (np.ones(99, "f2"), -8, "truncated"),
        (np.ones(99, "f2"), 30, "not a whole .npy file"),
        (np.ones(99, "f2"), 0, "not a whole .npy file"),
        (np.array([{}]), None, "Python objects"),
        (np.array(["text"]), None, "not real numbers"),
        (np.ones(9), None, "add `dtype: float32`"),
    ],
)
def test_bad_arrays(simulate, array, kept, cause):
    np.save("x.npy", array)
    Path("x.npy").write_bytes(Path("x.npy").read_bytes()[:kept])
    with pytest.raises(OpbaseError, match=f"w.yaml:2: .*{cause}"):
        simulate("tensors:\n  x: {file: x.npy}\nsteps: [synchronize]")


def test_a_conversion_that_would_change_whole_numbers_is_refused(simulate):
    np.save("x.npy", np.array([1, 300]))
    with pytest.raises(OpbaseError, match="300 does not fit int8"):
        simulate("{tensors: {x: {file: x.npy, dtype: int8}}, steps: [synchronize]}")


IDLE = "steps: [synchronize]\n"
DOUBLING = "params:\n  p0: &p0 [1, 1]\n" + "".join(
    f"  p{n + 1}: &p{n + 1} [*p{n}, *p{n}]\n" for n in range(35)
)
BEYOND_LIMITS = {
    "#" * (17 << 20): "limit of 16 MiB",
    "params: " + "[" * 100_000: "nest",
    "params: " + "[" * 50 + "]" * 50: "limit of 40 levels",
    IDLE + DOUBLING: "limit of 1,000,000 values",
    IDLE + DOUBLING.replace("*", ""): "limit of 100,000 items",
    "steps: [{repeat: 1e12, steps: [synchronize]}]": "limit of 2,000,000",
    "steps: [{repeat: 1e5, steps: [{repeat: 1e6, steps: [synchronize]}]}]": "limit of 2,000,000",
    "steps: [{chunks: 1e9, pipeline: [{name: a, steps: [synchronize]}]}]": "limit of 2,000,000",
    IDLE + "tensors: {x: {shape: [1], count: 1e9}}": "limit of",
    IDLE + "streams: {s: 1e6}": "limit of 100,000",
    IDLE + "ranks: 1e9": "over the limit",
    IDLE + "tensors: {x: {shape: [2**34]}}": "--timing-only",
    IDLE + "tensors: {x: {shape: [2**40], memory: host}}": "--timing-only",
}
CAPPED = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
from typer.testing import CliRunner
from opbase.cli.main import app
runs = [CliRunner().invoke(app, ["run", name]) for name in sys.argv[1:]]
print(json.dumps([(run.exit_code, run.stderr) for run in runs]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory cap")
def test_input_beyond_the_limits_is_refused_under_memory_and_time_caps(save, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    names = [save(text, f"{number}.yaml") for number, text in enumerate(BEYOND_LIMITS)]
    answers = json.loads(subprocess.check_output([sys.executable, "-c", CAPPED, *names]))
    for (status, message), cause in zip(answers, BEYOND_LIMITS.values(), strict=True):
        assert status == 2 and cause in message


RICH = yaml.safe_load(CLEAN.replace("1000", "32"))
RICH["streams"] = {"s": 2}
RICH["tensors"]["h"] = {"shape": [2, "n"], "memory": "host", "init": "uniform", "low": 0, "high": 2}
RICH["steps"] += [
    {"repeat": 2, "index": "i", "steps": [{"memcpy": "h[i]", "to": "a[i]", "size": 8}]},
    {"malloc": "m", "size": "1 KiB", "align": 64, "when": "n > 1"},
    {"create_view": "v", "of": "c", "offset": 1, "shape": [4]},
    {"slice": "w", "of": "c", "start": [0, 0], "end": [1, 1]},
    {"record_event": "e", "stream": "s[1]"},
    {"host": "work", "time": "1 us", "reads": "h[0]", "writes": "h[1]", "copies": True},
    {"chunks": 2, "depth": 1, "pipeline": [{"name": "a", "steps": [{"synchronize": "e"}]}]},
    {"free": "m"},
]
RICH["steps"].insert(1, "synchronize")
RICH["claims"] += [{"metric": "speedup", "baseline": "single", "equals": 1, "tolerance": "5%"}]
ODD = [
    None,
    True,
    0,
    -1,
    3,
    0.5,
    1e300,
    10**30,
    "",
    "n",
    "a",
    "h",
    "m",
    "h[0, ::-1]",
    "m[1]",
    "1 ms",
]
ODD += ["inf", "x y", "\0", [], [[]], [0], ["a", "a"], {}, {"a": 1}]
quick = settings(
    max_examples=250,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def places(data, keys=()):
    if isinstance(data, dict | list):
        for key in data if isinstance(data, dict) else range(len(data)):
            yield (*keys, key)
            yield from places(data[key], (*keys, key))


def changed(data, keys, value):
    holder = data = copy.deepcopy(data)
    for key in keys[:-1]:
        holder = holder[key]
    holder[keys[-1]] = value
    return data


def test_the_workload_that_gets_damaged_is_sound(save):
    result = run_workload(load_workload(save(json.dumps(RICH))))
    assert result.variants["default"].verified


@quick
@given(st.sampled_from(list(places(RICH))), st.sampled_from(ODD))
def test_any_value_anywhere_gives_a_result_or_a_placed_message(save, keys, value):
    try:
        timing(save(json.dumps(changed(RICH, keys, value))))
    except OpbaseError as error:
        assert str(error).startswith("w.yaml:1: ")


@quick
@given(st.integers(0, len(CLEAN)), st.integers(0, 9), st.binary(max_size=3))
def test_any_bytes_give_a_document_or_a_placed_message(save, at, cut, inserted):
    Path("w.yaml").write_bytes(CLEAN.encode()[:at] + inserted + CLEAN.encode()[at + cut :])
    try:
        assert read_document(Path("w.yaml")).data
    except OpbaseError as error:
        assert str(error).startswith("w.yaml:")
