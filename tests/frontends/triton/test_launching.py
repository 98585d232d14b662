"""Launches, their time, the autotuner, and the commands."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import opbase as ob
from opbase.runtime.memory.contents import Contents

EXAMPLE = Path(__file__).parents[3] / "examples" / "triton_gating.py"


@triton.jit
def accumulate(x, total, n, scale, BLOCK: tl.constexpr):
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        sums = tl.load(total + at, at < n) + scale * tl.load(x + at, at < n)
        tl.store(total + at, sums, at < n)


def kernel_us(launch, values=False):
    with ob.Device(values=values) as device:
        launch()
    return device.trace.kernels[-1].duration_us


def empty(*shape, dtype=torch.float32):
    return torch.empty(*shape, dtype=dtype, device="npu")


def test_our_own_tensors_and_operators_around_a_launch(npu):
    x = np.arange(1000, dtype=np.float32)
    total = ob.ops.relu(ob.from_numpy(x - 500))
    accumulate[(4,)](ob.from_numpy(x), total, 1000, 0.5, 128)
    np.testing.assert_array_equal(ob.ops.neg(total).numpy(), -np.maximum(x - 500, 0) - x / 2)


def test_floats_are_passed_at_launch_and_an_empty_grid_does_nothing(npu):
    x, total = torch.ones(64).npu(), torch.zeros(64).npu()
    for scale in (1.0, 2.5, -0.25):
        accumulate[(1,)](x, total, 64, scale, 64)
    accumulate[(0,)](x, total, 64, 9.0, 64)
    assert total.tolist() == [3.25] * 64
    spans = [span for span in npu.trace.kernels if span.name == "accumulate"]
    assert len(spans) == 3
    assert len({span.detail.compiled.kernel for span in spans}) == 1


def test_time_is_the_same_with_and_without_values(npu):
    def launch():
        accumulate[(48,)](torch.ones(99_999).npu(), torch.ones(99_999).npu(), 99_999, 2.0, 512)

    assert kernel_us(launch) == kernel_us(launch, values=True)


def test_a_loop_is_double_buffered_unless_it_has_one_stage(npu):
    def time(**options):
        n = 1 << 24
        return kernel_us(lambda: accumulate[(4,)](empty(n), empty(n), n, 2.0, 4096, **options))

    assert time() < 0.8 * time(num_stages=1)
    assert time(num_stages=1) == time(multibuffer=False)


@triton.jit
def read(x, out, STEP: tl.constexpr, WRAP: tl.constexpr):
    at = tl.arange(0, 4096)
    tl.store(out + at, tl.load(x + at * STEP % WRAP if WRAP else x + at * STEP))


def test_offsets_that_are_not_linear_move_one_element_at_a_time(npu):
    def time(*constants):
        return kernel_us(lambda: read[(1,)](empty(1 << 14), empty(4096), *constants))

    chip = npu.chip
    each_us = (chip.scalar.issue + chip.scalar.ub_access) / chip.clock
    assert time(3, 4093) - time(1, 0) > 4096 * each_us


def test_the_autotuner_picks_the_fastest_and_leaves_no_mark(npu):
    blocks = (64, 4096, 512, 1 << 17)  # the last overflows UB
    configs = [triton.Config({"BLOCK": block}) for block in blocks]
    tuned, n = triton.autotune(configs, key=["n"])(accumulate), 1 << 19
    total = torch.zeros(n).npu()
    tuned[(48,)](torch.ones(n).npu(), total, n, 2.0)
    assert (total.cpu() == 2).all()
    assert [span.name for span in npu.trace.kernels] == ["accumulate"]
    times = {
        block: kernel_us(lambda block=block: accumulate[(48,)](empty(n), empty(n), n, 2.0, block))
        for block in blocks[:3]
    }
    assert tuned.best_config.kwargs == {"BLOCK": min(times, key=times.get)} == {"BLOCK": 4096}


@triton.jit
def first_rows(count, x, BLOCK: tl.constexpr):
    for start in range(0, tl.load(count), BLOCK):
        tl.store(x + start + tl.arange(0, BLOCK), 1.0)


def test_the_autotuner_copies_the_tensors_once_for_each_tuning(npu, monkeypatch):
    copies, copy = [], Contents.copy
    monkeypatch.setattr(Contents, "copy", lambda self: copies.append(self) or copy(self))
    configs = [triton.Config({"BLOCK": block}) for block in (8, 64, 2048)]
    tuned, x = triton.autotune(configs, key=[])(first_rows), torch.zeros(2048).npu()
    for count, best in ((2048, 2048), (8, 8)):
        rows = torch.tensor([count]).npu()
        torch.npu.synchronize()
        tuned.cache.clear(), copies.clear()
        tuned[(1,)](rows, x)
        assert (len(copies), tuned.best_config.kwargs["BLOCK"]) == (2, best)


def test_a_launch_costs_the_host_what_the_configured_engine_says(npu, tmp_path):
    def host_us():
        start = npu.now_us
        accumulate[(1,)](x, x, 8, 2.0, 8)
        return npu.now_us - start

    x, engine = torch.ones(8).npu(), tmp_path / "slow.yaml"
    engine.write_text("triton_call: 500 us")
    host_us()
    assert host_us() == pytest.approx(70)
    ob.torch.configure(engine=engine)
    assert host_us() == pytest.approx(500)


def test_benchmarks_give_simulated_time(npu):
    from triton.backends.ascend.testing import do_bench_npu

    with ob.Device(values=False) as device:
        x, total = empty(1 << 24), empty(1 << 24)

        def launch():
            accumulate[(48,)](x, total, 1 << 24, 2.0, 4096)

        warm_ms = do_bench_npu(launch)
        assert 1000 * warm_ms == pytest.approx(device.trace.kernels[-1].duration_us)
        assert warm_ms < triton.testing.do_bench(launch) < 10 * warm_ms


def test_the_advice_promises_what_the_fix_gives(opbase, tmp_path):
    def run(script):
        done = opbase("exec", "--explain", "--json", script)
        return json.loads(done.stdout)["variants"]["default"]

    (advice,) = run(EXAMPLE)["advice"]
    assert "triton_gating.py:14: this integer compare runs on the scalar unit" in advice["change"]
    fixed = tmp_path / "fixed.py"
    compare = "column.to(tl.float32) <= row.to(tl.float32)"
    fixed.write_text(EXAMPLE.read_text().replace("column <= row", compare))
    after = run(fixed)
    assert after["advice"] == []
    assert after["explain"]["kernels"][0]["total_us"] == pytest.approx(advice["time_us"], 0.15)


SCRIPT = """
import torch, torch_npu, triton, triton.language as tl

@triton.jit
def sums(x, out, rows, width, BLOCK_ROWS: tl.constexpr, BLOCK_WIDTH: tl.constexpr):
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.arange(0, BLOCK_WIDTH)[None, :]
    values = tl.load(x + row[:, None] * width + column, (row[:, None] < rows) & (column < width))
    tl.store(out + row, tl.sum(values, 1), row < rows)

x, out = torch.randn(3000, 64), torch.empty(3000, device="npu")
sums[GRID](x.npu(), out, 3000, 64, **SETTINGS)
"""


@pytest.mark.parametrize("mode", [(), ("--timing-only",)])
def test_a_tuned_config_is_right_and_as_fast_as_promised(opbase, tmp_path, mode):
    def script(name, grid, settings, end=""):
        text = SCRIPT.replace("GRID", str(tuple(grid))).replace("SETTINGS", str(settings))
        (tmp_path / name).write_text(text + end)
        return name

    first = script("first.py", [750], {"BLOCK_ROWS": 4, "BLOCK_WIDTH": 64})
    choices = ("--vary", "BLOCK_ROWS=4,64", "--vary", "BLOCK_WIDTH=16,64", "--keep", "num_stages")
    result = json.loads(opbase("tune", first, *choices, *mode, "--json").stdout)
    (kernel,) = result["kernels"]
    # A narrower block would be faster still, and leave columns out.
    assert kernel["config"] == "triton.Config({'BLOCK_ROWS': 64, 'BLOCK_WIDTH': 64}, num_stages=2)"
    assert result["verified"] is (None if mode else True)
    check = "torch.testing.assert_close(out.cpu(), x.sum(1))"
    tuned = script("tuned.py", kernel["grid"], kernel["settings"], check)
    variant = json.loads(opbase("exec", "--json", tuned).stdout)["variants"]["default"]
    assert variant["explain"]["kernels"][0]["total_us"] == pytest.approx(kernel["tuned_us"], 0.1)


def test_alternating_cube_and_vector_work_is_pipelined_on_request(npu):
    from tests.frontends.triton.test_language import attention

    def run(**options):
        torch.manual_seed(0)
        with ob.Device() as device:
            q, k, v, out = (torch.randn(1, 300, 32).half().npu() for _ in range(4))
            attention[5, 1](q, k, v, out, 300, 0.2, 32, 64, 32, **options)
            result = out.cpu()
        return result, device.trace.kernels[-1].duration_us

    (plain, plain_us), (pipelined, pipelined_us) = run(), run(set_workspace_multibuffer=2)
    assert torch.equal(plain, pipelined)
    assert pipelined_us < 0.8 * plain_us
