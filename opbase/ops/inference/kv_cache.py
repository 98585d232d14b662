"""Writing new tokens into a paged KV cache."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape, ceil_div, round_up
from opbase.ops.templates.vector import FLOATS
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Operator
from opbase.runtime.operators.registry import register_kernel


def check_cache(operator: str, cache: Layout, slots: Layout, token: Shape, dtype: DType) -> None:
    """`token` is the shape of one token's entry."""
    if slots.ndim != 1 or slots.dtype not in (tk.i32, tk.i64):
        raise invalid_tensor(
            f"{operator} needs an int32 or int64 slot for each token, not {list(slots.shape)} "
            f"{slots.dtype}"
        )
    if cache.ndim < 3 or cache.shape[2:] != token or cache.dtype != dtype:
        raise invalid_tensor(
            f"{operator} needs a {dtype} cache of pages × page size × {list(token)}, not "
            f"{list(cache.shape)} {cache.dtype}"
        )
    if slots.size and not prod(cache.shape[:2]):
        raise invalid_tensor(f"{operator}: a cache of {list(cache.shape)} has no slots")


def entries(caches: Sequence[tk.View], slots: tk.View, token: tk.Int) -> Iterator[list[tk.View]]:
    """Yields the token's entry in each cache, under the condition that it has a slot."""
    pages, page = caches[0].dims[:2]
    slot = tk.load(slots[token], assume=token % (pages * page), most=2**62)
    tk.require(slot < pages * page, f"slot {{}} is past the cache's {pages * page} slots", slot)
    with tk.when(slot >= 0):
        slot = tk.minimum(tk.maximum(slot, 0), pages * page - 1)
        yield [cache[slot // page, slot % page] for cache in caches]


def written(cache: Array, slots: Array, new: Array) -> Array:
    result, kept = cache.copy(), slots >= 0
    result[np.divmod(slots[kept], cache.shape[1])] = new[kept]
    return result


def random_slots(rng: np.random.Generator, tokens: int, capacity: int) -> Array:
    """Distinct slots. Every fifth token is padding."""
    slots = rng.permutation(capacity)[:tokens].astype(np.int32)
    slots[4::5] = -1
    return slots


@register_kernel("kv_cache_write")
class KvCacheWrite(Operator):
    """Writes each token of `new` (T,N,D or T,D) to its slot of `cache` (pages,size,...), in place.

    A slot is `page * size + row`, and a negative one skips its token. Slots must differ. A second
    cache and its tokens, as for values, share the slots. Only the written entries cost time.
    """

    dtypes, in_place, ulps = (*FLOATS, tk.i8), True, 0

    def infer(
        self,
        cache: Layout,
        slots: Layout,
        new: Layout,
        v_cache: Layout | None = None,
        v: Layout | None = None,
    ) -> Sequence[Layout]:
        pairs = [(cache, new)]
        if v_cache is not None:
            if v is None or v_cache.shape[:2] != cache.shape[:2]:
                raise invalid_tensor(
                    f"{self.name}: a second cache needs its tokens, and the pages of the first"
                )
            pairs.append((v_cache, v))
        for pages, tokens in pairs:
            check_cache(self.name, pages, slots, tokens.shape[1:], tokens.dtype)
            if tokens.ndim > 3 or tokens.shape[0] != slots.size:
                raise invalid_tensor(
                    f"{self.name} needs {slots.size} tokens as T,N,D or T,D, one for each slot, "
                    f"not {list(tokens.shape)}"
                )
        return [Layout.dense(pages.shape, pages.dtype) for pages, _ in pairs]

    def updates(self, inputs: int) -> Mapping[int, int]:
        return {0: 0, 1: 3} if inputs > 3 else {0: 0}

    def compute(self, *operands: tk.View, tile: int = 16384, cores: int | None = None) -> None:
        count = len(operands) // 3
        slots, news, caches = operands[1], operands[2:5:2][:count], operands[-count:]
        for token in tk.grid(slots.size, cores=cores):
            for targets in entries(caches, slots, token):
                for new, target in zip(news, targets, strict=True):
                    _move(new[token], target, tile)

    def reference(self, cache: Array, slots: Array, new: Array, *values: Array) -> Sequence[Array]:
        second = [written(values[0], slots, values[1])] if values else []
        return [written(cache, slots, new), *second]

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield Example([(1, 1, 1), random_slots(rng, 1, 1), (1, 1)])
        yield Example([(2, 4, 8), random_slots(rng, 0, 8), (0, 8)])
        yield Example([(2, 3, 20011), random_slots(rng, 5, 6), (5, 20011)])
        yield _pair(rng, 131, (7, 24), 3, 37, 19)

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {
            "small": _pair(rng, 16, (8, 128), 2, 64, 64),
            "large": _pair(rng, 4096, (64, 128), 8, 128, 128),
            "ragged": _pair(rng, 1013, (67, 24), 7, 80, 72),
        }


def _move(source: tk.View, target: tk.View, tile: int) -> None:
    if source.ndim == 1:
        source, target = source[None], target[None]
    heads, depth = source.dims
    box = max(min(tile // round_up(max(depth, 1), 32), heads), 1), max(min(depth, tile), 1)
    across = ceil_div(depth, box[1])
    for n in tk.loop(ceil_div(heads, box[0]) * across):
        at = n // across, n % across
        tk.copy(tk.copy(source.tiles(*box)[at], tk.UB(2)), target.tiles(*box)[at])


def _pair(rng: np.random.Generator, tokens: int, pages: Shape, heads: int, *depths: int) -> Example:
    (k_cache, k), (v_cache, v) = [((*pages, heads, d), (tokens, heads, d)) for d in depths]
    return Example([k_cache, random_slots(rng, tokens, prod(pages)), k, v_cache, v])
