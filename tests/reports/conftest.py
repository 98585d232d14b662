import pytest
from typer.testing import CliRunner

import opbase as ob
from opbase.cli.main import app
from opbase.frontends.result import RunResult, VariantResult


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
