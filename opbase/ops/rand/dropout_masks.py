"""Dropout in two steps, with a mask of one bit for each element."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, Shape, ceil_div, round_up
from opbase.ops.rand.distributions import Drawing
from opbase.ops.rand.threefry import WORD
from opbase.ops.templates.boxes import boxes
from opbase.ops.templates.transfers import load_float32
from opbase.ops.templates.vector import FLOATS, VectorOperator
from opbase.runtime.arguments import as_shape
from opbase.runtime.operators.examples import BENCHMARK_SHAPES, RAGGED_SHAPES, Example
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel

_DIGITS = 16  # of a probability, in binary
_GOLDEN_RATIO = 0x9E3779B9  # spreads neighbouring seeds


def _hashed(counters: Any, first_key: Any, second_key: Any) -> Any:
    """MurmurHash3's finaliser (Appleby, 2011) with two keys, on a tile or an array of uint32."""
    x = counters + first_key
    x = (x ^ x >> 16) * 0x85EBCA6B + second_key
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@register_kernel("dropout_gen_mask")
class DropoutGenMask(Drawing):
    """Bytes in which each bit is set with probability `keep`, rounded to 16 bits.

    A card draws these off the AI cores, so this uses a hash, at a fifth of Threefry's cost.
    """

    ulps, dtypes = 0, (tk.u8,)

    def init(
        self,
        *,
        shape: Sequence[int],
        keep: float = 0.5,
        seed: int | None = None,
        offset: int | None = None,
    ) -> None:
        self.seed_with(seed, offset)
        self.result = Layout.dense(as_shape(shape), tk.u8)
        self.threshold = round(self.number("keep", keep, 0, 1) * 2**_DIGITS)
        self.length = ceil_div(self.result.size, 4)  # in words
        if _DIGITS * self.length > WORD:
            raise OpbaseError(f"{self.name} draws at most {4 * WORD // _DIGITS:,} bytes")

    def infer(self) -> Layout:
        return self.result

    def bits(self, counters: Any, full: Callable[[Any], Any]) -> Any:
        """A word for each counter. `full` makes a word of a number.

        From `keep`'s last digit to its first: OR with a random word turns a probability p into
        (1 + p) / 2, and AND into p / 2.
        """
        low, high = self.seed % WORD, self.seed // WORD % WORD
        first_key = full(low) * _GOLDEN_RATIO
        second_key = _hashed(full(high), first_key, full(self.offset))
        bits = (counters & 0) + (WORD - 1) * (self.threshold >> _DIGITS)
        for digit in range(_DIGITS):
            if self.threshold % (2 << digit):
                words = _hashed(counters, first_key + digit * self.length, second_key)
                bits = bits | words if self.threshold >> digit & 1 else bits & words
        return bits

    def compute(self, out: tk.View, *, tile: int, buffers: int, cores: int | None) -> None:
        words = min(ceil_div(tile, 32) * 8, self.length)
        parts = out.reshape(out.size).tiles(4 * words)
        for n in tk.grid(ceil_div(self.length, words), cores=cores):
            counters = tk.arange(words, tk.u32, n * words)
            bits = self.bits(counters, lambda number: tk.full(tk.UB(), (1,), number, tk.u32))
            tk.copy(tk.buffered(tk.bitcast(bits, tk.u8), buffers)[: parts[n].shape[0]], parts[n])

    def default_tile(self, chip: Chip, inputs: Sequence[Layout], tiling: Tiling) -> int:
        """It counts bytes, and the work is in words."""
        per_core = ceil_div(self.result.size, tiling["cores"] or chip.vector_cores)
        return min(round_up(max(per_core, 1), 256), chip.buffers.ub // 8)

    def reference(self) -> Array:
        counters = np.arange(self.length, dtype=np.uint32)
        words = self.bits(counters, lambda number: np.array([number], np.uint32))
        return np.asarray(words.view(np.uint8)[: self.result.size].reshape(self.result.shape))

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield from (Example([], {"shape": s, "keep": 0.7, "seed": 7}) for s in RAGGED_SHAPES)
        yield from (Example([], {"shape": (9,), "keep": keep, "seed": 7}) for keep in (0, 1))

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {k: Example([], {"shape": [prod(s) // 8]}) for k, s in BENCHMARK_SHAPES.items()}


@register_kernel("dropout_do_mask")
class DropoutDoMask(VectorOperator):
    """`x * scale` where the mask has its bit set, and `x * 0` elsewhere.

    With L = ceil(x.size / 8) bytes, element n has bit n // L of byte n % L.
    """

    dtypes, temporaries = FLOATS, 4

    def init(self, *, scale: float = 1) -> None:
        self.scale = self.number("scale", scale)

    def infer(self, x: Layout, mask: Layout) -> Layout:
        if (mask.dtype, mask.shape) != (tk.u8, (ceil_div(x.size, 8),)):
            raise invalid_tensor(f"{self.name} takes a row of uint8 with a bit for each element")
        return Layout.dense(x.shape, self.input_dtype(x))

    def default_tile(self, chip: Chip, inputs: Sequence[Layout], tiling: Tiling) -> int:
        """It counts bytes of the mask."""
        per_core = ceil_div(inputs[1].size, tiling["cores"] or chip.vector_cores)
        return min(super().default_tile(chip, inputs, tiling), round_up(max(per_core, 1), 1024))

    def compute(self, x: tk.View, mask: tk.View, out: tk.View, **tiling: Any) -> None:
        x, out, length = x.reshape(x.size), out.reshape(out.size), mask.size
        for box, _ in boxes([mask], **tiling):
            bits = tk.cast(box.load(mask), tk.i32)
            for bit in tk.loop(ceil_div(x.size - box.start(0), length)):
                start = bit * length + box.start(0)
                part = slice(start, start + bits.shape[0])
                values = load_float32(x[part], box.buffers)
                kept = tk.cast((bits[: values.shape[0]] >> bit) & 1, tk.f32)
                result = tk.cast(values * (kept * float(self.scale)), out.dtype)
                tk.copy(tk.buffered(result, box.buffers), out[part])

    def reference(self, x: Array, mask: Array) -> Array:
        kept = np.unpackbits(mask[None], axis=0, bitorder="little").ravel()[: x.size]
        return np.asarray(x * (kept.reshape(x.shape) * self.scale))

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield from (cls._example(rng, shape) for shape in (*RAGGED_SHAPES, (9,)))

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {size: cls._example(rng, shape) for size, shape in BENCHMARK_SHAPES.items()}

    @staticmethod
    def _example(rng: np.random.Generator, shape: Shape) -> Example:
        mask = rng.integers(256, size=ceil_div(prod(shape), 8), dtype=np.uint8)
        return Example([shape, mask], {"scale": 1.25})
