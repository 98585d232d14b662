import re

import pytest

import opbase as ob
from opbase.core.frameworks import load_framework
from opbase.frontends.huggingface.config.reading import read_config
from opbase.frontends.huggingface.deployment import deploy
from opbase.frontends.model_files import model_file
from opbase.frontends.serving.batch import Batch
from opbase.frontends.serving.estimate import estimate
from opbase.frontends.serving.memory import resident_memory

CHIP = ob.load_chip("ascend910b2")
# Of Llama 3.1 8B.
LAYER = 4096 * (4096 + 2 * 1024 + 4096 + 3 * 14336)
TABLE = 128256 * 4096


def load(name="llama-3.1-8b", **settings):
    return read_config(model_file(name), settings)


def run(model, batch=1, prompt=64, decode=1, engine="none", exact=False, **options):
    plan = deploy(model, CHIP, engine=engine, **options)
    return estimate(plan, Batch.checked(plan, batch, prompt, decode), exact=exact)


def memory(model, sequences, length, **options):
    return resident_memory(deploy(model, CHIP, **{"engine": "none"} | options), sequences, length)


def test_latency_is_near_the_limits_of_the_chip():
    result = run(load(), prompt=2048)
    cube_us = 2048 * 32 * LAYER / (24 * 16**3 * 1800)
    ddr_us = 2 * (32 * LAYER + TABLE) / 1.6e6
    assert cube_us < result.prefill.time_us < 1.7 * cube_us
    assert ddr_us < result.decode.time_us < 1.6 * ddr_us
    assert sum(result.decode.operators_us.values()) <= result.decode.time_us
    assert [next(iter(each.bounds_us)) for each in (result.prefill, result.decode)] == [
        "cube",
        "ddr",
    ]


def test_a_larger_batch_reaches_more_experts_and_takes_longer():
    model = load("qwen3-30b-a3b", num_hidden_layers=4, num_experts=32)
    few, many = (run(model, n, 1, 0).prefill.operators_us["grouped_matmul"] for n in (1, 4))
    assert 2 * few < many < 4 * few


def test_a_kernel_that_does_not_fit_gives_no_tiling_advice():
    with pytest.raises(ob.OpbaseError, match=r"llama model cannot run: \w+ overflows") as caught:
        ob.estimate_model("llama-3.1-8b", ob.load_chip(CHIP, {"buffers.l0a": "256 B"}), prompt=16)
    assert "smaller tiles" not in str(caught.value)


def test_memory_by_hand():
    assert memory(load(), 3, 120) == (2 * 8_030_261_248, 32 * 2 * 3 * 120 * 8 * 128 * 2, 0)
    assert memory(load(), 3, 129, engine="vllm").cache == 32 * 2 * 3 * 256 * 8 * 128 * 2
    assert memory(load(), 1, 1, pp=2).weights == 2 * (16 * (LAYER + 2 * 4096) + TABLE + 4096)


def test_ranks_past_the_kv_heads_hold_copies_and_a_window_bounds_the_cache():
    caches = [memory(load("mistral-7b-v0.1"), 1, 9000, tp=n).cache for n in (8, 16)]
    assert caches == [32 * 2 * 4096 * 128 * 2] * 2


def test_every_rank_holds_the_whole_latent_cache_and_its_share_of_the_experts():
    model, expert = load("deepseek-v3"), 3 * 7168 * 2048 + 4 * (2 * 2048 + 7168)
    narrow, wide = (memory(model, 1, 1000, tp=8, ep=n) for n in (16, 32))
    assert narrow.cache == 61 * 1000 * (512 + 64) * 2
    assert narrow.weights - wide.weights == 58 * 8 * expert


def test_int8_fusion_and_more_chips_each_make_decoding_faster():
    model = load(num_hidden_layers=3, vocab_size=1000)
    base, w8a8, split, eager = (
        run(model, **options) for options in ({}, {"dtype": "w8a8"}, {"tp": 2}, {"fused": False})
    )
    assert w8a8.memory.weights < 0.52 * base.memory.weights
    assert w8a8.decode.time_us < base.decode.time_us < eager.decode.time_us
    assert base.decode.time_us / 2 < split.decode.time_us < base.decode.time_us
    assert split.decode.operators_us["all_reduce"] > 0


def test_replicas_share_the_batch_and_a_pipeline_overlaps_it():
    model = load(num_hidden_layers=4, vocab_size=1000)
    one, replicas, deep, full = (
        run(model),
        run(model, 2, dp=2),
        run(model, pp=2),
        run(model, 2, pp=2),
    )
    assert replicas.total_us == one.total_us
    assert replicas.tokens_per_second == 2 * one.tokens_per_second
    assert one.decode.time_us < deep.decode.time_us < 1.05 * one.decode.time_us
    assert full.decode.time_us == pytest.approx(deep.decode.time_us, rel=0.02)


def test_one_layer_of_each_kind_stands_for_all():
    model = load(num_hidden_layers=4, vocab_size=1000, intermediate_size=1024)
    quick, whole = run(model), run(model, exact=True)
    assert quick.prefill.time_us == pytest.approx(whole.prefill.time_us, rel=0.02)
    assert quick.decode.time_us == pytest.approx(whole.decode.time_us, rel=0.02)
    assert quick.memory.activations == pytest.approx(whole.memory.activations, rel=0.1)


def test_an_eager_step_goes_at_the_pace_of_the_host_if_that_is_slower():
    slow = load_framework("none", {"graphs": "none", "call": "1 ms", "step": "7 ms"})
    calls = 32 * 10  # two norms, four matmuls, rope, cache, attention and SwiGLU
    assert run(load(), engine=slow).decode.time_us == pytest.approx((calls + 7) * 1e3, rel=0.02)


def test_drafted_tokens_pay_only_if_they_are_accepted():
    model = load(num_hidden_layers=8, vocab_size=1000, num_nextn_predict_layers=1)
    plain = run(model, decode=6)
    wasted, used = (run(model, decode=6, mtp=1, acceptance=share) for share in (0, 1))
    assert wasted.decode.time_us == pytest.approx(plain.decode.time_us * 9.15 / 8, rel=0.04)
    assert used.decode.time_us == pytest.approx(wasted.decode.time_us / 2, rel=0.01)
    assert used.memory.weights - plain.memory.weights == 2 * (LAYER + 2 * 4096**2 + 4 * 4096)


def test_a_model_that_does_not_fit_says_by_how_much_and_what_would():
    with pytest.raises(ob.OpbaseError, match="--tp 4 would fit") as refusal:
        run(load("llama-3.1-70b"), decode=0)
    excess = float(re.search(r"([\d.]+) GiB more than its 64", str(refusal.value))[1])
    assert excess == pytest.approx(2 * 70_553_706_496 / 2**30 - 64, abs=0.15)
    assert refusal.value.status is ob.Status.OUT_OF_MEMORY


def test_an_engine_prefills_in_chunks_and_keeps_memory_for_itself():
    model = load()
    assert run(model, 160, 2048, 0, "vllm").memory.activations < 2**30
    with pytest.raises(ob.OpbaseError, match=r"that vllm may use.*--batch (\d+) would") as refusal:
        run(model, 190, 2048, 0, "vllm")
    advised = int(re.search(r"--batch (\d+)", str(refusal.value))[1])
    assert run(model, advised, 2048, 0, "vllm").batch.size > 160


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen2.5-7b", {"tp": 8}, "choose from 1, 2, 4, 28"),
        ("gpt2", {"prompt": 1000, "decode": 25}, "1025 positions"),
        ("llama-3.1-8b", {"prompt": 60000, "fused": False}, "activations 214.6 GiB"),
        ("gpt2", {"batch": 0}, "batch must be a whole number from 1"),
        ("gpt2", {"dtype": "int4"}, "cannot run in 'int4'"),
        ("gpt2", {"pp": 13}, "more stages than the model's 12 layers"),
        ("gpt2", {"ep": 2}, "this model is dense"),
        ("gpt2", {"mtp": 1, "acceptance": 0.5}, "no layer for multi-token prediction"),
        ("deepseek-v3", {"mtp": 1}, "an acceptance from 0 to 1"),
        ("mixtral-8x7b", {"ep": 3}, "does not divide the 8 experts"),
        ("mixtral-8x7b", {"ep": 8, "tp": 2, "dp": 2}, "multiple of tp that divides"),
    ],
)
def test_bad_deployments_name_the_cause(name, options, message):
    with pytest.raises(ob.OpbaseError, match=message):
        run(load(name), **options)


def test_the_default_precision_follows_the_file_and_the_chip():
    plan = deploy(load(), ob.load_chip("ascend910a"))
    assert (plan.precision, plan.notes) == (
        "float16",
        ["ascend910a has no bfloat16, so the model runs in float16"],
    )
    assert deploy(load(quantization_config={"format": "int-quantized"}), CHIP).precision == "w8a8"
