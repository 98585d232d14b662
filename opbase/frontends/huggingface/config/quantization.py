"""Which scheme a checkpoint stores each projection in, whichever tool has quantised it."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from opbase.core.errors import OpbaseError
from opbase.core.forms import quoted
from opbase.frontends.huggingface.parts.weights import MXFP4, MXFP8, Scheme

Description = Mapping[str, Any]
# A module's scheme, from its names: they differ by prefix, and by whether experts are numbered.
Lookup = Callable[[Sequence[str]], Scheme | None]

_W8A8, _FP8 = Scheme(8, 8), Scheme(8, 8, None, "fp8")
_NVFP4 = Scheme(4, 4, 16, "nvfp4")
_MODELSLIM = {
    "FLOAT": None,
    **dict.fromkeys(("W8A8", "W8A8S", "W8A8_DYNAMIC", "W8A8_MIX", "W8A8_PDMIX"), _W8A8),
    "W8A16": Scheme(8, 16),
    "W4A16": Scheme(4, 16),
    **dict.fromkeys(("W4A8", "W4A8_DYNAMIC"), Scheme(4, 8)),
    **dict.fromkeys(("W4A4_DYNAMIC", "W4A4_FLATQUANT_DYNAMIC"), Scheme(4, 4)),
    "W8A8_MXFP8": MXFP8,
    "W8A8FP8_DYNAMIC": _FP8,
    "W4A16_MXFP4": MXFP4._replace(activations=16),
    "W4A8_MXFP": MXFP4._replace(activations=8),
    "W4A4_MXFP4": MXFP4,
}
_MODELOPT = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_BLOCK_SCALES"), _FP8),
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ"), _NVFP4),
    "W4A16_NVFP4": _NVFP4._replace(activations=16),
    "MXFP8": MXFP8,
    "W8A8_SQ_PER_CHANNEL": _W8A8,
    "W4A16_AWQ": Scheme(4, 16, 128),
    "W4A8_AWQ": Scheme(4, 8, 128),
}
_IGNORE_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
_NUMBERED_EXPERT = re.compile(r"experts\\?\.\d")


class Unknown(OpbaseError):
    """A scheme that cannot be timed as it is saved."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the model is quantised with {what}, which is not supported")


class Quantization(NamedTuple):
    tool: str
    scheme_of: Lookup
    cache_bits: int | None = None
    numbers_experts: bool = False  # whether one expert may differ from another


def read_quantization(given: Description, mindie_type: object = None) -> Quantization | None:
    """`given` is a `quantization_config`. MindIE names its type in the config's `quantize` key."""
    method = str(given.get("quant_method") or "").lower()
    if mindie_type or method in ("ascend", "modelslim", "msmodelslim") or _is_modelslim(given):
        return _modelslim(given, mindie_type)
    if not given:
        return None
    if "quant_algo" in given or method.startswith("modelopt"):
        method = "modelopt"
    elif not method and ("config_groups" in given or "format" in given):
        method = "compressed-tensors"
    elif given.get("load_in_8bit"):
        method = "int8"
    if (method := method.replace("_", "-")) not in _READERS:
        raise Unknown(repr(method) if method else "a method that its config does not name")
    scheme_of = _READERS[method](given)
    ignored = [*(name for key in _IGNORE_KEYS for name in _listed(given, key))]
    is_ignored = _matcher([*ignored, *_listed(given, "llm_int8_skip_modules")])
    return Quantization(
        method,
        lambda names: None if is_ignored(names) else scheme_of(names),
        _cache_bits(given.get("kv_cache_scheme") or given.get("kv_cache_quant_algo")),
        bool(_NUMBERED_EXPERT.search(repr(given))),
    )


def _is_modelslim(given: Description) -> bool:
    marks = ("model_quant_type", "fa_quant_type", "kv_cache_type", "kv_quant_type")
    return any(key in marks or key.endswith(".weight") for key in given)


def _modelslim(given: Description, mindie_type: object) -> Quantization:
    """Each weight has a type. One that is not listed has that of the whole model."""
    overall = given.get("model_quant_type") or mindie_type
    group = _group(given.get("group_size"))
    is_listing = any(key.endswith(".weight") for key in given)

    def scheme_of(names: Sequence[str]) -> Scheme | None:
        kind = next((given[key] for name in names if (key := f"{name}.weight") in given), None)
        if kind is None and _is_head(names):
            return None
        if kind is None and not overall:
            lacking = f"no type for {names[0]}" if is_listing else "no quant_model_description.json"
            raise Unknown(f"ModelSlim, but with {lacking}")
        scheme = _named(_MODELSLIM, kind or overall, "ModelSlim's")
        is_grouped = scheme and scheme.format == "int" and scheme.weights < scheme.activations
        return scheme._replace(group=group) if scheme and is_grouped else scheme

    kinds = [given.get(key) for key in ("kv_cache_type", "kv_quant_type", "fa_quant_type")]
    cache_bits = _cache_bits(next(filter(None, kinds), None))
    return Quantization("modelslim", scheme_of, cache_bits, is_listing)


def _compressed_tensors(given: Description) -> Lookup:
    if _mapping(given, "sparsity_config").get("format", "dense") != "dense":
        raise Unknown("compressed-tensors' sparsity")
    groups = _mapping(given, "config_groups")
    if not groups:
        if given.get("format") == "int-quantized":
            return _all_layers(_W8A8)
        if not given.get("kv_cache_scheme"):
            raise Unknown("compressed-tensors, but with no config_groups")
    named, default = [], None
    for group in (_mapping(groups, name) for name in groups):
        scheme, targets = _group_scheme(group), _listed(group, "targets") or ["Linear"]
        named.append((_matcher(targets), scheme))
        default = scheme if "Linear" in targets else default

    def scheme_of(names: Sequence[str]) -> Scheme | None:
        others = None if _is_head(names) else default
        return next((scheme for matches, scheme in named if matches(names)), others)

    return scheme_of


def _group_scheme(group: Description) -> Scheme | None:
    weights, inputs = _mapping(group, "weights"), _mapping(group, "input_activations")
    if not weights:
        return None
    bits, size = _bits(weights.get("num_bits", 8)), _group(weights.get("group_size"))
    activations = _bits(inputs.get("num_bits", 8), 16) if inputs else 16
    kind = weights.get("type", "int")
    if kind not in ("int", "float"):
        raise Unknown(f"weights of type {quoted(kind)}")
    floats = "fp8" if bits == 8 else "nvfp4" if size == 16 else "mxfp4"
    return Scheme(bits, activations, size, floats if kind == "float" else "int")


def _modelopt(given: Description) -> Lookup:
    algorithm = given.get("quant_algo")
    if algorithm is None and given.get("kv_cache_quant_algo"):
        return _all_layers(None)
    if algorithm != "MIXED_PRECISION":
        return _all_layers(_named(_MODELOPT, algorithm, "ModelOpt's"))
    listed = _mapping(given, "quantized_layers")
    if not listed:
        raise Unknown("ModelOpt's MIXED_PRECISION, but with no quantized_layers")

    def scheme_of(names: Sequence[str]) -> Scheme | None:
        # A mixture's experts may be listed as one module.
        whole = [re.sub(r"(?<=\.experts)\..*", "", name) for name in names]
        found = next((name for name in (*names, *whole) if name in listed), None)
        if found is None:
            return None
        return _named(_MODELOPT, _mapping(listed, found).get("quant_algo"), "ModelOpt's")

    return scheme_of


def _weights_only(given: Description) -> Lookup:
    """AWQ and GPTQ. GPTQModel's `dynamic` has patterns to leave out (`-:`) or to change (`+:`)."""

    def scheme(own: Description) -> Scheme:
        bits = own.get("bits", own.get("w_bit", 4))
        return Scheme(_bits(bits), 16, _group(own.get("group_size", own.get("q_group_size", 128))))

    dynamic, default = _mapping(given, "dynamic"), scheme(given)
    rules = [
        (
            _matcher(["re:" + re.sub(r"^[-+]:", "", pattern)]),
            None if pattern.startswith("-:") else scheme({**given, **_mapping(dynamic, pattern)}),
        )
        for pattern in dynamic
    ]
    only = re.findall(r"[\w.]+", str(given.get("modules_in_block_to_quantize") or ""))
    is_chosen = _matcher(only or ["*"])

    def scheme_of(names: Sequence[str]) -> Scheme | None:
        is_quantized = given.get("lm_head") if _is_head(names) else is_chosen(names)
        return next(
            (s for matches, s in rules if matches(names)), default if is_quantized else None
        )

    return scheme_of


def _mxfp4(given: Description) -> Lookup:
    """As gpt-oss is saved: only experts."""
    return lambda names: MXFP4._replace(activations=16) if ".experts." in names[0] else None


def _all_layers(scheme: Scheme | None) -> Lookup:
    return lambda names: None if _is_head(names) else scheme


_READERS: dict[str, Callable[[Description], Lookup]] = {
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "awq": _weights_only,
    "gptq": _weights_only,
    "mxfp4": _mxfp4,
    "fp8": lambda _: _all_layers(_FP8),
    "fbgemm-fp8": lambda _: _all_layers(_FP8),
    "int8": lambda _: _all_layers(_W8A8),
}


def _is_head(names: Sequence[str]) -> bool:
    return names[0] == "lm_head"


def _matcher(patterns: Iterable[str]) -> Callable[[Sequence[str]], bool]:
    """A pattern is a regular expression after `re:`, or else whole parts of a name, with `*`."""
    plain, expressions = set(), []
    for pattern in patterns:
        if pattern.startswith("re:"):
            expressions.append(pattern.removeprefix("re:"))
        elif "*" in pattern:
            wild = ".*".join(map(re.escape, re.split(r"\*+", pattern.strip("."))))
            expressions.append(rf"(.*\.)?{wild}(\.|$)")
        else:
            plain.add(pattern.strip(".").removesuffix(".weight"))
    try:
        compiled = [re.compile(each) for each in expressions]
    except re.error as error:
        raise OpbaseError(f"{quoted(error.pattern)} is no regular expression: {error}") from None

    def matches(name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[a:b]) for b in range(len(parts) + 1) for a in range(b))
        return (bool(plain) and not plain.isdisjoint(runs)) or any(c.match(name) for c in compiled)

    return lambda names: any(map(matches, names))


def _named(schemes: Mapping[str, Scheme | None], name: object, tool: str) -> Scheme | None:
    if str(name).upper() not in schemes:
        raise Unknown(f"{tool} {quoted(name)}")
    return schemes[str(name).upper()]


def _bits(value: Any, *others: int) -> int:
    if value not in (4, 8, *others):
        raise Unknown(f"numbers of {quoted(value)} bits")
    return int(value)


def _group(size: object) -> int | None:
    """0 and -1 stand for a scale for each output."""
    if not isinstance(size, int | None):
        raise OpbaseError(f"group_size is {quoted(size)}: it should be a whole number")
    return size if size and size > 0 else None


def _cache_bits(kind: object) -> int | None:
    if not kind or str(kind).lower() in ("none", "float"):
        return None
    bits = kind.get("num_bits") if isinstance(kind, dict) else None
    if bits != 8 and str(kind).upper() not in ("C8", "FP8", "INT8", "FAQUANT", "FAKQUANT"):
        raise Unknown(f"a KV cache of {quoted(kind)}")
    return 8


def _listed(given: Description, key: str) -> list[str]:
    names = given.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise OpbaseError(f"{key} is {quoted(names)}: it should be a list of names")
    return names


def _mapping(given: Description, key: str) -> Description:
    value = given.get(key) or {}
    if not isinstance(value, dict):
        raise OpbaseError(f"{key} is {quoted(value)}: it should be keys and values")
    return value
