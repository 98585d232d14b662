"""One call of a Triton kernel, from its arguments to a launch."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from triton.compiler.errors import CompilationError
from triton.runtime import Autotuner, Heuristics, JITFunction

from opbase.core.errors import OpbaseError
from opbase.core.source import Source
from opbase.frontends.triton.arguments import Operands, Pointed, operands_for, pointed
from opbase.frontends.triton.compiler import Binding, bind
from opbase.frontends.triton.kernel import TritonKernel, check_supported, kernel_for, with_quotes
from opbase.frontends.triton.translate.translator import Finding, Place
from opbase.runtime.device import Device, current_device, device_of
from opbase.runtime.launch.compiler import Compiled, compile_kernel
from opbase.runtime.launch.fitting import largest_fitting
from opbase.runtime.launch.tracing import Layouts, trace_operator
from opbase.runtime.operators.registry import freeze
from opbase.tile.checks.capacity import BufferOverflow
from opbase.tile.ir.nodes import TracedKernel

_DEEPEST_PIPELINE = 4
_BLOCK_NAME = re.compile(r"(?i:block|blk|tile|chunk|sub)|^B_?[A-Z]{1,2}$")


@dataclass(frozen=True)
class Call:
    """`kernel` may still be wrapped in heuristics, or in an autotuner that has made its choice."""

    kernel: Any
    named: Mapping[str, Any]  # all arguments, and the compiler's options
    grid: Any
    source: Source
    mended: Finding | None = None

    def configured(self, settings: Mapping[str, Any]) -> Call:
        return replace(self, named={**self.named, **settings})

    @cached_property
    def _resolved(self) -> tuple[Any, dict[str, Any]]:
        kernel, named = self.kernel, dict(self.named)
        while not isinstance(kernel, JITFunction):
            if isinstance(kernel, Autotuner):
                named = kernel.best_config.all_kwargs() | named
            elif isinstance(kernel, Heuristics):
                for name, heuristic in kernel.values.items():
                    named[name] = heuristic({**named, "grid": self.grid})
            kernel = kernel.fn
        defaults = {param.name: param.default for param in kernel.params if param.has_default}
        return kernel, defaults | named

    @property
    def function(self) -> Any:
        return self._resolved[0]

    @property
    def arguments(self) -> dict[str, Any]:
        return self._resolved[1]

    @cached_property
    def binding(self) -> Binding:
        return bind(self.function, {k: pointed(k, v) for k, v in self.arguments.items()})

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """Of the grid, on all three axes."""
        grid = self.grid(self.arguments) if callable(self.grid) else self.grid
        if not isinstance(grid, tuple | list) or not 1 <= len(grid) <= 3:
            raise OpbaseError(f"a grid is a tuple of one to three sizes, not {grid!r}")
        if not all(hasattr(size, "__index__") and size >= 0 for size in grid):
            raise OpbaseError(f"the sizes of a grid are whole numbers, unlike {grid!r}")
        return (*map(int, grid), 1, 1)[:3]

    @property
    def pointers(self) -> dict[str, Pointed]:
        return {k: v for k, v in self.binding.values.items() if isinstance(v, Pointed)}

    @cached_property
    def device(self) -> Device:
        first = next(iter(self.pointers.values()), None)
        return current_device() if first is None else device_of(first.tensor)

    @cached_property
    def _memory(self) -> tuple[Operands, tuple[Place, ...]]:
        check_supported(self.binding.module)
        return operands_for(self.binding, self.device)

    @property
    def operands(self) -> Operands:
        return self._memory[0]

    @property
    def places(self) -> tuple[Place, ...]:
        return self._memory[1]

    @cached_property
    def operator(self) -> TritonKernel:
        binding, operands = self.binding, self.operands
        arguments, floats = [], []
        for name, value in binding.values.items():
            is_float = binding.types[name].startswith(("fp", "bf"))
            floats += [float(np.float32(value))] if is_float else []
            integer = None if is_float or name in operands.addresses else binding.as_signed(name)
            arguments.append(operands.addresses.get(name, integer))
        return kernel_for(
            module=binding.module, grid=self.sizes, arguments=tuple(arguments),
            names=operands.names, outputs=self._layouts[1], mended=self.mended, places=self.places,
            floats=freeze({f"float{n}": x for n, x in enumerate(floats)}),
        )  # fmt: skip

    @property
    def tiling(self) -> dict[str, int]:
        stages, is_on = self.arguments.get("num_stages"), self.arguments.get("multibuffer")
        if stages == 1 or is_on is False:
            return {"buffers": 1}
        depth = self.arguments.get("set_workspace_multibuffer") or 1
        return {"stages": min(depth, _DEEPEST_PIPELINE)} if depth > 1 else {}

    @property
    def blocks(self) -> dict[str, int]:
        """The constants that, going by their names, are sizes of blocks."""
        values = {p.name: self.arguments[p.name] for p in self.function.params if p.is_constexpr}
        return {
            name: int(value)
            for name, value in values.items()
            if isinstance(value, int | np.integer) and not isinstance(value, bool)
            if _BLOCK_NAME.search(name) and value > 0
        }

    @cached_property
    def compiled(self) -> Compiled:
        chip, exact = self.device.chip, self.device.exact
        return compile_kernel(self.operator, chip, *self._layouts, freeze(self.tiling), exact)

    @property
    def _layouts(self) -> tuple[Layouts, Layouts]:
        layouts = tuple(tensor.layout for tensor in self.operands.tensors)
        return layouts[: self.operands.inputs], layouts[self.operands.inputs :]

    @contextmanager
    def explaining_faults(self) -> Iterator[None]:
        try:
            yield
        except BufferOverflow as overflow:
            fitting = largest_fitting(self.blocks, lambda sizes: self.configured(sizes)._traced())
            remedy = f": the largest that fit are {fitting}" if fitting else ""
            message = f"{overflow.args[0]}\nUse smaller blocks{remedy}"
            raise OpbaseError(with_quotes(message), overflow.status) from None
        except OpbaseError as error:
            raise OpbaseError(with_quotes(str(error)), error.status) from None

    def _traced(self) -> TracedKernel:
        try:
            return trace_operator(self.operator, self.device.chip, *self._layouts, {"buffers": 1})
        except CompilationError as error:
            raise OpbaseError(str(error)) from None
