"""The text form of the IR."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

from opbase.tile.ir.expr import Expr
from opbase.tile.ir.memory import Ref, Storage
from opbase.tile.ir.nodes import (
    PIPE_NAMES,
    Assign,
    Compute,
    Guard,
    Instruction,
    Loop,
    NextSlot,
    Read,
    ScalarLoad,
    Statement,
    Sync,
    TracedKernel,
    When,
)

# The fields that change what an instruction computes. Others only decide its cost.
_OPTIONS = ("attrs", "init", "relu", "scale", "atomic", "other", "vector_core")


def format_kernel(kernel: TracedKernel) -> str:
    """One statement a line, with its pipe and its line of the source."""
    lines = [f"kernel {kernel.name} on {kernel.chip.name}"]
    for number, layout in enumerate(kernel.operands):
        role = "input" if number < kernel.inputs else "output"
        role = role if number < kernel.arguments else "scratch"
        lines.append(f"  {role} g{number}: {layout.dtype}{list(layout.shape)} {layout.format}")
    printer = _Printer()
    for stage in kernel.stages:
        lines += printer.lines([stage], 1) if stage.body else ()
    return "\n".join(lines)


class _Printer:
    def __init__(self) -> None:
        self._names: dict[str, dict[object, str]] = {}

    def lines(self, body: Sequence[Statement], depth: int) -> Iterator[str]:
        indent = "  " * depth
        for statement in body:
            yield indent + self._statement(statement)
            for buffer in statement.buffers if isinstance(statement, Loop) else ():
                kind = f"{buffer.space}({buffer.slots}) {buffer.dtype}{self._value(buffer.shape)}"
                yield f"{indent}  buffer {self._storage(buffer)}: {kind}"
            if isinstance(statement, Loop | When):
                yield from self.lines(statement.body, depth + 1)

    def _statement(self, statement: Statement) -> str:
        value = self._value
        match statement:
            case Loop(level=0):
                return "resumed stage:" if statement.resumes else "stage:"
            case Loop(early_exit=(running, limit, _)):
                head = f"for i{statement.level} in loop({value(limit)})"
                return f"{head} while {self._name('v', running)} -> {value(statement.count)}:"
            case Loop():
                kind = "grid" if statement.is_grid else "loop"
                return f"for i{statement.level} in {kind}({value(statement.count)}):"
            case When():
                return f"when {value(statement.condition)}:"
            case Guard(tile=None):
                return f"require 0 <= {value(statement.index)} < {value(statement.size)}"
            case Guard():
                return f"require all {value(statement.tile)}"
            case NextSlot():
                return f"next_slot {self._storage(statement.storage)}"
            case Read():
                return f"{value(statement.value)} = {self._name('v', statement.variable)}"
        file, line = statement.source
        where = f"{PIPE_NAMES[statement.pipe]}, {os.path.basename(file)}:{line}"
        return f"{self._instruction(statement)}  # {where}"

    def _instruction(self, instruction: Instruction) -> str:
        results = [self._value(ref) for ref in instruction.writes]
        operands: Sequence[Any] = instruction.reads
        if isinstance(instruction, Sync):
            ends = (PIPE_NAMES[instruction.setter], PIPE_NAMES[instruction.waiter])
            operands = () if instruction.kind == "barrier" else (*ends, instruction.flag)
        elif isinstance(instruction, Compute):
            operands = instruction.operands
        elif isinstance(instruction, ScalarLoad):
            results = [self._value(instruction.value)]
        elif not instruction.reads:
            operands = instruction.scalars
        if isinstance(instruction, Assign):
            results = [self._name("v", instruction.variable)]
        options = [
            f"{field.name}={self._value(given)}"
            for field in fields(instruction)
            if field.name in _OPTIONS
            and (given := getattr(instruction, field.name)) is not field.default
        ]
        call = f"{instruction.name}({', '.join([*map(self._value, operands), *options])})"
        return " = ".join([*results, call])

    def _value(self, value: Any) -> str:
        if isinstance(value, Ref):
            age = f".earlier({value.age})" if value.age else ""
            if not value.steps and value.space != "GM" and value.shape is value.storage.shape:
                return self._storage(value.storage) + age
            parts = map(self._value, (value.offset, value.shape, value.strides))
            return "{}{}(at {}, shape {}, strides {})".format(
                self._storage(value.storage), age, *parts
            )
        if isinstance(value, tuple):
            return f"[{', '.join(map(self._value, value))}]"
        return self._scalar(value) if isinstance(value, Expr) else str(value)

    def _scalar(self, scalar: Expr) -> str:
        match scalar.op:
            case "index":
                return f"i{scalar.payload}"
            case "argument":
                return str(scalar.payload)
            case "load" | "read" | "trips":
                return self._name("s", scalar.payload)
            case "lookup":
                return f"{scalar.payload.tolist()}[{self._value(scalar.args[0])}]"
        args = [*map(self._value, scalar.args)]
        is_infix = not scalar.op[0].isalpha()
        return (
            f"({args[0]} {scalar.op} {args[1]})" if is_infix else f"{scalar.op}({', '.join(args)})"
        )

    def _storage(self, storage: Storage) -> str:
        return f"g{storage.operand}" if storage.space == "GM" else self._name("t", storage)

    def _name(self, prefix: str, thing: object) -> str:
        names = self._names.setdefault(prefix, {})
        return names.setdefault(thing, f"{prefix}{len(names)}")
