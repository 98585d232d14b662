"""Random tensors and dropout. Element n draws on counter n, whatever the tiling or the cores."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import pi, prod
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType, DTypeLike, as_dtype
from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout, Shape
from opbase.ops.rand.threefry import WORD, random_tiles, random_words
from opbase.ops.templates.boxes import Box, boxes, move
from opbase.ops.templates.ordering import compare
from opbase.ops.templates.vector import FLOATS, VectorOperator
from opbase.runtime.arguments import as_shape, whole_number
from opbase.runtime.operators.examples import BENCHMARK_SHAPES, RAGGED_SHAPES, Example
from opbase.runtime.operators.registry import register_kernel

# A float32 holds this many random bits exactly.
_BITS = 24


def _fraction(words: tk.View, bits: int = _BITS) -> tk.View:
    return tk.cast(words >> 32 - bits, tk.f32) * 2.0**-bits


def _reference_fraction(words: Array, bits: int = _BITS) -> Array:
    return np.asarray(np.ldexp(words >> 32 - bits, -bits))


class Drawing(VectorOperator):
    """`seed` is the key, and `offset` picks one of its independent sequences.

    With neither, each launch takes the next sequence of its device.
    """

    temporaries = 5
    launch_scalars = ("seed", "offset")

    def seed_with(self, seed: int | None, offset: int | None) -> None:
        self.needs_seed = seed is None and offset is None
        seed, offset = (0 if number is None else number for number in (seed, offset))
        for name, value, limit in (("seed", seed, WORD**2), ("offset", offset, WORD)):
            if whole_number(value, f"{self.name}: {name}", least=0) >= limit:
                raise OpbaseError(f"{self.name}: {name} must be below {limit}, not {value}")
        self.seed, self.offset = seed, offset

    def draws(self, out: tk.View, **tiling: Any) -> Iterator[tuple[Box, tk.View, tk.View]]:
        """A grid over a flat tensor, with two random words for each element."""
        if out.size > WORD:
            raise OpbaseError(f"{self.name} draws at most {WORD:,} values, not {out.size:,}")
        for box, _ in boxes([out], **tiling):
            counters = tk.arange(box.of(out).shape[0], tk.u32, box.start(0))
            yield box, *random_tiles(self.seed, counters, self.offset)

    def words(self, shape: Shape) -> list[Array]:
        return [
            x.reshape(shape) for x in random_words(self.seed, np.arange(prod(shape)), self.offset)
        ]


class Distribution(Drawing):
    result_dtypes: tuple[DType, ...] = FLOATS

    def shape_as(self, shape: Sequence[int], dtype: DTypeLike) -> None:
        self.result = Layout.dense(as_shape(shape), as_dtype(dtype))
        self.choice("dtype", self.result.dtype.label, [each.label for each in self.result_dtypes])

    def sample(self, first: tk.View, second: tk.View) -> tk.View:
        raise NotImplementedError

    def infer(self) -> Layout:
        return self.result

    def compute(self, out: tk.View, **tiling: Any) -> None:
        flat = out.reshape(out.size)
        for box, first, second in self.draws(flat, **tiling):
            box.store(self.sample(first, second), flat)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        for offset, shape in enumerate(RAGGED_SHAPES):
            seed = int(rng.integers(2**63))
            yield Example(
                [], {"shape": shape, "dtype": dtype.label, "seed": seed, "offset": offset}
            )

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {size: Example([], {"shape": shape}) for size, shape in BENCHMARK_SHAPES.items()}


@register_kernel("uniform")
class Uniform(Distribution):
    """Values spread evenly from `low` to `high`. With the default bounds none reaches 1."""

    def init(
        self,
        *,
        shape: Sequence[int],
        dtype: DTypeLike = "float32",
        low: float = 0,
        high: float = 1,
        seed: int | None = None,
        offset: int | None = None,
    ) -> None:
        self.shape_as(shape, dtype)
        self.seed_with(seed, offset)
        self.low, self.high = self.number("low", low), self.number("high", high, least=low)
        for key, bound in (("low", low), ("high", high)):
            self.check_holds(self.result.dtype, key, bound)
        # No more bits than the dtype holds, so that no value rounds up to the bound.
        self.bits = self.result.dtype.finfo.nmant + 1

    def sample(self, first: tk.View, second: tk.View) -> tk.View:
        return _fraction(first, self.bits) * float(self.high - self.low) + float(self.low)

    def reference(self) -> Array:
        fraction = _reference_fraction(self.words(self.result.shape)[0], self.bits)
        return self.low + (self.high - self.low) * fraction


@register_kernel("normal")
class Normal(Distribution):
    """Gaussian values, by the Box-Muller transform."""

    ulps = 16

    def init(
        self,
        *,
        shape: Sequence[int],
        dtype: DTypeLike = "float32",
        mean: float = 0,
        std: float = 1,
        seed: int | None = None,
        offset: int | None = None,
    ) -> None:
        self.shape_as(shape, dtype)
        self.seed_with(seed, offset)
        self.mean, self.std = self.number("mean", mean), self.number("std", std, least=0)
        for key, value in (("mean", mean), ("std", std)):
            self.check_holds(self.result.dtype, key, value)

    def sample(self, first: tk.View, second: tk.View) -> tk.View:
        radius = tk.sqrt(tk.log(1.0 - _fraction(first)) * -2.0)
        return radius * tk.cos(_fraction(second) * (2 * pi)) * float(self.std) + float(self.mean)

    def reference(self) -> Array:
        u, v = map(_reference_fraction, self.words(self.result.shape))
        return np.asarray(self.mean + self.std * np.sqrt(-2 * np.log1p(-u)) * np.cos(2 * pi * v))


@register_kernel("bernoulli")
class Bernoulli(Distribution):
    """1 with probability `p`, and else 0."""

    ulps = 0
    dtypes = result_dtypes = (tk.boolean, *FLOATS, tk.i8, tk.u8, tk.i32)

    def init(
        self,
        *,
        shape: Sequence[int],
        dtype: DTypeLike = "bool",
        p: float = 0.5,
        seed: int | None = None,
        offset: int | None = None,
    ) -> None:
        self.shape_as(shape, dtype)
        self.seed_with(seed, offset)
        self.threshold = round(self.number("p", p, 0, 1) * 2**_BITS)

    def sample(self, first: tk.View, second: tk.View) -> tk.View:
        return compare(tk.less, first >> 32 - _BITS, self.threshold)

    def reference(self) -> Array:
        fraction = _reference_fraction(self.words(self.result.shape)[0])
        return np.asarray(fraction < self.threshold / 2**_BITS)


@register_kernel("dropout")
class Dropout(Drawing):
    """Zeroes the elements where `bernoulli` with this `p` and seed gives 1, and scales the rest.

    With `training` false it copies.
    """

    in_place = True

    def init(
        self,
        *,
        p: float = 0.5,
        training: bool = True,
        seed: int | None = None,
        offset: int | None = None,
    ) -> None:
        self.seed_with(seed, offset)
        self.p = self.number("p", p, 0, 1) * training
        self.threshold = round(self.p * 2**_BITS)
        self.scale = 1 / (1 - self.p) if self.p < 1 else 0.0

    def infer(self, x: Layout) -> Layout:
        return Layout.dense(x.shape, self.input_dtype(x))

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        if not self.p:
            move(x, out, **tiling)
            return
        x, out = x.reshape(x.size), out.reshape(out.size)
        for box, words, _ in self.draws(out, **tiling):
            kept = tk.cast(compare(tk.greater_equal, words >> 32 - _BITS, self.threshold), tk.f32)
            box.store(tk.cast(box.load(x), tk.f32) * kept * self.scale, out)

    def reference(self, x: Array) -> Array:
        kept = _reference_fraction(self.words(x.shape)[0]) >= self.threshold / 2**_BITS
        return np.asarray(x * kept * self.scale)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield from (Example([shape], {"p": 0.3, "seed": 7}) for shape in RAGGED_SHAPES)
        yield from (Example([(5, 7)], attrs) for attrs in ({"p": 1}, {"training": False}))

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {size: Example([shape], {"p": 0.1}) for size, shape in BENCHMARK_SHAPES.items()}
