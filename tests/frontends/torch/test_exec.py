"""`opbase exec` in a process of its own, since scripts change how PyTorch behaves."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="needs the torch extra")

FOR_CUDA = """\
import torch_npu
from torch_npu.contrib import transfer_to_npu
from torch_npu.npu import amp
import torch

assert torch.cuda.is_available() and torch.npu is torch_npu.npu
assert torch.npu.get_device_name(0) == "Ascend910B2"
device = torch.device("cuda:0")
model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU()).cuda()
x = torch.rand(32, 32, generator=torch.Generator("cuda"), device=device)
x += torch.eye(32).cuda()
assert torch.empty_strided([1], [1], device="cuda").is_npu
with torch.autocast("cuda", dtype=torch.float16):
    y = model(x)
assert y.dtype == torch.float16 and y.is_cuda and y.cpu().to(device).is_npu
y.sum().backward()
torch.linalg.cholesky_ex(x)
torch.cuda.synchronize()
print("peak", torch.cuda.max_memory_allocated())
"""

RACY = """\
import torch
x = torch.ones(1024, device="npu")
with torch.npu.stream(torch.npu.Stream()):
    y = torch.nn.functional.relu(x)
"""


def run(folder, code, *options):
    (folder / "job.py").write_text(code)
    command = [sys.executable, "-m", "opbase", "exec", *options, "job.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_a_script_for_cuda_gives_results_by_module(tmp_path):
    done = run(tmp_path, FOR_CUDA, "--json", "--out", "results")
    assert done.returncode == 0, done.stderr
    variant = json.loads(done.stdout)["variants"]["default"]
    assert f"peak {variant['peak_memory_bytes']}" in done.stderr
    assert variant["host_fallbacks"] == ["aten::linalg_cholesky_ex"]
    linear = next(each for each in variant["modules"] if each["path"] == "Sequential.0")
    assert linear["kind"] == "Linear" and linear["forward_us"] > 0 < linear["backward_us"]
    trace = (tmp_path / "results/default/trace.json").read_text()
    assert "Sequential.0 forward" in trace and "Sequential.0 backward" in trace


BIASED = """\
import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils import is_torch_npu_available

assert is_torch_npu_available()
q, bias = torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 5)
ours, _ = sdpa_attention_forward(torch.nn.Module(), *[q.npu()] * 3, bias.npu())
expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, bias)
torch.testing.assert_close(ours.cpu(), expected.transpose(1, 2))
"""


@pytest.mark.skipif(not find_spec("transformers"), reason="needs the transformers package")
def test_transformers_finds_the_npu_and_keeps_a_bias_in_its_mask(tmp_path):
    done = run(tmp_path, BIASED)
    assert done.returncode == 0, done.stderr


def test_the_example_learns(opbase):
    done = opbase("exec", "--json", Path(__file__).parents[3] / "examples/torch_training.py")
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", done.stderr)]
    assert losses[0] > losses[1] > losses[2] > 0
    assert json.loads(done.stdout)["variants"]["default"]["host_fallbacks"] == []


def test_a_race_ends_the_run_with_the_scripts_lines(tmp_path):
    done = run(tmp_path, RACY, "--timing-only")
    assert done.returncode == 1
    assert all(part in done.stderr for part in ("job.py:4", "job.py:2", "wait_stream"))
