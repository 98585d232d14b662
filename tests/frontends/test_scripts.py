"""`opbase exec` and the `script` step, for scripts that do not use PyTorch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """\
import os, sys
import numpy as np
import opbase as ob
from beside import SIZE

assert __name__ == "__main__" and "torch" not in sys.modules or "pytest" in sys.modules
x = ob.from_numpy(np.ones((SIZE, int(sys.argv[1])), np.float16))
ob.ops.matmul(x, x, transpose_b=True)
print("arguments", sys.argv[1:])
os.chdir(os.path.dirname(os.path.abspath(__file__)))
"""


@pytest.fixture
def script(opbase):
    Path("code").mkdir()
    Path("code/beside.py").write_text("SIZE = 128")
    Path("code/job.py").write_text(SCRIPT)
    yield "code/job.py"
    sys.modules.pop("beside", None)


def test_a_script_runs_as_python_would_run_it(opbase, script):
    done = opbase("exec", "--json", "--chip", "ascend910a", script, 64, "--json", "-h")
    result = json.loads(done.stdout)
    assert "arguments ['64', '--json', '-h']" in done.stderr
    assert result["chip"] == "ascend910a" and result["variants"]["default"]["host_fallbacks"] == []
    assert result["variants"]["default"]["device_us"] > 0 and Path(script).exists()


def test_only_json_reaches_standard_output_and_torch_stays_unloaded(script):
    Path(script).write_text(SCRIPT + "os.system('echo from a child')")
    command = [sys.executable, "-m", "opbase", "exec", "--json", script, "16"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["variants"] and "from a child" in done.stderr


def test_settings_change_the_chip(opbase, script):
    def time(*words):
        done = opbase("exec", "--json", "--timing-only", *words, script, 64)
        return json.loads(done.stdout)["variants"]["default"]["time_us"]

    slow, quick = (time("--set", f"chip.host.launch={us} us") for us in (110, 10))
    assert slow == pytest.approx(quick + 100)
    assert "chip.PATH" in opbase("exec", "--set", "n=1", script, status=2).stderr


@pytest.mark.parametrize(
    ("code", "status", "message"),
    [
        ("import sys; sys.exit()", 0, ""),
        ("import sys; sys.exit(3)", 3, "status 3"),
        ("raise SystemExit('no data')", 1, "no data"),
        ("x = 1\n1 / 0", 1, 'File "job.py", line 2'),
        ("def f(:", 1, "SyntaxError"),
        ("import opbase as ob\n\nob.malloc(-1)", 2, "job.py:3"),
    ],
)
def test_how_a_script_ends(opbase, code, status, message):
    Path("job.py").write_text(code)
    done = opbase("exec", "job.py", status=status)
    assert message in done.stderr and "runpy" not in done.stderr


def test_a_script_that_reads_the_clock_is_told_whose_it_is(opbase):
    for code, is_told in (("import time; time.perf_counter()", True), ("time = 1", False)):
        Path("job.py").write_text(code)
        assert ("events show the chip's" in opbase("exec", "job.py").stdout) is is_told


def test_a_workload_runs_a_script_only_if_the_command_line_allows_it(opbase, script):
    Path("job.yaml").write_text(
        "params: {k: 64}\n"
        "steps: [{script: code/job.py, args: [k]}]\n"
        "variants: {short: {}, long: {k: 8192}}\n"
    )
    refused = opbase("run", "job.yaml", status=2)
    assert "--script code/job.py" in refused.stderr and "arguments" not in refused.output
    done = opbase("run", "job.yaml", "--json", "--script", script)
    variants = json.loads(done.stdout)["variants"]
    assert variants["long"]["device_us"] > 2 * variants["short"]["device_us"]
    assert variants["long"]["verified"] and done.stderr.count("arguments") == len(variants)
