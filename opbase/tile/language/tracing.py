"""Tracing: runs a kernel's Python once, and keeps the instructions that it gave."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from types import CellType, FunctionType, GeneratorType, MethodType
from typing import Any, Literal, overload

import numpy as np

from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DTypeLike, Format
from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout
from opbase.core.source import Source, is_ours
from opbase.tile.ir.errors import KernelError, here
from opbase.tile.ir.expr import integers
from opbase.tile.ir.memory import Storage
from opbase.tile.ir.nodes import TracedKernel
from opbase.tile.language.builder import Builder, Unroll, active, current
from opbase.tile.language.control import check_closed
from opbase.tile.language.symbols import call_watched
from opbase.tile.language.view import View
from opbase.tile.passes.barriers import mark_kept_tiles
from opbase.tile.passes.pipelining import pipeline_loops
from opbase.tile.passes.scalar_units import assign_scalar_units
from opbase.tile.passes.undefined import guard_undefined_scalars


class Kernel:
    """A function of views. Calling it from another kernel inlines it."""

    def __init__(self, function: Callable[..., None], manual_sync: bool) -> None:
        self.__wrapped__, self.__name__ = function, function.__name__
        self.__doc__, self.manual_sync = function.__doc__, manual_sync

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., None]:
        """In a class, it is a method if its first parameter is `self`."""
        is_method = next(iter(inspect.signature(self.__wrapped__).parameters), "") == "self"
        return MethodType(self, instance) if is_method and instance is not None else self

    def __call__(self, *operands: Any, **tiling: Any) -> None:
        if active.get() is None:
            raise OpbaseError(
                f"{self.__name__} is a kernel; launch it with "
                f"ob.launch_kernel({self.__name__}, *inputs, out=output)"
            )
        current().kernel.manual_sync |= self.manual_sync
        self.__wrapped__(*operands, **tiling)


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(*, sync: Literal["auto", "manual"]) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    function: Callable[..., None] | None = None, /, *, sync: str = "auto"
) -> Kernel | Callable[[Callable[..., None]], Kernel]:
    """Marks a tile kernel. With `sync="manual"` no flags are inferred; the kernel sets its own."""
    if sync not in ("auto", "manual"):
        raise KernelError(f"sync is 'auto' or 'manual', not {sync!r}")
    if function is None:
        return lambda decorated: Kernel(decorated, sync == "manual")
    return Kernel(function, False)


def trace(
    name: str,
    function: Callable[..., object],
    chip: Chip,
    operands: Mapping[str, Layout],
    tiling: Mapping[str, Any],
    inputs: int = 0,
    has_launch_scalars: bool = False,
) -> TracedKernel:
    """The first `inputs` operands are only read."""
    unrolled: frozenset[Hashable] = frozenset()
    while True:
        traced = TracedKernel(name, chip, [], arguments=len(operands), inputs=inputs)
        traced.has_run_time_scalars = has_launch_scalars
        builder = Builder(traced, unrolled)
        token = active.set(builder)
        try:
            views = [_operand(*operand) for operand in operands.items()]
            returned = call_watched(function, views, tiling, has_launch_scalars)
            break
        except Unroll as request:
            unrolled |= {request.call}
        finally:
            active.reset(token)
    if isinstance(returned, GeneratorType):
        line = Source(returned.gi_code.co_filename, returned.gi_code.co_firstlineno)
        raise KernelError(f"{name} has a `yield`, so none of it would run", source=line)
    check_closed(builder)
    guard_undefined_scalars(traced)
    pipeline_loops(traced)
    assign_scalar_units(traced)
    mark_kept_tiles(traced)
    if isinstance(returned, View) and returned.space == "UB" and not traced.written:
        raise KernelError(
            f"{name} returns a tile, which goes nowhere; tk.copy it to the output",
            source=returned.storage.source,
        )
    return traced


def chip() -> Chip:
    """The chip that the kernel is being traced for."""
    return current().chip


def scratch(shape: Sequence[int], dtype: DTypeLike, format: Format = Format.ND) -> View:
    """A tensor in global memory that all cores share, and that is freed when the kernel ends."""
    return _operand("scratch", Layout.dense(integers((shape,), "a size"), dtype, format))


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


def _operand(name: str, layout: Layout) -> View:
    operands = current().kernel.operands
    storage = Storage(name, "GM", layout.dtype, layout.shape, here(), operand=len(operands))
    operands.append(layout)
    return View(storage, layout.shape, layout.strides)
