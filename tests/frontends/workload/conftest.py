import textwrap

import pytest
from typer.testing import CliRunner

from opbase.cli.main import app
from opbase.frontends.workload import load_workload, run_variant


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Writes a file into the test's own working folder."""
    monkeypatch.chdir(tmp_path)

    def write(text, name="w.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return name

    return write


@pytest.fixture
def simulate(save):
    return lambda text, **options: run_variant(load_workload(save(text)), **options)


@pytest.fixture
def opbase(save):
    return lambda *words: CliRunner().invoke(app, list(words), catch_exceptions=False)
