"""The scalar unit: variables, single elements of tensors and tiles, and checks of them."""

import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from hwmodel.program.instructions import Pipe, issuing_pipe
from opbase.core.dtypes import DType
from opbase.core.source import is_ours
from opbase.tile.ir import expr
from opbase.tile.ir.errors import KernelError, here, in_users_code
from opbase.tile.ir.expr import Expr, Int
from opbase.tile.ir.memory import Ref
from opbase.tile.ir.nodes import Assign, Definition, Guard, Read, ScalarLoad, ScalarStore, Variable
from opbase.tile.ir.terms import sources_in
from opbase.tile.language.builder import current
from opbase.tile.language.watch.symbols import watch_symbols


class Var:
    """A scalar that loops carry and branches change. Read and assign its `value`."""

    __slots__ = ("variable",)

    def __init__(self, variable: Variable) -> None:
        self.variable = variable

    @property
    def value(self) -> Any:
        return read(self._in_scope())

    @value.setter
    def value(self, value: Any) -> None:
        builder = current()
        if builder.is_shared(self.variable.owner):
            raise KernelError(
                f"the tk.var made at {self.variable.source} is shared by all points of the grid, "
                "which run in any order; make it inside the grid"
            )
        builder.add(assignment(self._in_scope(), value))

    def _in_scope(self) -> Variable:
        if not self.variable.owner.is_open:
            raise KernelError(
                f"the tk.var made at {self.variable.source} ended with its loop or at a barrier; "
                "make it before the loop"
            )
        return self.variable

    def _misused(self, *_: object) -> NoReturn:
        raise KernelError("a tk.var is not a number; read and assign its .value")

    __bool__ = __index__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _misused
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _misused
    __hash__ = object.__hash__


def var(initial: Any) -> Var:
    """A variable of the scalar unit: a float32 if it starts as a float, and else an integer."""
    watch_symbols()
    variable = Var(Variable(here(), current().loops[-1], expr.is_float(initial)))
    variable.value = initial
    current().kernel.has_run_time_scalars = True
    return variable


def assignment(variable: Variable, value: Any) -> Assign:
    number = _number(value, variable.is_float, f"the tk.var made at {variable.source}")
    return Assign(here(), "assign", Pipe.SCALAR, value=number, variable=variable)


def read(variable: Variable) -> Expr:
    builder = current()
    when = (0, 0, *builder.indices)
    value = Expr("read", when, payload=Definition(here()), is_float=variable.is_float)
    builder.add(Read(variable, value))
    return value


def load(element: Ref, *, assume: Any = None, most: int | None = None) -> Any:
    """Reads one element of a tensor or of a tile in UB, as a scalar.

    Where its value is not known, timing takes it to be `assume`; an address alone is by default
    the element's own position. `most` bounds it, which matters where it sizes a tile.
    """
    builder, dtype = current(), _element(element, "tk.load").dtype
    watch_symbols()
    operand = element.storage.operand if element.space == "GM" else None
    origin = Definition(here(), operand, assume is not None)
    if assume is None:
        assume = 0.0 if dtype.is_float else 0 if operand is None else element.offset
    assumed = _number(assume, dtype.is_float, f"what is assumed of {element}")
    if most is not None:
        assumed = expr.minimum(assumed, most)
    # What the kernel itself writes may differ each time that it is read.
    when = () if operand is not None and operand < builder.kernel.inputs else builder.indices
    least, greatest = _limits(dtype)
    op = "read" if operand is None else "load"
    value = Expr(op, (element.offset, assumed, *when), least, greatest, 1, origin, dtype.is_float)
    builder.add(ScalarLoad(here(), "load", _pipe(element), (element,), value=value))
    builder.kernel.has_run_time_scalars = True
    if most is None or (not dtype.is_float and most >= greatest):
        return value
    name = element.storage.label
    require(value <= most, f"{{}} in {name} is out of range: the most is {most}", value)
    return expr.minimum(value, most)


def store(element: Ref, value: Any) -> None:
    """Writes a scalar to one element of a tile in UB, or of a tensor."""
    dtype = _element(element, "tk.store").dtype
    number = _number(value, dtype.is_float, f"an element of {element}")
    if not dtype.is_float:
        least, most = _limits(dtype)
        require((number >= least) & (number <= most), f"{{}} is no {dtype} value", number)
    current().kernel.has_run_time_scalars = True
    current().add(ScalarStore(here(), "store", _pipe(element), (), (element,), value=number))


def lookup(table: Sequence[int], index: Int) -> Int:
    """An entry of a list that is known when the kernel is traced, such as a group's size."""
    values, index = np.asarray(table), expr.integer(index, "an index")
    if values.dtype.kind == "f":
        raise KernelError("tk.lookup takes a list of whole numbers; pass floats in a tk.constant")
    if values.ndim != 1:
        raise KernelError("tk.lookup takes a flat list; flatten it, and work out one index")
    values = values.astype(np.int64)
    if not isinstance(index, Expr):
        return int(values[index])
    if index.low < 0 or index.high >= len(values):
        current().add(Guard(here(), index, len(values), "the list of tk.lookup"))
    least, most = int(values.min()), int(values.max())
    step = int(np.gcd.reduce(values))
    return least if least == most else Expr("lookup", (index,), least, most, step, values)


def bounded(value: Int, least: int, most: int) -> Int:
    """States a range that the tracer cannot work out. One that does not hold is an error."""
    if sources_in([value]) or not is_ours(sys._getframe(1).f_code.co_filename):
        inside = (value >= least) & (value <= most)
        require(inside, f"{{}} is out of range: tk.bounded says {least} to {most}", value)
    return expr.bounded(value, least, most)


def require(condition: Int | Ref, message: str, quoted: Int = 0) -> None:
    """Fails with the message where a condition, or any element of a bool tile, does not hold.

    One on data needs values. A `{}` in the message becomes the value that `quoted` has there.
    """
    if isinstance(condition, Ref):
        if condition.space != "UB" or condition.dtype is not DType.BOOL:
            raise KernelError(f"tk.require takes a condition or a bool tile, not {condition}")
        current().add(Guard(here(), 0, 1, "", message, quoted, condition))
    elif not expr.is_constant(fails := expr.apply("==", expr.truth(condition), 0), 0):
        current().add(Guard(here(), fails, 1, "", message, quoted))


def _element(element: Ref, what: str) -> Ref:
    if not isinstance(element, Ref) or element.space not in ("GM", "UB") or element.size != 1:
        raise KernelError(f"{what} takes one element in global memory or UB, not {element!r}")
    for size in element.shape:
        if isinstance(size, Expr) and in_users_code():
            require(size > 0, f"the element of {what} is out of range, so its slice is empty")
    return element


def _pipe(element: Ref) -> Pipe:
    return issuing_pipe(current().chip, Pipe.VECTOR) if element.space == "UB" else Pipe.SCALAR


def _limits(dtype: DType) -> tuple[int, int]:
    if dtype.is_float:
        return -expr.WIDEST, expr.WIDEST - 1
    if dtype is DType.BOOL:
        return 0, 1
    return int(dtype.iinfo.min), int(dtype.iinfo.max)


def _number(value: Any, is_float: bool, what: str) -> Any:
    if not is_float and expr.is_float(value):
        raise KernelError(f"{what} is a whole number, so {value!r} needs a tk.to_int")
    return (
        expr.to_float(value if expr.is_float(value) else expr.integer(value, what))
        if is_float
        else expr.integer(value, what)
    )
