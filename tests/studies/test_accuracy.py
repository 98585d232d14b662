"""Ceilings on the figures of docs/accuracy.md, where its measurements are present.

The long tables are sampled, to keep this quick.
"""

from pathlib import Path

import numpy as np
import pytest

from opbase.core.chips import load_chip
from opbase.core.errors import OpbaseError
from opbase.core.validation import read_record
from opbase.reporting.silicon.accuracy import update_page
from opbase.studies.accuracy.choices import effects_of_choices
from opbase.studies.accuracy.figures import Figures
from opbase.studies.accuracy.ladders import busiest
from opbase.studies.accuracy.launches import kernel_errors, launches_of, validation_record
from opbase.studies.accuracy.roofline import at_peak_us, fit_roofline
from opbase.studies.accuracy.sources import OTHER_PROFILES, TILINGS
from opbase.studies.accuracy.tilings import rank_tilings
from opbase.studies.calibration.calibrate import calibrate
from opbase.studies.replay import replay

DATA = Path(__file__).parents[3] / "shared" / "silicon"


@pytest.fixture(scope="module")
def figures():
    if not DATA.is_dir():
        pytest.skip(f"there are no measurements in {DATA}")
    return Figures(DATA)


@pytest.mark.parametrize(
    ("name", "every", "ceiling"),
    [
        ("gemm", 7, 0.11),
        ("attention", 13, 0.125),
        ("cube", 1, 0.12),
        ("vector", 1, 0.135),
        ("inference", 2, 0.19),
        ("w8a8", 40, 0.13),
    ],
)
def test_kernel_tables(figures, tmp_path, name, every, ceiling):
    header, *rows = (DATA / f"{name}-910b2.csv").read_text().splitlines()
    sample = tmp_path / f"{name}.csv"
    sample.write_text("\n".join([header, *rows[::every]]))
    result = replay(sample, "ascend910b2")
    assert result.errors().mean < ceiling and result.coverage == 1


@pytest.mark.parametrize(
    ("name", "total", "weighted"), [("transformer-910b4", 0.05, 0.1), ("cnn-910b2", 0.05, 0.18)]
)
def test_profiles_on_stock_chips(figures, name, total, weighted):
    result = figures.profiles[name]
    assert abs(result.errors().total) < total and result.errors().time_weighted < weighted
    assert result.coverage > 0.9


def test_a_decode_profile_with_experts(figures):
    result = replay(DATA / "profiles/moe-decode-910c.csv", "ascend910c")
    assert result.errors().time_weighted < 0.25 and result.coverage > 0.85


@pytest.mark.parametrize("name", ["bert-910a", "resnet50-910a"])
def test_first_generation_profiles(figures, name):
    result = next(source for source in OTHER_PROFILES if source.title == name).replay(DATA)
    assert abs(result.errors().total) < 0.1 and result.errors().time_weighted < 0.22
    assert result.coverage > 0.9


def test_fused_collectives(figures):
    assert figures.fused_collectives[1].mean < 0.1


def test_calibration_finds_the_clock_and_lowers_the_error(figures):
    stock = figures.profiles["transformer-910b4"]
    fit = calibrate([stock.profile], stock.chip)
    assert fit.chip.clock == 1650 and fit.after.time_weighted < 0.18
    assert replay(stock.profile, fit.chip).errors().time_weighted < stock.errors().time_weighted


def test_ladders(figures):
    for rung in figures.ladders:
        assert abs(rung.error) < 0.15, rung[:2]
        assert busiest(rung.pipes) == busiest(rung.measured_pipes), rung[:2]


def test_tilings_rank_as_measured(figures):
    ranking = rank_tilings(TILINGS.path(DATA), load_chip(TILINGS.chip), every=5)
    assert ranking.correlation > 0.75 and ranking.regret < 0.1


def test_collectives_within_a_server(figures):
    small, _, large = figures.collectives["2 to 8"].values()
    assert small < 0.15 and large < 0.1


def test_the_other_exports(figures):
    assert replay(DATA / "profiles/op-summary-sample.csv", "ascend910b3").coverage == 1
    with pytest.raises(OpbaseError, match="no 'Input Shapes'"):
        replay(DATA / "profiles/no-shapes.csv", "ascend910b2")


def test_a_page_keeps_its_text_and_gets_new_tables(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Above\n<!-- one -->\n| old |\n| 1 |\n\nBelow\n")
    update_page(page, {"one": "| new |"})
    assert page.read_text() == "Above\n<!-- one -->\n| new |\n\nBelow\n"
    with pytest.raises(OpbaseError, match="<!-- two -->"):
        update_page(page, {"two": "| new |"})


def test_the_errors_that_predictions_quote_are_current(figures):
    """If not, run `opbase accuracy DATA --record`."""
    replays = [
        figures.profiles["transformer-910b4"],
        replay(DATA / "kernels-950pr.csv", "ascend950pr"),
    ]
    for chip, operators in validation_record(kernel_errors(replays)).items():
        assert operators.keys() == read_record()[chip].keys()
        for name, now in operators.items():
            quoted = read_record()[chip][name]
            assert quoted.mean_error == pytest.approx(now.mean_error, abs=0.02, rel=0.1), (
                chip,
                name,
            )


def test_a_roofline_fit_finds_the_figures_that_made_the_times():
    peaks_us = np.random.default_rng(0).lognormal(3, 2, (60, 2))
    times_us = 6 + np.maximum(peaks_us[:, 0] / 0.7, peaks_us[:, 1] / 0.4)
    assert fit_roofline(peaks_us, times_us) == pytest.approx([6, 0.7, 0.4], rel=1e-3)


def test_a_roofline_counts_the_flops_and_bytes_of_a_matmul(figures):
    launch = launches_of(figures.profiles["transformer-910b4"])
    matmul = next(x for x in launch if x.operator == "matmul").compiled
    (a, b), (c,), chip = matmul.inputs, matmul.outputs, matmul.timed.chip
    flops = 2 * (a.size * b.size * c.size) ** 0.5
    expected = flops / (20 * 8192 * chip.clock), 2 * (a.size + b.size + c.size) / chip.ddr.bandwidth
    assert at_peak_us(next(x for x in launch if x.compiled is matmul)) == pytest.approx(expected)


def test_undoing_the_fetch_of_a_tiling_saves_its_cost(figures):
    stock = figures.profiles["transformer-910b4"]
    effect = next(effects_of_choices([stock]))
    saved_us = (effect.chosen.predicted_us - effect.undone.predicted_us) / effect.chosen.rows
    assert "rms_norm" in effect.operators and "matmul" not in effect.operators
    assert 0 < saved_us <= stock.chip.launch.tiling * stock.chip.vector_cores + 1e-6
