"""Python's operators on tiles, each standing for one vector instruction."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opbase.tile.language.view import View


def _instruction(name: str, swapped: bool = False, in_place: bool = False) -> Callable[..., View]:
    def method(*operands: Any) -> View:
        # The instructions are built on views, so they can only be looked up once both exist.
        from opbase.tile.language import vector

        ordered, out = operands[::-1] if swapped else operands, operands[0] if in_place else None
        result: View = getattr(vector, name)(*ordered, out=out)
        return result

    return method


class Arithmetic:
    __array_ufunc__ = None

    __add__, __radd__ = _instruction("add"), _instruction("add", swapped=True)
    __sub__, __rsub__ = _instruction("sub"), _instruction("sub", swapped=True)
    __mul__, __rmul__ = _instruction("mul"), _instruction("mul", swapped=True)
    __truediv__, __rtruediv__ = _instruction("div"), _instruction("div", swapped=True)
    __and__, __or__ = _instruction("bitwise_and"), _instruction("bitwise_or")
    __xor__, __invert__ = _instruction("bitwise_xor"), _instruction("bitwise_not")
    __lshift__, __rshift__ = _instruction("shift_left"), _instruction("shift_right")
    __lt__, __le__ = _instruction("less"), _instruction("less_equal")
    __gt__, __ge__ = _instruction("greater"), _instruction("greater_equal")
    __neg__, __abs__ = _instruction("neg"), _instruction("absolute")
    __pow__ = _instruction("power")
    __iadd__, __isub__ = _instruction("add", in_place=True), _instruction("sub", in_place=True)
    __imul__, __itruediv__ = _instruction("mul", in_place=True), _instruction("div", in_place=True)
