"""What a layer remembers of each sequence: pages of keys and values, or a state of fixed size."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opbase.core.dtypes import Array, DType
from opbase.core.layout import Layout, Shape, ceil_div
from opbase.frontends.huggingface.parts.forward import Group, Pass
from opbase.frontends.huggingface.parts.weights import Tensors
from opbase.runtime.memory.tensor import Tensor

PAGE = 128


class CacheCapacity(NamedTuple):
    """What the caches are allocated for."""

    sequences: int
    length: int
    chunk: int = 1  # the most tokens that a sequence which has some gains in one step
    page: int = PAGE


class Paged(NamedTuple):
    token: Shape  # on one rank
    span: int | None = None  # how many of the latest tokens it needs, if not all
    may_be_narrow: bool = True  # whether a quantised KV cache includes it

    def layout(self, capacity: CacheCapacity, dtype: DType) -> Layout:
        """With a span, a sequence's pages are a ring, which also holds the chunk being written."""
        pages = ceil_div(capacity.length, capacity.page)
        if self.span is not None:
            pages = min(pages, ceil_div(self.span + capacity.chunk, capacity.page) + 1)
        return Layout.dense((capacity.sequences, pages, capacity.page, *self.token), dtype)


class State(NamedTuple):
    shape: Shape
    dtype: DType | None = None  # if not that of the activations

    def layout(self, capacity: CacheCapacity, dtype: DType) -> Layout:
        return Layout.dense((capacity.sequences, *self.shape), dtype)


Caches = dict[str, Paged | State]


def as_cached(run: Pass, new: Tensor, weights: Tensors, name: str) -> Tensor:
    """An int8 cache has `NAME_scale` beside it, for each element of a token."""
    scale = weights.get(f"{name}_scale")
    return new if scale is None else run.op("quantize", new, scale)


class Paging:
    """Where one group's tokens lie in a cache of sequences × pages × page × ...."""

    def __init__(self, run: Pass, group: Group, cache: Tensor, window: int | None = None) -> None:
        self._run, self._group, self._window = run, group, window
        self._pages, self._page = cache.shape[1:3]
        self._key = group, self._pages, window

    @staticmethod
    def pages(cache: Tensor) -> Tensor:
        """All sequences' pages, as the kernels take them."""
        return cache.strided((cache.shape[0] * cache.shape[1], *cache.shape[2:]), cache.strides[1:])

    def dense(self, weights: Tensors, name: str) -> Tensor:
        """The group's tokens from the first page in use, as floats of B,S,....

        The longest sequence sets the size.
        """
        run, cache, scale = self._run, weights[name], weights.get(f"{name}_scale")
        own = cache[self._group.slots]
        if self._window is not None:
            rows = run.reshaped(cache, cache.shape[0] * self._pages, -1)
            own = run.op("embedding", rows, self.table)
        own = run.reshaped(own, self._group.count, -1, *cache.shape[3:])[:, : self.longest]
        return own if scale is None else run.op("mul", run.op("cast", own, dtype=run.dtype), scale)

    def slots(self, kept: int) -> Tensor:
        """Of each sequence's last `kept` new tokens."""

        def make() -> Array:
            logical, row = np.divmod(self._group.positions()[:, -kept:], self._page)
            return np.asarray(self._physical(logical) * self._page + row)

        return self._table("slots", (self._group.count * kept,), make)

    @cached_property
    def table(self) -> Tensor:
        width = ceil_div(self.longest, self._page)

        def make() -> Array:
            return self._physical(np.add.outer(self._first_pages, np.arange(width)))

        return self._table("pages", (self._group.count, width), make)

    @property
    def lengths(self) -> Tensor:
        return self._table("lengths", (self._group.count,), lambda: self._lengths)

    @property
    def assumed(self) -> tuple[int, ...] | int:
        return self.longest if min(self._lengths) == self.longest else self._lengths

    @cached_property
    def longest(self) -> int:
        return max(self._lengths)

    @cached_property
    def _first_pages(self) -> list[int]:
        behind = (self._window or self._group.end) - 1
        return [max(start - behind, 0) // self._page for start in self._group.starts]

    @cached_property
    def _lengths(self) -> tuple[int, ...]:
        pairs = zip(self._group.starts, self._first_pages, strict=True)
        return tuple(start + self._group.tokens - first * self._page for start, first in pairs)

    def _physical(self, logical: Array) -> Array:
        sequences = np.arange(self._group.count)[:, None] + self._group.first
        return np.asarray(sequences * self._pages + logical % self._pages)

    def _table(self, name: str, shape: Shape, make: Callable[[], object]) -> Tensor:
        return self._run.table((name, shape, self._key), shape, DType.INT32, make)
