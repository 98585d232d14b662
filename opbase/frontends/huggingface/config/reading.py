"""Reading `config.json`."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from opbase.core.errors import OpbaseError
from opbase.core.inputs import read_text
from opbase.frontends.huggingface.architecture import Architecture, Block, Schemes
from opbase.frontends.huggingface.config.families import FAMILIES, SIZES, Family
from opbase.frontends.huggingface.config.keys import Keys
from opbase.frontends.huggingface.config.layers import rope_parameters
from opbase.frontends.huggingface.config.quantization import (
    Quantization,
    Unknown,
    read_quantization,
)
from opbase.frontends.huggingface.parts.weights import Scheme, Weights

Data = Mapping[str, Any]
_LARGEST_FILE = 64 << 20  # ModelSlim lists every tensor of every expert
_CLASS_ENDING = re.compile(r"(ForCausalLM|ForConditionalGeneration|LMHeadModel|Model)$", re.I)
# What quantisers write beside the config, with the keys that each file's name implies.
_BESIDE: dict[str, Data] = {
    "quant_model_description*.json": {"quant_method": "ascend"},
    "hf_quant_config.json": {"quant_method": "modelopt"},
    "quantize_config.json": {"quant_method": "gptq"},
    "quant_config.json": {"quant_method": "awq"},
}


def read_config(path: Path, settings: Data | None = None) -> Architecture:
    """`settings` override the file's keys."""
    data, beside = _read_json(path), _quantization_beside(path)
    try:
        return parse_config(data, settings, beside)
    except OpbaseError as error:
        raise OpbaseError(f"{path}: {error}") from None


def parse_config(
    data: Data, settings: Data | None = None, beside: Data | None = None
) -> Architecture:
    """Of a model with other towers, it reads the language model."""
    name, text = _family_of(data)
    family = FAMILIES[name]
    shared = ("tie_word_embeddings", "quantization_config", "quantize")
    text = {key: data.get(key) for key in ("dtype", "torch_dtype")} | {**text}
    text |= {key: data[key] for key in shared if data.get(key) is not None}
    keys = Keys(
        text, settings or {}, dict(zip(SIZES, family.sizes, strict=True)) | {**family.defaults}
    )
    layers, hidden = keys.count("num_hidden_layers"), keys.size("hidden_size")
    has_draft = keys.count("num_nextn_predict_layers", 0, 0) > 0
    model = Architecture(
        family=name,
        vocabulary=keys.size("vocab_size"),
        hidden=hidden,
        blocks=tuple(family.block(keys, layer) for layer in range(layers)),
        positions=_positions(keys, family),
        eps=keys.number("rms_norm_eps", 1e-6),
        tied=keys.flag("tie_word_embeddings"),
        gpt2_style=family.gpt2_style,
        embedding_scale=hidden**0.5 if family.scales_embedding else None,
        logit_cap=keys.optional_number("final_logit_softcapping"),
        draft_block=family.block(keys, layers) if has_draft else None,
        notes=_notes(keys, family),
    )
    embedded, mindie_type = keys.value("quantization_config", dict), keys.value("quantize", str)
    keys.check_settings()
    model = replace(model, saved_dtype=keys.value("dtype", str).removeprefix("torch.") or None)
    try:
        quantization = read_quantization({**(beside or {}), **embedded}, mindie_type)
        return model if quantization is None else _quantized(model, family, quantization)
    except Unknown as error:
        return replace(model, unknown_quantization=str(error))


def _positions(keys: Keys, family: Family) -> int:
    """As vLLM reads it, a stretched rope may reach past `max_position_embeddings`."""
    positions, rope = keys.size("max_position_embeddings"), rope_parameters(keys)
    if rope["rope_type"] not in ("yarn", "linear", "dynamic") or family.scales_embedding:
        return positions
    trained = rope.get("original_max_position_embeddings", positions)
    return max(positions, int(min(trained * rope.get("factor", 1), 1 << 30)))


def _notes(keys: Keys, family: Family) -> tuple[str, ...]:
    """A misspelt size would otherwise pass for one that is left out."""
    sizes = zip(SIZES[:5], family.sizes, strict=False)
    lacking = [f"{key} = {size}" for key, size in sizes if size and not keys.has(key)]
    if "num_experts" in family.defaults:
        lacking = [each for each in lacking if not each.startswith("intermediate_size")]
    return (f"the config leaves out, and transformers takes, {', '.join(lacking)}",) * bool(lacking)


def _quantized(model: Architecture, family: Family, quantization: Quantization) -> Architecture:
    def names(module: str) -> list[str]:
        name = reduce(lambda text, pair: text.replace(*pair), family.renames, module)
        inner = name.replace("model.", "model.language_model.", 1)
        return [name, inner, f"language_model.{name}"]

    def scheme_of(module: str, expert: int) -> Scheme | None:
        stacked = re.sub(r"\{\}\.(gate|up)_", "gate_up_", module).replace("{}.", "")
        each = dict.fromkeys((module.format(expert), stacked))
        return quantization.scheme_of([name for one in each for name in names(one)])

    def schemes(weights: Weights, prefix: str) -> Schemes:
        found = {}
        for key, weight in weights.items():
            count = weight.shape[0] if weight.of_experts and quantization.numbers_experts else 1
            kinds = {scheme_of(prefix + m, n) for m in weight.modules for n in range(count)}
            if len(kinds) > 1:
                modules = ", ".join(prefix + each.format("*") for each in weight.modules)
                raise Unknown(f"several schemes in one fused weight ({modules})")
            found[key] = next(iter(kinds), None)
        return tuple((key, scheme) for key, scheme in found.items() if scheme)

    def of_layer(layer: int, block: Block) -> Block:
        return replace(block, schemes=schemes(model.layer_weights(block), f"model.layers.{layer}."))

    blocks, draft = tuple(of_layer(*pair) for pair in enumerate(model.blocks)), model.draft_block
    if draft is not None:
        # Checkpoints name it in many ways, so it follows the last layer.
        own = model.layer_weights(draft)
        draft = replace(draft, schemes=tuple(pair for pair in blocks[-1].schemes if pair[0] in own))
    return replace(
        model,
        blocks=blocks,
        draft_block=draft,
        outer_schemes=schemes(model.output_weights(), ""),
        cache_bits=quantization.cache_bits,
        quantizer=quantization.tool,
    )


def _quantization_beside(path: Path) -> Data:
    """The files of `NAME.json` or `NAME_config.json` start with `NAME_`."""
    is_config = path.name.lower().endswith("config.json")
    prefix = path.name[: -len("config.json")] if is_config else f"{path.stem}_"
    for pattern, implied in _BESIDE.items():
        found = [
            each
            for each in sorted(path.parent.glob(f"*{pattern}"))
            if each.name.startswith(prefix + pattern.partition("*")[0])
        ]
        if len(found) > 1:
            raise OpbaseError(f"both {found[0]} and {found[1].name} describe the model; keep one")
        if found:
            data = _read_json(found[0])
            inner = data.get("quantization")
            return {**implied, **(inner if isinstance(inner, dict) else data)}
    return {}


def _read_json(path: Path) -> dict[str, Any]:
    text = read_text(path, _LARGEST_FILE, "give the model's config.json, or an .onnx file")
    try:
        data = json.loads(text, object_pairs_hook=_without_duplicates)
        if not isinstance(data, dict):
            raise OpbaseError("expected the keys and values of a Hugging Face config.json")
    except (ValueError, RecursionError) as error:
        raise OpbaseError(f"{path}: it is not valid JSON: {error}") from None
    except OpbaseError as error:
        raise OpbaseError(f"{path}: {error}") from None
    return data


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data = dict(pairs)
    if len(data) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise OpbaseError(f"the key {key!r} is given twice; remove one")
    return data


def _family_of(data: Data) -> tuple[str, Data]:
    """The family, and the keys of the language model."""
    kind, classes = data.get("model_type"), data.get("architectures")
    named = classes[0] if isinstance(classes, list) and classes else classes
    if not (kind or named):
        raise OpbaseError(
            "it has no 'model_type' or 'architectures', so it is not a model's config"
        )
    text = data["text_config"] if isinstance(data.get("text_config"), dict) else data
    stem = _CLASS_ENDING.sub("", str(named)).lower() if named else None
    candidates = [(stem, kind)]
    if text is not data and text.get("model_type") and _CLASS_ENDING.search(str(named or "Model")):
        candidates.append((None, text["model_type"]))
    for stem, own_kind in candidates:
        for name, family in FAMILIES.items():
            has_class = stem is None or stem in map(str.lower, family.classes)
            if has_class and str(own_kind or name).lower().removesuffix("_text") in (
                name,
                *family.types,
            ):
                return name, text
    given = " of type ".join(repr(each) for each in (named, kind) if each)
    raise OpbaseError(
        f"unknown architecture {given}; the supported types are {', '.join(FAMILIES)}. "
        "Run any other model's PyTorch code with `opbase exec`"
    )
