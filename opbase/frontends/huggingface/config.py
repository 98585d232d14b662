"""Reading `config.json`."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from opbase.core.errors import OpbaseError, unknown
from opbase.core.inputs import read_text
from opbase.frontends.huggingface.architecture import Architecture, Block

_LARGEST_FILE = 4 << 20


class _Family(NamedTuple):
    classes: tuple[str, ...]
    defaults: dict[str, Any] = {}  # noqa: RUF012 (what transformers takes for a key that is left out)
    fixed: dict[str, Any] = {}  # noqa: RUF012 (what no key changes)


_NO_BIAS = {"attention_bias": False, "mlp_bias": False}
_QWEN = {"use_sliding_window": False, "max_window_layers": 28}
FAMILIES = {
    "llama": _Family(("LlamaForCausalLM", "LlamaModel"), fixed={"sliding_window": None}),
    "mistral": _Family(
        ("MistralForCausalLM", "MistralModel"),
        {"sliding_window": 4096, "num_key_value_heads": 8},
        _NO_BIAS,
    ),
    "mixtral": _Family(
        ("MixtralForCausalLM", "MixtralModel"),
        {"num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2},
        {**_NO_BIAS, "norm_topk_prob": True},
    ),
    "qwen2": _Family(("Qwen2ForCausalLM", "Qwen2Model"), _QWEN, _NO_BIAS),
    "qwen3": _Family(("Qwen3ForCausalLM", "Qwen3Model"), {**_QWEN, "head_dim": 128}),
    "qwen3_moe": _Family(
        ("Qwen3MoeForCausalLM", "Qwen3MoeModel"),
        {
            "use_sliding_window": False,
            "num_local_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
        },
        {"max_window_layers": 0},
    ),
    "gpt2": _Family(
        ("GPT2LMHeadModel", "GPT2Model"),
        {"tie_word_embeddings": True, "max_position_embeddings": 1024},
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": None},
    ),
}


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


Size = Annotated[int, BeforeValidator(_not_bool), Field(gt=0, le=1 << 30)]
Count = Annotated[Size, Field(le=4096)]


def _also(*names: str, **options: Any) -> Any:
    return Field(validation_alias=AliasChoices(*names), **options)


class _Keys(BaseModel):
    """The keys that matter here. Of several names for one, the first that the file has counts."""

    vocab_size: Size
    hidden_size: Size = _also("n_embd", "hidden_size")
    num_hidden_layers: Count = _also("n_layer", "num_hidden_layers")
    num_attention_heads: Count = _also("n_head", "num_attention_heads")
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    intermediate_size: Size | None = _also("n_inner", "intermediate_size", default=None)
    positions: Size | None = _also("n_positions", "max_position_embeddings", default=None)
    eps: float = _also("layer_norm_epsilon", "rms_norm_eps", default=1e-6, gt=0)
    rope_theta: float = Field(10000.0, gt=0, allow_inf_nan=False)
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = True
    sliding_window: Size | None = None
    max_window_layers: int = 0
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    num_experts: Count | Literal[0] = _also("num_experts", "num_local_experts", default=0)
    num_experts_per_tok: Count = 1
    moe_intermediate_size: Size | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None
    dtype: str | None = _also("dtype", "torch_dtype", default=None)
    quantization_config: dict[str, Any] | None = None


def _all_names() -> Iterator[list[str]]:
    for name, field in _Keys.model_fields.items():
        aliases = field.validation_alias
        yield [*map(str, aliases.choices)] if isinstance(aliases, AliasChoices) else [name]


_NAMES = {name: names for names in _all_names() for name in names}


def read_config(path: Path, settings: Mapping[str, object] | None = None) -> Architecture:
    """`settings` override the file's keys."""
    try:
        return parse_config(_read_json(path), settings)
    except OpbaseError as error:
        raise OpbaseError(f"{path}: {error}") from None


def parse_config(
    data: Mapping[str, Any], settings: Mapping[str, object] | None = None
) -> Architecture:
    name = _family_of(data)
    family, rope = FAMILIES[name], data.get("rope_parameters")
    nested = {"rope_theta": rope.get("rope_theta", 1e4)} if isinstance(rope, dict) else {}
    overrides = _overrides(settings or {}, family)
    try:
        keys = _Keys.model_validate(
            {**family.defaults, **nested, **data, **overrides, **family.fixed}
        )
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "missing":
            names = _NAMES[str(first["loc"][0])]
            raise OpbaseError(f"{names[0 if name == 'gpt2' else -1]!r} is missing") from None
        raise OpbaseError(f"{first['loc'][0]} is {first['input']!r}: {first['msg']}") from None
    return _architecture(name, keys)


def _overrides(settings: Mapping[str, object], family: _Family) -> dict[str, object]:
    """Each under the name that wins over the file's."""
    settable = _NAMES.keys() - {*family.fixed, "dtype", "torch_dtype"}
    for key in settings:
        if key not in settable:
            raise OpbaseError(f"cannot set it: {unknown('key', key, settable)}")
    return {_NAMES[key][0]: value for key, value in settings.items()}


def _read_json(path: Path) -> dict[str, Any]:
    text = read_text(path, _LARGEST_FILE, "give the model's config.json, or an .onnx file")
    try:
        data = json.loads(text, object_pairs_hook=_without_duplicates)
    except (ValueError, RecursionError) as error:
        raise OpbaseError(f"it is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise OpbaseError("expected the keys and values of a Hugging Face config.json")
    return data


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise OpbaseError(f"the key {key!r} is given twice; remove one")
    return dict(pairs)


def _family_of(data: Mapping[str, Any]) -> str:
    kind, classes = data.get("model_type"), data.get("architectures")
    named = classes[0] if isinstance(classes, list) and classes else classes
    if not (kind or named):
        raise OpbaseError(
            "it has no 'model_type' or 'architectures', so it is not a model's config"
        )
    for name, family in FAMILIES.items():
        has_class = not named or str(named).lower() in map(str.lower, family.classes)
        if has_class and str(kind or name).lower() == name:
            return name
    given = " of type ".join(repr(each) for each in (named, kind) if each)
    supported = ", ".join(family.classes[0] for family in FAMILIES.values())
    raise OpbaseError(
        f"unknown architecture {given}; the supported ones are {supported}. "
        "Export another model to ONNX to run it"
    )


def _architecture(family: str, keys: _Keys) -> Architecture:
    heads, classic = keys.num_attention_heads, family == "gpt2"
    kv_heads = keys.num_key_value_heads or heads
    if heads % kv_heads:
        raise OpbaseError(f"num_key_value_heads is {kv_heads}, which does not divide {heads} heads")
    if keys.head_dim is None and keys.hidden_size % heads:
        raise OpbaseError(f"{heads} heads do not divide the hidden size of {keys.hidden_size}")
    if classic and keys.positions is None:
        raise OpbaseError("'n_positions' is missing")
    if keys.num_experts_per_tok > keys.num_experts > 0:
        raise OpbaseError(
            f"num_experts_per_tok is {keys.num_experts_per_tok}, with only {keys.num_experts} "
            f"experts"
        )
    return Architecture(
        family=family,
        vocabulary=keys.vocab_size,
        hidden=keys.hidden_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=keys.head_dim or keys.hidden_size // heads,
        blocks=tuple(_block(family, keys, n) for n in range(keys.num_hidden_layers)),
        positions=keys.positions,
        eps=keys.eps,
        tied=keys.tie_word_embeddings,
        classic=classic,
        rope_theta=keys.rope_theta,
        qkv_bias=keys.attention_bias or family == "qwen2",
        output_bias=keys.attention_bias,
        mlp_bias=keys.mlp_bias,
        qk_norm=family.startswith("qwen3"),
        top_k=keys.num_experts_per_tok,
        normalize_top_k=keys.norm_topk_prob,
        saved_dtype=keys.dtype,
        quantization=_quantization(keys.quantization_config),
    )


def _block(family: str, keys: _Keys, layer: int) -> Block:
    slides = layer >= keys.max_window_layers
    if keys.layer_types:
        slides = keys.layer_types[layer % len(keys.layer_types)] == "sliding_attention"
    window = keys.sliding_window if slides and keys.use_sliding_window else None
    is_sparse = (
        family in ("mixtral", "qwen3_moe")
        and keys.num_experts
        and (layer + 1) % keys.decoder_sparse_step == 0
        and layer not in (keys.mlp_only_layers or ())
    )
    width = (keys.moe_intermediate_size if is_sparse else None) or keys.intermediate_size
    if width is None and family != "gpt2":
        raise OpbaseError("'intermediate_size' is missing")
    return Block(window, width or 4 * keys.hidden_size, keys.num_experts if is_sparse else 0)


def _quantization(config: dict[str, Any] | None) -> str | None:
    if not config:
        return None
    if config.get("format") == "int-quantized" or config.get("load_in_8bit"):
        return "w8a8"
    return str(config.get("quant_method", "an unknown method"))
