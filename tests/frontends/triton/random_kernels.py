"""Seeded kernels that mix control flow, indices, masks and tiles. All arithmetic is exact."""

import random

ROWS, COLUMNS, SIZE = 4, 16, 256
_HEAD = f"""\
import triton
import triton.language as tl
from triton.language.extra.cann import extension

@triton.jit
def kernel(x, ints, out, n):
    pid = tl.program_id(0)
    rows, columns = tl.arange(0, {ROWS})[:, None], tl.arange(0, {COLUMNS})[None, :]
    at = rows * {COLUMNS} + columns
    out += pid * {SIZE * 2}
    s0, s1, s2 = pid + n, tl.load(ints + pid), n - 3
    i0, i1, i2 = at, rows * 2 + columns + pid, tl.load(ints + at)
    t0, t1, t2 = tl.load(x + at), tl.load(x + at + 64), tl.zeros(({ROWS}, {COLUMNS}), tl.float32)
    p0, p1 = x + at, x + 100 + columns + rows * 0
"""
_TAIL = """\
    tl.store(out + at, t0)
    tl.store(out + at + 64, t1)
    tl.store(out + at + 128, t2 + tl.load(p0) - tl.load(p1))
    tl.store(out + at + 192, (i0 + 3 * i1 - i2 + s0 + 5 * s1 - s2).to(tl.float32))
"""
_FORMS = {
    "s": ("{s} + {k}", "{s} - {s}", "{s} * 2 % 11", "{s} // 3", "tl.minimum({s}, {s})",
          "tl.load(ints + ({s} & 63))", "tl.sum({i} & 1)", "tl.where({c}, {s}, {k})"),
    "i": ("{i} + {s}", "{i} - {i}", "{i} + {k}", "{i} * 2 % 9", "{i} // 4", "{i} % 8", "{s} - {i}",
          "at + {s}", "columns * 2 + rows", "tl.where({m}, {i}, {i})", "tl.minimum({i}, {s})",
          "{i} * {k}", "tl.max({i}, 1)[:, None] + columns"),
    "t": ("{t} + {t}", "{t} - {i}", "-{t}", "{t} + {s}", "tl.maximum({t}, {t})", "tl.load({p})",
          "tl.where({m}, {t}, {t})", "tl.where({c}, {t}, {t})", "tl.load({p}, {m}, 3.0)",
          "tl.load(x + ({i} & 255))", "tl.load(x + i1, (i1 >= 0) & (i1 < 256), {t})",
          "tl.max({t}, 0)[None, :] - {t}", "tl.min({t}, 1)[:, None] + 0 * at", "{i}.to(tl.float32)",
          "tl.load(out + at + 256)", "tl.trans({t}).reshape(4, 16)",
          "extension.insert_slice({t}, extension.extract_slice({t}, (1, 8), (2, 8), (1, 1)), "
          "({s} & 1, 0), (2, 8), (1, 1))"),
    "p": ("x + at + ({s} & 63)", "x + ({i} & 127)", "x + columns * 4 + rows", "x + 200 - at"),
    "m": ("{i} < {s}", "{i} >= {k}", "(columns < {s}) & (rows <= {s})", "{t} > {t}", "{i} == {s}",
          "({m}) & ({m})", "({m}) | ({m})", "(columns > {s}) & (at >= 0)",
          "({m}) & (at * 0 + {s} > 2)"),
    "c": ("{s} > {s}", "{s} % 2 == 0", "pid == 1", "tl.sum({t}) > 0"),
}  # fmt: skip


class _Writer:
    def __init__(self, seed):
        self.rng, self.loops = random.Random(seed), 0

    def __getitem__(self, kind):
        if kind == "k":
            return self.rng.randint(1, 9)
        if kind in "mc":
            return self.expression(kind)
        return f"{kind}{self.rng.randrange(2 if kind == 'p' else 3)}"

    def expression(self, kind):
        return self.rng.choice(_FORMS[kind]).format_map(self)

    def block(self, depth):
        lines = [line for _ in range(self.rng.randint(2, 4)) for line in self.statement(depth)]
        return ["    " + line for line in lines]

    def statement(self, depth):
        choice, kind = self.rng.randrange(14 if depth < 2 else 10), self.rng.choice("sittip")
        if choice < 7:
            return [f"{self[kind]} = {self.expression(kind)}"]
        if choice == 7:
            return [f"{kind}0, {kind}1 = {kind}1, {kind}0"]
        if choice == 8:
            return [f"{self['p']} += 1"]
        if choice == 9:
            return [f"tl.store(out + at + 256, {self['t']}, {self['m']})"]
        if choice == 10:
            return [f"if {self['c']}:", *self.block(depth + 1), "else:", *self.block(depth + 1)]
        if choice == 11:
            return [f"if {self['c']}:", *self.block(depth + 1)]
        self.loops += 1
        k, count = f"k{self.loops}", self.rng.choice(["3", f"{self['s']} & 3"])
        body = [*self.block(depth + 1), f"    {self['s']} += {k}"]
        if choice == 12:
            return [f"for {k} in range({count}):", *body]
        return [f"{k} = pid * 0 + ({count})", f"while {k} > 0:", *body, f"    {k} -= 1"]


def source_of(seed):
    writer = _Writer(seed)
    return _HEAD + "\n".join(writer.block(0) + writer.block(0)) + "\n" + _TAIL
