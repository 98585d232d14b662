"""Claims on a workload whose figures can be worked out by hand."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytest_plugins = ["pytester"]

# 100 us of host work, and 300 us in `slow`. The tensor has 1 MiB, and 4 MiB in `slow`.
BASE = """\
params: {work: 100 us, n: 2**19, value: 1}
tensors: {x: {shape: [n], init: value}}
steps: [{host: think, time: work}]
outputs: ["x[:4]"]
variants: {slow: {work: 300 us, n: 2**21, value: 1.25}}
"""


def claiming(*claims):
    return BASE + "claims:\n" + "".join(f"  - {{{claim}}}\n" for claim in claims)


@pytest.mark.parametrize(
    ("claim", "holding", "failing"),
    [
        ("metric: time, max: %s", "100 us", "99.9 us"),
        ("metric: time, variant: slow, min: %s", "work", "work * 1.01"),
        ("metric: time, equals: %s, tolerance: 5%%", "96 us", "95 us"),
        ("metric: time, equals: 0.11 ms, tolerance: %s", "10 us", "9 us"),
        ("metric: time, max: 98 us, tolerance: %s", "3%", "2%"),
        ("metric: cycles, min: 1000, max: %s", "180000", "179999"),
        ("metric: speedup, baseline: slow, min: %s", "3x", "3.01"),
        ("metric: memory, max: %s", "1 MB", "1e6"),
        ("metric: memory_ratio, baseline: slow, max: %s", "25%", "0.24"),
        ("metric: utilisation, min: 99%%, resource: %s", "host", "cube"),
        ("metric: output_difference, baseline: slow, max: %s", "0.25", "0.24"),
        ("metric: time, max: 1 us, when: %s", "n < 9", "n > 9"),
    ],
)
def test_each_kind_of_claim_holds_and_fails(opbase, save, claim, holding, failing):
    assert opbase("check", save(claiming(claim % holding))).exit_code == 0
    assert opbase("check", save(claiming(claim % failing))).exit_code == 1


def test_bandwidth_is_bytes_over_the_time_of_the_run(opbase, save):
    text = """
        tensors: {h: {shape: [1e6], memory: pinned}, x: {shape: [1e6]}}
        steps: [{memcpy: h, to: x}]
        claims: [{metric: bandwidth, resource: h2d, min: 1 GB/s}, {metric: time, max: 1 s}]
    """
    checks = json.loads(opbase("check", save(text), "--json").stdout)["workloads"][0]["checks"]
    assert checks[1]["measured"] * checks[2]["measured"] == pytest.approx(2e6)


@pytest.mark.parametrize(
    ("claim", "cause"),
    [
        ("metric: time", "needs `min`, `max` or `equals`"),
        ("metric: time, max: 600", "600 needs a unit"),
        ("metric: time, max: 5 MB", "'5 MB' is not a time"),
        ("metric: time, min: 2 us, max: 1 us", "above `max`"),
        ("metric: time, equals: 1 us, tolerance: 0.05", "'5%'"),
        ("metric: speedup, min: 2", "needs a `baseline`"),
        ("metric: speedup, baseline: slo, min: 2", "did you mean 'slow'"),
        ("metric: utilization, resource: cube, min: 80", "'80%'"),
    ],
)
def test_a_faulty_claim_is_bad_input(opbase, save, claim, cause):
    done = opbase("check", save(claiming(claim)))
    assert done.exit_code == 2 and "w.yaml:7: " in done.stderr and cause in done.stderr


def test_a_failure_shows_limit_value_and_bottleneck_in_every_form(opbase, save):
    save(claiming('name: "<b>|快\\x01", metric: time, max: 50 us', "metric: time, max: 1 s"))
    done = opbase("check", "w.yaml", "--out", "out")
    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    markdown = Path("out/claims.md").read_text(encoding="utf-8")
    assert (done.exit_code, suite.get("tests"), suite.get("failures")) == (1, "3", "1")
    for report in (done.stdout, suite.find("testcase/failure").text, markdown):
        assert all(part in report for part in ("at most 50 us", "100 us", "bound by host"))
    assert r"\<b\>\|快" in markdown


def test_a_baseline_catches_growth_beyond_the_threshold(opbase, save):
    check = ("check", save(BASE), "--baseline", "base.json")
    assert "--update" in opbase(*check).stderr
    assert opbase(*check, "--update").exit_code == 0
    saved = json.loads(Path("base.json").read_text())
    assert saved["workloads"]["w on ascend910b2"]["slow"]["time_us"] == 300
    for work, more, status in [("90", (), 0), ("102", (), 0), ("103", (), 1)]:
        save(BASE.replace("100", work))
        assert opbase(*check, *more).exit_code == status
    assert "+3.0%" in opbase(*check).stdout
    assert opbase(*check, "--threshold", "5%").exit_code == 0
    assert opbase(*check, "--set", "work=104 us").exit_code == 1
    assert "would guard nothing" in opbase(*check, "--chip", "ascend910b4").stderr
    Path("base.json").write_text(json.dumps(saved | {"version": 2}))
    assert opbase(*check).exit_code == 2


RACING = """
    tensors: {x: {shape: [64]}}
    streams: [a, b]
    steps:
      - {op: relu, in: x, out: y, stream: a}
      - {op: relu, in: y, out: z, stream: b}
"""


def test_a_folder_is_searched_for_workloads_and_a_race_fails_only_its_own(opbase, save):
    save(BASE, "all/good.yaml")
    save(RACING, "all/deep/racing.yml")
    save("extends: ascend910b2", "all/chip.yaml")
    save("{params: {os: linux}, steps: [{run: make}]}", "all/ci.yaml")
    done = opbase("check", "all", "--json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["passed"], report["failed"]) == (1, 1, 1)
    reason = report["workloads"][0]["checks"][0]["reason"]
    assert "racing.yml:4" in reason and "racing.yml:5" in reason
    assert opbase("run", "all/deep/racing.yml").exit_code == 1


def test_a_setting_goes_to_the_workloads_that_have_the_param(opbase, save):
    paths = save(claiming("metric: time, max: 100 us")), "vector_add", "--timing-only"
    assert opbase("check", *paths, "--set", "work=101 us").exit_code == 1
    assert opbase("check", *paths, "--set", "wrok=101 us").exit_code == 2


def test_a_folder_with_nothing_to_check_does_not_pass(opbase):
    assert opbase("check", ".").exit_code == 2


def test_pytest_collects_claims_as_tests(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    claims = ["metric: time, max: 1 s", "metric: time, max: 1 us"]
    claims += ["metric: output_difference, baseline: slow, max: 1"]
    pytester.makefile(".yaml", perf=claiming(*claims), other="unrelated: true")
    done = pytester.runpytest_inprocess("-p", "opbase.pytest_plugin", "--opbase-timing-only")
    done.assert_outcomes(passed=2, failed=1, skipped=1)
    done.stdout.fnmatch_lines(["*is 100 us, and must be at most 1 us", "*bound by host*"])
