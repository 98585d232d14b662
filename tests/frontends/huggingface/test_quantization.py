"""Each quantiser's way to say how a checkpoint is stored."""

import json

import pytest

import opbase as ob
from opbase.frontends.huggingface.config.reading import read_config
from opbase.frontends.huggingface.deployment import deploy
from opbase.frontends.serving.batch import Batch
from opbase.frontends.serving.estimate import estimate
from opbase.frontends.serving.memory import resident_memory

CHIP = ob.load_chip("ascend910b2")
# Its first layer is dense, and its second has experts.
MODEL = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 2,
    "mlp_only_layers": [0],
    "num_experts": 2,
    "num_experts_per_tok": 1,
}
ATTENTION, DENSE = ("qkv", "output"), ("mlp_up", "mlp_down")
EXPERTS = ("experts_up", "experts_down")
INT8, INT4 = {"num_bits": 8, "type": "int"}, {"num_bits": 4, "type": "int", "group_size": 128}


@pytest.fixture
def read(tmp_path):
    def read(quantization=None, beside=None, **keys):
        config = MODEL | {"quantization_config": quantization} | keys
        for name, content in {"config.json": config, **(beside or {})}.items():
            (tmp_path / name).write_text(json.dumps(content))
        return read_config(tmp_path / "config.json")

    return read


def schemes(model):
    return [{name: str(scheme) for name, scheme in block.schemes} for block in model.blocks]


def everywhere(label):
    return [dict.fromkeys(ATTENTION + own, label) for own in (DENSE, EXPERTS)]


def description(attention, up, down, experts):
    listed = {
        "version": "1.0.0",
        "lm_head.weight": "FLOAT",
        "model.layers.1.mlp.gate.weight": "FLOAT",
    }
    for layer, x in [(layer, x) for layer in (0, 1) for x in "qkvo"]:
        listed[f"model.layers.{layer}.self_attn.{x}_proj.weight"] = attention
    for x in ("gate", "up", "down"):
        listed[f"model.layers.0.mlp.{x}_proj.weight"] = down if x == "down" else up
        listed |= {f"model.layers.1.mlp.experts.{n}.{x}_proj.weight": experts for n in (0, 1)}
    return listed


def compressed(*ignore, **groups):
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ignore}


MIXED = description("W8A8", "W8A8_DYNAMIC", "FLOAT", "W4A8_DYNAMIC")


@pytest.mark.parametrize(
    "given",
    [
        {"quantization": MIXED},
        {"quantization": MIXED | {"quant_method": "ascend"}, "quantize": "w8a8"},
        {"beside": {"quant_model_description.json": MIXED}},
        {"beside": {"quant_model_description_w8a8.json": MIXED}, "quantize": "w8a8"},
    ],
)
def test_modelslim_is_read_layer_by_layer_wherever_it_lies(read, given):
    attention = dict.fromkeys(ATTENTION, "w8a8")
    wanted = [attention | {"mlp_up": "w8a8"}, attention | dict.fromkeys(EXPERTS, "w4a8")]
    assert schemes(read(**given)) == wanted


@pytest.mark.parametrize(
    ("given", "label"),
    [
        ({"quantize": "w8a16"}, "w8a16"),
        ({"quantization": {"format": "int-quantized"}}, "w8a8"),
        ({"quantization": compressed(a={"weights": INT4, "input_activations": INT8})}, "w4a8"),
        ({"quantization": compressed(a={"weights": INT4, "targets": ["Linear"]})}, "w4a16"),
        ({"quantization": {"quant_method": "awq", "bits": 4, "group_size": 128}}, "w4a16"),
        ({"beside": {"quantize_config.json": {"bits": 8, "group_size": -1}}}, "w8a16"),
        ({"quantization": {"quant_method": "fp8", "ignored_layers": ["mlp.gate"]}}, "fp8"),
        ({"beside": {"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}}}}, "nvfp4"),
    ],
)
def test_bit_widths(read, given, label):
    model = read(**given)
    assert (schemes(model), model.outer_schemes) == (everywhere(label), ())


@pytest.mark.parametrize(
    "quantization",
    [
        compressed("re:.*self_attn.*", r"re:model\.layers\.0\.", a={"weights": INT4}),
        compressed(a={"weights": INT4, "targets": [r"re:.*experts\.\d+\..*"]}),
        {"quant_method": "awq", "modules_to_not_convert": ["self_attn", "model.layers.0."]},
        {"quant_method": "gptq", "dynamic": {"-:.*attn.*": {}, r"-:.*layers\.0.*": {}}},
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
        {"quant_algo": "FP8", "ignore": ["model.layers.0*", "model.layers.1.self_attn*"]},
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {
                "model.language_model.layers.1.mlp.experts": {"quant_algo": "FP8"}
            },
        },
    ],
)
def test_ways_to_leave_all_but_the_experts_alone(read, quantization):
    assert [tuple(layer) for layer in schemes(read(quantization))] == [(), EXPERTS]


@pytest.mark.parametrize(
    "given",
    [
        {"quantization": MIXED | {"kv_cache_type": "C8"}},
        {"quantization": {"fa_quant_type": "FAQuant"}, "quantize": "w8a8"},
        {"quantization": compressed(a={"weights": INT8}) | {"kv_cache_scheme": {"num_bits": 8}}},
        {"beside": {"hf_quant_config.json": {"quantization": {"kv_cache_quant_algo": "FP8"}}}},
    ],
)
def test_an_eight_bit_cache_takes_half_the_memory(read, given):
    cache = resident_memory(deploy(read(**given), CHIP), sequences=3, length=256).cache
    assert cache == 2 * 2 * 3 * 256 * 4 * 64  # layers, K and V, sequences, tokens, heads, size


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"quantization": {"quant_method": "hqq"}}, "'hqq'"),
        ({"quantization": {"quant_method": "bitsandbytes", "load_in_4bit": True}}, "bitsandbytes"),
        ({"quantization": {"bits": 4}}, "does not name"),
        ({"quantization": {"quant_method": "gptq", "bits": 3}}, "3 bits"),
        ({"quantization": {"quant_method": "ascend"}}, "no quant_model_description.json"),
        ({"quantization": {"quant_algo": "W2A2"}}, "ModelOpt's 'W2A2'"),
        ({"quantization": MIXED | {"kv_cache_type": "C4"}}, "KV cache of 'C4'"),
        (
            {"quantization": MIXED | {"model.layers.1.mlp.experts.1.up_proj.weight": "FLOAT"}},
            "several",
        ),
        ({"quantization": {"layers.0.qkv.weight": "W8A8"}}, "no type for model.layers.0"),
        ({"quantize": "w8a8sc"}, "'w8a8sc'"),
    ],
)
def test_an_unknown_scheme_is_refused_unless_a_dtype_replaces_it(read, given, cause):
    model = read(**given)
    with pytest.raises(ob.OpbaseError, match=f"quantised with .*{cause}"):
        deploy(model, CHIP)
    assert deploy(model, CHIP, dtype="bf16").precision == "bfloat16"


@pytest.mark.parametrize(
    ("quantization", "runs_as", "bits"),
    [
        ({"quant_method": "fp8"}, "w8a8", 8),
        ({"quant_algo": "NVFP4"}, "w4a8", 4.5),
    ],
)
def test_a_type_that_the_chip_lacks_runs_in_the_nearest_and_says_so(
    read, quantization, runs_as, bits
):
    plan = deploy(read(quantization, vocab_size=1), CHIP)
    assert plan.precision == runs_as
    assert f"run as {runs_as}, the nearest type" in plan.notes[1]
    size = resident_memory(plan, 0, 0).weights
    assert size == pytest.approx(plan.model.parameters * bits / 8, rel=0.01)


@pytest.mark.parametrize(
    ("quantization", "runs_as", "bits"),
    [({"quant_method": "fp8"}, "mxfp8", 8.25), ({"quant_algo": "NVFP4"}, "mxfp4", 4.25)],
)
def test_floats_stay_floats_on_a_cube_that_has_them(read, quantization, runs_as, bits):
    plan = deploy(read(quantization, vocab_size=1), ob.load_chip("ascend950pr"))
    result = estimate(plan, Batch(1, 16, 0))
    assert plan.precision == runs_as
    assert {"mx_matmul", "mx_grouped_matmul"} < {*result.prefill.operators_us}
    assert result.memory.weights == pytest.approx(plan.model.parameters * bits / 8, rel=0.005)


def test_an_eight_bit_cache_is_timed_in_eight_bits(read):
    plan = deploy(read(vocab_size=1), CHIP, kv_dtype="int8")
    operators = {*estimate(plan, Batch(1, 16, 1)).decode.operators_us}
    assert {"quantize", "quant_paged_attention"} < operators and "paged_attention" not in operators
