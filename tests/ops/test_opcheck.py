"""opcheck passes the library, catches planted bugs, and raises no false alarms."""

import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import opbase as ob
from opbase.cli.main import app
from opbase.runtime.operators import registry
from opbase.runtime.operators.checking import Expectation
from opbase.runtime.operators.registry import make_operator, operator_classes
from opbase.studies.catalog import catalog, markdown
from opbase.studies.opcheck import DEFAULT_CHIPS, check_operator

BUILT_IN = {
    name: operator
    for name, operator in operator_classes().items()
    if operator.__module__.startswith("opbase.ops.")
}
PLUGIN = '''
import opbase as ob
import opbase.tile as tk

@ob.register_kernel("twice_plus")
class TwicePlus(ob.Operator):
    """`2 * x + y`."""

    def compute(self, x, y, out, *, tile=512):
        xs, ys, outs = (view.reshape(-1).tiles(tile) for view in (x, y, out))
        for i in tk.grid({count}):
            a, b = (tk.cast(tk.copy(each[i], tk.UB(2)), tk.f32) for each in (xs, ys))
            tk.copy(tk.cast(a * {factor} + b, out.dtype), outs[i])

    def reference(self, x, y):
        return 2 * x + y
'''
rng = np.random.default_rng(0)


def opbase(*arguments):
    return CliRunner().invoke(app, [str(each) for each in arguments])


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_operators", {**registry._operators})

    def write(count="outs.count", factor=2.0):
        path = tmp_path / "twice_plus.py"
        path.write_text(PLUGIN.format(count=count, factor=factor))
        return path

    return write


def problems(name, inputs, *results, **attrs):
    return list(Expectation(make_operator(name, attrs), inputs).problems(results))


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_operator_agrees_with_its_reference(name):
    reports = [check_operator(name, ob.load_chip(chip), quick=True) for chip in DEFAULT_CHIPS]
    if not reports[-1].cases:
        small = ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]
        with_mx = {
            "cube.depth": dict.fromkeys(small, 32),
            "cube.scale_block": 32,
            "vector.cast_dtypes": ["bfloat16", "float8_e8m0fnu", *small],
        }
        reports.append(check_operator(name, ob.load_chip("ascend910b2", with_mx), quick=True))
    assert [failure for report in reports for failure in report.failures] == []
    assert reports[-1].cases


@pytest.mark.parametrize("name", ["sum", "argmin", "softmax", "group_norm", "cumsum", "transpose"])
def test_the_templates_pass_every_example(name, monkeypatch):
    monkeypatch.setattr(BUILT_IN[name], "dtypes", (ob.DType.FLOAT32,))
    assert check_operator(name, ob.load_chip("ascend910b2")).failures == []


def test_a_users_operator_passes_without_examples(plugin):
    result = opbase("opcheck", "twice_plus", "--plugin", plugin(), "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["passed"]) == (0, True)
    assert ["bfloat16" in each["dtypes"] for each in report["results"]] == [False, True]


def test_a_kernel_is_checked_only_in_the_ranks_and_dtypes_that_it_takes(plugin):
    path = plugin()
    text = path.read_text().replace(".reshape(-1)", "").replace("tk.f32", "x.dtype")
    path.write_text(text)
    result = opbase("opcheck", "twice_plus", "--plugin", path, "--chip", "ascend910b2", "--json")
    (report,) = json.loads(result.stdout)["results"]
    assert (report["dtypes"], report["failures"]) == (["float16", "float32"], [])
    assert report["skipped"] == ["bfloat16"]


@pytest.mark.parametrize(
    ("dtypes", "status", "text"),
    [("", 0, "skipped bfloat16"), ("dtypes = (tk.bf16,)", 1, "tk.cast")],
)
def test_a_dtype_that_the_unit_lacks_fails_only_if_it_is_declared(plugin, dtypes, status, text):
    path = plugin()
    members = f"""
    {dtypes}
    examples = classmethod(lambda cls, rng, dtype: [Example([(9,), (9,)])])
"""
    source = path.read_text().replace("tk.f32", "x.dtype") + members
    path.write_text("from opbase.runtime.operators.examples import Example" + source)
    result = opbase("opcheck", "twice_plus", "--plugin", path)
    assert (result.exit_code, text in result.stdout) == (status, True)


@pytest.mark.parametrize("bug", [{"count": "x.size // tile"}, {"factor": 2.0001}])
def test_a_planted_bug_fails(plugin, bug):
    result = opbase("opcheck", "twice_plus", "--plugin", plugin(**bug), "--chip", "ascend910b2")
    assert result.exit_code == 1
    assert "FAILED" in result.stdout
    assert "instead of" in result.stdout


def test_an_unknown_operator_is_bad_input():
    result = opbase("opcheck", "sofmax")
    assert result.exit_code == 2
    assert "did you mean 'softmax'" in result.stderr


def test_cancellation_is_no_alarm_but_a_lost_term_is():
    half = rng.standard_normal(20_000).astype(np.float32)
    x = np.concatenate([half, -half[::-1]])
    total = np.asarray(np.cumsum(rng.permutation(x))[-1])
    assert total != 0
    assert not problems("sum", [x], total)
    assert problems("sum", [x], np.asarray(total + np.float32(0.1)))


def test_a_sum_in_float16_fails():
    x = rng.random((4096, 8)).astype(np.float16)
    assert not problems("sum", [x], x.sum(0, np.float32).astype(np.float16), axis=0)
    assert problems("sum", [x], np.cumsum(x, 0)[-1], axis=0)


def test_a_huge_value_hides_no_errors_in_the_others():
    x = np.linspace(-1, 1, 100, dtype=np.float32)
    x[0] = 60
    wrong = np.exp(x)
    wrong[50] *= 1.001
    assert not problems("exp", [x], np.exp(x))
    assert "first at [50]" in problems("exp", [x], wrong)[0]


def test_quantised_values_may_round_either_way_only_at_a_tie():
    x, scale = np.array([[127, 2.5, 2.7]], np.float32), np.ones(1, np.float32)
    for levels, fails in (([127, 2, 3], False), ([127, 3, 3], False), ([127, 2, 2], True)):
        assert bool(problems("dynamic_quant", [x], np.array([levels], np.int8), scale)) == fails


@pytest.mark.parametrize(("x", "wrong"), [(1, np.nan), (np.nan, 1), (np.inf, 65504), (1, np.inf)])
def test_nan_and_infinity_must_be_in_the_right_places(x, wrong):
    x = np.array([x], np.float16)
    assert not problems("abs", [x], x)
    assert problems("abs", [x], np.array([wrong], np.float16))


def test_ops_lists_and_describes(plugin):
    listed = json.loads(opbase("ops", "--json", "--plugin", plugin()).stdout)
    assert {entry["name"] for entry in listed} >= {*BUILT_IN, "twice_plus"}
    assert "twice_plus(x, y)" in opbase("ops", "twice_plus").stdout
    assert "layer_norm(x, [weight], [bias]; eps=1e-05)" in opbase("ops", "LayerNorm").stdout
    assert "flash_attention" in opbase("ops").stdout


def test_the_reference_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "operators.md"
    assert page.read_text("utf-8") == markdown(catalog(BUILT_IN.values())), "run `make docs`"
