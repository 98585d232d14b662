"""The values of an accumulator. Matmuls are joined along K, and across tasks, before BLAS runs."""

from __future__ import annotations

from math import prod

import numpy as np

from opbase.core.dtypes import Array
from opbase.core.layout import Shape
from opbase.tile.evaluate.windows import Window

Factor = Window | Array
# float32 holds every sum of this many int8 products exactly.
_EXACT_INT8_DEPTH = 1024
_HF32_DROPPED_BITS = 13
# From this many multiplications on, a tile is worth a BLAS call of its own.
_LARGE_MATMUL = 1 << 21
_CHUNK = 1 << 16  # elements whose indices stay in the host's cache


class Widener:
    """Operands in float32, each converted once. NumPy multiplies narrower types without BLAS."""

    def __init__(self) -> None:
        self._wide: dict[tuple[int, str], tuple[Array, Array]] = {}

    def __call__(self, factor: Factor, mode: str) -> Factor:
        if not isinstance(factor, Window):
            return _widened(factor, mode)
        key = (id(factor.flat), mode)
        if key not in self._wide:
            self._wide[key] = factor.flat, _widened(factor.flat, mode)
        return Window(self._wide[key][1], factor.offsets, factor.shape, factor.strides)


def _widened(values: Array, mode: str) -> Array:
    is_large = values.dtype == np.float16 and values.size >= 16 * _CHUNK
    wide = _looked_up(values) if is_large else values.astype(np.float32, copy=False)
    if mode != "hf32":
        return wide
    half = np.uint32(1 << (_HF32_DROPPED_BITS - 1))
    bits = (wide.view(np.uint32) + half) >> _HF32_DROPPED_BITS << _HF32_DROPPED_BITS
    return np.where(np.isnan(wide), wide, bits.view(np.float32))


def _looked_up(halves: Array) -> Array:
    """NumPy widens float16 in software, and a table of all its values is quicker."""
    table = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    codes, wide = halves.ravel().view(np.uint16), np.empty(halves.size, np.float32)
    for start in range(0, len(codes), _CHUNK):
        table.take(codes[start : start + _CHUNK], out=wide[start : start + _CHUNK], mode="wrap")
    return wide.reshape(halves.shape)


class Accumulator:
    """`total + a @ b`, where the last matmul is still to be worked out."""

    def __init__(self, total: Array | None, shape: Shape, is_integer: bool) -> None:
        self.shape = shape
        self._total: Factor | None = total
        self._is_integer = is_integer
        self._pending: tuple[Factor, Factor] | None = None

    def add(self, a: Factor, b: Factor) -> None:
        if self._pending is not None:
            longer_a, longer_b = _joined(self._pending[0], a, 1), _joined(self._pending[1], b, 0)
            if longer_a is not None and longer_b is not None:
                self._pending = longer_a, longer_b
                return
            self.result()
        self._pending = a, b

    def result(self) -> Factor:
        """The values, which may still lie in the one matrix that BLAS made for all tasks."""
        if self._pending is not None:
            term = _matmul(*self._pending, self._is_integer)
            self._total = term if self._total is None else _array(term) + _array(self._total)
            self._pending = None
        assert self._total is not None
        return self._total

    def read(self) -> Array:
        self._total = _array(self.result())
        return self._total


def scaled(factors: list[Factor], scales: list[Array], block: int) -> list[Factor]:
    """A and B, each times its scales, which are repeated along K."""
    a, b = map(_array, factors)
    of_a, of_b = (scale.astype(np.float32) for scale in scales)
    depth = a.shape[2]
    return [a * of_a.repeat(block, 2)[:, :, :depth], b * of_b.repeat(block, 1)[:, :depth]]


def _array(factor: Factor) -> Array:
    return factor.read() if isinstance(factor, Window) else factor


def _joined(first: Factor, second: Factor, axis: int) -> Window | None:
    if not (isinstance(first, Window) and isinstance(second, Window)):
        return None
    if first.flat is not second.flat or first.strides != second.strides:
        return None
    if (second.offsets - first.offsets != first.shape[axis] * first.strides[axis]).any():
        return None
    shape = list(first.shape)
    shape[axis] += second.shape[axis]
    return Window(first.flat, first.offsets, tuple(shape), first.strides)


def _matmul(a: Factor, b: Factor, is_integer: bool) -> Factor:
    if isinstance(a, Window) and isinstance(b, Window):
        (starts_a, row), (starts_b, col) = (
            np.unique(f.offsets, return_inverse=True) for f in (a, b)
        )
        (m, k), n, tasks = a.shape, b.shape[1], len(a.offsets)
        if len(starts_a) * len(starts_b) <= 1.3 * tasks:
            rows = a.at(starts_a).read().reshape(-1, k)
            cols = b.at(starts_b).read().transpose(1, 0, 2).reshape(k, -1)
            whole, pitch = _multiply(rows, cols, is_integer), cols.shape[1]
            return Window(whole.ravel(), row * m * pitch + col * n, (m, n), (pitch, 1))
        if prod((m, n, k)) >= _LARGE_MATMUL:
            pairs = ((a.at(a.offsets[t : t + 1]), b.at(b.offsets[t : t + 1])) for t in range(tasks))
            return np.concatenate([_multiply(x.read(), y.read(), is_integer) for x, y in pairs])
    return _multiply(_array(a), _array(b), is_integer)


def _multiply(a: Array, b: Array, is_integer: bool) -> Array:
    if not is_integer:
        product: Array = a @ b
        return product
    parts = [slice(k, k + _EXACT_INT8_DEPTH) for k in range(0, a.shape[-1], _EXACT_INT8_DEPTH)]
    total: Array = (a[..., parts[0]] @ b[..., parts[0], :]).astype(np.int32)
    for part in parts[1:]:
        total += (a[..., part] @ b[..., part, :]).astype(np.int32)
    return total
