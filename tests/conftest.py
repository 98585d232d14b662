import csv
import gc
from itertools import count

import pytest
from typer.testing import CliRunner

import opbase as ob
from opbase.cli.main import app
from opbase.frontends.result import RunResult, VariantResult


@pytest.fixture(autouse=True, scope="module")
def _older_objects_set_aside():
    """Capturing a graph collects garbage, which would walk all that earlier tests have cached."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def opbase(tmp_path, monkeypatch):
    """Runs a command in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done

    return run


@pytest.fixture
def timed():
    """The result of a function that makes calls on a device without values."""

    def run(program, name="default", chip="ascend910b2"):
        with ob.Device(chip, values=False) as device:
            program()
        variant = VariantResult(name, device.now_us, device.trace, device.memory.peak_bytes)
        return RunResult(name, device.chip, {name: variant})

    return run


PROFILE = ("Name", "Type", "Input Shapes", "Input Data Types", "Output Shapes", "Output Data Types")


@pytest.fixture
def write_rows(tmp_path):
    """Writes dictionaries as a CSV file."""
    numbers = count()

    def write(rows):
        path = tmp_path / f"rows{next(numbers)}.csv"
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list({key: 0 for row in rows for key in row}))
            writer.writeheader()
            writer.writerows(rows)
        return path

    return write


@pytest.fixture
def launch():
    """One row of a profile. Every tensor has the same dtype unless `dtypes` lists them."""

    def row(op_type, inputs, outputs="", dtypes="FLOAT16", **more):
        def each(shapes):
            return ";".join([dtypes.split(";")[0]] * len(shapes.split(";"))) if shapes else ""

        given = dtypes if ";" in dtypes else each(inputs)
        cells = (op_type, op_type, f'"{inputs}"', given, outputs and f'"{outputs}"', each(outputs))
        return dict(zip(PROFILE, cells, strict=True)) | {
            key.replace("_", " "): value for key, value in more.items()
        }

    return row


@pytest.fixture
def command():
    return lambda *words: CliRunner().invoke(app, list(map(str, words)))
