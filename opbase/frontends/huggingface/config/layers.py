"""The parts of a layer, from the keys that most families name alike."""

from collections.abc import Mapping
from typing import Any

from opbase.core.errors import OpbaseError
from opbase.core.forms import quoted
from opbase.frontends.huggingface.config.keys import MOST_UNITS, Keys, is_positive
from opbase.frontends.huggingface.parts.attention import Attention
from opbase.frontends.huggingface.parts.delta import GatedDelta
from opbase.frontends.huggingface.parts.experts import Experts, Routing
from opbase.frontends.huggingface.parts.latent import LatentAttention
from opbase.frontends.huggingface.parts.mlp import Activation, Mlp
from opbase.frontends.huggingface.parts.rotary import Rope

FULL, SLIDING = "full_attention", "sliding_attention"
_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu")
_ROPE_NUMBERS = (
    "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor",
    "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor",
    "partial_rotary_factor", "rope_theta",
)  # fmt: skip


def rope_parameters(keys: Keys, layer_type: str = FULL) -> dict[str, Any]:
    """They may be given for each type of layer."""
    given = keys.value("rope_parameters", dict)
    if isinstance(given.get(FULL), dict) or isinstance(given.get(SLIDING), dict):
        given = given.get(layer_type) or {}
    numbers = {key: given[key] for key in _ROPE_NUMBERS if given.get(key)}
    for key, value in numbers.items():
        if not is_positive(value):
            raise OpbaseError(f"the rope's {key} is {quoted(value)}: it should be above 0")
    kind = str(given.get("rope_type") or given.get("type") or "default").replace("mrope", "default")
    return numbers | {"rope_type": kind, "truncate": bool(given.get("truncate", True))}


def rope(keys: Keys, head_dim: int, given: Mapping[str, Any] | None = None) -> Rope:
    own = dict(rope_parameters(keys) if given is None else given)
    kind, theta = own.pop("rope_type"), own.pop("rope_theta", keys.number("rope_theta", 1e4))
    size = head_dim
    if kind != "proportional":
        share = own.pop("partial_rotary_factor", keys.number("partial_rotary_factor", 1.0))
        size = keys.optional_size("rotary_dim") or int(head_dim * share)
    if size % 2 or not 0 < size <= head_dim:
        raise OpbaseError(f"rope turns pairs, and cannot turn {size} of a head's {head_dim}")
    if kind == "default":
        return Rope(size, theta)
    own.setdefault("original_max_position_embeddings", keys.size("max_position_embeddings"))
    return Rope(size, theta, kind, tuple(sorted(own.items())))


def head_dim(keys: Keys) -> int:
    hidden, heads = keys.size("hidden_size"), keys.count("num_attention_heads")
    given = keys.optional_size("head_dim", MOST_UNITS)
    if given is None and hidden % heads:
        raise OpbaseError(f"{heads} heads do not divide the hidden size of {hidden}")
    return given or hidden // heads


def attention(keys: Keys, bias: bool | None = None, **features: Any) -> Attention:
    """`features` are fields of Attention, and win over the keys."""
    heads = keys.count("num_attention_heads")
    if "kv_heads" not in features:
        features["kv_heads"] = keys.optional_size("num_key_value_heads", MOST_UNITS) or heads
    if heads % (kv_heads := features["kv_heads"]):
        raise OpbaseError(f"num_key_value_heads is {kv_heads}, which does not divide {heads} heads")
    depth = features.setdefault("head_dim", head_dim(keys))
    if "rope" not in features:
        features["rope"] = rope(keys, depth)
    bias = keys.flag("attention_bias") if bias is None else bias
    features = {"qkv_bias": bias, "output_bias": bias, **features}
    return Attention(heads, **features)


def layer_type(keys: Keys, layer: int, other: str, is_other: bool) -> str:
    """Full attention or `other`: as `layer_types` says, or else as the family's rule does."""
    return keys.of_layer("layer_types", layer, (FULL, other)) or (other if is_other else FULL)


def window(keys: Keys, layer: int, slides: bool) -> int | None:
    size = keys.optional_size("sliding_window")
    return size if layer_type(keys, layer, SLIDING, slides) == SLIDING else None


def latent_attention(keys: Keys, **features: Any) -> LatentAttention:
    return LatentAttention(
        keys.count("num_attention_heads"),
        keys.optional_size("q_lora_rank"),
        keys.count("kv_lora_rank"),
        keys.count("qk_nope_head_dim"),
        keys.count("v_head_dim"),
        rope(keys, keys.count("qk_rope_head_dim")),
        keys.flag("attention_bias"),
        **features,
    )


def gated_delta(keys: Keys) -> GatedDelta:
    key_heads, heads = keys.count("linear_num_key_heads"), keys.count("linear_num_value_heads")
    if heads % key_heads:
        raise OpbaseError(f"linear_num_key_heads is {key_heads}, which does not divide {heads}")
    depths = keys.count("linear_key_head_dim"), keys.count("linear_value_head_dim")
    return GatedDelta(key_heads, heads, *depths, keys.size("linear_conv_kernel_dim", None, 2, 16))


def activation(keys: Keys) -> Activation:
    name = keys.choice("hidden_act", ("silu", "swish", *_GELUS), "silu")
    return Activation("geglu" if name in _GELUS else "swiglu")


def mlp(keys: Keys, width: str = "intermediate_size", **features: Any) -> Mlp:
    return Mlp(keys.size(width), activation(keys), **features)


def experts(
    keys: Keys,
    width: str = "moe_intermediate_size",
    routing: Mapping[str, Any] | None = None,
    **features: Any,
) -> Experts:
    """`routing` has fields of Routing, and `features` of Experts."""
    count, top_k = keys.count("num_experts"), keys.count("num_experts_per_tok")
    route = Routing(top_k, **routing or {})
    if count % route.groups or (route.top_groups or 1) > route.groups:
        raise OpbaseError(
            f"{count} experts do not form n_group = {route.groups} equal groups, of which "
            f"topk_group = {route.top_groups} are chosen"
        )
    if top_k > (candidates := count // route.groups * (route.top_groups or route.groups)):
        raise OpbaseError(f"num_experts_per_tok is {top_k}, with only {candidates} experts")
    features.setdefault("activation", activation(keys))
    return Experts(count, keys.size(width), route, **features)
