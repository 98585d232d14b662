"""What each scalar of a kernel is made from, whatever the order of the statements."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from opbase.tile.ir.expr import Int
from opbase.tile.ir.footprints import Site
from opbase.tile.ir.memory import Storage
from opbase.tile.ir.nodes import (
    Assign,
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
    Variable,
    is_atomic,
    is_selective,
    nested,
)
from opbase.tile.ir.terms import sources_in

Node = Storage | Variable | Definition | str  # the last is a launch scalar
Input = int | str  # an operand or a launch scalar


def nodes_of(numbers: Iterable[Int]) -> set[Node]:
    return {source.payload for source in sources_in(numbers)}


class Dataflow:
    def __init__(self, kernel: TracedKernel) -> None:
        self._kernel = kernel
        self._needs: dict[Node, set[Node]] = defaultdict(set)
        self.makers: dict[Node, list[Statement]] = defaultdict(list)
        self.loads: dict[Definition, ScalarLoad] = {}
        self.early_exits: dict[Definition, Loop] = {}
        self.guards: dict[Guard, set[Node]] = {}
        self._needs_of: dict[Instruction, set[Node]] = {}
        self._is_overwritten: dict[Storage, bool] = {}  # before the kernel first reads it
        for stage in kernel.stages:
            for statement, loops, conditions in nested(stage.body):
                self._add(statement, nodes_of([*conditions, *[loop.count for loop in loops]]))
                for loop in loops:
                    self._add_exit(loop)

    def closure(
        self, roots: Iterable[Node], stops: Callable[[Node], bool] = lambda _: False
    ) -> set[Node]:
        """The roots and all that they are made from, without looking behind the stops."""
        found, pending = set[Node](), list(roots)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += () if stops(node) else self._needs.get(node, ())
        return found

    def address_of(self, site: Site) -> set[Node]:
        """What decides which elements of its operand an instruction touches."""
        move, nodes = site.instruction, nodes_of([site.view.offset])
        if isinstance(move, Copy | Indexed) and is_selective(move):
            tiles = (move.indices if isinstance(move, Indexed) else None, move.mask)
            nodes |= {ref.storage for ref in tiles if ref is not None}
            nodes |= {node for node in self._needs_of[move] if not isinstance(node, Storage)}
        return nodes

    def inputs(self, roots: Iterable[Node]) -> frozenset[Input]:
        """The operands and launch scalars whose values at the start decide the roots."""
        return frozenset(
            node if isinstance(node, str) else node.operand
            for node in self.closure(roots)
            if isinstance(node, str)
            or (
                isinstance(node, Storage)
                and 0 <= node.operand < self._kernel.arguments
                and not self._is_overwritten[node]
            )
        )

    def _add(self, statement: Statement, needs: set[Node]) -> None:
        made: list[Node] = []
        if isinstance(statement, Guard):
            self.guards[statement] = needs | nodes_of([statement.index, statement.size])
        elif isinstance(statement, Read):
            made, needs = [statement.value.payload], needs | {statement.variable}
        elif isinstance(statement, Instruction):
            refs = statement.reads + statement.writes
            needs |= nodes_of([*statement.places, *statement.scalars])
            needs |= {ref.storage for ref in statement.reads}
            self._needs_of[statement], made = needs, [ref.storage for ref in statement.writes]
            for ref in refs:
                overwrites = ref.storage not in needs and not is_atomic(statement)
                self._is_overwritten.setdefault(ref.storage, overwrites)
            if isinstance(statement, Assign):
                made = [statement.variable]
            elif isinstance(statement, ScalarLoad):
                made = [statement.value.payload]
                self.loads[statement.value.payload] = statement
        for node in made:
            self._needs[node] |= needs
            self.makers[node].append(statement)

    def _add_exit(self, loop: Loop) -> None:
        if loop.early_exit is not None:
            origin = next(s.payload for s in sources_in([loop.count]) if s.op == "trips")
            self.early_exits[origin] = loop
            self._needs[origin] = {loop.early_exit.running, *nodes_of([loop.early_exit.limit])}
