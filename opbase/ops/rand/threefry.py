"""Threefry-2x32 with 20 rounds (Salmon and others, 2011), as a tile kernel and in NumPy.

It turns a key and a counter into two random words, with only adds, rotations and exclusive ors.
"""

from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array

WORD = 1 << 32
_ROUNDS = 20
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def _key_words(key: Any) -> list[Any]:
    low, high = key % WORD, key // WORD % WORD
    return [low, high, low ^ high ^ _PARITY]


def _injection(words: list[Any], n: Any) -> tuple[Any, Any]:
    """What is added to the two words at the start, and after each group of four rounds."""

    def word(position: Any) -> Any:
        return tk.select(position == 0, words[0], tk.select(position == 1, words[1], words[2]))

    return word(n % 3), (word((n + 1) % 3) + n) % WORD


def random_tiles(key: tk.Int, counters: tk.View, stream: tk.Int) -> tuple[tk.View, tk.View]:
    """Two tiles of words, for the counter pairs (counters, stream)."""
    words = _key_words(key)
    x = counters + words[0]
    y = tk.full(tk.UB(), x.shape, (stream + words[1]) % WORD, tk.u32)
    for group in tk.loop(_ROUNDS // 4):
        for step in tk.loop(4):
            bits = tk.lookup(_ROTATIONS, group % 2 * 4 + step)
            tk.add(x, y, out=x)
            tk.bitwise_xor((y << bits) | (y >> 32 - bits), x, out=y)
        first, second = _injection(words, group + 1)
        tk.add(x, first, out=x)
        tk.add(y, second, out=y)
    return x, y


def random_words(key: int, counters: Array, stream: int) -> tuple[Array, Array]:
    x: Array = counters.astype(np.uint32)
    y: Array = np.full(counters.shape, stream, np.uint32)
    for group in range(_ROUNDS // 4 + 1):
        first, second = _injection(_key_words(key), group)
        for bits in _ROTATIONS[(group - 1) % 2 * 4 :][:4] if group else ():
            x = x + y
            y = (y << bits | y >> 32 - bits) ^ x
        x, y = x + np.uint32(first), y + np.uint32(second)
    return x, y
