"""vLLM Ascend's kernels, through their own wrappers where those need no engine."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from tests.frontends.triton.tensors import ints, probabilities, rand, randint, randn, zeros
from tests.frontends.triton.wheels import Offline, Scenarios, importable, launched_kernels

SCENARIOS = Scenarios("vllm_ascend")
scenario, half, long = SCENARIOS.add, torch.float16, torch.int64
halves = partial(randn, dtype=half)
ENGINE = ("ascend_config", "attention", "ops.rotary_embedding", "utils", "quantization")
ENGINE += ("device.utils", "device.mxfp_compat")
ABSENT = ("einops", *[f"vllm_ascend.{name}" for name in ENGINE])


@pytest.fixture(scope="module")
def folder():
    try:
        with importable("vllm_ascend", "0.23.0", ABSENT) as found:
            yield found
    except Offline as offline:
        pytest.skip(str(offline))


def ops(name):
    SCENARIOS.module("ops.triton.triton_utils").init_device_properties_triton()
    return SCENARIOS.module(f"ops.triton.{name}")


def worker(name):
    ops("triton_utils")
    return SCENARIOS.module(f"worker.{name}")


@scenario
def elementwise():
    for module in ("mul_add", "muls_add"):
        ops(module).muls_add_triton(halves(7, 333), halves(7, 333), 0.3)
    ops("fused_gdn_gating").fused_gdn_gating_patch(
        randn(12), halves(53, 12), halves(53, 12), randn(12)
    )
    ops("fla.utils").clear_ssm_states(randn(3, 5, 1001), ints(1, 0, 1, dtype=torch.bool))
    ops("kda.kda").fused_kda_gate(randn(37, 3 * 24), randn(3), 24, randn(3 * 24))


@scenario
def swiglu():
    """Triton-Ascend 3.6 itself rejects the cast by which this kernel can also quantise."""
    groups = ints(*range(1, 9), dtype=long)
    ops("activation.swiglu_quant").swiglu_quant(halves(53, 3072), groups, 1, need_quant=False)


@scenario
def gated_norms():
    tensors = halves(70, 200), halves(200), halves(200), 1e-5, halves(70, 200)
    ops("layernorm_gated").layer_norm_fwd_npu(*tensors, group_size=100)
    ops("fla.layernorm_guard")._layer_norm_fwd(*tensors, norm_before_gate=False)
    for width in (100, 600):
        x, gate, residual = (halves(37, width) for _ in range(3))
        ops("kda.kda").layer_norm_gated_fwd(x, gate, randn(width), randn(width), residual=residual)


@scenario
def norms():
    ops("rms_norm").triton_q_rms(halves(23, 5, 96), 1e-6)
    ops("batch_invariant.rmsnorm").rms_norm(randn(5, 1100), randn(1100))
    ops("batch_invariant.mean").mean_dim(randn(3, 1100, 2), 1)
    ops("fla.l2norm").l2norm_fwd(halves(101, 128))
    for is_tiled in (False, True):
        ops("kda.l2norm").l2norm_fwd(halves(101, 96), use_tiled_kernel=is_tiled)


@scenario
def matmuls():
    ops("batch_invariant.matmul").matmul_persistent(halves(130, 70), halves(70, 45), halves(45))
    ops("batch_invariant.matmul").linear_persistent(halves(37, 300), halves(45, 300))


@scenario
def rope():
    cached = {"cos_sin_cache": halves(50, 48), "positions": randint(0, 50, 7, dtype=long)}
    chosen = {"cos": halves(7, 24), "sin": halves(7, 24)}
    for angles, is_neox in ((cached, True), (chosen, False)):
        options = {**angles, "rope_dim": 48, "is_neox_style": is_neox}
        ops("rope").rope_forward_triton(halves(7, 5, 64), halves(7, 2, 64), **options)
        ops("rope").rope_forward_triton_siso(halves(7, 5, 64), **options)


@scenario
def split_norm_and_rope():
    qkv, cache, *weights = (
        randn(*shape, dtype=torch.bfloat16) for shape in ((53, 1024), (50, 64), (128,), (128,))
    )
    arguments = qkv, cache, randint(0, 50, 53, dtype=long), *weights, 512, 256, 128, 1e-6
    ops("linearnorm.split_qkv_rmsnorm_rope").split_qkv_rmsnorm_rope_impl(*arguments)
    ops("linearnorm.split_qkv_rmsnorm_rope_simt").split_qkv_rmsnorm_rope_simt_impl(*arguments)


@scenario
def split_norm_and_multimodal_rope():
    for is_interleaved in (False, True):
        ops("linearnorm.split_qkv_rmsnorm_mrope").triton_split_qkv_rmsnorm_mrope(
            halves(7, 320), halves(64), halves(64), halves(3, 7, 64), 3, 1, 64, 1e-6, [12, 10, 10],
            is_interleaved,
        )  # fmt: skip


@scenario
def split_norm_and_rope_across_ranks():
    ops("linearnorm.split_qkv_tp_rmsnorm_rope").split_qkv_tp_rmsnorm_rope_impl(
        halves(7, 320), halves(192), halves(64), 192, 64, 64, 32, 1e-6, 1, halves(7, 16),
        halves(7, 16),
    )  # fmt: skip


@scenario
def split_projections():
    split = ops("fla.fused_qkvzba_split_reshape").fused_qkvzba_split_reshape_cat
    split(halves(101, 2 * 192), halves(101, 8), 2, 4, 32, 32)


def lower_triangles(length, size):
    """For each chunk of `size` rows, the strictly lower part."""
    is_lower = torch.arange(length)[:, None] % size > torch.arange(size)
    return (torch.randn(1, length, 2, size) * 0.2 * is_lower[:, None]).npu()


def sequences():
    """Two of 70 and 21 tokens: q, k, v, log gates, beta, and where each starts."""
    q, k, v = (halves(1, 91, 2, 128, scale=0.1) for _ in range(3))
    return q, k, v, rand(1, 91, 2) * -0.1, rand(1, 91, 2), ints(0, 70, 91, dtype=long)


@scenario
def chunked_sums():
    for module in ("fla.cumsum", "kda.cumsum"):
        ops(module).chunk_local_cumsum(randn(1, 91, 8), 64, cu_seqlens=ints(0, 70, 91))
        ops(module).chunk_local_cumsum(randn(2, 91, 8), 64, reverse=True, scale=0.5)


@scenario
def triangular_inverses():
    for size in (32, 64):
        ops("fla.solve_tril").solve_tril(lower_triangles(91, size))


@scenario
def triangular_inverses_for_kda():
    for size in (16, 32):
        ops("kda.solve_tril").solve_tril_kda(lower_triangles(41, size))


@scenario
def gated_delta_rule_within_chunks():
    _, k, v, gates, beta, starts = sequences()
    scores = ops("fla.chunk_scaled_dot_kkt").chunk_scaled_dot_kkt_fwd(k, beta, gates, starts)
    ops("fla.wy_fast").recompute_w_u_fwd(k, v, beta, gates, scores.half(), starts)


@scenario
def gated_delta_rule_across_chunks():
    q, k, v, gates, _, starts = sequences()
    states, values, _ = ops("fla.chunk_delta_h").chunk_gated_delta_rule_fwd_h(
        k, q, v, gates, randn(2, 2, 128, 128), True, cu_seqlens=starts
    )
    ops("fla.chunk_o").chunk_fwd_o(q, k, values, states, gates, cu_seqlens=starts)


@scenario
def gated_delta_rule_across_ranks():
    q, k, v, gates, _, starts = sequences()
    updates = ops("fla.chunk_delta_hupdate").chunk_gated_delta_rule_fwd_hupdate(
        k, q, v, gates, cu_seqlens=starts
    )
    states, last = randn(1, 3, 2, 128, 128), randn(2, 2, 128, 128)
    ops("fla.chunk_o_update").chunk_fwd_o_update(q, v, states, updates, last, starts)


@scenario
def chunked_kda():
    q, k, v, _, beta, starts = sequences()
    gates, states = rand(1, 91, 2, 128) * -0.1, randn(2, 2, 128, 128)
    ops("kda.kda").chunk_kda(q, k, v, gates, beta, None, states, True, cu_seqlens=starts)


@scenario
def recurrences():
    q, k, v = (halves(1, 5, 2, 32) for _ in range(3))
    gates, beta, starts = -rand(1, 5, 2, 32), rand(1, 5, 2), ints(0, 3, 3, 5)
    slots, states = ints([1, 2, 3], [0, 0, 0], [4, 5, 0]), randn(6, 2, 32, 32)
    ops("kda.kda").fused_recurrent_kda(
        q, k, v, gates, beta, initial_state=states, cu_seqlens=starts, ssm_state_indices=slots
    )
    module = ops("fla.sigmoid_gating")
    module.fused_sigmoid_gating_delta_rule_update(
        randn(2), randn(5, 2), randn(2), 1.0, 20.0, q, k, v, beta, states, ints(4, -1, 2), None,
        True, starts,
    )  # fmt: skip
    module.fused_recurrent_gated_delta_rule_fwd_kernel[1, 2, 6](
        q, k, v, gates, beta, torch.zeros_like(v), states, states, starts, slots, ints(2, 1, 1),
        0.2, 3, 5, 1, 2, 2, 32, 32, 32, 16, states.stride(0), states.stride(0), 3, 1,
        INPLACE_FINAL_STATE=True, IS_BETA_HEADWISE=False, USE_QK_L2NORM_IN_KERNEL=True, IS_KDA=True,
    )  # fmt: skip


@scenario
def lightning_attention():
    q, k, v = (halves(1, 1, 300, 64, scale=0.3) for _ in range(3))
    ops("mamba.lightning_attn").lightning_attention_npu(q, k, v, rand(1) * 0.1, 256, None)


@scenario
def causal_convolution():
    update = ops("mamba.causal_conv1d").causal_conv1d_update_npu
    weights, slots = (halves(600, 4), halves(600), "silu"), ints(4, -1, 2)
    update(halves(3, 600), halves(5, 600, 3), *weights, slots)
    update(halves(6, 600), halves(5, 600, 5), *weights, slots, ints(2, 1, 3), ints(0, 3, 4, 6), 3)


@scenario
def penalties():
    config = SimpleNamespace(enable_reduce_sample=False)
    ops("bincount").get_ascend_config = lambda: config
    tokens = [randint(0, 2101, 3, count, dtype=long) for count in (300, 17)]
    ops("penalty").apply_penalties_triton(randn(3, 2100), *tokens, rand(3), rand(3), rand(3) + 1)


def drafts():
    """Of four requests: the running count of their draft tokens, those, and the bonus tokens."""
    return ints(3, 3, 5, 6), randint(0, 3, 6), randint(0, 9, 4)


@scenario
def greedy_rejection():
    module, (ends, tokens, bonus) = ops("reject_sample"), drafts()
    for counts, is_greedy in (([1] * 4, None), ([3, 0, 2, 1], ints(1, 1, 0, 1, dtype=torch.bool))):
        module.rejection_greedy_sample_with_triton(
            zeros(4, 4, dtype=torch.int32), counts, ends, tokens, randint(0, 2, 6, dtype=long),
            bonus, is_greedy, 3, 3, 2,
        )  # fmt: skip
    module.expand_triton(4, zeros(6), ints(1, 0, 3, 4).float(), ends, 0, 1, 8)


@scenario
def random_rejection():
    module, (ends, tokens, bonus) = ops("reject_sample"), drafts()
    draft, target, recovered = (
        probabilities(6, 700),
        probabilities(6, 700),
        torch.zeros_like(tokens),
    )
    candidates = torch.rand(6, 700).argsort().npu()
    for is_reduced in (False, True):
        options = {"NO_DRAFT_PROBS": False, "ENABLE_REDUCE_SAMPLING": is_reduced, "SUB_BLOCK": 256}
        given = ends, tokens, draft, target, candidates
        module.sample_recovered_tokens_kernel[4, 3](
            recovered, *given, rand(4, 700), 700, 700, **options
        )
        for kernel in ("kernel", "block_verify_kernel"):
            getattr(module, f"rejection_random_sample_{kernel}")[(2,)](
                zeros(4, 4, dtype=torch.int32), *given, bonus, recovered, rand(6),
                ints(0, 0, 0, 1, dtype=torch.bool), 3, 700, 700, 4, None, True,
                ENTROPY_VERIFY=True, BLOCK_SIZE=2, **options,
            )  # fmt: skip


@scenario
def speculative_inputs():
    module, starts = ops("spec_decode.utils"), ints(0, 4, 5, 8, 10)
    outputs = [zeros(12, dtype=torch.int32) for _ in range(6)]
    module.prepare_inputs_padded_kernel[(2,)](
        drafts()[0], ints(2, 1, 3, 1), starts, *outputs[:2], 4, 3
    )
    module.copy_and_expand_dflash_inputs_kernel_single_grid[(1,)](
        *[randint(0, 99, 10) for _ in range(3)], *outputs, randint(0, 50, 4, 6), 6, starts,
        randint(5, 20, 4), ints(1, 0, 2, 0), 77, 4, 3, 2, 10, 4, True,
    )  # fmt: skip


@scenario
def log_probabilities():
    worker("v2.sample.logprob").LogprobsTensors = dict
    logits, sampled = randn(3, 13001), randint(0, 13001, 3, dtype=long)
    worker("v2.sample.logprob").compute_topk_logprobs(logits, 2, sampled)


@scenario
def sampling():
    requests, temperatures = ints(2, 0, 0, 1), ints(0.7, 0.0, 1.3, dtype=torch.float32)
    worker("v2.sample.gumbel").apply_temperature(randn(4, 1100), requests, temperatures)
    worker("v2.sample.min_p").apply_min_p(randn(4, 9001), requests, temperatures * 0.1)
    seeds, positions = randint(0, 2**40, 3, dtype=long), randint(0, 99, 4, dtype=long)
    worker("v2.sample.gumbel").gumbel_sample(
        randn(4, 1100), requests, temperatures, seeds, positions, True
    )


@scenario
def penalties_from_packed_counts():
    module, tokens = worker("v2.sample.penalties"), randint(0, 4200, 3, 1100)
    seen, counts = zeros(3, 132, dtype=torch.int32), zeros(3, 4200, dtype=torch.int32)
    module.bincount(ints(2, 0), tokens, ints(1030, 0, 40), ints(1090, 0, 70), seen, counts, 1090)
    steps = ints(2, 0, 0, 1), randint(0, 4200, 4), ints(0, 0, 1, 0)
    module.apply_penalties(randn(4, 4200), *steps, rand(3) + 1, rand(3), rand(3), seen, counts)


@scenario
def forbidden_tokens():
    words, offsets = randint(0, 2, 2, 8), ints([0, 1, 3, 6], [0, 2, 5, 5])
    worker("v2.sample.bad_words").apply_bad_words(
        randn(4, 9), ints(1, 0, 0, 0), words, offsets, ints(3, 2), randint(0, 2, 2, 12), ints(3, 4),
        ints(9, 5), randint(0, 2, 4), ints(0, 0, 1, 2), 3,
    )  # fmt: skip
    worker("v2.structured_outputs")._apply_grammar_bitmask_kernel[2, 2](
        randn(4, 2500), 2500, ints(3, 1), randint(-(2**31), 2**31, 2, 79), 79, 2500, 2048
    )


@scenario
def after_sampling():
    worker("v2.input_batch").post_update(
        ints(2, 0, 3), randint(0, 9, 4), randint(0, 9, 4, dtype=long), randint(0, 3, 4, 5),
        randint(0, 5, 3, 3, dtype=long), ints(3, 0, 2), ints(0, 1, 1), ints(0, 3, 4, 7),
        randint(0, 5, 4, 12), randint(0, 9, 4),
    )  # fmt: skip


@scenario
def resampling():
    worker("v2.spec_decode.rejection_sampler_utils")._resample_kernel[3, 2](
        zeros(3, 2, dtype=long), 2, zeros(3, 2), 2, randn(7, 1100), 1100, rand(3) + 7,
        randn(3, 2, 1100), 2200, 1100, rand(3) + 7, ints(1, 0, 1), ints(0, 3, 5, 7),
        ints(2, 2, 2, 1, 1, 0, 0), randint(0, 1100, 7), ints(0.7, 0.0, 1.3, dtype=torch.float32),
        randint(0, 2**40, 3, dtype=long), randint(0, 99, 7, dtype=long), 1100, 1024, True,
    )  # fmt: skip


@triton.jit
def load_pointer(table, kind: tl.constexpr):
    return tl.load(table).to(tl.pointer_type(kind))


@triton.jit
def log_sum_exp(tops, top_stride, sums, sum_stride, row, count, WIDTH: tl.constexpr):
    at = tl.arange(0, WIDTH)
    top = tl.load(tops + row * top_stride + at, at < count, -1e30)
    return tl.log(tl.sum(tl.load(sums + row * sum_stride + at, at < count, 0.0) * tl.exp(top)))


@scenario
def probabilistic_rejection():
    module = worker("v2.spec_decode.rejection_sampler_utils")
    module._compute_global_lse = log_sum_exp  # in place of a helper from vLLM itself
    statistics = rand(7, 3), 3, rand(7, 3), 3
    module._probabilistic_rejection_kernel[(3,)](
        zeros(3, 3, dtype=long), 3, ints(0, 0, 0), zeros(3), zeros(3), randn(7, 50), 50,
        randint(0, 2, 7, 3, dtype=long), 3, *statistics, randint(0, 2, 7), randn(3, 2, 50), 100, 50,
        *statistics, ints(0, 3, 5, 7), ints(1, 2, 0), ints(0.7, 0.0, 1.3, dtype=torch.float32),
        randint(0, 99, 3, dtype=long), randint(0, 99, 7, dtype=long), 3, 4, True,
    )  # fmt: skip


def addresses(*tensors):
    return ints(*[tensor.data_ptr() for tensor in tensors], dtype=long)


@scenario
def copies_between_addresses():
    a, b, c = halves(300), randn(2, 100), randint(0, 9, 77)
    tables = addresses(a[3:], c), addresses(b[1], a[200:]), ints(333, 150)
    ops("batch_memcpy").batch_memcpy_kernel[(2,)](*tables, 128)
    caches = halves(5, 96), halves(5, 96)
    worker("utils")._zero_kv_blocks_kernel[(5,)](addresses(*caches), ints(3, 1), 2, 2, 48, 16, 5)


@scenario
def states_of_mamba():
    blocks, states = ints([1, 2, 3], [4, 5, 0]), (halves(6, 3, 50), randn(6, 70))
    ops("mamba.postprocess").postprocess_mamba_fused_kernel[2, 2](
        ints(3, 1), ints(1, 0), ints(3, 3), ints(2, 0), ints(2, 2), addresses(blocks), 3,
        addresses(*states), ints(300, 280, dtype=long), ints(2, 4), ints(50, 70, dtype=long),
        ints(3, 0), ints(0, 0), ints(3, 1), 2, 4, 128,
    )  # fmt: skip


@scenario
def slots_of_tokens():
    module, tables = worker("v2.block_table"), [randint(0, 99, 3, 64) for _ in range(2)]
    module._load_ptr = load_pointer  # in place of a helper from vLLM itself
    module._compute_slot_mappings_kernel[2, 3](
        90, ints(2, 0), ints(0, 70, 75), randint(0, 256, 75, dtype=long), addresses(*tables),
        ints(64, 64, dtype=long), ints(4, 16), zeros(2, 90, dtype=torch.int32), 90,
        1, 2, 2, -1, 32, 64,
    )  # fmt: skip


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda each: each.__name__)
def test_kernels_match_the_interpreter(folder, npu, scenario):
    assert SCENARIOS.matched(scenario)


def test_the_count(folder, npu):
    kernels = launched_kernels(folder, "vllm_ascend")
    matched = {kernel for each in SCENARIOS for kernel in SCENARIOS.matched(each)}
    assert (len(kernels), kernels - matched) == (81, set())
