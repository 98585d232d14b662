"""Atomic operations on elements of global memory."""

from collections.abc import Callable

import numpy as np

from opbase.core.dtypes import Array

_OPERATIONS: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "max": np.maximum, "min": np.minimum, "umax": np.maximum, "umin": np.minimum,
    "exch": lambda _, new: new, "cas": lambda _, new: new,
}  # fmt: skip


def apply_atomic(
    kind: str, flat: Array, positions: Array, values: Array, expected: Array | None = None
) -> Array:
    """Applies them in order, and gives what each found. A `kind_bits` sees floats as integers."""
    name, dtype = kind.removesuffix("_bits"), flat.dtype
    if name != kind or name.startswith("u"):
        bits = f"{'u' if name.startswith('u') else 'i'}{dtype.itemsize}"
        flat, values = flat.view(bits), values.view(bits)
        expected = None if expected is None else expected.view(bits)
    old, waiting = np.empty_like(values), np.arange(len(positions))
    while len(waiting):
        firsts = np.unique(positions[waiting], return_index=True)[1]
        now, waiting = waiting[firsts], np.delete(waiting, firsts)
        old[now] = found = flat[positions[now]]
        new = _OPERATIONS[name](found, values[now])
        flat[positions[now]] = (
            new if expected is None else np.where(found == expected[now], new, found)
        )
    return old.view(dtype)
