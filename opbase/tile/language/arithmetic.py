"""Python's operators on tiles. Each is one vector instruction, or an error that names the way."""

from collections.abc import Callable
from numbers import Number
from typing import Any, NoReturn, TypeVar

import numpy as np

from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.expr import Expr
from opbase.tile.language.builder import active

Tile = TypeVar("Tile")
# By opcode. The instructions are built on views, and enter themselves here.
INSTRUCTIONS: dict[str, Callable[..., Any]] = {}


def _plain(opcode: str) -> Callable[[Tile, Any], Tile]:
    return lambda tile, other: INSTRUCTIONS[opcode](tile, other)


def _swapped(opcode: str) -> Callable[[Tile, Any], Tile]:
    return lambda tile, other: INSTRUCTIONS[opcode](other, tile)


def _in_place(opcode: str) -> Callable[[Tile, Any], Tile]:
    return lambda tile, other: INSTRUCTIONS[opcode](tile, other, out=tile)


def _unary(opcode: str) -> Callable[[Tile], Tile]:
    return lambda tile: INSTRUCTIONS[opcode](tile)


def _comparison(opcode: str) -> Callable[[Any, Any], Any]:
    """With anything but tiles and numbers, as in `tile in (None, ...)`, it is only identity."""

    def compare(tile: Any, other: Any) -> Any:
        is_operand = isinstance(other, Arithmetic | Expr | Number | np.generic | np.ndarray)
        return INSTRUCTIONS[opcode](tile, other) if is_operand and active.get() else NotImplemented

    return compare


def _refused(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise KernelError(message)

    return refuse


class Arithmetic:
    __add__, __radd__, __iadd__ = _plain("add"), _swapped("add"), _in_place("add")
    __sub__, __rsub__, __isub__ = _plain("sub"), _swapped("sub"), _in_place("sub")
    __mul__, __rmul__, __imul__ = _plain("mul"), _swapped("mul"), _in_place("mul")
    __truediv__, __rtruediv__ = _plain("div"), _swapped("div")
    __itruediv__ = _in_place("div")
    __floordiv__, __rfloordiv__ = _plain("floor_div"), _swapped("floor_div")
    __ifloordiv__ = _in_place("floor_div")
    __mod__, __rmod__ = _plain("remainder"), _swapped("remainder")
    __imod__ = _in_place("remainder")
    __pow__, __rpow__, __ipow__ = _plain("power"), _swapped("power"), _in_place("power")
    __and__, __rand__, __iand__ = _plain("and"), _swapped("and"), _in_place("and")
    __or__, __ror__, __ior__ = _plain("or"), _swapped("or"), _in_place("or")
    __xor__, __rxor__, __ixor__ = _plain("xor"), _swapped("xor"), _in_place("xor")
    __lshift__, __rlshift__ = _plain("shift_left"), _swapped("shift_left")
    __ilshift__ = _in_place("shift_left")
    __rshift__, __rrshift__ = _plain("shift_right"), _swapped("shift_right")
    __irshift__ = _in_place("shift_right")
    __lt__, __le__ = _plain("less"), _plain("less_equal")
    __gt__, __ge__ = _plain("greater"), _plain("greater_equal")
    __eq__, __ne__ = _comparison("equal"), _comparison("not_equal")
    __neg__, __abs__, __invert__ = _unary("neg"), _unary("abs"), _unary("not")
    __hash__ = object.__hash__

    def __pos__(self: Tile) -> Tile:
        return _plain("mul")(self, 1)

    def __divmod__(self: Tile, other: Any) -> tuple[Tile, Tile]:
        return _plain("floor_div")(self, other), _plain("remainder")(self, other)

    __matmul__ = __rmatmul__ = _refused("a matmul runs on the cube; use tk.mmad(acc, a, b)")
    __len__ = _refused("a view's size may depend on the loop; use its .shape or .dims")
    __contains__ = _refused("Python cannot search a tile; compare with tk.equal, and reduce")
    __float__ = __int__ = __index__ = __complex__ = _refused(
        "a view has no value while the kernel is traced; read one element with tk.load"
    )
    __round__ = __floor__ = __ceil__ = __trunc__ = _refused("round a tile with tk.rint or tk.floor")
    __array__ = _refused("NumPy cannot work on a tile; use the instructions of opbase.tile")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        """NumPy's scalars come this way, as in `np.float32(2) * tile`."""
        opcode = _UFUNCS.get(ufunc.__name__, ufunc.__name__)
        if method != "__call__" or options or opcode not in INSTRUCTIONS:
            return self.__array__()
        # NumPy compares a scalar as an array with no axes.
        return INSTRUCTIONS[opcode](
            *[x[()] if isinstance(x, np.ndarray) and not x.ndim else x for x in operands]
        )


_UFUNCS = {
    "subtract": "sub", "multiply": "mul", "divide": "div", "floor_divide": "floor_div",
    "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "left_shift": "shift_left",
    "right_shift": "shift_right",
}  # fmt: skip
