"""Liger's kernels for Ascend, forward and backward through its own functions."""

import pytest
import torch
import torch.distributed.tensor

from opbase.core.errors import OpbaseError
from tests.frontends.triton.tensors import probabilities, rand, randint, randn
from tests.frontends.triton.wheels import Offline, Scenarios, importable, launched_kernels

PACKAGE = "liger_kernel.ops.backends._ascend.ops"
SCENARIOS = Scenarios(PACKAGE)
scenario, half, long = SCENARIOS.add, torch.float16, torch.int64
WIDE = 9001  # a row that takes the kernels for several tiles
UNMATCHED = {
    "softmax:_softmax_multi_block_forward_kernel": "Triton rejects it: it calls `tl.float32(...)`",
    "fused_neighborhood_attention:_dense_neighborhood_grad_qk_fused_persistent_kernel": (
        "not tried: it is launched only for 1,024 tokens or more"
    ),
}


@pytest.fixture(scope="module")
def folder():
    try:
        with importable("liger_kernel", "0.8.7") as found:
            yield found
    except Offline as offline:
        pytest.skip(str(offline))


def both_ways(name, *arguments, constant=()):
    """Applies an autograd function, and takes random gradients back through it."""
    module, function = name.split(".")
    inputs = [
        x.requires_grad_()
        if torch.is_tensor(x) and x.is_floating_point() and n not in constant
        else x
        for n, x in enumerate(arguments)
    ]
    results = getattr(SCENARIOS.module(module), function).apply(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    results = [x for x in results if x is not None and x.requires_grad]
    torch.autograd.backward(results, [randn(x.shape, dtype=x.dtype) for x in results])


@scenario
def attention_residuals():
    for width in (100, WIDE):
        arguments = randn(3, 1, 5, width), randn(width, scale=width**-0.5), randn(width), 1e-6
        both_ways("attn_res.LigerAttnResFunction", *arguments)


@scenario
def cross_entropy():
    name, target = "cross_entropy.LigerCrossEntropyFunction", randint(0, 333, 7, dtype=long)
    both_ways(name, randn(7, 333), target, None)
    both_ways(name, randn(7, WIDE, dtype=half), target, None, -100, 0.0, 0.0, "none")
    target[2] = -100
    both_ways(name, randn(7, 333), target, None, -100, 1e-4, 0.1, "sum")
    options = -100, 1e-4, 0.1, "mean", 30.0, True, True, True
    both_ways(name, randn(7, 333), target, rand(333), *options, constant=[2])


@scenario
def fused_linear_cross_entropy():
    name = "fused_linear_cross_entropy.LigerFusedLinearCrossEntropyFunction"
    for reduction in ("mean", "none"):
        arguments = randn(9, 24), randn(301, 24, scale=0.2), randint(0, 301, 9, dtype=long)
        both_ways(name, *arguments, None, None, -100, 0.0, 0.0, reduction)


@scenario
def dynamic_tanh():
    both_ways("dyt.LigerDyTFunction", randn(3, 5, 100), rand(1), randn(100), randn(100))


@scenario
def embedding():
    for width, count in ((100, 37), (2050, 9), (4100, 150)):
        table, ids = randn(23, width), randint(0, 23, count, dtype=long)
        both_ways("embedding.LigerEmbeddingFunction", table, ids)


@scenario
def fused_add_rms_norm():
    for width, dtype in ((100, half), (WIDE, torch.float32)):
        x, residual = (randn(7, width, dtype=dtype) for _ in range(2))
        name = "fused_add_rms_norm.LigerFusedAddRMSNormFunction"
        both_ways(name, x, residual, randn(width, dtype=dtype), 1e-6)


@scenario
def jensen_shannon():
    logs = [probabilities(5, 333).log() for _ in range(2)]
    both_ways("jsd.LigerJSDFunction", *logs, randint(0, 3, 5, dtype=long), 0.3, 0, constant=[1])
    models = [x for _ in range(2) for x in (randn(5, 24), randn(301, 24, scale=0.2))]
    both_ways("fused_linear_jsd.LigerFusedLinearJSDFunction", *models, constant=[2, 3])


@scenario
def mixture_of_experts():
    weights, chosen = torch.randn(21, 4).softmax(-1).topk(2)
    experts = randn(4, 96, 72, scale=0.1), randn(4, 72, 48, scale=0.1)
    name = "fused_moe.LigerFusedMoEFunction"
    both_ways(name, randn(21, 72), *experts, chosen.int().npu(), weights.npu())


@scenario
def neighborhood_attention():
    name = "fused_neighborhood_attention.LigerFusedNeighborhoodAttentionFunction"
    both_ways(name, *[randn(1, 2, 21, 32) for _ in range(3)], 5, 1)
    backward = SCENARIOS.module(name.split(".")[0])._sparse_neighborhood_attention_backward
    for length in (37, 513):
        tensors = [randn(1, 1, length, 32) for _ in range(4)]
        backward(*tensors, probabilities(1, 1, length, 3), 0.2, 3, 2)


@scenario
def gated_activations():
    for name in ("geglu.LigerGELUMulFunction", "swiglu.LigerSiLUMulFunction"):
        both_ways(name, randn(3, 5, 1001), randn(3, 5, 1001))


@scenario
def group_norm():
    for shape in ((3, 6, 37), (1, 6, 2500)):
        both_ways(
            "group_norm.LigerGroupNormFunction", randn(*shape), randn(6), randn(6), 6, 3, 1e-6
        )


@scenario
def grpo_loss():
    ids, mask = randint(0, 333, 2, 5, dtype=long), randint(0, 2, 2, 5)
    SCENARIOS.module("grpo_loss").fused_selective_log_softmax(randn(2, 6, 333), ids, 0.9, mask)
    for level in ("token", "sequence"):
        tensors = randn(2, 6, 333), rand(2, 5) - 6, rand(2, 5) - 6, ids, randn(2), mask
        options = 0.9, 0.04, 0.2, 0.4, False, "grpo", None, True, level
        both_ways("grpo_loss.GrpoLossFunction", *tensors, *options, constant=[1, 2, 4])


@scenario
def divergences():
    p, q = probabilities(5, 333), probabilities(5, 333)
    for reduction in ("batchmean", "none"):
        both_ways("kl_div.LigerKLDivLossFunction", p.detach().log(), q, reduction, constant=[1])
    both_ways("tvd.LigerTVDLossFunction", p, q, randint(0, 3, 5), "mean", 0, constant=[1])


@scenario
def layer_norm():
    for rows, width in ((101, 128), (3, WIDE)):
        name = "layer_norm.LigerLayerNormFunction"
        both_ways(name, randn(rows, width), randn(width), randn(width), 1e-6)
    SCENARIOS.module("layer_norm")._layer_norm_forward_row[(2,)](  # chosen only with a larger UB
        randn(5, 128), 128, randn(5, 128), 128, randn(128), randn(128), randn(5), 1, randn(5), 1, 5,
        128, 1e-6, BLOCK_SIZE=128,
    )  # fmt: skip


@scenario
def rms_norm():
    for rows, width in ((3, 2000), (3, 4000), (3, 8000), (3, WIDE)):
        both_ways("rms_norm.LigerRMSNormFunction", randn(rows, width), randn(width), 1e-6)
    x, weight = randn(7, 100, dtype=half), randn(100, dtype=half)
    both_ways("rms_norm.LigerRMSNormFunction", x, weight, 1e-6, 1.0, "gemma")


@scenario
def poly_norm():
    for shape in ((7, 100), (1, WIDE)):
        both_ways("poly_norm.LigerPolyNormFunction", randn(*shape), randn(3), randn(1)[0])


@scenario
def hyper_connections():
    scales, options = [rand(1)[0] for _ in range(3)], (True, 2, 1e-6, 0.0, 1e-6, 2.0)
    coefficients = randn(1, 3, 2, 24), randn(48, 8, scale=0.1), randn(8)
    both_ways("mhc.LigerMHCCoeffsFunction", *coefficients, *scales, *options)
    backward = SCENARIOS.module("mhc").mhc_sinkhorn_bwd
    backward(randn(3, 8), randn(8), rand(1), randn(3, 2, 2), tmax=2, sinkhorn_eps=1e-6)
    both_ways("mhc.LigerMHCPreFunction", randn(1, 5, 2, 24), randn(1, 5, 2))
    mixed = randn(1, 5, 2, 24), randn(1, 5, 24), randn(1, 5, 2), randn(1, 5, 2, 2)
    both_ways("mhc.LigerMHCPostResFunction", *mixed)


@scenario
def rope():
    for length, width in ((7, 48), (8, 64)):
        angles, name = [randn(1, length, width) for _ in range(2)], "rope.LigerRopeFunction"
        both_ways(name, *[randn(2, n, length, width) for n in (3, 1)], *angles, constant=[2, 3])
        turned = [randn(2, length, n, width).transpose(1, 2) for n in (3, 2)]
        both_ways(name, *turned, *angles, constant=[2, 3])


@scenario
def multimodal_rope():
    tensors = randn(2, 3, 7, 64), randn(2, 1, 7, 64), randn(3, 2, 7, 64), randn(3, 2, 7, 64)
    both_ways("qwen2vl_mrope.LigerQwen2VLMRopeFunction", *tensors, [8, 12, 12], constant=[2, 3])


@scenario
def llama4_rope():
    tensors = randn(2, 7, 3, 64), randn(2, 7, 1, 64), randn(7, 32, 2)
    both_ways("llama4_rope.LigerLlama4RopeFunction", *tensors, constant=[2])


@scenario
def softmax():
    both_ways("softmax.LigerSoftmaxFunction", randn(7, 100))
    SCENARIOS.module("softmax")._softmax_backward(randn(7, 300), rand(7, 300), 128, 1, True)


@scenario
def sparsemax():
    for width in (100, WIDE):
        both_ways("sparsemax.LigerSparsemaxFunction", randn(3, width), -1)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda each: each.__name__)
def test_kernels_match_the_interpreter(folder, npu, scenario):
    assert SCENARIOS.matched(scenario)


def test_a_race_in_the_gradients_of_wide_rows(folder, npu):
    """Each program stores its own part of the sum to the same place."""
    with pytest.raises(OpbaseError, match="race between cores on 'dW_ptr'"):
        both_ways("poly_norm.LigerPolyNormFunction", randn(2, WIDE), randn(3), randn(1)[0])
        npu.synchronize()


def test_the_count(folder, npu):
    kernels = launched_kernels(folder, PACKAGE.replace(".", "/"))
    matched = {kernel for each in SCENARIOS for kernel in SCENARIOS.matched(each)}
    assert (len(kernels), kernels - matched) == (101, UNMATCHED.keys())
