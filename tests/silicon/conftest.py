import csv
from itertools import count

import pytest
from typer.testing import CliRunner

from opbase.cli.main import app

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
