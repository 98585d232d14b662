"""What a matrix product costs to simulate here, in SCALE-Sim and in ZigZag, as whole processes.

They model other hardware, so only the cost compares. Each gets an environment of its own:

    python benchmarks/peers.py FOLDER
"""

import resource
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from yardstick import timeout_seconds

SIZES = (256, 1024, 4096)
PATIENCE_SECONDS = 60
REQUIREMENTS = {"scalesim": ["scalesim==3.0.0", "numpy<2.3"], "zigzag": ["zigzag-dse==3.10.0"]}

# A 128×128 output-stationary array with 512 KiB buffers.
SCALESIM_CONFIG = """
[general]
run_name = gemm
[run_presets]
InterfaceBandwidth = CALC
UseRamulatorTrace = False
[architecture_presets]
ArrayHeight = 128
ArrayWidth = 128
IfmapSramSzkB = 512
FilterSramSzkB = 512
OfmapSramSzkB = 512
IfmapOffset = 0
FilterOffset = 100000000
OfmapOffset = 200000000
Dataflow = os
ReadRequestBuffer = 32
WriteRequestBuffer = 32
[layout]
IfmapCustomLayout = False
FilterCustomLayout = False
IfmapSRAMBankBandwidth = 10
IfmapSRAMBankNum = 10
IfmapSRAMBankPort = 2
FilterSRAMBankBandwidth = 10
FilterSRAMBankNum = 10
FilterSRAMBankPort = 2
[sparsity]
SparsitySupport = false
"""
SCALESIM = f"""
import sys
from pathlib import Path
from scalesim.scale_sim import scalesim
n = sys.argv[1]
Path("array.cfg").write_text({SCALESIM_CONFIG!r})
Path("gemm.csv").write_text(f"Layer,M,N,K,\\ngemm,{{n}},{{n}},{{n}},\\n")
Path("layout.csv").write_text("Layer,\\n")
scalesim(True, False, "array.cfg", "gemm.csv", "layout.csv", input_type_gemm=True).run_scale(".")
"""
# ZigZag has no mode that only times: it searches mappings, here on its own Ascend-like core.
ZIGZAG = """
import sys
from importlib.resources import files
from zigzag.api import get_hardware_performance_zigzag
layer = {
    "id": 0, "operator_type": "Gemm", "equation": "O[ox][k]+=I[ox][c]*W[c][k]",
    "loop_dims": ["OX", "K", "C"], "loop_sizes": [int(sys.argv[1])] * 3,
    "operand_precision": {"W": 8, "I": 8, "O": 16, "O_final": 8},
    "operand_source": {"I": 0, "W": 0},
}
inputs = files("zigzag") / "inputs"
core, mapping = (str(inputs / kind / "ascend_like.yaml") for kind in ("hardware", "mapping"))
get_hardware_performance_zigzag([layer], core, mapping, dump_folder="out")
"""


def environment(folder, name):
    python = folder / name / "bin" / "python"
    if not python.exists():
        venv.create(folder / name, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *REQUIREMENTS[name]], check=True)
    return python


def cpu_time(command):
    def spent():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = spent()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            subprocess.run(
                command, cwd=scratch, check=True, capture_output=True, timeout=PATIENCE_SECONDS
            )
        except subprocess.TimeoutExpired:
            return f"over {spent() - before:.0f} s"
    return f"{spent() - before:.2f} s"


def main(folder):
    print(f"bare SimPy: {1e-6 / timeout_seconds():.2f}M timeouts a second")
    scalesim, zigzag = (environment(folder, name) for name in REQUIREMENTS)
    for n in SIZES:
        ours = ["gemm", "--set", f"n={n}", "--timing-only", "--json"]
        commands = {
            "opbase run": [sys.executable, "-m", "opbase", "run", *ours, "--variant", "default"],
            "opbase tune": [sys.executable, "-m", "opbase", "tune", *ours],
            "SCALE-Sim": [scalesim, "-c", SCALESIM, str(n)],
            "ZigZag": [zigzag, "-c", ZIGZAG, str(n)],
        }
        for name, command in commands.items():
            print(f"{n}³  {name:<12} {cpu_time(command)}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
