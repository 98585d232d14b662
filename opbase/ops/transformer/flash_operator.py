"""The tiling rule of the operators that run the kernel of flash attention."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout, ceil_div, round_up
from opbase.ops.transformer.cube_unit import SIDE
from opbase.ops.transformer.flash_kernel import QueryTile, handover_spaces
from opbase.ops.transformer.semantics import AttentionOperator
from opbase.runtime.operators.operator import Tiling
from opbase.tile.checks.capacity import BufferOverflow

# Fewer keys than this are not worth a share of their own, since shares must be merged.
_LEAST_SHARE = 1024
# Each tiling key is a multiple of the first number, up to the second.
_LIMITS = {
    "rows": (16, SIDE),
    "cols": (SIDE, 16 * SIDE),
    "chunk": (8, SIDE),
    "heads": (1, 64),
    "split": (1, 64),
}


class FlashOperator(AttentionOperator):
    """Its tiling keys: a grid point takes `rows` queries of `heads` heads, one head after another,
    and one of `split` shares of the keys, `cols` at a time. UB holds `chunk` rows of scores.
    """

    @cached_property
    def tiling_defaults(self) -> dict[str, Any]:
        return dict.fromkeys((*_LIMITS, "cores"))

    def longest(self, inputs: Sequence[Layout]) -> int:
        """How many keys a query meets at most."""
        return inputs[1].shape[1]

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        _check(self.name, given)
        (batch, length, heads, depth), kv_heads = inputs[0].shape, inputs[1].shape[2]
        rows = given.get("rows", SIDE if chip.is_split else SIDE // 2)
        tile = QueryTile.fitting(length, heads // kv_heads, rows)
        tasks = batch * heads // tile.heads * ceil_div(length, rows)
        cores = given.get("cores") or chip.cores
        cores_for_a_task = cores // max(tasks, 1)
        keys = self.longest(inputs)
        if self.window:
            keys = min(keys, length + self.window)
        cols, chunk = 4 * SIDE, 16 * max(chip.vector_cores_per_core, 1)
        in_turn = self._heads_in_turn(tasks / cores, length / rows, heads > kv_heads)
        # Long blocks only make up for hand-overs through global memory. Shorter ones stay in UB,
        # and waste less on a causal diagonal; more heads in turn then keep the pipeline full.
        short = handover_spaces(chip, inputs[0].dtype, rows, depth, depth, cols // 2, chunk * 2)
        if chip.is_split and length >= rows and tk.Workspace not in short:
            cols, chunk, in_turn = cols // 2, chunk * 2, 4 if tasks >= 4 * cores else 1
        return {
            "rows": rows,
            "cols": min(max(round_up(keys, SIDE), SIDE), cols),
            "chunk": chunk,
            "split": max(min(cores_for_a_task, keys // _LEAST_SHARE), 1),
            "heads": in_turn,
            **given,
        }

    def _heads_in_turn(self, tasks_per_core: float, query_tiles: float, is_grouped: bool) -> int:
        """More keep the pipeline full, but take more tasks to even out the cores.

        Otherwise the measured kernels pay for the pipeline's start at every head.
        """
        if query_tiles >= 1 and not self.causal:
            return 4 if tasks_per_core >= 16 else 2 if tasks_per_core >= 4 else 1
        if is_grouped or query_tiles == 1:
            return 1
        return 2 if tasks_per_core >= (32 if query_tiles > 1 else 4) else 1

    def shrink_tiling(
        self, tiling: Tiling, given: Tiling, overflow: BufferOverflow
    ) -> Tiling | None:
        steps = [("cols", 2 * SIDE), ("rows", 64), ("cols", SIDE), ("rows", 16), ("chunk", 8)]
        if overflow.space == "UB":
            steps.insert(0, ("chunk", 16))
        for key, least in steps:
            if key not in given and tiling[key] > least:
                return {**tiling, key: max(round_up(tiling[key] // 2, least), least)}
        return None

    def tiling_space(self, chip: Chip, inputs: Sequence[Layout]) -> Mapping[str, Sequence[Any]]:
        few_queries = inputs[0].shape[1] < SIDE
        return {
            "rows": [64, 128],
            "cols": [128, 256, 512, 1024],
            "chunk": [16, 32, 64],
            "heads": [1, 2, 4],
            "split": [1, 2, 4, 8] if few_queries else [1],
        }


def _check(name: str, given: Tiling) -> None:
    for key, (multiple, most) in _LIMITS.items():
        value = given.get(key, multiple)
        if not isinstance(value, int) or not 0 < value <= most or value % multiple:
            raise OpbaseError(
                f"{name}: {key} is a multiple of {multiple} up to {most}, not {value!r}"
            )
