"""Python's operators on tiles, each standing for one vector instruction."""

from collections.abc import Callable
from typing import Any, TypeVar

Tile = TypeVar("Tile")
# By opcode. The instructions are built on views, and enter themselves here.
INSTRUCTIONS: dict[str, Callable[..., Any]] = {}


def _instruction(
    opcode: str, swapped: bool = False, in_place: bool = False
) -> Callable[[Tile, Any], Tile]:
    def method(tile: Tile, other: Any) -> Tile:
        operands = (other, tile) if swapped else (tile, other)
        result: Tile = INSTRUCTIONS[opcode](*operands, out=tile if in_place else None)
        return result

    return method


def _unary(opcode: str) -> Callable[[Tile], Tile]:
    return lambda tile: INSTRUCTIONS[opcode](tile)


class Arithmetic:
    __array_ufunc__ = None

    __add__, __radd__ = _instruction("add"), _instruction("add", swapped=True)
    __sub__, __rsub__ = _instruction("sub"), _instruction("sub", swapped=True)
    __mul__, __rmul__ = _instruction("mul"), _instruction("mul", swapped=True)
    __truediv__, __rtruediv__ = _instruction("div"), _instruction("div", swapped=True)
    __and__, __or__ = _instruction("and"), _instruction("or")
    __xor__, __invert__ = _instruction("xor"), _unary("not")
    __lshift__, __rshift__ = _instruction("shift_left"), _instruction("shift_right")
    __lt__, __le__ = _instruction("less"), _instruction("less_equal")
    __gt__, __ge__ = _instruction("greater"), _instruction("greater_equal")
    __neg__, __abs__ = _unary("neg"), _unary("abs")
    __pow__ = _instruction("power")
    __iadd__, __isub__ = _instruction("add", in_place=True), _instruction("sub", in_place=True)
    __imul__, __itruediv__ = _instruction("mul", in_place=True), _instruction("div", in_place=True)
