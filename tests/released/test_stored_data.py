"""Files that release 0.1.0 wrote, kept in `0.1.0/`, must open whole. Never write them again."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import yaml

import opbase as ob


@pytest.fixture
def stored(opbase):
    shutil.copytree(Path(__file__).with_name("0.1.0"), ".", dirs_exist_ok=True)
    return lambda *words, **how: json.loads(opbase(*words, "--json", **how).stdout)


def test_a_workload_keeps_its_variants_and_claims(stored):
    checked = stored("check", "block.yaml")
    assert (checked["passed"], checked["failed"], checked["skipped"]) == (3, 0, 0)
    assert ob.load_workload("block.yaml").variant_names == ["default", "single", "small"]


def test_a_tuned_workload_keeps_its_chip_and_tilings(stored):
    run = stored("run", "tuned.yaml")["variants"]["default"]
    assert run["verified"]
    tilings = [(kernel["name"], kernel["tiling"]) for kernel in run["explain"]["kernels"]]
    steps = yaml.safe_load(Path("tuned.yaml").read_text())["steps"]
    for step in steps:
        wanted = step.get("tiling", {}).items()
        assert any(name == step["op"] and wanted <= used.items() for name, used in tilings)
    assert ob.load_workload("tuned.yaml").chip.cores == 16


@pytest.mark.parametrize(
    ("file", "figures"),
    [
        ("whole_chip.yaml", (24, 1800, 64 << 30, 1.6e6)),
        ("whole_coupled_chip.yaml", (32, 1000, 32 << 30, 1.2e6)),
        ("calibrated_chip.yaml", (20, 1800, 24 << 30, 0.8e6)),
    ],
)
def test_a_chip_file_keeps_its_figures_and_runs(stored, file, figures):
    chip = ob.load_chip(file)
    assert (chip.cores, chip.clock, chip.ddr.size, chip.ddr.bandwidth) == pytest.approx(figures)
    run = stored("run", "block.yaml", "--variant", "default", "--chip", file)
    assert run["variants"]["default"]["verified"]


def test_a_baseline_still_guards_every_variant(stored):
    gate = "check", "block.yaml", "--timing-only", "--baseline", "baseline.json"
    checks = stored(*gate, "--threshold", "100%")["workloads"][0]["checks"]
    assert [c["outcome"] for c in checks if "baseline" in c["name"]] == ["passed"] * 9
    assert stored(*gate, "--threshold", "100%", "--set", "hidden=4096", status=1)["failed"]


@pytest.mark.parametrize(
    ("file", "chip"), [("op_summary.csv", "ascend910b3"), ("op_summary_coupled.csv", "ascend910a")]
)
def test_an_exported_profile_replays_every_row(stored, file, chip):
    stored("replay", file, "--chip", chip, "--out", "again.csv")
    with open("again.csv", encoding="utf-8-sig") as written:
        rows = list(csv.DictReader(written))
    assert [row["Model"] for row in rows] == ["kernel"] * 5
    for row in rows:  # the model may have moved since, but not to another kernel
        assert 0.4 < float(row["Predicted Duration(us)"]) / float(row["Task Duration(us)"]) < 2.5
