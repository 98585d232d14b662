"""After a buffer overflow, looks for the largest tiling that fits."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import Any

from opbase.core.errors import OpbaseError
from opbase.tile.checks.capacity import BufferOverflow, check_stages
from opbase.tile.ir.nodes import TracedKernel

# Settings below this count slots or splits, not elements; tiles are multiples of it.
_STEP = 16
_NOT_SIZES = ("cores", "bypass")


def largest_fitting(
    tiling: Mapping[str, Any], traced: Callable[[dict[str, Any]], TracedKernel]
) -> str:
    """The tile sizes of `tiling`, shrunk in proportion until the kernel fits; or nothing."""
    sizes = {k: v for k, v in tiling.items() if k not in _NOT_SIZES and _largest(v) > _STEP}
    top = max(map(_largest, sizes.values()), default=0)
    failures: dict[int, OpbaseError] = {}

    def shrunk(largest: int) -> dict[str, Any]:
        return {key: _scaled(value, largest, top) for key, value in sizes.items()}

    def overflows(largest: int) -> bool:
        try:
            check_stages(traced({**tiling, **shrunk(largest)}))
        except OpbaseError as error:
            failures[largest] = error
        return isinstance(failures.get(largest), BufferOverflow)

    candidates = range(_STEP, top, _STEP)
    fitting = candidates[: bisect_left(candidates, True, key=overflows)]
    if not fitting or fitting[-1] in failures:
        return ""
    return ", ".join(f"{key}={value}" for key, value in shrunk(fitting[-1]).items())


def _largest(value: Any) -> int:
    if isinstance(value, tuple):
        return max(map(_largest, value), default=0)
    return value if isinstance(value, int) else 0


def _scaled(value: Any, largest: int, top: int) -> Any:
    if isinstance(value, tuple):
        return tuple(_scaled(each, largest, top) for each in value)
    if _largest(value) <= _STEP:
        return value
    return max(value * largest // top // _STEP * _STEP, _STEP)
