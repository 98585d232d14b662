"""What a prediction says of its chip and operators."""

import json

import pytest

from opbase.core import validation
from opbase.core.chips import load_chip
from opbase.core.validation import WHOLE_CHIP, Evidence, read_record, record_text, validation_of

TIMES = {"matmul": 60, "softmax": 25, "sort": 10, "add": 5}


@pytest.fixture
def made_up_record(monkeypatch):
    figures = {
        "ascend910b2": {WHOLE_CHIP: (100, 0.15), "matmul": (40, 0.1), "softmax": (9, 0.2)},
        "ascend910b4": {WHOLE_CHIP: (30, 0.3), "matmul": (5, 0.07)},
    }
    record = {c: {n: Evidence(c, *f) for n, f in each.items()} for c, each in figures.items()}
    monkeypatch.setattr(validation, "read_record", lambda: record)


def test_a_measured_chip_prefers_its_own_evidence(made_up_record):
    found = validation_of(load_chip("ascend910b4"), TIMES)
    assert str(found) == (
        "Against silicon: ascend910b4 is off by 30% on average over 30 kernels; "
        "matmul 7%, softmax 20% on ascend910b2; not validated: sort."
    )
    flags = {name: each["validated"] for name, each in found.to_json()["operators"].items()}
    assert flags == {"matmul": True, "softmax": False, "sort": False}


@pytest.mark.parametrize(("name", "settings"), [("ascend310p3", {}), ("ascend910b2", {"cores": 8})])
def test_other_and_changed_chips_are_not_validated(made_up_record, name, settings):
    found = validation_of(load_chip(name, settings), TIMES)
    data = found.to_json()
    assert "is not validated" in str(found) and not data["chip"]["validated"]
    assert not data["operators"]["matmul"]["validated"]


def test_the_shipped_record_is_as_written_and_names_real_chips():
    record = read_record()
    assert json.loads(record_text(record)) == json.loads(validation.RECORD.read_bytes())
    assert record and all(load_chip(name).name == name for name in record)
