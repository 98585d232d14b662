"""How a model is run: on which chips, in which types, and under which framework."""

from dataclasses import asdict, dataclass, replace
from numbers import Integral, Real
from typing import Any

from hwmodel.spec.chip import Chip
from opbase.core.dtypes import DType
from opbase.core.errors import OpbaseError, unknown
from opbase.core.frameworks import Framework, FrameworkLike, load_framework
from opbase.frontends.huggingface.architecture import Architecture
from opbase.frontends.huggingface.parts.cache import Paged, State
from opbase.frontends.huggingface.parts.parallel import Parallel
from opbase.frontends.huggingface.precision import (
    in_precision,
    parameters_by_precision,
    precision_label,
)

DEFAULT_ENGINE = "vllm"
_MOST_RANKS, _MOST_DRAFTED = 1024, 16
_CACHE_BITS = {"auto": None, "int8": 8, "fp8": 8}


@dataclass(frozen=True)
class Deployment:
    model: Architecture  # in the types that it runs in
    chip: Chip
    framework: Framework
    parallel: Parallel
    dtype: DType  # of the activations, and of whatever is not quantised
    fused: bool = True
    drafted: int = 0  # tokens of multi-token prediction in each decode step
    acceptance: float = 0.0  # the chance that one is right, if those before it were

    @property
    def precision(self) -> str:
        return precision_label(self.model, self.dtype)

    @property
    def mode(self) -> str:
        return "fused" if self.fused else "eager"

    @property
    def tokens_a_step(self) -> float:
        """What a decode step gains on average: 1 + a + a² + ...."""
        return sum(self.acceptance**n for n in range(self.drafted + 1))

    @property
    def notes(self) -> list[str]:
        """Where what is simulated differs from what was given, or rests on an assumption."""
        notes = [*self.model.notes]
        if self.model.cache_bits:
            notes.append("the 8-bit KV cache holds int8, which attention widens as it reads")
        if self.model.expert_count:
            notes.append("tokens are taken to choose their experts uniformly")
        return notes

    def cache_dtype(self, cache: Paged | State) -> DType:
        if isinstance(cache, State):
            return self.dtype if cache.dtype is None else cache.dtype
        return DType.INT8 if cache.may_be_narrow and self.model.cache_bits else self.dtype

    def to_json(self) -> dict[str, Any]:
        return {
            "chip": self.chip.name,
            "family": self.model.family,
            "parameters": self.model.parameters,
            "chips": self.parallel.chips,
            **asdict(self.parallel),
            "dtype": self.precision,
            "parameters_by_dtype": parameters_by_precision(self.model, self.dtype),
            "kv_dtype": "int8" if self.model.cache_bits else self.dtype.label,
            "mode": self.mode,
            "engine": self.framework.name,
            "usable_memory_bytes": self.framework.usable_bytes(self.chip),
        }

    def draft(self) -> "Deployment":
        """The multi-token prediction layer, on the chips of the last stage."""
        parallel = replace(self.parallel, pp=1)
        if not (model := self.model.draft()).expert_count:
            parallel = replace(parallel, ep=1)
        return replace(self, model=model, parallel=parallel, drafted=0)

    def split(self, **sizes: int | None) -> "Deployment":
        return replace(self, parallel=parallelism(self.model, self.chip, **sizes))

    def check_positions(self, prompt: int, decode: int) -> None:
        if prompt + decode > (positions := self.model.positions):
            raise OpbaseError(
                f"a prompt of {prompt:,} and {decode:,} decode steps need {prompt + decode} "
                f"positions, and the model has {positions}; shorten them, or for a model that was "
                "extended, set max_position_embeddings"
            )


def deploy(
    model: Architecture,
    chip: Chip,
    *,
    engine: FrameworkLike = DEFAULT_ENGINE,
    dtype: str | None = None,
    kv_dtype: str | None = None,
    fused: bool = True,
    mtp: int | None = None,
    acceptance: float | None = None,
    **sizes: int | None,
) -> Deployment:
    """`sizes` are tp, dp, pp and ep. What is left out or None takes its default."""
    model, activations = in_precision(model, chip, dtype)
    if kv_dtype is not None:
        if str(kv_dtype).lower() not in _CACHE_BITS:
            raise OpbaseError(unknown("dtype for the KV cache", kv_dtype, _CACHE_BITS))
        model = replace(model, cache_bits=_CACHE_BITS[kv_dtype.lower()])
    drafted = counted("mtp", mtp, 0, _MOST_DRAFTED)
    if drafted and model.draft_block is None:
        raise OpbaseError(f"this {model.family} model has no layer for multi-token prediction")
    is_share = isinstance(acceptance, Real) and 0 <= float(acceptance) <= 1
    if (drafted or acceptance is not None) and not (drafted and is_share):
        raise OpbaseError(
            "multi-token prediction needs both mtp, the tokens to draft, and an acceptance from 0 "
            f"to 1, not {mtp!r} and {acceptance!r}"
        )
    parallel, framework = parallelism(model, chip, **sizes), load_framework(engine)
    return Deployment(
        model, chip, framework, parallel, activations, fused, drafted, acceptance or 0
    )


def counted(name: str, value: object, least: int, most: int, default: int | None = None) -> int:
    """None gives the default, or else the least."""
    if value is None:
        return least if default is None else default
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise OpbaseError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
    return int(value)


def parallelism(model: Architecture, chip: Chip, **sizes: int | None) -> Parallel:
    """Without a `dp`, there are as many data-parallel ranks as `ep` needs."""
    names = ("tp", "dp", "pp", "ep")
    for name in sizes.keys() - set(names):
        raise OpbaseError(unknown("option", name, (*names, "batch", "prompt", "decode", "dtype")))
    tp, dp, pp, ep = (counted(name, sizes.get(name), 1, _MOST_RANKS) for name in names)
    for mixer in model.mixers:
        if not mixer.splits_over(tp):
            counts = ", ".join(map(str, model.rank_counts))
            raise OpbaseError(f"tp {tp} does not split {mixer} evenly; choose from {counts}")
    if pp > len(model.blocks):
        raise OpbaseError(f"pp {pp} is more stages than the model's {len(model.blocks)} layers")
    if ep > 1 and not model.expert_count:
        raise OpbaseError(f"ep {ep} needs experts, and this model is dense; use tp or dp")
    if model.expert_count % ep:
        raise OpbaseError(f"ep {ep} does not divide the {model.expert_count} experts")
    if sizes.get("dp") is None:
        dp = max(ep // tp, 1)
    if (tp % ep and ep % tp) or tp * dp % ep:
        raise OpbaseError(
            f"ep {ep} must divide tp, or be a multiple of tp that divides tp × dp; they are {tp} "
            f"and {tp} × {dp}"
        )
    parallel = Parallel(tp, dp, pp, ep)
    if parallel.ranks > 1 and chip.cluster is None:
        raise OpbaseError(
            f"{chip.name} has no links to other chips; add a `cluster` section to its file"
        )
    return parallel
