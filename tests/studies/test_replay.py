import csv
import json

import pytest

import opbase as ob
from opbase.core.chips import load_chip
from opbase.reporting.exports.op_summary import write_op_summary
from opbase.studies.replay import errors_of, replay

CHIP = "ascend910b2"


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def job(launch):
    return [
        launch("MatMulV3", "512,256;1024,256", "512,1024", Duration=30),
        launch("hcom_allReduce_", "", Duration=500),
        launch("Mystery", "4096,4096", "4096,4096", Duration=4000) | {"Name": "=1+1 加"},
    ]


def test_rows_come_back_in_order_with_a_model(command, write_rows, job, tmp_path):
    out = tmp_path / "out.csv"
    done = command("replay", write_rows(job), "--chip", CHIP, "--out", out, "--json")
    rows, summary = read_csv(out), json.loads(done.stdout)
    assert [row["Model"] for row in rows] == ["kernel", "skipped", "estimate"]
    assert [row["Input Shapes"] for row in rows] == [row["Input Shapes"] for row in job]
    assert (rows[1]["Predicted Duration(us)"], rows[2]["Name"]) == ("", "'=1+1 加")
    assert (summary["measured_us"], summary["coverage"]) == (4030, pytest.approx(30 / 4030))
    assert summary["furthest_above"][0]["type"] == "Mystery"
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_its_own_output_replays_without_gaining_columns(command, write_rows, launch, tmp_path):
    first, second = tmp_path / "first.csv", tmp_path / "second.csv"
    command("replay", write_rows([launch("Relu", "99", "99")]), "--chip", CHIP, "--out", first)
    assert "Relu" in command("replay", first, "--chip", CHIP, "--out", second).stdout
    assert first.read_text() == second.read_text()


def test_a_refusal_writes_nothing(command, write_rows, job, tmp_path):
    job[2]["Duration"] = "long"
    done = command("replay", write_rows(job), "--chip", CHIP, "--out", tmp_path / "out.csv")
    assert done.exit_code == 2 and "'long'" in done.stderr
    assert not (tmp_path / "out.csv").exists()


def test_measurements_never_influence_a_prediction(write_rows, job):
    bare = [{key: cell for key, cell in row.items() if key != "Duration"} for row in job]
    noisy = [row | {"Duration": 1, "Block Dim": 1, "Wait Time(us)": 1e6} for row in job]
    assert (
        replay(write_rows(bare), CHIP).predicted_us == replay(write_rows(noisy), CHIP).predicted_us
    )


def test_an_estimate_streams_its_bytes(write_rows, launch):
    (time,) = replay(write_rows([launch("Mystery", "536870912", "8")]), CHIP).predicted_us
    assert 0.75 * 1.6e6 < 2**30 / time < 1.6e6


def test_a_result_stays_in_l2_until_it_is_pushed_out(write_rows, launch):
    first, second = launch("Relu", "16777216", "16777216"), launch("Exp", "16777216", "16777216")
    between = launch("Relu", "268435456", "268435456")
    warm = replay(write_rows([first, second]), CHIP).steps[-1].timing()
    cold = replay(write_rows([first, between, second]), CHIP).steps[-1].timing()
    assert (warm.ddr_read_bytes, cold.ddr_read_bytes) == (0, pytest.approx(2**25))


def test_rotation_decides_what_is_cached_and_events_see_the_gap(write_rows, launch):
    protocols = [("", "profiler"), (2, "profiler"), (16, "profiler"), (2, "event")]
    rows = [
        launch("MatMul", "16,4096;4096,4096", Rotation=n, Timer=timer) for n, timer in protocols
    ]
    result = replay(write_rows(rows), CHIP)
    flushed, cached, rotated, _ = (step.timing().ddr_read_bytes for step in result.steps)
    assert (flushed, cached, rotated) == pytest.approx((2**25 + 2**17, 0, 2**25))
    gap = result.predicted_us[3] - result.predicted_us[1]
    assert gap == pytest.approx(load_chip(CHIP).launch.gap)


@pytest.mark.parametrize("chip", ["ascend910a", "ascend310p3", "ascend910c"])
def test_a_bfloat16_job_moves_to_any_chip(write_rows, launch, chip):
    result = replay(write_rows([launch("MatMul", "2048,2048;2048,2048", dtypes="DT_BF16")]), chip)
    least = 2 * 2048**3 / load_chip(chip).peak_flops() * 1e6
    assert result.models == ["kernel"] and least < result.predicted_us[0] < 4 * least


def test_errors_by_hand():
    errors = errors_of([(10, 12), (90, 81), (None, 5), (7, None)])
    assert (errors.rows, errors.total) == (2, pytest.approx(-0.07))
    assert (errors.mean, errors.time_weighted) == pytest.approx((0.15, 0.11))


@pytest.fixture(params=[CHIP, "ascend910a"])
def exported(request, tmp_path):
    with ob.Device(request.param, values=False) as device:
        a, b = (ob.create_tensor([1024, 1024], "float16") for _ in range(2))
        c = ob.ops.matmul(a, b, transpose_a=True, tiling={"buffers": 1, "cores": 8})
        ob.synchronize()
        ob.ops.exp(c)
        ob.synchronize()
    write_op_summary(tmp_path / "op_summary.csv", device.trace)
    return device, tmp_path / "op_summary.csv"


def test_an_exported_run_replays_to_its_own_times(exported):
    device, path = exported
    result = replay(path, device.chip)
    assert result.models == ["kernel", "kernel"]
    durations = [span.duration_us for span in device.trace.kernels]
    assert result.predicted_us == pytest.approx(durations, rel=0.01)


def test_exported_counters_mean_what_msprof_means(exported):
    device, path = exported
    chip, (product, _) = device.chip, read_csv(path)
    prefix = "aic_" if chip.is_split else ""
    core_us, cycles = float(product["aicore_time(us)"]), int(product[f"{prefix}total_cycles"])
    mac_us, duration = float(product[f"{prefix}mac_time(us)"]), float(product["Task Duration(us)"])
    assert (product["Block Num"], product["Input Shapes"]) == ("8", '"1024,1024;1024,1024"')
    assert core_us == pytest.approx(cycles / chip.clock / 8, rel=1e-3) and core_us < duration
    assert mac_us == pytest.approx(float(product[f"{prefix}mac_ratio"]) * core_us, rel=0.01)
    assert mac_us == pytest.approx(64**3 / 8 / chip.clock, rel=0.15)
    occupancy = 100 * cycles / (chip.clock * chip.cores * duration)
    assert float(product["cube_utilization(%)"]) == pytest.approx(occupancy, rel=1e-3)


@pytest.mark.parametrize(
    ("blocks", "cycles", "expected"),
    [(24, 24 * 18000, []), ("20.0", 20 * 18000, ["20 blocks"]), (24, 24 * 16500, ["1650 MHz"])],
)
def test_a_profile_of_another_card_is_named_as_one(tmp_path, blocks, cycles, expected):
    path = tmp_path / "op_summary.csv"
    header = "OP Type,Input Shapes,Input Data Types,Block Dim,aicore_time(us),aic_total_cycles\n"
    path.write_text(header + f'MatMulV2,"64,64;64,64",FLOAT16;FLOAT16,{blocks},10,{cycles}\n' * 20)
    warnings = replay(path, "ascend910b2").to_json()["warnings"]
    assert len(warnings) == len(expected) and all(map(str.__contains__, warnings, expected))
