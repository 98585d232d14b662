"""Threefry-2x32 with 20 rounds (Salmon and others, 2011), as a tile kernel and in NumPy.

It turns a key and a counter into two random words, with only adds, rotations and exclusive ors.
"""

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array

WORD = 1 << 32
_ROUNDS = 20
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def _injections(key: int) -> list[tuple[int, int]]:
    """What is added to the two words at the start, and after every fourth round."""
    words = [key % WORD, key // WORD]
    words.append(words[0] ^ words[1] ^ _PARITY)
    return [(words[n % 3], (words[(n + 1) % 3] + n) % WORD) for n in range(_ROUNDS // 4 + 1)]


def random_tiles(key: int, counters: tk.View, stream: int) -> tuple[tk.View, tk.View]:
    """Two tiles of words, for the counter pairs (counters, stream)."""
    firsts, seconds = zip(*_injections(key), strict=True)
    x = counters + firsts[0]
    y = tk.full(tk.UB(), x.shape, (stream + seconds[0]) % WORD, tk.u32)
    for group in tk.loop(_ROUNDS // 4):
        for step in tk.loop(4):
            bits = tk.lookup(_ROTATIONS, group % 2 * 4 + step)
            tk.add(x, y, out=x)
            tk.bitwise_xor((y << bits) | (y >> 32 - bits), x, out=y)
        tk.add(x, tk.lookup(firsts, group + 1), out=x)
        tk.add(y, tk.lookup(seconds, group + 1), out=y)
    return x, y


def random_words(key: int, counters: Array, stream: int) -> tuple[Array, Array]:
    x: Array = counters.astype(np.uint32)
    y: Array = np.full(counters.shape, stream, np.uint32)
    for group, (first, second) in enumerate(_injections(key)):
        for bits in _ROTATIONS[(group - 1) % 2 * 4 :][:4] if group else ():
            x = x + y
            y = (y << bits | y >> 32 - bits) ^ x
        x, y = x + np.uint32(first), y + np.uint32(second)
    return x, y
