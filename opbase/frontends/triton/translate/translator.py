"""Walks Triton's IR, and has each operation's translation emit its tile instructions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import opbase.tile as tk
from opbase.core.source import Source
from opbase.frontends.triton.translate.analysis import Key, uses_of
from opbase.frontends.triton.translate.values import Scalar, Tensor, Value
from opbase.frontends.triton.ttir import Block, Module, Op
from opbase.tile.ir.errors import blamed_on, here
from opbase.tile.ir.nodes import Compute
from opbase.tile.language.builder import current

Translation = TypeVar("Translation", bound=Callable[..., Any])
TRANSLATIONS: dict[str, Callable[..., Any]] = {}
Slowness = Literal["elements", "rows", "mask", "unaligned", "scalar compare", "scalar loop"]


def translates(*names: str) -> Callable[[Translation], Translation]:
    """A translation takes the translator, the operation and its operands, and gives its results."""

    def register(function: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(names, function))
        return function

    return register


class Finding(NamedTuple):
    """Something slow that the compiler makes of a line."""

    kind: Slowness
    source: Source
    what: str  # such as "load"


@dataclass
class Choices:
    """What holds for one translation, and what it learns for the next attempt."""

    slots: int = 2  # of the buffers that loops load and store
    mended: Finding | None = None  # for time only: translated as if it were not there
    carried_as_tiles: set[Key] = field(default_factory=set)
    carried_wide: set[Key] = field(default_factory=set)  # pointers with offsets of 64 bits
    carried_between: dict[Key, frozenset[int]] = field(default_factory=dict)  # these operands
    findings: dict[Finding, None] = field(default_factory=dict)


class Place(NamedTuple):
    """Where an operand starts, and the operations that make pointers to it from integers."""

    address: int
    reached_by: frozenset[Op]


class Translator:
    def __init__(
        self,
        module: Module,
        operands: Sequence[tk.View],
        choices: Choices,
        grid: Sequence[int],
        places: Sequence[Place],
    ) -> None:
        self.module, self.uses = module, uses_of(module)
        self.operands, self.choices, self.grid = operands, choices, grid
        self.program_ids: Sequence[Scalar] = ()
        self.places = places  # only for a kernel that works with addresses
        self.flag_counts: dict[tuple[bool, int], tk.Var] = {}  # by whether the cube sets the flag
        self.program_start = current().bookmark()
        self.values: dict[Key, Value] = {}
        self.destinations: dict[Key, tk.View] = {}  # of results that a loop carries
        self.accumulators: dict[Op, tuple[tk.View, Scalar]] = {}  # with when they start from zero
        self.has_dot = any(op.name == "tt.dot" for op in module.walk())
        self.handed_over: dict[Tensor, Tensor] = {}  # to the cube, from the vector cores
        self.unaligned: dict[int, bool] = {}  # widths of tiles, each with whether it stays so
        self.owned: set[Tensor] = set()  # whose tiles no other value shares, but for its views

    def run(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        """Gives the operands of the block's terminator, if it has one."""
        self.values |= {(block, number): value for number, value in enumerate(arguments)}
        for op in block.ops:
            operands = [self.values.get(key) for key in self.uses.inputs[op]]
            if op.name in TERMINATORS:
                return operands
            with blamed_on(op.source):
                result = TRANSLATIONS[op.name](self, op, *operands)
            for number, value in enumerate(result if type(result) is list else [result]):
                self.values[op, number] = value
        return []

    @property
    def slots(self) -> int:
        """Only buffers that are loaded or stored inside a loop are doubled."""
        return self.choices.slots if len(current().loops) > 2 else 1

    @property
    def padded_widths(self) -> set[int]:
        return {width for width, stays in self.unaligned.items() if stays}

    def is_slow(self, kind: Slowness, what: str) -> bool:
        """Notes a finding on the current line. It is false if that is the one to do without."""
        finding = Finding(kind, here(), what)
        self.choices.findings[finding] = None
        return finding != self.choices.mended

    def result(self, op: Op, tile: tk.View, shape: tuple[int, ...]) -> Tensor:
        """A new tile that the last instruction has written, or the carried one in its place."""
        body, target = current().bodies[-1], self.destinations.get((op, 0))
        last = body[-1] if body else None
        is_fresh = isinstance(last, Compute) and last.writes[0].storage is tile.storage
        if is_fresh and isinstance(last, Compute) and not tile.steps:
            is_aligned = all(
                r.storage is not getattr(target, "storage", None) or not r.steps for r in last.reads
            )
            fits = target is not None and (tile.dims, tile.dtype) == (target.dims, target.dtype)
            if target is not None and fits and is_aligned and self._is_free(target, op):
                last.writes, tile = (target,), target
            self.owned.add(tensor := Tensor.of(tile, shape))
            return tensor
        return Tensor.of(tile, shape)

    def reusable(self, op: Op, position: int) -> tk.View | None:
        """The tile of an operand, if the operation may overwrite it."""
        keys = self.uses.inputs[op]
        tensor = self.values[keys[position]]
        if not (isinstance(tensor, Tensor) and tensor in self.owned):
            return None
        tile, holders = tensor.tile(), self._holders(tensor.tile())
        is_alone = sum(key in holders for key in keys) == 1 and tile.dims == tensor.shape
        return tile if is_alone and self._is_free(tile, op) else None

    def _holders(self, tile: tk.View) -> list[Key]:
        """Loops, branches and updates in place hand one tile on from value to value."""
        tensors = [(key, x) for key, x in self.values.items() if isinstance(x, Tensor)]
        return [key for key, tensor in tensors if tensor.lies_in(tile.storage)]

    def _is_free(self, tile: tk.View, op: Op) -> bool:
        return all(self.uses.is_dead_after(key, op) for key in self._holders(tile))


TERMINATORS = frozenset(
    {"scf.yield", "scf.condition", "tt.return", "tt.reduce.return", "tt.scan.return"}
    | {"cf.br", "cf.cond_br", "scope.return"}
)
