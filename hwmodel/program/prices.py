"""Remembers what each piece of work costs on a chip. Kernels of all shapes have the same tiles."""

from collections.abc import Callable
from functools import lru_cache, partial

from hwmodel.program.costs import Cost, cost_of
from hwmodel.program.instructions import Work
from hwmodel.spec.chip import Chip

_MOST_CHIPS, _MOST_PRICES = 16, 4096
# By the chip's id, which stays its own for as long as the function holds the chip.
_by_chip: dict[int, Callable[[Work], Cost]] = {}


def prices_on(chip: Chip) -> Callable[[Work], Cost]:
    prices = _by_chip.get(id(chip))
    if prices is None:
        if len(_by_chip) >= _MOST_CHIPS:
            forget_prices()
        remember = lru_cache(_MOST_PRICES, typed=True)
        prices = _by_chip[id(chip)] = remember(partial(cost_of, chip=chip))
    return prices


def forget_prices() -> None:
    _by_chip.clear()
