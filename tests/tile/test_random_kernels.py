"""Random kernels, each run twice: traced and evaluated in batches, and step by step in NumPy."""

import random
from contextlib import nullcontext
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

import opbase.tile as tk


def _copy(source, target, atomic=False):
    if target is None:
        return source.copy()
    target[...] = source + target if atomic else source
    return target


def _fill(tile, value):
    tile[...] = value


def _mmad(acc, a, b, init):
    acc[...] = a @ b + (0 if init else acc)


NUMPY = SimpleNamespace(
    grid=lambda *counts: product(*map(range, counts)),
    loop=range,
    copy=_copy,
    fill=_fill,
    mmad=_mmad,
    add=np.add,
    sub=np.subtract,
    maximum=np.maximum,
    load=lambda element, most: int(element),
    cast=lambda tile, dtype: tile.astype(dtype),
    full=lambda space, shape, value, dtype: np.full(shape, value, dtype),
    alloc=lambda space, shape, dtype: np.full(shape, np.nan, dtype),
    reduce_max=lambda tile, axis: tile.max(axis, keepdims=True, initial=-np.inf),
    transpose=lambda tile: tile.T.copy(),
    when=nullcontext,
    **dict.fromkeys(["UB", "L1", "L0A", "L0B", "L0C"], lambda slots=1: None),
)


class VectorKernel:
    """Source text that works on three tiles of one shape, which clips at the tensor's edges."""

    def __init__(self, rng, rows, cols):
        self.rng, self.height, self.width = rng, rng.choice([1, 3, 8]), rng.choice([8, 16, 32])
        h, w = self.height, self.width
        self.lines = [
            f"for i, j in tk.grid({-(-rows // h)}, {-(-cols // w)}):",
            f" here = slice(i * {h}, i * {h} + {h}), slice(j * {w}, j * {w} + {w})",
            " a, b = tk.copy(x[here], tk.UB(2)), tk.copy(y[here], tk.UB())",
            " c = tk.full(tk.UB(), a.shape, 1.0, 'float32')",
            " tk.copy(a, out[here])",
        ]
        self.block(" ", ["i", "j"], 7)
        self.lines.append(" tk.copy(a + b + c + tk.copy(out[here], tk.UB()), out[here])")

    def number(self, indices, loads=True):
        one, other = self.rng.choices(indices, k=2)
        return self.rng.choice(
            [one, f"({one} + {other}) % 3", "1", "2"]
            + [f"tk.load(ids[{one} % 5], most=3) % 3"] * loads
        )

    def part(self, indices):
        start, count = self.number(indices, loads=False), self.number(indices)
        rows = self.rng.choice([":", f"{start}:", f":{count}", "::2", f"{start}:{start} + 2"])
        cols = self.rng.choice([":", "8:", ":8", ":5", f"({start}) * 8:", f":({count}) * 3"])
        again = self.part(indices) if self.rng.random() < 0.2 else ""
        return f"[{rows}, {cols}]{again}"

    def block(self, indent, indices, length):
        rng = self.rng
        for _ in range(length):
            kind = rng.random() if len(indent) < 4 else 1
            if kind < 0.15:
                index = f"k{len(indent)}"
                self.lines.append(f"{indent}for {index} in tk.loop({self.number(indices)}):")
                self.block(indent + " ", [*indices, index], 2)
            elif kind < 0.25:
                self.lines.append(f"{indent}WHEN {self.number(indices)} != 1 THEN")
                self.block(indent + " ", indices, 2)
            else:
                self.lines.append(indent + self.statement(indices))

    def statement(self, indices):
        rng, part = self.rng, self.part(indices)
        p, q, r = rng.choices("abc", k=3)
        combine = f"tk.{rng.choice(['add', 'sub', 'maximum'])}"
        return rng.choice(
            [
                f"{combine}({p}, {q}, out={r})",
                f"{combine}({p}{part}, {q}{part}, out={r}{part})",
                f"{combine}({p}{part}, {self.number(indices)}, out={r}{part})",
                f"{combine}({p}.T, {q}.T, out={r}.T)",
                f"{combine}({p}[0], {q}, out={r})",
                f"{combine}(tk.reduce_max({p}, {rng.choice([0, 1])}), {q}, out={r})",
                f"{combine}(({p}.reshape(-1) + 1).reshape(*a.shape), {q}, out={r})",
                f"{combine}({p}.reshape(-1), 1, out={r}.reshape(-1))",
                f"{combine}(tk.transpose({p}{part}).T, 1, out={r}{part})",
                f"tk.fill({r}{part}, {self.number(indices)})",
                f"tk.copy({p}{part}, {r}{part})",
                f"tk.copy({rng.choice(['x', 'y', 'out'])}[here]{part}, {r}{part})",
                f"tk.copy({p}{part}, out[here]{part}, atomic={rng.random() < 0.5})",
                f"tk.copy(tk.cast(tk.copy(ids[:1], tk.UB()), 'float32') + {p}, {r})",
            ]
        )


def cube_kernel(rng, rows, cols):
    """Products over a K that is skipped, repeated, reversed or drained along the way."""
    m, n, k = rng.choices([16, 32], k=3)
    steps = -(-cols // k)
    step = rng.choice(["s", "s", f"{steps - 1} - s", f"(s + i) % {steps}", "s // 2"])
    via = rng.choice(["{}", "tk.copy({}, tk.L1(2))"])
    a, b = via.format("x[top, inner]"), via.format("y[side, inner]")
    return [
        f"for i, j in tk.grid({-(-rows // m)}, {-(-min(rows, cols) // n)}):",
        f" top, side = slice(i * {m}, i * {m} + {m}), slice(j * {n}, j * {n} + {n})",
        f" result = out[:, :{min(rows, cols)}][top, side]",
        " acc = tk.alloc(tk.L0C(), result.shape, 'float32')",
        f" for s in tk.loop({rng.choice([steps, f'1 + (i + j) % {steps}'])}):",
        f"  inner = slice(({step}) * {k}, ({step}) * {k} + {k})",
        f"  a = tk.copy({a}, tk.L0A(2))",
        f"  b = tk.copy({b}[:result.shape[1]].T, tk.L0B(2))",
        f"  tk.mmad(acc, a, b, init={rng.choice(['s == 0', 's % 2 == 0'])})",
        f"  WHEN {rng.choice(['s == 1', 's < 0', 's == j'])} THEN",
        "   tk.copy(acc, result, atomic=True)",
        f"  WHEN {rng.choice(['s == 1', 's < 0'])} THEN",
        "   tk.mmad(acc[16:], a[16:], b, init=False)",
        " tk.copy(acc, result, atomic=True)",
    ]


def compiled(lines, language):
    opening, closing = ("with tk.when(", "):") if language is tk else ("if ", ":")
    body = "\n ".join(lines).replace("WHEN ", opening).replace(" THEN", closing)
    namespace = {"tk": language}
    exec(f"def kernel(x, y, ids, out):\n {body}", namespace)
    return namespace["kernel"]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_kernel_gives_what_numpy_gives(values_of, seed):
    rng, data = random.Random(seed), np.random.default_rng(seed)
    shape = rng.randint(1, 70), rng.randint(1, 70)
    lines = VectorKernel(rng, *shape).lines if seed % 4 else cube_kernel(rng, *shape)
    x, y, start = data.integers(-4, 5, (3, *shape)).astype(np.float32)
    inputs, expected = [x, y, data.integers(0, 4, 5, np.int32)], start.copy()
    compiled(lines, NUMPY)(*inputs, expected)
    result = values_of(compiled(lines, tk), inputs, start)
    np.testing.assert_array_equal(result, expected, "\n".join(lines))
