import json
from itertools import cycle

import pytest

from opbase.core.chips import load_chip
from opbase.studies.calibration.calibrate import calibrate
from opbase.studies.calibration.parameters import parameters_for
from opbase.studies.replay import replay

BASE = "ascend910b2"
CARD = {"clock": "1500 MHz", "ddr.read_efficiency": 0.6, "launch.vector": "6 us"}


@pytest.fixture
def measured_on(write_rows, launch):
    """A kernel table whose times are those of a card that differs from the base."""

    def table(settings, sizes=(64, 384, 1024, 2048, 3072)):
        rows = [
            launch(op_type, shapes.format(n=n), Timer="profiler")
            for op_type, shapes in (("Relu", "{n},{n}"), ("Add", "{n},8192;{n},8192"),
                                    ("MatMul", "{n},{n};{n},{n}"))
            for n in sizes
        ]  # fmt: skip
        times = replay(write_rows(rows), load_chip(BASE, settings)).predicted_us
        return [row | {"Duration": time} for row, time in zip(rows, times, strict=True)]

    return table


def test_it_finds_a_known_card_despite_an_outlier(command, write_rows, measured_on, tmp_path):
    rows, out = measured_on(CARD), tmp_path / "card.yaml"
    rows[1]["Duration"] *= 30
    done = command("calibrate", write_rows(rows), "--chip", BASE, "--out", out, "--json")
    held_out = json.loads(done.stdout)["held_out"]
    assert held_out["after"]["time_weighted_error"] < held_out["before"]["time_weighted_error"]
    assert out.read_text().startswith(f"extends: {BASE}\n")
    assert load_chip(out).clock == pytest.approx(1500, rel=0.05)
    unseen = write_rows(measured_on(CARD, (200, 1500, 4096)))
    assert replay(unseen, out).errors().mean < 0.06 < 0.2 < replay(unseen, BASE).errors().mean


def test_noise_alone_moves_nothing(write_rows, measured_on):
    rows = measured_on({})
    factors = cycle((0.85, 1.0, 1.15))
    rows = [row | {"Duration": row["Duration"] * next(factors)} for row in rows]
    assert calibrate([write_rows(rows)], BASE).changes == {}


def test_absurd_measurements_stop_at_the_bounds(write_rows, measured_on):
    rows = [row | {"Duration": row["Duration"] / 100} for row in measured_on({}, (512, 2048))]
    result = calibrate([write_rows(rows)], BASE)
    base, fitted = result.base, result.chip
    assert "clock" in result.at_bounds
    assert fitted.clock == pytest.approx(1.3 * base.clock, rel=1e-3)
    for parameter in parameters_for(base, has_events=True):
        low, high = parameter.bounds(parameter.written(base)[0])
        assert 0.999 * low <= parameter.written(fitted)[0] <= 1.001 * high


def test_cycle_counts_give_the_clock(write_rows, measured_on):
    counters = {"aic_total_cycles": 1650 * 10 * 20, "aicore_time(us)": 10, "Block Dim": 20}
    result = calibrate([write_rows([r | counters for r in measured_on({}, (64, 256))])], BASE)
    assert result.changes["clock"] == ("1650 MHz", "measured")


def test_a_file_extends_a_base_in_another_folder(command, write_rows, measured_on, tmp_path):
    (tmp_path / "base.yaml").write_text(f"extends: {BASE}\ncores: 10\n")
    table, out = write_rows(measured_on({}, (64, 256))), tmp_path / "cards" / "one.yaml"
    base = ("--chip", tmp_path / "base.yaml")
    done = command("calibrate", table, *base, "--out", out, "--set", "chip.clock=1 GHz")
    assert "held-out" in done.stdout
    assert (load_chip(out).cores, load_chip(out).clock) == (10, 1000)
    assert "overwrite" in command("calibrate", table, *base, "--out", base[1]).stderr


@pytest.mark.parametrize(("cells", "message"), [({}, "Duration"), ({"Duration": 3}, "at least 4")])
def test_too_little_data_is_refused(command, write_rows, launch, cells, message):
    done = command("calibrate", write_rows([launch("Relu", "64", **cells)]), "--chip", BASE)
    assert done.exit_code == 2 and message in done.stderr
