"""The types that a model runs in: those of its checkpoint, or the nearest that the chip has."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from math import prod

from hwmodel.spec.chip import Chip
from opbase.core.dtypes import DType
from opbase.core.errors import OpbaseError
from opbase.frontends.huggingface.architecture import Architecture, Block, Schemes
from opbase.frontends.huggingface.parts.weights import MX_BLOCK, MXFP4, MXFP8, Scheme, Weights
from opbase.frontends.launching import float_dtype

SCHEMES = {
    "w8a8": Scheme(8, 8),
    "w8a16": Scheme(8, 16),
    "w4a8": Scheme(4, 8, 256),
    "w4a16": Scheme(4, 16, 128),
    "mxfp8": MXFP8,
    "mxfp4": MXFP4,
}


def in_precision(model: Architecture, chip: Chip, name: str | None) -> tuple[Architecture, DType]:
    """The model with the schemes that it runs in, and its float type. `name` overrides the file."""
    has_bfloat16 = "bfloat16" in chip.cube.depth
    dtype = DType.BFLOAT16 if has_bfloat16 and model.saved_dtype != "float16" else DType.FLOAT16
    notes = []
    if name is None:
        if model.unknown_quantization:
            raise OpbaseError(
                f"{model.unknown_quantization}; to time the model in another type, choose one of "
                f"the dtypes bf16, fp16, {', '.join(SCHEMES)}"
            )
    else:
        scheme = SCHEMES.get(str(name).lower().replace("int8", "w8a8"))
        if scheme is None:
            dtype = float_dtype(name, chip, also=", ".join(SCHEMES))
        model = _with_schemes(
            replace(model, outer_schemes=(), cache_bits=None, quantizer=None),
            lambda weights, _: tuple(
                (n, scheme) for n, w in weights.items() if w.modules and scheme
            ),
        )
    if name in (None, *SCHEMES) and model.saved_dtype == "bfloat16" and not has_bfloat16:
        notes.append(f"{chip.name} has no bfloat16, so the model runs in float16")
    for saved in _shares(model):
        if str(nearest := _nearest(saved, chip)) != str(saved):
            notes.append(
                f"weights in {saved} run as {nearest}, the nearest type with kernels on {chip.name}"
            )

    def on_chip(_: Weights, schemes: Schemes) -> Schemes:
        return tuple((key, _nearest(each, chip)) for key, each in schemes)

    model = replace(model, outer_schemes=on_chip({}, model.outer_schemes))
    notes = [*model.notes, *dict.fromkeys(notes)]
    return replace(_with_schemes(model, on_chip), notes=tuple(notes)), dtype


def precision_label(model: Architecture, dtype: DType) -> str:
    """The scheme of most of the quantised weights."""
    return next((str(scheme) for scheme, _ in _shares(model).most_common()), dtype.label)


def parameters_by_precision(model: Architecture, dtype: DType) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for scheme, count in _shares(model).items():
        counts[str(scheme)] += count
    counts[dtype.label] = model.parameters - counts.total()
    return dict(counts.most_common())


def _shares(model: Architecture) -> Counter[Scheme]:
    shares: Counter[Scheme] = Counter()
    parts = [(model.layer_weights(b), b.schemes, n) for b, n in Counter(model.blocks).items()]
    for weights, schemes, count in [*parts, (model.output_weights(), model.outer_schemes, 1)]:
        for name, scheme in schemes:
            shares[scheme] += count * prod(weights[name].shape)
    return shares


def _with_schemes(
    model: Architecture, choose: Callable[[Weights, Schemes], Schemes]
) -> Architecture:
    @cache
    def changed(block: Block) -> Block:
        return replace(block, schemes=choose(model.layer_weights(block), block.schemes))

    draft = model.draft_block and changed(model.draft_block)
    return replace(model, blocks=tuple(map(changed, model.blocks)), draft_block=draft)


def _nearest(scheme: Scheme, chip: Chip) -> Scheme:
    """Floats run in an MX format if the cube has it, as vllm-ascend runs FP8 on the 950.

    The rest are integers of the same width, whose groups grow so that the wider scales take the
    same memory.
    """
    if scheme.format != "int" and scheme.weights == scheme.activations:
        mx = MXFP8 if scheme.weights == 8 else MXFP4
        if chip.cube.scale_block == MX_BLOCK and mx.dtype.label in chip.cube.depth:
            return mx
    has_int4 = "int4" in chip.vector.cast_dtypes
    weights, activations = scheme.weights if has_int4 else 8, max(scheme.activations, 8)
    if weights == activations:
        return Scheme(8, 8)
    scale_bytes = 1 if scheme.format == "int" else 2 if activations == 16 else 4
    return Scheme(weights, activations, scheme.group and scheme.group * scale_bytes)
