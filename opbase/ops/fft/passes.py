"""The discrete Fourier transform as matmuls (Cooley and Tukey; Bluestein for large primes).

Data is float32, as part × outer × length × inner: `part` is real or imaginary, and `outer` and
`inner` run over independent transforms. A pass multiplies by the DFT matrix of one factor of the
length. Its result is rotated and reordered, after which that factor belongs to `inner`.
"""

from collections.abc import Callable

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array
from opbase.core.layout import Shape, ceil_div
from opbase.ops.blas.defaults import complete
from opbase.ops.blas.epilogue import Output
from opbase.ops.blas.gemm import gemm
from opbase.ops.blas.policy import Problem
from opbase.ops.fft.moves import move
from opbase.ops.templates.compose import inline

# Up to this size, a prime's dense matrix costs less than two transforms of twice the length.
_LARGEST_PRIME = 521
_VECTOR_TILE = (32, 128)


def transform(source: tk.View, target: tk.View, sign: int, scale: float, radix: int) -> None:
    """`target[k] = scale * Σ source[j] exp(sign 2πi jk / n)`, for as many k as `target` has."""
    parts, outer, n, inner = source.dims
    factors = _factors(n, radix)
    if max(factors) > max(_LARGEST_PRIME, radix):
        _by_convolution(source, target, sign, scale, radix)
        return
    data = _planes(parts, outer, n, inner)
    move(source, data)
    move(_passes(data, factors, sign, scale, target.dims[2]), target)


def _factors(n: int, radix: int) -> list[int]:
    """As few as can be, and alike. Only a prime is larger than `radix`."""
    primes, prime = [], 2
    while prime * prime <= n:
        if n % prime:
            prime += 1
        else:
            primes.append(prime)
            n //= prime
    primes.append(n)
    for count in range(1, len(primes)):
        factors = [1] * count
        for prime in reversed(primes):
            factors[factors.index(min(factors))] *= prime
        if all(factor <= radix or factor in primes for factor in factors):
            return factors
    return primes


def _passes(data: tk.View, factors: list[int], sign: int, scale: float, kept: int) -> tk.View:
    """The first `kept` terms of the transform. The last pass leaves out the others."""
    parts, outer, n, inner = data.dims
    first, rest = factors[0], n // factors[0]
    terms = kept if rest == 1 else first
    result = _planes(2, outer, terms * rest, inner)
    matrix = _dft_matrix(terms, first, parts, sign, scale if rest == 1 else 1)
    rows, out = (v.permute(1, 0, 2, 3).reshape(outer, -1, rest * inner) for v in (data, result))
    _multiply(matrix, rows, out)
    if rest == 1:
        return result
    twiddles = _table((1, rest, first, 1), lambda: _roots(rest, first, n, sign))
    transposed = _planes(2, outer, rest, first * inner)
    source = result.reshape(2, outer, first, rest, inner).permute(0, 1, 3, 2, 4)
    move(source, transposed.reshape(*source.dims), twiddles)
    later = _passes(transposed, factors[1:], sign, scale, ceil_div(kept, first))
    return later.reshape(2, outer, -1, inner)[:, :, :kept]


def _by_convolution(source: tk.View, target: tk.View, sign: int, scale: float, radix: int) -> None:
    _, outer, n, inner = source.dims
    size, kept = 1 << (2 * n - 2).bit_length(), target.dims[2]

    def chirp() -> Array:
        return _turns(sign * np.arange(n) ** 2, 2 * n)

    def response() -> Array:
        half = chirp().conj()
        return np.fft.fft(np.concatenate([half, np.zeros(size - 2 * n + 1), half[:0:-1]])) / size

    chirps, factors = _table((1, n, 1), chirp), _factors(size, radix)
    data, filtered = _planes(2, outer, size, inner), _planes(2, outer, size, inner)
    stored = data.permute(1, 0, 2, 3)
    inline("fill", [], [stored], shape=stored.dims, dtype=tk.f32, value=0)
    move(source, data[:, :, :n], chirps)
    move(_passes(data, factors, -1, 1, size), filtered, _table((1, size, 1), response))
    move(_passes(filtered, factors, 1, scale, kept), target, chirps[:, :, :kept])


def _planes(parts: int, outer: int, n: int, inner: int) -> tk.View:
    return tk.scratch((outer, parts, n, inner), tk.f32).permute(1, 0, 2, 3)


def _roots(rows: int, cols: int, n: int, sign: int) -> Array:
    return _turns(sign * np.outer(np.arange(rows), np.arange(cols)), n)


def _turns(steps: Array, in_a_circle: int) -> Array:
    return np.asarray(np.exp(2j * np.pi / in_a_circle * (steps % in_a_circle)))


def _table(shape: Shape, make: Callable[[], Array]) -> tk.View:
    def parts() -> Array:
        values = make()
        return np.stack([values.real, values.imag])

    return tk.constant((2, *shape), tk.f32, parts)


def _dft_matrix(terms: int, n: int, parts: int, sign: int, scale: float) -> tk.View:
    """As a real matrix, which takes the real parts above the imaginary ones."""

    def make() -> Array:
        roots = _roots(terms, n, n, sign) * scale
        return np.block([[roots.real, -roots.imag], [roots.imag, roots.real]])[:, : parts * n].T

    return tk.constant((parts * n, 2 * terms), tk.f32, make).T


def _multiply(matrix: tk.View, rows: tk.View, out: tk.View) -> None:
    (m, k), (outer, _, n), chip = matrix.dims, rows.dims, tk.chip()
    if "float32" in chip.cube.depth:
        gemm(matrix, rows, Output(out), complete({}, Problem(m, n, k, tk.f32, outer), chip))
    else:
        _multiply_on_vector(matrix, rows, out)
    tk.barrier()


def _multiply_on_vector(matrix: tk.View, rows: tk.View, out: tk.View) -> None:
    height, width = _VECTOR_TILE
    outer, m, n = out.dims
    for number, i, j in tk.grid(outer, ceil_div(m, height), ceil_div(n, width)):
        target = out[number].tiles(height, width)[i, j]
        total = tk.full(tk.UB(2), target.shape, 0, tk.f32)
        for term in tk.loop(matrix.dims[1]):
            column = tk.copy(matrix[:, term].tiles(height)[i], tk.UB(2))
            row = tk.copy(rows[number, term].tiles(width)[j], tk.UB(2))
            tk.add(total, column[:, None] * row, out=total)
        tk.copy(total, target)
