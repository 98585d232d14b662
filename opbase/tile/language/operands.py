"""A kernel's tensors in global memory: those that it is given, and those that it makes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from types import CellType, FunctionType

import numpy as np

from opbase.core.dtypes import Array, DTypeLike, Format
from opbase.core.layout import Layout, Shape
from opbase.core.source import is_ours
from opbase.tile.ir import expr
from opbase.tile.ir.errors import KernelError, here
from opbase.tile.ir.expr import integers
from opbase.tile.ir.memory import Storage
from opbase.tile.language.builder import current
from opbase.tile.language.view import View


def scratch(shape: Sequence[int], dtype: DTypeLike, format: Format = Format.ND) -> View:
    """A tensor in global memory that all cores share, and that is freed when the kernel ends."""
    return new_operand("scratch", Layout.dense(integers((shape,), "a size"), dtype, format))


def constant(shape: Sequence[int], dtype: DTypeLike, make: Callable[[], Array]) -> View:
    """A table in global memory that the host prepares. `make` runs only if values are computed."""
    table = scratch(shape, dtype)
    source, make = here(), _with_present_variables(make)

    def checked() -> Array:
        values = np.asarray(make())
        if values.shape not in (table.dims, (table.size,), ()):
            problem = f"has the shape {list(values.shape)}, not {list(table.dims)}"
        elif not table.dtype.is_float and (values.astype(table.dtype.numpy) != values).any():
            problem = f"has values that {table.dtype} cannot hold"
        else:
            return values if values.ndim else np.full(table.size, values)
        raise KernelError(f"the table of this tk.constant {problem}", source=source)

    current().kernel.constants[table.storage.operand] = make if is_ours(source.file) else checked
    return table


def _with_present_variables(make: Callable[[], Array]) -> Callable[[], Array]:
    """It runs later, when a loop around it would have moved the variables of its closure on."""
    if not isinstance(make, FunctionType) or not make.__closure__:
        return make
    cells = []
    for cell in make.__closure__:
        with suppress(ValueError):  # it has no value yet
            cell = CellType(cell.cell_contents)
        cells.append(cell)
    frozen = FunctionType(make.__code__, make.__globals__, None, make.__defaults__, tuple(cells))
    frozen.__kwdefaults__ = make.__kwdefaults__
    return frozen


def bypass_l2(view: View) -> None:
    """Sends all of the kernel's traffic for this tensor straight to DDR."""
    if view.space != "GM":
        raise KernelError(f"only tensors in global memory can bypass L2, not {view}")
    current().kernel.bypass.add(view.storage.operand)


def new_operand(name: str, layout: Layout) -> View:
    operands = current().kernel.operands
    storage = Storage(name, "GM", layout.dtype, layout.shape, here(), operand=len(operands))
    operands.append(layout)
    return View(storage, layout.shape, layout.strides)


def stored_strides(view: View) -> Shape:
    """Its steps in memory, which in a blocked image or filter are not those of its indices."""
    operand = view.storage.operand
    if operand < 0:
        return view.strides
    return tuple(map(current().kernel.operands[operand].stored_stride, view.strides))


def is_input(view: View) -> bool:
    return 0 <= view.storage.operand < current().kernel.inputs


def with_gaps(view: View, axes: int) -> View:
    """A tensor's last axes as one run of memory, from their first element to their last.

    The gaps in an output belong to other tensors, so a kernel puts back what it found there.
    """
    if view.space != "GM" or view.format.is_blocked or not 0 < axes <= view.ndim:
        raise KernelError(f"tk.with_gaps joins the last axes of a plain tensor; {view} is not that")
    length: expr.Int = 1
    for size, stride in zip(view.shape[-axes:], view.strides[-axes:], strict=True):
        length = length + (size - 1) * stride
    shape = (*view.shape[:-axes], expr.maximum(length, 0))
    return View(view.storage, shape, (*view.strides[:-axes], 1), view.offset)
