import math
import re

import numpy as np
import pytest

import opbase as ob
from opbase.frontends.huggingface.config import read_config
from opbase.frontends.huggingface.deployment import deploy
from opbase.frontends.huggingface.estimate import estimate
from opbase.frontends.huggingface.memory import needed_memory, resident_memory
from opbase.frontends.huggingface.sampling import sample_weights
from opbase.frontends.model_files import model_file

CHIP = ob.load_chip("ascend910b2")
# Of Llama 3.1 8B.
LAYER = 4096 * (4096 + 2 * 1024 + 4096 + 3 * 14336)
TABLE = 128256 * 4096


def load(name="llama-3.1-8b", **settings):
    return read_config(model_file(name), settings)


def run(model, sampled=True, **options):
    return estimate(model, deploy(model, CHIP, **options), CHIP, sampled=sampled)


def test_latency_is_near_the_limits_of_the_chip():
    result = run(load(), prompt=2048, decode=2)
    cube_us = 2048 * 32 * LAYER / (24 * 16**3 * 1800)
    ddr_us = 2 * (32 * LAYER + TABLE) / 1.6e6
    assert cube_us < result.prefill.time_us < 1.6 * cube_us
    assert ddr_us < result.decode.time_us < 1.6 * ddr_us
    assert sum(result.decode.operators_us.values()) <= result.decode.time_us


def test_a_larger_batch_reaches_more_experts_and_takes_longer():
    model = load("qwen3-30b-a3b", num_hidden_layers=1)
    times = [run(model, batch=n, prompt=1, decode=0).prefill.time_us for n in np.arange(1, 5)]
    assert times == sorted(times)


def test_a_kernel_that_does_not_fit_gives_no_tiling_advice():
    with pytest.raises(ob.OpbaseError, match="llama model cannot run: L1 overflows") as caught:
        run(load(head_dim=4096, num_hidden_layers=1), prompt=16, decode=0)
    assert "smaller tiles" not in str(caught.value)


def test_memory_by_hand():
    model = load()
    memory = resident_memory(model, deploy(model, CHIP, batch=3, prompt=100, decode=20))
    assert memory.weights == 2 * 8_030_261_248
    assert memory.cache == 32 * 2 * 3 * 120 * 8 * 128 * 2


def test_ranks_past_the_kv_heads_hold_copies_and_a_window_bounds_the_cache():
    model = load("mistral-7b-v0.1")
    caches = [resident_memory(model, deploy(model, CHIP, prompt=9000, tp=n)).cache for n in (8, 16)]
    assert caches == [32 * 2 * 4096 * 128 * 2] * 2


def test_int8_fusion_and_more_chips_each_make_decoding_faster():
    model = load(num_hidden_layers=3, vocab_size=1000)
    base, w8a8, split, eager = (
        run(model, prompt=64, decode=1, **options)
        for options in ({}, {"dtype": "w8a8"}, {"tp": 2}, {"fused": False})
    )
    assert w8a8.memory.weights < 0.52 * base.memory.weights
    assert w8a8.decode.time_us < base.decode.time_us < eager.decode.time_us
    assert base.decode.time_us / 2 < split.decode.time_us < base.decode.time_us
    assert split.decode.operators_us["all_reduce"] > 0


def test_sampled_steps_are_within_a_percent_of_all():
    model = load(num_hidden_layers=1, vocab_size=1000, hidden_size=512, intermediate_size=512)
    sampled, every = (run(model, s, batch=96, prompt=40, decode=48) for s in (True, False))
    assert sampled.simulated_steps < every.simulated_steps == 48
    assert sampled.decode.time_us == pytest.approx(every.decode.time_us, rel=0.01)


@pytest.mark.parametrize(
    "cost",
    [
        lambda n: 100.0,
        lambda n: 100 + n,
        lambda n: 100 + min(n, 300),
        lambda n: 100 + 10 * math.ceil(n / 128),
        lambda n: 100 + n * n / 1000,
    ],
)
def test_samples_add_up_to_the_whole(cost):
    weights = sample_weights(cost, 1, 1000)
    assert sum(weights.values()) == 1000
    assert len(weights) < 120
    total = sum(cost(step) * weight for step, weight in weights.items())
    assert total == pytest.approx(sum(map(cost, range(1, 1001))), rel=0.005)


def test_a_model_that_does_not_fit_says_by_how_much_and_what_would():
    model = load("llama-3.1-70b")
    with pytest.raises(ob.OpbaseError, match="--tp 4 would fit") as refusal:
        run(model, prompt=64, decode=0)
    excess = float(re.search(r"([\d.]+) GiB more than its 64", str(refusal.value))[1])
    assert excess == pytest.approx(2 * 70_553_706_496 / 2**30 - 64, abs=0.15)
    assert refusal.value.status is ob.Status.OUT_OF_MEMORY


def test_two_layers_foretell_the_peak_of_all():
    model = load(num_hidden_layers=6)
    result = run(model, batch=2, prompt=300, decode=1)
    foretold = needed_memory(model, result.plan, CHIP)
    assert foretold.activations == pytest.approx(result.memory.activations, rel=0.1)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen2.5-7b", {"tp": 8}, "choose from 1, 2, 4, 28"),
        ("gpt2", {"prompt": 1000, "decode": 25}, "1025 positions"),
        ("gpt2", {"batch": 0}, "batch must be a whole number from 1"),
        ("gpt2", {"dtype": "int4"}, "cannot run in 'int4'"),
    ],
)
def test_bad_deployments_name_the_cause(name, options, message):
    with pytest.raises(ob.OpbaseError, match=message):
        deploy(load(name), CHIP, **options)


def test_the_default_precision_follows_the_file_and_the_chip():
    assert deploy(load(), ob.load_chip("ascend910a")).precision == "float16"
    assert deploy(load(quantization_config={"format": "int-quantized"}), CHIP).precision == "w8a8"
    with pytest.raises(ob.OpbaseError, match="quantised with 'awq'"):
        deploy(load(quantization_config={"quant_method": "awq"}), CHIP)
