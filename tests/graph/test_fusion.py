"""Each pattern of fusion: what runs, why, and that the values are those of the parts."""

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk
from opbase import ops
from opbase.graph.fusion.chains import Chain
from opbase.ops.elementwise import Elementwise
from opbase.runtime.calls.operators import call_operator
from opbase.runtime.launch.compiler import forget_compiled


def chain(x, b):
    t = ops.add(x, b)
    ops.relu(t, out=t)
    return ops.where(ops.greater(ops.gelu(t), scalar=0.2), ops.sigmoid(t), x)


def reshaped(x, y):
    return ops.cast(ops.exp(ops.mul(x, y).view((-1,))), dtype="float32")


def row_sums(x, y):
    return ops.sum(ops.mul(ops.exp(x), y), axis=-1)


def column_peaks(x, y):
    return ops.max(ops.sub(x, y), axis=0)


def dense(x, w, b):
    return ops.relu(ops.add(ops.linear(x, w), b))


def gated(x, w, up):
    return ops.mul(ops.silu(ops.matmul(x, w)), up)


def convolution(x, w, b):
    return ops.relu(ops.add(ops.conv2d(x, w), b))


def residual_norm(x, residual, *weight):
    total = ops.add(x, residual)
    return ops.rms_norm(total, *weight, eps=1e-5), total


def residual_norm_with_rstd(x, residual):
    total = ops.add(x, residual)
    return *ops.rms_norm(total, return_rstd=True), total


def projections(x, wq, wk, wv, cos, sin):
    def heads(weight):
        return ops.linear(x, weight).view((*x.shape[:2], -1, cos.shape[-1]))

    return ops.rope(heads(wq), cos, sin), ops.rope(heads(wk), cos, sin), heads(wv)


def biased_projections(x, w, b):
    return tuple(ops.add(ops.matmul(x, w[n]), b[n]) for n in range(3))


def scores(q, k, v, mask):
    scaled = ops.div(ops.matmul(q, k, transpose_b=True), scalar=4.0)
    return ops.matmul(ops.softmax(ops.add(scaled, mask), axis=-1), v)


def hidden_by_where(q, k, v, keys):
    q, v = (ops.transpose(x, perm=(0, 2, 1, 3)) for x in (q, v))
    logits = ops.matmul(q, ops.transpose(k, perm=(0, 2, 3, 1)))
    hidden = ops.fill(shape=(), dtype="float16", value=-np.inf)
    logits = ops.mul(ops.where(ops.greater(keys, scalar=0), logits, hidden), scalar=2.0)
    return ops.transpose(ops.matmul(ops.softmax(logits), v), perm=(0, 2, 1, 3))


def scaled_by_tensor(q, scale):
    return ops.matmul(ops.softmax(ops.mul(ops.matmul(q, q), scale)), q)


def causal(q, k, v):
    return ops.attention(q, k, v, causal=True)


def qkv_shapes(size):
    return [(2, 20, 64), (4 * size, 64), *[(2 * size, 64)] * 2, *[(20, size)] * 2]


def compared(function, shapes, chip="ascend910b2", dtype=np.float16, **switches):
    """Runs the function eagerly and as a graph. Returns the graph's kernels and its report."""
    rng = np.random.default_rng(0)
    with ob.Device(chip, check=True) as device:
        inputs = [ob.from_numpy((rng.standard_normal(s) * 0.3).astype(dtype)) for s in shapes]
        eager = function(*inputs)
        with ob.Graph(merge=False, **switches) as graph:
            fused = function(*inputs)
        graph.replay()
        pairs = zip(eager, fused, strict=True) if isinstance(eager, tuple) else [(eager, fused)]
        for wanted, got in pairs:
            np.testing.assert_allclose(got.numpy(), wanted.numpy(), rtol=4e-3, atol=4e-3)
        kernels = [kernel.name for kernel in device.trace.kernels[-graph.report.kernels :]]
    assert not device.mismatches
    return kernels, graph.report


PATTERNS = [
    ("elementwise", chain, [(70, 300), (300,)], "fused_add_relu_4more"),
    ("elementwise", reshaped, [(70, 300)] * 2, "fused_mul_exp_cast"),
    ("reduce", row_sums, [(70, 3000), (3000,)], "fused_exp_mul_sum"),
    ("reduce", column_peaks, [(700, 90), (700, 1)], "fused_sub_max"),
    ("epilogue", dense, [(3, 50, 70), (90, 70), (90,)], "linear"),
    ("epilogue", gated, [(200, 300), (300, 130), (200, 130)], "fused_matmul_silu_mul"),
    ("epilogue", convolution, [(1, 8, 12, 12), (16, 8, 3, 3), (16, 1, 1)], "conv2d"),
    ("norm", residual_norm, [(33, 256), (33, 256), (256,)], "add_rms_norm"),
    ("norm", residual_norm, [(33, 256), (33, 256)], "add_rms_norm"),
    ("norm", residual_norm_with_rstd, [(33, 256), (33, 256)], "add_rms_norm"),
    ("qkv", projections, qkv_shapes(32), "qkv_matmul"),
    ("qkv", biased_projections, [(50, 64), (3, 64, 96), (3, 96)], "qkv_matmul"),
    ("attention", scores, [(2, 3, 70, 32), *[(2, 3, 90, 32)] * 2, (70, 90)], "flash_attention"),
    ("attention", scores, [(1, 2, 3, 9, 16), *[(1, 2, 1, 40, 16)] * 2, (40,)], "flash_attention"),
    ("attention", causal, [(1, 70, 4, 16), *[(1, 70, 2, 16)] * 2], "flash_attention"),
]


@pytest.mark.parametrize("chip", ["ascend910b2", "generic910"])
@pytest.mark.parametrize(("kind", "function", "shapes", "kernel"), PATTERNS)
def test_a_pattern_becomes_one_kernel(kind, function, shapes, kernel, chip):
    """With a long gap between kernels, fusion pays even at these small sizes."""
    kernels, report = compared(function, shapes, ob.load_chip(chip, {"launch.gap": "50 us"}))
    assert kernels == [kernel]
    assert (report.decisions[-1].kind, report.decisions[-1].result) == (kind, kernel)


@pytest.mark.parametrize(("kind", "function", "shapes", "kernel"), PATTERNS)
def test_each_kind_can_be_switched_off(kind, function, shapes, kernel):
    with ob.Device(values=False):
        inputs = [ob.create_tensor(shape, "float16") for shape in shapes]
        with ob.Graph(**{f"fuse_{kind}": False}) as graph:
            _results = function(*inputs)
    assert kind not in [decision.kind for decision in graph.report.decisions]


@pytest.mark.parametrize(
    ("function", "shapes", "dtype", "reason"),
    [
        (causal, [(1, 20, 2, 24)] * 3, np.float16, "head size 24 is not a multiple of 16"),
        (causal, [(1, 20, 2, 16)] * 3, np.float32, "float32 is not float16 or bfloat16"),
        (projections, qkv_shapes(10), np.float16, "head size 10 is not a multiple of 16"),
        (residual_norm, [(3, 50), (3, 50), (50,)], np.float16, "row length 50 is not a multiple"),
    ],
)
def test_dispatch_falls_back_and_says_why(function, shapes, dtype, reason):
    kernels, report = compared(function, shapes, dtype=dtype)
    assert len(kernels) == report.operators
    assert f"not fused: {reason}" in str(report)


def test_attention_takes_in_its_transposes_and_a_mask_by_where():
    kernels, _ = compared(hidden_by_where, [(2, 20, 3, 16), *[(2, 50, 3, 16)] * 2, (20, 50)])
    assert kernels == ["greater", "flash_attention"]


def test_attention_of_another_form_says_why_it_is_not_fused():
    kernels, report = compared(scaled_by_tensor, [(32, 32), (1,)])
    assert "softmax" in kernels
    assert "not fused: a scale must be a positive `scalar`" in str(report)


def test_three_of_four_projections_are_fused():
    def four(x, w):
        return tuple(ops.linear(x, w[n]) for n in range(4))

    chip = ob.load_chip("ascend910b2", {"launch.gap": "50 us"})
    assert sorted(compared(four, [(50, 64), (4, 32, 64)], chip)[0]) == ["linear", "qkv_matmul"]


@pytest.mark.parametrize("is_named", [False, True])
def test_the_report_says_when_a_variable_prevents_fusion(is_named):
    with ob.Device(values=False), ob.Graph() as graph:
        hidden = ops.exp(ob.create_tensor([64], "float16"))
        result = ops.neg(hidden)
        if is_named:
            graph.keep(result)
    assert graph.report.kernels == (1 if is_named else 2)
    assert ("name the outputs with keep" in str(graph.report)) != is_named


def test_a_fusion_that_would_be_slower_is_declined():
    slow_to_start = ob.load_chip("ascend910b2", {"launch.mixed": "500 us"})
    kernels, report = compared(gated, [(64, 64)] * 3, slow_to_start)
    assert kernels == ["matmul", "fused_silu_mul"]
    assert "µs fused, but" in report.decisions[0].reason


def test_a_stated_tiling_is_kept():
    with ob.Device(values=False) as device:
        x = ob.create_tensor([4096], "float16")
        with ob.Graph() as graph:
            _sums = [ops.sum(ops.exp(x, tiling={"tile": 256})) for _ in range(2)]
        graph.replay()
    kernels = [kernel for kernel in device.trace.kernels if "exp" in kernel.name]
    assert [(k.name, k.detail.compiled.tiling["tile"]) for k in kernels] == [("exp", 256)] * 2


def test_stacked_weights_follow_a_change_to_their_source():
    with ob.Device(ob.load_chip("ascend910b2", {"launch.gap": "50 us"})) as device:
        x, *weights = (ob.from_numpy(np.eye(32, dtype=np.float16)) for _ in range(4))
        with ob.Graph() as graph:
            results = [ops.linear(x, weight) for weight in weights]
        graph.replay()
        graph.replay()
        ob.synchronize()
        assert [kernel.name for kernel in device.trace.kernels] == ["copy"] * 3 + ["qkv_matmul"] * 2
        ops.add(weights[1], weights[1], out=weights[1])
        graph.replay()
        assert [result.numpy()[0, 0] for result in results] == [1, 2, 1]


def test_weights_are_not_stacked_if_their_copies_would_not_fit():
    with ob.Device(ob.load_chip("ascend910b2", {"ddr.size": "160 MiB"}), values=False):
        x, *weights = (ob.create_tensor([rows, 4096], "float16") for rows in (16, *[4096] * 3))
        with ob.Graph() as graph:
            _results = [ops.linear(x, weight) for weight in weights]
        graph.replay()
    assert "not fused: the device has no room for stacked copies" in str(graph.report)


def test_fusion_saves_the_traffic_of_the_intermediate():
    traffic = []
    for fuse in (False, True):
        with ob.Device("generic910", values=False) as device:
            a, b = (ob.create_tensor((4096, 4096), "float16") for _ in range(2))
            with ob.Graph(fuse=fuse) as graph:
                _sums = ops.sum(ops.add(a, b), axis=1)
            graph.replay()
        timings = [kernel.timing for kernel in device.trace.kernels]
        traffic.append(sum(t.ddr_read_bytes + t.ddr_write_bytes for t in timings) / a.nbytes)
    assert traffic == pytest.approx([4, 2], rel=0.05)


def mismatches_of(function):
    with ob.Device(check=True) as device:
        x = ob.from_numpy(np.linspace(-1, 1, 99, dtype=np.float16))
        with ob.Graph() as graph:
            _result = function(x)
        graph.replay()
    return [mismatch.operator for mismatch in device.mismatches]


def test_a_bug_in_a_part_fails_the_check_of_the_fused_kernel():
    class WrongExp(Elementwise):
        name, apply, reference = "wrong", tk.relu, np.exp

    assert mismatches_of(lambda x: ops.neg(*call_operator(WrongExp(), [x]))) == ["fused_wrong_neg"]


def test_a_bug_in_the_composition_fails_the_check(monkeypatch):
    monkeypatch.setattr(Chain, "apply", lambda self, tiles: tk.neg(tiles[0]))
    try:
        assert mismatches_of(lambda x: ops.neg(ops.exp(x))) == ["fused_exp_neg"]
    finally:
        forget_compiled()
