"""How a model is served: the requests, the precision and the number of chips."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hwmodel.spec.chip import Chip
from opbase.core.dtypes import DType
from opbase.core.errors import OpbaseError, unknown
from opbase.frontends.huggingface.architecture import Architecture, Block
from opbase.frontends.launching import float_dtype

_LIMITS = {"batch": (1, 1 << 16), "prompt": (1, 1 << 20), "decode": (0, 1 << 20), "tp": (1, 1024)}


@dataclass(frozen=True)
class Deployment:
    batch: int = 1
    prompt: int = 512
    decode: int = 128  # steps after the first token, which prefill gives
    tp: int = 1
    dtype: DType = DType.BFLOAT16  # of activations, the cache and the weights that are not int8
    quantized: bool = False  # W8A8
    fused: bool = True

    def __post_init__(self) -> None:
        for name, (least, most) in _LIMITS.items():
            value = getattr(self, name)
            if type(value) is not int or not least <= value <= most:
                raise OpbaseError(
                    f"{name} must be a whole number from {least} to {most:,}, not {value!r}"
                )

    @property
    def tokens(self) -> int:
        """How many positions of each sequence pass through the model."""
        return self.prompt + self.decode

    @property
    def precision(self) -> str:
        return "w8a8" if self.quantized else self.dtype.label

    @property
    def mode(self) -> str:
        return "fused" if self.fused else "eager"

    def cache_length(self, block: Block) -> int:
        return min(self.tokens, block.window or self.tokens)


def deploy(
    model: Architecture,
    chip: Chip,
    *,
    dtype: str | None = None,
    fused: bool = True,
    **sizes: int | None,
) -> Deployment:
    """`sizes` are batch, prompt, decode and tp. What is left out or None takes its default."""
    for name in sizes.keys() - _LIMITS.keys():
        raise OpbaseError(unknown("option", name, [*_LIMITS, "dtype", "fused"]))
    given: dict[str, Any] = {
        name: int(size) if isinstance(size, np.integer) else size
        for name, size in sizes.items()
        if size is not None
    }
    activations, quantized = _precision(model, chip, dtype)
    plan = Deployment(**given, dtype=activations, quantized=quantized, fused=fused)
    longest = model.positions if model.classic else None
    if longest and "decode" not in given:
        plan = replace(plan, decode=max(min(plan.decode, longest - plan.prompt), 0))
    if longest and plan.tokens > longest:
        raise OpbaseError(
            f"a prompt of {plan.prompt} and {plan.decode} decode steps need {plan.tokens} "
            f"positions, and the model has learned {longest}; shorten them"
        )
    if not model.splits_over(plan.tp):
        raise OpbaseError(
            f"tp {plan.tp} does not split {model.heads} heads and {model.kv_heads} KV heads "
            f"evenly; choose from {', '.join(map(str, model.rank_counts))}"
        )
    return plan


def _precision(model: Architecture, chip: Chip, name: str | None) -> tuple[DType, bool]:
    if name is None and model.quantization not in (None, "w8a8"):
        raise OpbaseError(
            f"the model is quantised with {model.quantization!r}, which has no kernels here; "
            "choose the dtype w8a8 or bf16 to time it in that"
        )
    name = name or model.quantization
    has_bfloat16 = "bfloat16" in chip.cube.depth
    half = DType.BFLOAT16 if has_bfloat16 and model.saved_dtype != "float16" else DType.FLOAT16
    if name is None or name.lower() in ("w8a8", "int8"):
        return half, name is not None
    return float_dtype(name, chip, also="w8a8"), False
