"""The published claims: their report is current, and their workloads compute the right values."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from opbase.frontends.workload import load_workload, run_workload

REPORTS = Path(__file__).parents[2] / "reports"
NUMBER = re.compile(r"\d+(?:\.\d+)?")
NUMBER_OR_VERDICT = re.compile(f"{NUMBER.pattern}|exceeded|constructed|(?:not )?reproduced")


def test_the_simulated_figures_are_those_of_the_report():
    fresh = runpy.run_path(str(REPORTS / "claims.py"))["report"]()
    pinned = (REPORTS / "claims.md").read_text(encoding="utf-8")
    for now, before in zip(fresh.splitlines(), pinned.splitlines(), strict=True):
        advice = f"now: {now}\nif the change is meant, run `make reports`"
        numbers = [[float(n) for n in NUMBER.findall(line)] for line in (now, before)]
        assert numbers[0] == pytest.approx(numbers[1], rel=0.02), advice
        # A figure that moves within the tolerance may cross the boundary of a verdict.
        loose = NUMBER if numbers[0] == numbers[1] else NUMBER_OR_VERDICT
        assert loose.sub("", now) == loose.sub("", before), advice


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("04_add_reduce", {"n": 200}),
        ("09_fused_graph", {"layers": 2, "batch": 2, "length": 24, "heads": 2, "width": 64}),
        ("10_llama_layer", {"length": 40, "heads": 2, "width": 64, "inner": 96}),
    ],
)
def test_at_a_small_size_both_variants_give_the_same_values(name, settings):
    variants = run_workload(load_workload(name, settings={**settings, "repeats": 1})).variants
    assert all(variant.verified for variant in variants.values())
    (fused,), (eager,) = (variant.outputs.values() for variant in variants.values())
    np.testing.assert_allclose(fused, eager, atol=0.01 * np.abs(eager).max())
