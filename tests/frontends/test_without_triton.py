import sys

import pytest


@pytest.mark.parametrize(("command", "status"), [("exec", 1), ("tune", 2)])
def test_the_error_says_what_to_install(opbase, tmp_path, monkeypatch, command, status):
    monkeypatch.setitem(sys.modules, "triton", None)
    (tmp_path / "kernel.py").write_text("import triton\n")
    assert "pip install 'opbase[triton]'" in opbase(command, "kernel.py", status=status).output
