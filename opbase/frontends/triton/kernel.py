"""A Triton kernel as an operator: one translation for each grid and set of integer arguments."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import count
from math import prod
from typing import Any, NamedTuple

import opbase.tile as tk
from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout
from opbase.frontends.triton.translate import routines, vector
from opbase.frontends.triton.translate.analysis import ATOMICS, uses_of
from opbase.frontends.triton.translate.control import TranslateAgain, run_function
from opbase.frontends.triton.translate.elementwise import function_of
from opbase.frontends.triton.translate.translator import (
    TERMINATORS,
    TRANSLATIONS,
    Choices,
    Finding,
    Place,
    Translator,
)
from opbase.frontends.triton.translate.values import DTYPES, Pointer, Value
from opbase.frontends.triton.ttir import Module, Op
from opbase.runtime.operators.operator import Operator, Tiling
from opbase.runtime.operators.registry import Frozen
from opbase.tile.checks.capacity import BufferOverflow
from opbase.tile.ir.errors import blamed_on
from opbase.tile.ir.nodes import Copy, Loop, Read, ScalarInstruction, walk
from opbase.tile.language.builder import current

_PLACE = re.compile(r"([^\s(]+\.py):(\d+)")
_ELEMENT = re.compile(r"[\s<(x](f64|f8\w+|f4\w+|i4|i128)\b")


class Address(NamedTuple):
    """A tensor argument: the operand that it lies in, and where."""

    operand: int
    offset: int


class TritonKernel(Operator):
    """Each operand is the flat memory of some arguments. The kernel writes those that come last."""

    is_translated = True

    def init(
        self,
        *,
        module: Module,
        grid: tuple[int, ...],
        arguments: tuple[Address | int | None, ...],  # None for each of the floats
        names: tuple[str, ...],
        outputs: tuple[Layout, ...],
        mended: Finding | None,
        places: tuple[Place, ...],
        **floats: float,
    ) -> None:
        self.name = module.name
        self.module, self.grid, self.arguments = module, grid, arguments
        self.names, self.outputs, self.mended, self.places = names, outputs, mended, places
        vars(self).update(floats, launch_scalars=tuple(floats))

    def explained(self, message: str) -> str:
        return with_quotes(message)

    def infer(self, *inputs: Layout) -> Sequence[Layout]:
        return self.outputs

    def operand_names(self, inputs: int, outputs: int) -> list[str]:
        return [*self.names]

    def shrink_tiling(
        self, tiling: Tiling, given: Tiling, overflow: BufferOverflow
    ) -> Tiling | None:
        """When a buffer overflows, the compiler tries again without doubling."""
        return {**tiling, "buffers": 1, "stages": 1}

    def compute(self, *operands: tk.View, buffers: int = 2, stages: int = 1) -> None:
        builder, choices = current(), Choices(buffers, self.mended)
        while True:
            try:
                self._translate(operands, choices)
                break
            except TranslateAgain:
                builder.rewind(0, len(operands))
        for loop in walk(builder.loops[0].body) if stages > 1 else ():
            if isinstance(loop, Loop) and _is_pipelined(loop):
                loop.stages = stages
        builder.kernel.findings, builder.kernel.shared_writes = [*choices.findings], {}
        builder.kernel.waits_at_atomics = uses_of(self.module).branches_on_atomics

    def _argument_values(self) -> Iterator[Value]:
        floats = (getattr(self, f"float{n}") for n in count())
        for given, kind in zip(self.arguments, self.module.parameters, strict=True):
            if isinstance(given, Address):
                yield Pointer(((given.operand, 1),), given.offset, DTYPES[kind.element])
            else:
                yield next(floats) if given is None else given

    def _translate(self, operands: Sequence[tk.View], choices: Choices) -> None:
        entry, programs = self.module.functions[self.module.entry], prod(self.grid)
        translator = Translator(self.module, operands, choices, self.grid, self.places)
        arguments = [*self._argument_values()]
        current().loops[0].is_planned = True
        limit = tk.chip().limits.blocks
        is_folded = not any(
            op.name in ATOMICS or "isVolatile = true" in op.text for op in self.module.walk()
        )
        with blamed_on(entry[0].ops[0].source):
            if programs > limit and not is_folded:
                raise tk.KernelError(
                    f"the grid has {programs:,} programs, and a kernel with atomics or volatile "
                    f"loads at most {limit:,}; launch one for each core, and loop inside it"
                )
            routines.add_start()
            for program in tk.grid(programs):
                translator.program_ids = tk.unravel(program, self.grid)
                translator.program_start = current().bookmark()
                run_function(translator, entry, arguments)
                tk.pipe_barrier()  # the next program takes over the same buffers
        lanes = max(tk.chip().vector_cores_per_core, 1) if translator.has_dot else 1
        routines.add_calls(current().loops[0], translator.padded_widths, lanes)


def _is_pipelined(loop: Loop) -> bool:
    """It hands work over in its own body, and no scalar ties one iteration to the next."""
    refs = [ref for each in loop.body if isinstance(each, Copy) for ref in each.writes]
    has_scalars = any(isinstance(each, ScalarInstruction | Read) for each in walk(loop.body))
    return not (loop.is_grid or has_scalars) and any(ref.space == "workspace" for ref in refs)


@lru_cache(maxsize=2048)
def kernel_for(floats: Frozen, **attrs: Any) -> TritonKernel:
    """One for equal calls, since all that is compiled is kept by operator."""
    return TritonKernel(**attrs, **dict(floats))


@lru_cache(maxsize=512)
def check_supported(module: Module) -> None:
    """Lists all that has no translation at once."""
    found = {(op.source, what): None for op in module.walk() if (what := _lack(op))}
    if found:
        lines = [f"{what} at {source}" for source, what in sorted(found)]
        raise OpbaseError(
            "\n  ".join([f"{module.name} uses what opbase cannot translate:", *lines])
        )


def _lack(op: Op) -> str:
    if op.name not in TRANSLATIONS and op.name not in TERMINATORS:
        return op.name
    if op.name == "tt.extern_elementwise" and function_of(op) not in vector.INSTRUCTIONS:
        return f"libdevice's {function_of(op)}"
    return next(
        (f"the type {name}" for name in _ELEMENT.findall(op.text) if name not in DTYPES), ""
    )


def with_quotes(message: str) -> str:
    """Adds the text of each line that the message names."""
    places = dict.fromkeys((file, int(line)) for file, line in _PLACE.findall(message))
    quotes = [
        f"  {line:>4} | {text}"
        for file, line in places
        if (text := linecache.getline(file, line).strip()) and f"| {text}" not in message
    ]
    return "\n".join([message, *quotes])
