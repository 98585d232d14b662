"""The memory that a deployment needs on each chip."""

from collections import Counter
from math import prod
from typing import NamedTuple

import numpy as np

from opbase.core.dtypes import Array
from opbase.frontends.huggingface.architecture import Block, Schemes
from opbase.frontends.huggingface.deployment import Deployment
from opbase.frontends.huggingface.parts.cache import State
from opbase.frontends.huggingface.parts.weights import Weights, stored


class Memory(NamedTuple):
    """Bytes on each chip; with a pipeline, on those of the fullest stage."""

    weights: int
    cache: int
    activations: int = 0  # the peak of all else

    @property
    def total(self) -> int:
        return sum(self)


def weight_bytes(plan: Deployment) -> list[int]:
    """On a chip of each stage."""
    model, sizes = plan.model, []

    def size_of(weights: Weights, schemes: Schemes) -> int:
        return sum(
            layout.nbytes
            for name, weight in weights.items()
            for layout in stored(
                name, weight, dict(schemes).get(name), plan.parallel, plan.dtype
            ).values()
        )

    for stage, blocks in enumerate(_blocks_by_stage(plan)):
        outer = model.input_weights() if stage == 0 else {}
        if stage == plan.parallel.pp - 1:
            outer |= model.draft().input_weights() if plan.drafted else {}
            outer |= model.output_weights()
        layers = sum(n * size_of(model.layer_weights(b), b.schemes) for b, n in blocks.items())
        sizes.append(layers + size_of(outer, model.outer_schemes))
    return sizes


def _blocks_by_stage(plan: Deployment) -> list[Counter[Block]]:
    blocks = plan.model.blocks
    stages = [Counter(blocks[n] for n in layers) for layers in plan.parallel.stages(len(blocks))]
    if plan.drafted:
        stages[-1].update(plan.model.draft().blocks)
    return stages


class CacheSize:
    """What sequences take of the KV cache on a chip of one stage, in whole pages."""

    def __init__(self, plan: Deployment, stage: int) -> None:
        self._page, self._state_bytes = plan.framework.page, 0
        self._token_bytes: Counter[float] = Counter()  # by how many tokens are kept
        for block, count in _blocks_by_stage(plan)[stage].items():
            for cache in block.mixer.caches(plan.parallel.tp).values():
                dtype = plan.cache_dtype(cache)
                if isinstance(cache, State):
                    self._state_bytes += count * dtype.nbytes(prod(cache.shape))
                else:
                    self._token_bytes[cache.span or np.inf] += count * dtype.nbytes(
                        prod(cache.token)
                    )

    def __call__(self, lengths: Array | int) -> int:
        total = self._state_bytes * np.size(lengths)
        for span, size in self._token_bytes.items():
            pages = np.ceil(np.minimum(lengths, span) / self._page).sum()
            total += int(pages) * self._page * size
        return total


def resident_memory(plan: Deployment, sequences: int, length: int) -> Memory:
    """With so many sequences on each data-parallel rank."""
    return max(
        (
            Memory(weights, sequences * CacheSize(plan, stage)(length))
            for stage, weights in enumerate(weight_bytes(plan))
        ),
        key=sum,
    )
