"""Tracing: runs a kernel's Python once, and keeps the instructions that it gave."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping
from types import GeneratorType, MethodType
from typing import Any, Literal, overload

from hwmodel.spec.chip import Chip
from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout
from opbase.core.source import Source, is_ours
from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.nodes import TracedKernel, instructions
from opbase.tile.language.builder import Builder, Unroll, active, current
from opbase.tile.language.control import check_closed
from opbase.tile.language.operands import new_operand
from opbase.tile.language.view import View
from opbase.tile.language.watch.symbols import call_watched
from opbase.tile.language.watch.syntax import assigns_parameter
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
            views = [new_operand(*operand) for operand in operands.items()]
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
    _check_outputs(traced, [*operands])
    return traced


def _check_outputs(traced: TracedKernel, names: list[str]) -> None:
    """`out = a + b` binds a name, and leaves the output as it was."""
    for operand in set(range(traced.inputs, traced.arguments)) - traced.written.keys():
        lines = {each.source for stage in traced.stages for each in instructions(stage.body)}
        for line in sorted(lines):
            if not is_ours(line.file) and assigns_parameter(line, name := names[operand]):
                raise KernelError(
                    f"assigning to `{name}` does not write the output; use tk.copy(tile, {name})",
                    source=line,
                )


def chip() -> Chip:
    """The chip that the kernel is being traced for."""
    return current().chip
