"""Each family: how it builds a layer, and what `transformers` takes for a key that is left out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from opbase.core.errors import OpbaseError
from opbase.frontends.huggingface.architecture import Block, FeedForward
from opbase.frontends.huggingface.config import layers
from opbase.frontends.huggingface.config.keys import Keys
from opbase.frontends.huggingface.config.layers import FULL, SLIDING, attention, experts, mlp
from opbase.frontends.huggingface.parts.attention import Attention
from opbase.frontends.huggingface.parts.experts import ExpertsBesideMlp
from opbase.frontends.huggingface.parts.latent import Indexer
from opbase.frontends.huggingface.parts.mlp import Activation, Mlp
from opbase.frontends.huggingface.parts.rotary import Rope

SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "max_position_embeddings",
)  # fmt: skip


@dataclass(frozen=True)
class Family:
    classes: tuple[str, ...]  # without the ending, such as ForCausalLM
    block: Callable[[Keys, int], Block]
    sizes: tuple[int | None, ...]  # the defaults of SIZES
    defaults: Mapping[str, Any] = field(default_factory=dict)
    types: tuple[str, ...] = ()  # other values of `model_type`
    renames: tuple[tuple[str, str], ...] = ()  # from our names for modules to its checkpoints'
    gpt2_style: bool = False
    scales_embedding: bool = False


def _llama(keys: Keys, layer: int) -> Block:
    return Block(attention(keys), mlp(keys, bias=keys.flag("mlp_bias")))


def _mistral(keys: Keys, layer: int) -> Block:
    return Block(attention(keys, False, window=layers.window(keys, layer, True)), mlp(keys))


def _mixtral(keys: Keys, layer: int) -> Block:
    return replace(_mistral(keys, layer), feed_forward=experts(keys, "intermediate_size"))


def _gpt2(keys: Keys, layer: int) -> Block:
    width = keys.optional_size("n_inner") or 4 * keys.size("n_embd")
    gelu = Activation("gelu", (("approximate", "tanh"),))
    return Block(
        attention(keys, True, kv_heads=keys.count("n_head"), rope=None), Mlp(width, gelu, True)
    )


def _qwen_window(keys: Keys, layer: int, slides: bool | None = None) -> int | None:
    slides = layer >= keys.count("max_window_layers", 28, 0) if slides is None else slides
    is_used = keys.flag("use_sliding_window")
    return layers.window(keys, layer, slides) if is_used else None


def _qwen_experts(keys: Keys, layer: int, has_shared: bool = False) -> FeedForward:
    is_sparse = (layer + 1) % keys.count("decoder_sparse_step", 1) == 0
    if layer in keys.value("mlp_only_layers", list) or not (
        is_sparse and keys.count("num_experts", least=0)
    ):
        return mlp(keys)
    shared = None
    if has_shared:
        shared = mlp(keys, "shared_expert_intermediate_size", module="mlp.shared_expert")
    routing = {"normalize": keys.flag("norm_topk_prob")}
    return experts(keys, routing=routing, shared=shared, shared_gate=has_shared)


def _qwen2(keys: Keys, layer: int) -> Block:
    return Block(attention(keys, False, qkv_bias=True, window=_qwen_window(keys, layer)), mlp(keys))


def _qwen2_moe(keys: Keys, layer: int) -> Block:
    slides = layer % 2 == 0 and layer < keys.count("max_window_layers", 28, 0)
    window = _qwen_window(keys, layer, slides)
    mixer = attention(keys, False, qkv_bias=keys.flag("qkv_bias", True), window=window)
    return Block(mixer, _qwen_experts(keys, layer, has_shared=True))


def _qwen3(keys: Keys, layer: int) -> Block:
    return Block(attention(keys, qk_norm="head", window=_qwen_window(keys, layer)), mlp(keys))


def _qwen3_moe(keys: Keys, layer: int) -> Block:
    mixer = attention(keys, qk_norm="head", window=_qwen_window(keys, layer, True))
    return Block(mixer, _qwen_experts(keys, layer))


def _qwen3_5(keys: Keys, layer: int) -> Block:
    is_linear = (layer + 1) % keys.count("full_attention_interval", 4) > 0
    kind = layers.layer_type(keys, layer, "linear_attention", is_linear)
    if kind == FULL or layer == keys.count("num_hidden_layers"):  # which is the draft's
        return Block(attention(keys, qk_norm="head", gated=True), mlp(keys))
    return Block(layers.gated_delta(keys), mlp(keys))


def _qwen3_5_moe(keys: Keys, layer: int) -> Block:
    return replace(_qwen3_5(keys, layer), feed_forward=_qwen_experts(keys, layer, has_shared=True))


def _deepseek_experts(keys: Keys, layer: int) -> FeedForward:
    is_sparse = layer >= keys.count("first_k_dense_replace", least=0)
    is_sparse &= layer % keys.count("moe_layer_freq", 1) == 0
    if layer < keys.count("num_hidden_layers"):
        listed = keys.of_layer("mlp_layer_types", layer, ("dense", "sparse"))
        is_sparse = listed == "sparse" if listed else is_sparse
    method = keys.choice("topk_method", ("noaux_tc", "group_limited_greedy", "greedy"), "noaux_tc")
    groups, is_balanced = (
        keys.count("n_group", 1) if method != "greedy" else 1,
        method == "noaux_tc",
    )
    routing = {
        "normalize": keys.flag("norm_topk_prob", True),
        "scoring": "sigmoid" if is_balanced else "softmax",
        "scale": keys.number("routed_scaling_factor"),
    }
    if groups > 1:
        score = "top2" if is_balanced else "max"
        routing |= {"groups": groups, "top_groups": keys.count("topk_group"), "group_score": score}
    width = keys.size("moe_intermediate_size") * keys.count("n_shared_experts", 1, 0)
    shared = Mlp(width, layers.activation(keys), module="mlp.shared_experts") if width else None
    sparse = experts(keys, routing=routing, choice_bias=is_balanced, shared=shared)
    return sparse if is_sparse else mlp(keys)


def _deepseek(keys: Keys, layer: int) -> Block:
    return Block(layers.latent_attention(keys), _deepseek_experts(keys, layer))


def _deepseek_sparse(keys: Keys, layer: int) -> Block:
    since = max(layer + 1 - keys.count("index_skip_topk_offset", 2, 0), 0)
    pattern = keys.value("index_topk_pattern", str)
    has_own = (
        pattern[layer % len(pattern)] == "F"
        if pattern
        else since % keys.count("index_topk_freq", 1) == 0
    )
    if listed := keys.of_layer("indexer_types", layer, ("full", "shared")):
        has_own = listed == "full"
    indexer = Indexer(keys.count("index_n_heads"), keys.count("index_head_dim"))
    mixer = layers.latent_attention(
        keys, top_keys=keys.size("index_topk"), indexer=indexer if has_own else None
    )
    if mixer.q_rank is None or indexer.head_dim < mixer.rope.size:
        raise OpbaseError("the indexer needs a q_lora_rank, and heads of at least qk_rope_head_dim")
    return Block(mixer, _deepseek_experts(keys, layer))


def _glm4_moe(keys: Keys, layer: int) -> Block:
    qk_norm = "head" if keys.flag("use_qk_norm") else None
    return Block(
        attention(keys, output_bias=False, qk_norm=qk_norm), _deepseek_experts(keys, layer)
    )


def _minimax_m2(keys: Keys, layer: int) -> Block:
    sparse = experts(keys, "intermediate_size", {"scoring": "sigmoid"}, choice_bias=True)
    return Block(attention(keys, False, qk_norm="layer"), sparse)


def _gpt_oss(keys: Keys, layer: int) -> Block:
    attrs = ("alpha", keys.number("swiglu_alpha", 1.702)), ("limit", keys.number("swiglu_limit", 7))
    clipped = Activation("clipped_swiglu", attrs)
    mixer = attention(keys, sinks=True, window=layers.window(keys, layer, layer % 2 == 0))
    return Block(mixer, experts(keys, "intermediate_size", activation=clipped, bias=True))


def _llama4(keys: Keys, layer: int) -> Block:
    turns = keys.of_layer("no_rope_layers", layer, (0, 1))
    if turns is None:
        turns = (layer + 1) % keys.count("no_rope_layer_interval", 4) > 0
    is_chunked = layers.layer_type(keys, layer, "chunked_attention", bool(turns)) != FULL
    mixer = attention(
        keys, chunk=keys.optional_size("attention_chunk_size") if is_chunked else None
    )
    if turns:
        mixer = replace(mixer, qk_norm="plain" if keys.flag("use_qk_norm", True) else None)
    else:
        rule = keys.size("floor_scale", 8192), keys.number("attn_scale", 0.1)
        is_tuned = keys.flag("attn_temperature_tuning", True)
        mixer = replace(mixer, rope=None, temperature=rule if is_tuned else None)
    is_sparse = (layer + 1) % keys.count("interleave_moe_layer_step", 1) == 0
    if listed := keys.value("moe_layers", list):
        is_sparse = layer in listed
    if not is_sparse:
        return Block(mixer, mlp(keys, "intermediate_size_mlp"))
    if keys.count("num_experts_per_tok") > 1:
        raise OpbaseError("Llama 4 routes a token to one expert; num_experts_per_tok should be 1")
    routing, shared = (
        {"scoring": "sigmoid", "normalize": False},
        mlp(keys, module="mlp.shared_expert"),
    )
    return Block(
        mixer, experts(keys, "intermediate_size", routing, weighs_input=True, shared=shared)
    )


def _gemma_attention(keys: Keys, kind: str, depth: int, **features: Any) -> Attention:
    given = layers.rope_parameters(keys, kind)
    turn = layers.rope(keys, depth, given)
    if kind == SLIDING and not isinstance(keys.value("rope_parameters", dict).get(SLIDING), dict):
        turn = Rope(depth, keys.number("rope_local_base_freq", 1e4))
    window = keys.optional_size("sliding_window") if kind == SLIDING else None
    return attention(keys, head_dim=depth, rope=turn, window=window, qk_norm="head", **features)


def _gemma3(keys: Keys, layer: int) -> Block:
    if keys.flag("use_bidirectional_attention"):
        raise OpbaseError("with use_bidirectional_attention it is an encoder, and does not decode")
    kind = layers.layer_type(
        keys, layer, SLIDING, (layer + 1) % keys.count("sliding_window_pattern", 6) > 0
    )
    scale = keys.number("query_pre_attn_scalar", 256) ** -0.5
    return Block(_gemma_attention(keys, kind, layers.head_dim(keys), scale=scale), mlp(keys), True)


def _gemma4(keys: Keys, layer: int) -> Block:
    for key, default in (("hidden_size_per_layer_input", 256), ("num_kv_shared_layers", 0)):
        if keys.size(key, default, least=0):
            raise OpbaseError(
                f"{key} is not 0, as in Gemma 4's small models, which are not supported; "
                "run its PyTorch code with `opbase exec`"
            )
    kind = layers.layer_type(keys, layer, SLIDING, (layer + 1) % 6 > 0)
    depth, features = layers.head_dim(keys), dict[str, Any](scale=1.0, value_norm=True)
    if kind == FULL or layer == keys.count("num_hidden_layers") - 1:
        by_layer = keys.value("per_layer_config", dict)
        found = (
            v for k, v in by_layer.items() if k.isdecimal() and int(k) == layer and type(v) is dict
        )
        own = Keys(next(found, {}), {}, {})
        kind, depth = FULL, own.count("head_dim", keys.count("global_head_dim", 512))
        features["keys_as_values"] = is_shared = keys.flag("attention_k_eq_v")
        kv_heads = is_shared and keys.optional_size("num_global_key_value_heads")
        features["kv_heads"] = own.count(
            "num_key_value_heads", kv_heads or keys.count("num_key_value_heads")
        )
    dense = mlp(keys)
    both = ExpertsBesideMlp(dense, experts(keys)) if keys.flag("enable_moe_block") else dense
    return Block(_gemma_attention(keys, kind, depth, **features), both, True, scaled=True)


def _moe(count: int, top_k: int, width: int | None = None, **others: Any) -> dict[str, Any]:
    keys = {"num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": width}
    return keys | others


_QWEN = {"sliding_window": 4096}
_QWEN3_5 = {
    "head_dim": 256, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
    "linear_num_value_heads": 32, "shared_expert_intermediate_size": 512, "norm_topk_prob": True,
}  # fmt: skip
_LATENT = {
    "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}  # fmt: skip
_DEEPSEEK = _LATENT | _moe(
    256, 8, 2048, first_k_dense_replace=3, n_group=8, topk_group=4, routed_scaling_factor=2.5
)
_GLM = {"rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1}
_GLM_LATENT = _DEEPSEEK | _GLM | {"qk_nope_head_dim": 192, "v_head_dim": 256}
_INDEXER = {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}
_GEMMA = {"head_dim": 256, "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True}
_W123 = (
    ("mlp.", "block_sparse_moe."), ("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3"),
)  # fmt: skip
_GPT2_NAMES = (
    ("model.layers", "transformer.h"), ("self_attn.o_proj", "attn.c_proj"), ("up_proj", "c_fc"),
    ("down_proj", "c_proj"), *((f"self_attn.{x}_proj", "attn.c_attn") for x in "qkv"),
)  # fmt: skip

FAMILIES = {
    "llama": Family(("Llama",), _llama, (32000, 4096, 11008, 32, 32, None, 2048)),
    "llama4": Family(
        ("Llama4", "Llama4Text"),
        _llama4,
        (202048, 5120, 8192, 48, 40, 8, 131072),
        _moe(16, 1, head_dim=128, intermediate_size_mlp=16384, attention_chunk_size=8192)
        | {"rms_norm_eps": 1e-5, "rope_theta": 5e5},
        renames=(("mlp.", "feed_forward."),),
    ),
    "mistral": Family(
        ("Mistral",), _mistral, (32000, 4096, 14336, 32, 32, 8, 131072), {"sliding_window": 4096}
    ),
    "mixtral": Family(
        ("Mixtral",),
        _mixtral,
        (32000, 4096, 14336, 32, 32, 8, 131072),
        _moe(8, 2, rms_norm_eps=1e-5, rope_theta=1e6),
        renames=_W123,
    ),
    "gpt2": Family(
        ("GPT2",),
        _gpt2,
        (50257, 768, None, 12, 12, None, 1024),
        {"tie_word_embeddings": True, "rms_norm_eps": 1e-5},
        renames=_GPT2_NAMES,
        gpt2_style=True,
    ),
    "gpt_oss": Family(
        ("GptOss",),
        _gpt_oss,
        (201088, 2880, 2880, 36, 64, 8, 131072),
        _moe(128, 4, head_dim=64, sliding_window=128, attention_bias=True, rms_norm_eps=1e-5)
        | {
            "rope_theta": 1.5e5,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 32,
                "beta_fast": 32,
                "beta_slow": 1,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            },
        },
    ),
    "qwen2": Family(
        ("Qwen2", "MiMo", "Qwen2VL", "Qwen2_5_VL"),
        _qwen2,
        (151936, 4096, 22016, 32, 32, 32, 32768),
        _QWEN,
        ("mimo", "qwen2_vl", "qwen2_5_vl"),
    ),
    "qwen2_moe": Family(
        ("Qwen2Moe",),
        _qwen2_moe,
        (151936, 2048, 5632, 24, 16, 16, 32768),
        _QWEN | _moe(60, 4, 1408, shared_expert_intermediate_size=5632),
    ),
    "qwen3": Family(
        ("Qwen3",), _qwen3, (151936, 4096, 22016, 32, 32, 32, 32768), _QWEN | {"head_dim": 128}
    ),
    "qwen3_moe": Family(
        ("Qwen3Moe",), _qwen3_moe, (151936, 2048, 6144, 24, 32, 4, 32768), _QWEN | _moe(128, 8, 768)
    ),
    "qwen3_vl": Family(
        ("Qwen3VL",),
        _qwen3,
        (151936, 4096, 22016, 32, 32, 32, 128000),
        {"head_dim": 128, "rope_theta": 5e5},
    ),
    "qwen3_vl_moe": Family(
        ("Qwen3VLMoe",),
        _qwen3_moe,
        (151936, 2048, 5632, 24, 16, 16, 128000),
        _moe(60, 4, 1408, rope_theta=5e5, norm_topk_prob=True),
    ),
    "qwen3_next": Family(
        ("Qwen3Next",),
        _qwen3_5_moe,
        (151936, 2048, 5632, 48, 16, 2, 32768),
        _QWEN3_5 | _moe(512, 10, 512),
        renames=(("in_proj_qkv", "in_proj_qkvz"), ("in_proj_z", "in_proj_qkvz")),
    ),
    "qwen3_5": Family(("Qwen3_5",), _qwen3_5, (248320, 4096, 12288, 32, 16, 4, 32768), _QWEN3_5),
    "qwen3_5_moe": Family(
        ("Qwen3_5Moe",),
        _qwen3_5_moe,
        (248320, 2048, 512, 40, 16, 2, 32768),
        _QWEN3_5 | _moe(256, 8, 512),
    ),
    "deepseek_v2": Family(
        ("DeepseekV2",),
        _deepseek,
        (102400, 4096, 11008, 32, 32, None, 2048),
        _LATENT
        | _moe(64, 6, 1407, first_k_dense_replace=0, n_shared_experts=2, norm_topk_prob=False)
        | {"topk_method": "greedy", "routed_scaling_factor": 1},
    ),
    "deepseek_v3": Family(
        ("DeepseekV3", "KimiK25"),
        _deepseek,
        (129280, 7168, 18432, 61, 128, None, 4096),
        _DEEPSEEK,
        ("kimi_k2", "kimi_k25"),
    ),
    "deepseek_v32": Family(
        ("DeepseekV32",),
        _deepseek_sparse,
        (129280, 7168, 18432, 61, 128, None, 163840),
        _DEEPSEEK | _INDEXER,
    ),
    "glm4_moe": Family(
        ("Glm4Moe",),
        _glm4_moe,
        (151552, 4096, 10944, 46, 96, 8, 131072),
        _GLM
        | _moe(128, 8, 1408, first_k_dense_replace=1, routed_scaling_factor=1)
        | {"partial_rotary_factor": 0.5},
    ),
    "glm4_moe_lite": Family(
        ("Glm4MoeLite",),
        _deepseek,
        (154880, 2048, 10240, 47, 20, None, 202752),
        _GLM_LATENT
        | _moe(64, 4, 1536, q_lora_rank=768, first_k_dense_replace=1, routed_scaling_factor=1.8),
    ),
    "glm_moe_dsa": Family(
        ("GlmMoeDsa",),
        _deepseek_sparse,
        (154880, 6144, 12288, 78, 64, None, 202752),
        _GLM_LATENT | _INDEXER | {"q_lora_rank": 2048, "index_n_heads": 32},
    ),
    "minimax_m2": Family(
        ("MiniMaxM2",),
        _minimax_m2,
        (200064, 3072, 1536, 62, 48, 8, 196608),
        _moe(256, 8, head_dim=128, rope_theta=5e6),
        renames=_W123,
    ),
    "gemma3": Family(
        ("Gemma3", "Gemma3Text"),
        _gemma3,
        (262208, 2304, 9216, 26, 8, 4, 131072),
        _GEMMA | {"sliding_window": 4096, "rope_theta": 1e6},
        scales_embedding=True,
    ),
    "gemma4": Family(
        ("Gemma4", "Gemma4Text"),
        _gemma4,
        (262144, 2304, 9216, 30, 8, 4, 131072),
        _GEMMA
        | {
            "sliding_window": 512,
            "rope_theta": 1e6,
            "rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
        },
        renames=(("mlp.experts", "experts"),),
        scales_embedding=True,
    ),
}
