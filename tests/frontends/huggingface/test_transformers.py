"""Each family against `transformers`: its logits, its parameters and its defaults."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from opbase.frontends.huggingface.config.families import FAMILIES
from opbase.frontends.huggingface.config.reading import parse_config, read_config
from opbase.frontends.huggingface.parts.attention import Attention
from opbase.frontends.huggingface.parts.latent import LatentAttention

torch = pytest.importorskip("torch", reason="the reference models need PyTorch")
transformers = pytest.importorskip("transformers", reason="it has the reference models")

REAL = sorted((Path(__file__).parents[4] / "shared" / "models").glob("*.json"))
SMALL = {
    "vocab_size": 51,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
QWEN_MOE = MOE | {"num_experts": 4, "shared_expert_intermediate_size": 20}
ROUTED = MOE | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
LATENT = ROUTED | {
    "num_key_value_heads": 4,
    "head_dim": 8,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
}
SPARSE = LATENT | {"index_n_heads": 16, "index_head_dim": 16, "index_topk": 20}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
GEMMA = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 7}
TRAINED = {"original_max_position_embeddings": 64}
YARN = TRAINED | {"type": "yarn", "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 0.7}
LLAMA3 = TRAINED | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0}
CASES = {
    "llama": {"rope_scaling": LLAMA3 | {"high_freq_factor": 4.0}, "attention_bias": True},
    "llama4_text": {
        "num_local_experts": 4,
        "intermediate_size_mlp": 40,
        "attention_chunk_size": 12,
        "no_rope_layer_interval": 2,
        "interleave_moe_layer_step": 2,
        "floor_scale": 5,
    },
    "mistral": {"sliding_window": 5},
    "mixtral": {"num_local_experts": 4},
    "gpt2": {"head_dim": 8, "n_inner": 24},
    "gpt_oss": {"num_local_experts": 8, "sliding_window": 6, "swiglu_limit": 1.0},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen2_moe": QWEN_MOE,
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": QWEN_MOE | {"mlp_only_layers": [0]},
    "qwen3_vl_text": {},
    "qwen3_vl_moe_text": QWEN_MOE,
    "qwen3_next": QWEN_MOE | LINEAR,
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": QWEN_MOE | LINEAR,
    "deepseek_v2": LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": LATENT | {"rope_scaling": YARN},
    "deepseek_v32": SPARSE,
    "glm4_moe": ROUTED | {"use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": LATENT,
    "glm_moe_dsa": SPARSE | {"indexer_types": ["full", "shared"]},
    "minimax_m2": {"num_local_experts": 8, "num_experts_per_tok": 2, "rotary_dim": 8},
    "gemma3_text": GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_text": GEMMA
    | {
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "final_logit_softcapping": 3.0,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 12,
    },
}
# Our name for each weight, and those that a layer of `transformers` may have for it.
NAMES = {
    "attention_norm": "input_layernorm ln_1",
    "attention_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm post_attention_layernorm ln_2",
    "mlp_out_norm": "post_feedforward_layernorm",
    "dense_out_norm": "post_feedforward_layernorm_1",
    "experts_out_norm": "post_feedforward_layernorm_2",
    "experts_norm": "pre_feedforward_layernorm_2",
    "layer_scale": "layer_scalar",
    "output": "o_proj out_proj attn.c_proj",
    "output_norm": "linear_attn.norm",
    "q_norm": "q_norm q_a_layernorm",
    "kv_norm": "kv_a_layernorm",
    "q_up": "q_b_proj q_proj",
    "kv_up": "kv_b_proj",
    "index_q": "wq_b",
    "index_k": "wk",
    "index_norm": "indexer.k_norm",
    "index_weights": "weights_proj",
    "a_log": "A_log",
    "a_bias": "dt_bias",
    "conv": "conv1d",
    "router": "mlp.gate router.proj router",
    "router_norm": "router.scale",
    "choice_bias": "e_score_correction_bias",
    "expert_scales": "per_expert_scale",
    "shared_gate": "shared_expert_gate",
    "experts_up": "experts.gate_up_proj",
    "experts_down": "experts.down_proj",
    "qkv": "c_attn q_proj+k_proj+v_proj q_proj+k_proj",
    "down": "q_a_proj+kv_a_proj_with_mqa kv_a_proj_with_mqa",
    "qkvz": "in_proj_qkvz in_proj_qkv+in_proj_z",
    "ba": "in_proj_ba in_proj_b+in_proj_a",
    "mlp_up": "c_fc gate_proj+up_proj",
    "mlp_down": "mlp.c_proj down_proj",
    "embedding": "embed_tokens wte",
    "positions": "wpe",
    "final_norm": "norm ln_f",
}


def reference_model(kind, **keys):
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(keys)))
    is_inner = kind.startswith("qwen3_vl")  # which has no head of its own
    maker = transformers.AutoModel if is_inner else transformers.AutoModelForCausalLM
    model = maker.from_config(config, attn_implementation="eager", experts_implementation="eager")
    if is_inner:
        model.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
    return model.eval()


def found(state, name):
    """The weight of ours that `name` is, from a layer's tensors."""
    is_bias = name.endswith("_bias") and name not in NAMES
    base = name.removesuffix("_bias") if is_bias else name
    of_experts = base.startswith("experts_") and "norm" not in base
    state = {key: x for key, x in state.items() if (".experts." in key) == of_experts}
    for option in NAMES.get(base, base).split():
        ends = (".bias", "_bias") if is_bias else (".weight", "")
        parts = [
            next(
                (x for end in ends for key, x in state.items() if key.endswith(f".{p}{end}")), None
            )
            for p in option.split("+")
        ]
        if all(part is not None for part in parts):
            return np.concatenate(parts)
    raise KeyError(name)


def deinterleaved(x, size, start, count):
    """In each `size` rows, `count` from `start` are pairs to turn. Our rope pairs their halves."""
    order = np.arange(size)
    order[start : start + count] = start + np.arange(count).reshape(-1, 2).T.ravel()
    return x.reshape(-1, size, *x.shape[1:])[:, order].reshape(x.shape)


def ungrouped(x, groups, sizes):
    """Rows of parts that lie together in each group, as one part after another."""
    parts = np.split(x.reshape(groups, -1, x.shape[1]), np.cumsum(sizes)[:-1], axis=1)
    return [part.reshape(-1, x.shape[1]) for part in parts]


def converted(x, name, family, mixer):
    """From the layout and conventions of `transformers` to ours."""
    is_centred = family in ("gemma3", "qwen3_next", "qwen3_5", "qwen3_5_moe")
    if name.endswith("norm"):
        x = x + (is_centred and name != "output_norm")
        x = x / np.sqrt(len(x)) if name == "router_norm" else x
    if family == "gpt2" and x.ndim == 2 and mixer:
        x = x.T
    if name == "conv":
        x = x[:, 0].T
    if x.ndim == 3 and family not in ("gpt_oss", "llama4"):
        x = x.mT
    if family == "gpt_oss" and name.startswith("experts_up"):
        x = np.concatenate([x[..., ::2], x[..., 1::2]], -1)
    if name == "qkv" and isinstance(mixer, Attention):
        if mixer.gated:
            rows = 2 * mixer.heads * mixer.head_dim
            q, gate = ungrouped(x[:rows], mixer.heads, [mixer.head_dim] * 2)
            x = np.concatenate([q, x[rows:], gate])
        if family == "llama4":
            rows, size = (mixer.heads + mixer.kv_heads) * mixer.head_dim, mixer.head_dim
            x = np.concatenate([deinterleaved(x[:rows], size, 0, size), x[rows:]])
    if family == "qwen3_next" and name in ("qkvz", "ba"):
        each = mixer.heads // mixer.key_heads
        sizes = [each] * 2 if name == "ba" else [mixer.key_dim] * 2 + [each * mixer.value_dim] * 2
        x = np.concatenate(ungrouped(x, mixer.key_heads, sizes))
    if isinstance(mixer, LatentAttention):
        turned = mixer.rope.size
        if name in ("q_up", "down"):
            size = len(x) if name == "down" else mixer.plain_dim + turned
            x = deinterleaved(x, size, size - turned, turned)
        if family == "glm_moe_dsa" and name.startswith(("index_q", "index_k", "index_norm")):
            x = deinterleaved(x, mixer.indexer.head_dim, 0, turned)
    return x


@cache
def small_model(kind):
    """Our model and its weights, token ids, and the logits that `transformers` gives them."""
    keys = SMALL | CASES[kind]
    torch.manual_seed(0)
    reference, model = reference_model(kind, **keys), parse_config({"model_type": kind, **keys})
    ids = torch.randint(1, model.vocabulary, (2, 37))
    with torch.no_grad():
        for name, tensor in reference.state_dict().items():
            is_gain = "norm" in name or "scal" in name or ("ln_" in name and "weight" in name)
            tensor.normal_(0.8 if is_gain else 0, 0.2)
        output = reference(ids)
        logits = output.logits if "logits" in output else reference.lm_head(output[0])
    state = {f".{key}": x.numpy() for key, x in reference.state_dict().items()}
    weights = {}
    for key, _ in model.all_weights():
        layer, _, name = key.rpartition(".")
        is_inside = lambda key, n=layer or "0123456789": any(f".{i}." in key for i in n)  # noqa: E731
        own = {key: x for key, x in state.items() if is_inside(key) == bool(layer)}
        mixer = model.blocks[int(layer)].mixer if layer else None
        weights[key] = converted(found(own, name), name, model.family, mixer)
    assert model.parameters == sum(each.numel() for each in reference.parameters())
    return model, weights, ids.numpy(), logits.numpy()


def test_every_family_has_a_case():
    assert {kind.removesuffix("_text") for kind in CASES} == set(FAMILIES)


@pytest.mark.parametrize("kind", CASES)
def test_logits_on_one_rank_over_chunked_prefill_and_decode(kind, worst_error):
    assert worst_error(*small_model(kind), [18, 17, 1, 1]) < 1e-4


@pytest.mark.parametrize("kind", CASES)
def test_logits_when_split(kind, worst_error):
    case = small_model(kind)
    split = {"tp": 2, "ep": 4} if case[0].expert_count else {"tp": 2, "pp": 2}
    assert worst_error(*case, [36, 1], **split) < 1e-4


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt_oss", {"tp": 4, "ep": 2, "fused": False}),
        ("deepseek_v3", {"tp": 2, "pp": 2, "fused": False}),
        ("minimax_m2", {"tp": 4}),
        ("qwen3_5_moe_text", {"ep": 2, "pp": 2}),
    ],
)
def test_logits_in_other_layouts(kind, options, worst_error):
    assert worst_error(*small_model(kind), [34, 2, 1], **options) < 1e-4


def test_logits_with_an_int8_latent_cache(worst_error):
    model, weights, *others = small_model("deepseek_v3")
    weights = weights | {f"{layer}.latent_scale": 5 / 127 for layer in (0, 1)}
    assert 1e-4 < worst_error(model, weights, *others, [18, 17, 1], kv_dtype="int8") < 0.05


@pytest.mark.parametrize("kind", CASES)
def test_missing_keys_take_the_defaults_of_transformers(kind):
    # transformers has no default for the first, and we refuse its default for the second.
    needed = {
        "deepseek_v2": {"num_experts_per_tok": 6},
        "gemma4_text": {"hidden_size_per_layer_input": 0},
    }
    keys = needed.get(kind, {}) | ({"head_dim": 128} if kind == "glm4_moe" else {})
    spelled_out = transformers.AutoConfig.for_model(kind, **keys).to_dict()
    spelled_out |= {"tie_word_embeddings": False} if kind.startswith("qwen3_vl") else {}
    bare, whole = (parse_config(each) for each in ({"model_type": kind, **keys}, spelled_out))
    for field in ("blocks", "vocabulary", "hidden", "positions", "eps", "tied"):
        assert getattr(bare, field) == getattr(whole, field)


@pytest.mark.parametrize("path", [p for p in REAL if "MiMo" not in p.name], ids=lambda p: p.stem)
def test_real_configs_have_the_parameters_of_transformers(path):
    data = json.loads(path.read_text())
    keys = {key: x for key, x in data.get("text_config", data).items() if "quantiz" not in key}
    with torch.device("meta"):
        reference = reference_model(keys.pop("model_type"), **keys)
    assert read_config(path).parameters == sum(each.numel() for each in reference.parameters())
