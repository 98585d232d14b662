"""Runs just as much of a kernel as its scalars need, and records them.

Afterwards each of them is a function of the loop indices, like any other. So timing and the checks
can follow variables, `tk.while_` and loaded indices without knowing of them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opbase.core.dtypes import Array
from opbase.tile.evaluate.evaluator import Evaluator, run_kernel
from opbase.tile.ir.expr import Expr
from opbase.tile.ir.footprints import Boxes, sites
from opbase.tile.ir.memory import Storage
from opbase.tile.ir.nodes import (
    Copy,
    Definition,
    Guard,
    Indexed,
    Instruction,
    Loop,
    Read,
    ScalarLoad,
    Statement,
    TracedKernel,
    is_selective,
    nested,
)
from opbase.tile.ir.scope import Data, Recording, key_of
from opbase.tile.passes.dataflow import Dataflow, Node, nodes_of


class _Slice(NamedTuple):
    statements: set[Statement]  # with the loops around them
    assumed_loops: set[Loop]
    moves: set[Instruction]  # gathers and scatters whose rows are wanted


class _Log:
    def __init__(self) -> None:
        self.scalars: dict[Expr, list[tuple[Any, ...]]] = defaultdict(list)
        self.rows: dict[Instruction, list[Boxes]] = defaultdict(list)


def resolve(kernel: TracedKernel, given: Data, with_rows: bool = False) -> Data:
    """Adds what follows from the operands and launch scalars that are known.

    `with_rows` also finds the rows that gathers and scatters touch, which costs as values do.
    """
    if not kernel.has_run_time_scalars:
        return given
    data = {key: value for key, value in given.items() if key not in kernel.written}
    if not _needs_running(kernel, with_rows):
        return data
    flow = Dataflow(kernel)

    def is_known(node: Node) -> bool:
        return flow.inputs([node]) <= given.keys()

    nodes, needed = _slice(kernel, flow, is_known, with_rows)
    memory = data | _working_copies(kernel, given, nodes)
    log = _Log()
    run_kernel(kernel, partial(_Recorder, data=memory, needed=needed, log=log))
    for scalar, entries in log.scalars.items():
        *indices, values = _columns(entries)
        data[key_of(scalar)] = Recording(indices, values, is_known(scalar.payload))
    return data | {move: Boxes.joined(parts) for move, parts in log.rows.items()}


def _needs_running(kernel: TracedKernel, with_rows: bool) -> bool:
    """Loads from inputs are simply looked up."""
    return any(
        isinstance(statement, Read)
        or (with_rows and isinstance(statement, Instruction) and is_selective(statement))
        or (isinstance(statement, ScalarLoad) and not _is_of_input(kernel, statement.value.payload))
        or any(loop.early_exit for loop in loops)
        for stage in kernel.stages
        for statement, loops, _ in nested(stage.body)
    )


def _is_of_input(kernel: TracedKernel, load: Definition) -> bool:
    return load.operand is not None and load.operand < kernel.inputs


def _slice(
    kernel: TracedKernel, flow: Dataflow, is_known: Callable[[Node], bool], with_rows: bool
) -> tuple[set[Node], _Slice]:
    """What control and addresses are made from. It stops where an assumption has to stand in."""
    found = [site for stage in kernel.stages for site in sites(stage.body)]
    roots = nodes_of(n for stage in kernel.stages for n in stage.control)
    moves: set[Instruction] = set()
    for site in found:
        address = flow.address_of(site)
        if not is_selective(site.instruction):
            roots |= address
        elif with_rows and all(map(is_known, address)):
            moves.add(site.instruction)
            roots |= address
        else:
            roots |= nodes_of([site.view.offset])
    whiles = {
        n: loop
        for n, loop in flow.early_exits.items()
        if loop.early_exit and loop.early_exit.is_while
    }
    assumed: set[Node] = {node for node in [*flow.loads, *whiles] if not is_known(node)}
    nodes = flow.closure(roots, assumed.__contains__) - assumed
    statements = {statement for node in nodes for statement in flow.makers.get(node, ())}
    statements -= {load for node, load in flow.loads.items() if _is_of_input(kernel, node)}
    if whiles:  # an index out of bounds must stop such a loop; other guards are checked afterwards
        exact = set(filter(is_known, nodes))
        statements |= {
            guard
            for guard, needs in flow.guards.items()
            if needs and needs <= exact and not guard.tile
        }
    for stage in kernel.stages:
        for statement, loops, _ in nested(stage.body):
            if statement in statements or statement in moves:
                statements.update(loops)
    return nodes, _Slice(statements, {loop for n, loop in whiles.items() if n in assumed}, moves)


def _working_copies(kernel: TracedKernel, given: Data, nodes: set[Node]) -> dict[int, Array]:
    """The kernel's own run comes later, so this one must leave the real operands alone."""
    copies = {}
    for operand in {node.operand for node in nodes if isinstance(node, Storage)} - {-1}:
        layout = kernel.operands[operand]
        if operand in kernel.constants:
            copies[operand] = kernel.constants[operand]().astype(layout.dtype.numpy).ravel()
        elif operand not in given:
            span = 1 + sum((n - 1) * s for n, s in zip(layout.shape, layout.strides, strict=True))
            copies[operand] = np.zeros(span * bool(layout.size), layout.dtype.numpy)
        elif operand in kernel.written:
            copies[operand] = given[operand].copy()
    return copies


class _Recorder(Evaluator):
    def __init__(self, stages: Sequence[Loop], data: Data, needed: _Slice, log: _Log) -> None:
        super().__init__(stages, data)
        self._needed, self._log = needed, log
        self._point: Any = 0

    def iterate(self, loop: Loop, index: Any, known: Any = None) -> None:
        if loop.is_grid:
            self._point = index
        super().iterate(loop, index, known)

    def count_of(self, loop: Loop) -> int:
        if loop not in self._needed.statements:
            return 0
        return (
            self.scope(loop.count) if loop in self._needed.assumed_loops else super().count_of(loop)
        )

    def on_loop(self, loop: Loop, count: int) -> None:
        if loop in self._needed.assumed_loops:
            for index in range(count):
                self.iterate(loop, index)
        else:
            super().on_loop(loop, count)

    def on_guard(self, guard: Guard) -> None:
        if guard in self._needed.statements:
            super().on_guard(guard)

    def on_read(self, read: Read) -> None:
        if read in self._needed.statements:
            super().on_read(read)

    def on_instruction(self, instruction: Instruction, sizes: tuple[int, ...]) -> None:
        if isinstance(instruction, Copy | Indexed) and instruction in self._needed.moves:
            self._note_rows(instruction)
        if instruction not in self._needed.statements:
            return
        if isinstance(instruction, ScalarLoad):
            self.define(instruction.value, self.executor.element(instruction.reads[0]))
        else:
            super().on_instruction(instruction, sizes)

    def define(self, scalar: Expr, value: Any) -> None:
        super().define(scalar, value)
        self._log.scalars[scalar].append((*map(self.scope, scalar.args[2:]), value))

    def _note_rows(self, move: Copy | Indexed) -> None:
        live, offsets = self.executor.row_offsets(move)
        points = np.broadcast_to(
            np.reshape(self._point, (-1,) + (1,) * (live.ndim - 1)), live.shape
        )
        table = move.table if isinstance(move, Indexed) else None
        shape, strides = (self.executor.shape(table)[1:], table.strides[1:]) if table else ((), ())
        sizes = [np.full(len(offsets), size) for size in shape]
        self._log.rows[move].append(Boxes(points[live], offsets, sizes, strides))


def _columns(entries: list[tuple[Any, ...]]) -> list[Array]:
    """An entry has an array in place of a number where it stands for a batch of tasks."""
    if not any(isinstance(number, np.ndarray) for entry in entries for number in entry):
        return [np.array(column) for column in zip(*entries, strict=True)]
    rows = [np.broadcast_arrays(*map(np.atleast_1d, entry)) for entry in entries]
    return [np.concatenate(column) for column in zip(*rows, strict=True)]
