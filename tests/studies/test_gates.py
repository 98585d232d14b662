"""Ways in which a CI gate could pass by accident."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

import opbase as ob

WORK = "params: {work: 100 us}\nsteps: [{host: prepare, time: work}]\n"
ON_TWO_CHIPS = """
params: {n: 1024}
tensors: {a: {shape: [n, n]}}
steps: [{op: matmul, in: [a, a], out: c}]
variants: {b4: {chip: ascend910b4}, own: {chip: ascend910b4, chip.cores: 2}}
"""


@pytest.mark.parametrize("change", ["name: renamed", "chip: ascend910b4", "variants: {new: {}}"])
def test_nothing_escapes_its_baseline(opbase, change):
    for name in "ab":
        Path(f"{name}.yaml").write_text(WORK)
    opbase("check", ".", "--baseline", "b.json", "--update")
    opbase("check", ".", "--baseline", "b.json")
    Path("b.yaml").write_text(WORK + change)
    assert "--update" in opbase("check", ".", "--baseline", "b.json", status=1).stdout


def test_a_changed_chip_does_not_replace_the_plain_figures(opbase):
    Path("w.yaml").write_text(ON_TWO_CHIPS)
    gate = "check", "w.yaml", "--timing-only", "--baseline", "b.json"
    opbase(*gate, "--update")
    opbase(*gate, "--set", "chip.cores=1", status=1)
    opbase(*gate, "--set", "chip.cores=1", "--update")
    opbase(*gate, "--set", "chip.cores=1")
    opbase(*gate, "--set", "n=1200", status=1)


def test_chip_settings_reach_every_variant(opbase):
    Path("w.yaml").write_text(ON_TWO_CHIPS)
    workload = ob.load_workload("w.yaml", settings={"chip.cores": 4})
    workload.write("copy.yaml")
    for each in (workload, ob.load_workload("copy.yaml")):
        assert [each.chip_of(name).cores for name in each.variant_names] == [4, 4, 2]
    assert workload.only("own").with_settings({"chip": "ascend910b1"}).chip.cores == 2
    assert workload.with_settings({"chip": "ascend910b1"}).chip.cores == 4


def test_titles_name_the_chips_that_ran(opbase):
    Path("w.yaml").write_text(ON_TWO_CHIPS)
    run = "run", "w.yaml", "--timing-only"
    assert opbase(*run).stdout.startswith("w on ascend910b2, ascend910b4\n")
    assert json.loads(opbase(*run, "--variant", "b4", "--json").stdout)["chip"] == "ascend910b4"
    swept = opbase("sweep", "w.yaml", "--variant", "b4", "--vary", "n=64")
    assert swept.stdout.startswith("w on ascend910b4:")


def test_junit_cases_are_distinct(opbase):
    for folder in "ab":
        Path(folder).mkdir()
        claims = "claims: [{metric: time, max: 1 s}, {metric: time, max: 1 us}]"
        Path(folder, "w.yaml").write_text(WORK + claims)
    opbase("check", ".", "--junit", "j.xml", status=1)
    cases = ElementTree.parse("j.xml").iter("testcase")
    assert len({(case.get("classname"), case.get("name")) for case in cases}) == 6


def test_a_claim_cannot_compare_a_variant_with_itself(opbase):
    Path("w.yaml").write_text(WORK + "claims: [{metric: speedup, baseline: default, min: 1}]")
    assert "with itself" in opbase("check", "w.yaml", status=2).stderr


def test_large_integers_that_differ_by_one(opbase):
    Path("w.yaml").write_text(
        "params: {s: 0}\ntensors: {x: {shape: [2], dtype: int64, init: 2**60}}\n"
        "steps: [{op: add, in: x, out: z, attrs: {scalar: s}}]\noutputs: [z]\n"
        "variants: {b: {s: 1}}\nclaims: [{metric: output_difference, baseline: b, max: 0}]"
    )
    checks = json.loads(opbase("check", "w.yaml", "--json", status=1).stdout)["workloads"][0]
    assert checks["checks"][1]["measured"] == 1
