"""What each collective sends, and the values that it leaves on each rank."""

from collections.abc import Sequence

import numpy as np

from hwmodel.system.fabric import Round
from opbase.core.dtypes import Array, as_dtype
from opbase.core.errors import OpbaseError, unknown
from opbase.runtime.distributed.rendezvous import Exchange

_REDUCTIONS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}


def checked_reduction(op: str) -> str:
    if op not in _REDUCTIONS:
        raise OpbaseError(unknown("reduction", op, _REDUCTIONS))
    return op


def all_reduce(size: int, ranks: int, op: str = "sum") -> Exchange:
    """`size` is that of each rank's input, in bytes, here and below."""
    rounds = (Round(size / ranks, reduces=True), Round(size / ranks))
    return Exchange("all_reduce", rounds, lambda inputs: [_reduced(inputs, op)] * ranks)


def reduce_scatter(size: int, ranks: int, op: str = "sum") -> Exchange:
    rounds = (Round(size / ranks, reduces=True),)
    return Exchange("reduce_scatter", rounds, lambda inputs: np.split(_reduced(inputs, op), ranks))


def all_gather(size: int, ranks: int) -> Exchange:
    return Exchange("all_gather", (Round(size),), lambda inputs: [np.concatenate(inputs)] * ranks)


def all_to_all(size: int, ranks: int) -> Exchange:
    def values(inputs: Sequence[Array]) -> list[Array]:
        return [received.ravel() for received in np.split(np.stack(inputs), ranks, axis=1)]

    return Exchange("all_to_all", (Round(size / ranks, personal=True),), values)


def broadcast(size: int, ranks: int, root: int) -> Exchange:
    """The root scatters its pieces, and all gather them. `root` is a position in the group."""
    rounds = (Round(size / ranks),) * 2
    return Exchange("broadcast", rounds, lambda inputs: [inputs[root]] * ranks, (root,))


def _reduced(inputs: Sequence[Array], op: str) -> Array:
    """In order of rank, with floats accumulated in float32."""
    dtype = inputs[0].dtype
    total = inputs[0].astype(np.float32 if as_dtype(dtype).is_float else dtype)
    with np.errstate(all="ignore"):
        for values in inputs[1:]:
            _REDUCTIONS[op](total, values.astype(total.dtype, copy=False), out=total)
        return total.astype(dtype, copy=False)
