"""The kernel of flash attention, whatever holds the keys, and its tiling rule."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from math import gcd, prod
from typing import Any

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout, ceil_div, round_up
from opbase.ops.transformer.cube_unit import SIDE
from opbase.ops.transformer.flash_job import Cache, Cut, FlashJob, Operands, Shares
from opbase.ops.transformer.online_softmax import OnlineSoftmax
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
        (batch, length, heads, _), kv_heads = inputs[0].shape, inputs[1].shape[2]
        rows = given.get("rows", SIDE if chip.is_split else SIDE // 2)
        cut = Cut.fitting(length, heads // kv_heads, rows)
        tasks = batch * heads // cut.heads * ceil_div(length, rows)
        cores = given.get("cores") or chip.cores
        cores_for_a_task = cores // max(tasks, 1)
        is_uniform = length >= rows and not self.causal
        keys = self.longest(inputs)
        if self.window:
            keys = min(keys, length + self.window)
        return {
            "rows": rows,
            "cols": min(max(round_up(keys, SIDE), SIDE), 4 * SIDE),
            "chunk": 16 * max(chip.vector_cores_per_core, 1),
            "split": max(min(cores_for_a_task, keys // _LEAST_SHARE), 1),
            "heads": 2 if is_uniform and tasks >= 4 * cores else 1,
            **given,
        }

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

    def attend(
        self,
        q: tk.View,
        cache: Cache,
        mask: tk.View | None,
        outputs: Sequence[tk.View],
        tiling: Tiling,
        q_rope: tk.View | None = None,
    ) -> None:
        """`outputs` is the result, and perhaps the log-sum-exp of each row as B,N,S."""
        batch, length, heads, depth = q.dims
        scale = self.scale_for(depth + (0 if q_rope is None else q_rope.dims[3]))
        out, split, group = outputs[0], tiling["split"], heads // cache.heads
        lse = [rows.permute(0, 2, 1)[..., None] for rows in outputs[1:]]
        cut = Cut.fitting(length, 1 if mask is not None else group, tiling["rows"])
        shares = Shares(out, split) if split > 1 else None
        in_flight = gcd(tiling["heads"], heads // cut.heads)
        counts = (batch, heads // cut.heads // in_flight, ceil_div(length, cut.tokens), split)
        for point in tk.grid(prod(counts), cores=tiling.get("cores")):
            b, h, i, share = tk.unravel(point, counts)
            if self.causal:
                # Tiles grow with their row, so each head starts elsewhere to even out the cores.
                i = (i + point // (counts[2] * split)) % counts[2]
            results = [out, *lse] if shares is None else [part[share] for part in shares.parts]
            operands = Operands(self, q, cache, mask, results, cut, q_rope)
            job = FlashJob(operands, (b, h * in_flight, i), in_flight, tiling["chunk"] * 2 * SIDE)
            stream = OnlineSoftmax(job, scale, tiling["cols"], tiling["chunk"])
            stream.run(*job.keys(share, split))
        if shares is not None:
            tk.barrier()
            shares.merge(lse[0] if lse else None)


def _check(name: str, given: Tiling) -> None:
    for key, (multiple, most) in _LIMITS.items():
        value = given.get(key, multiple)
        if not isinstance(value, int) or not 0 < value <= most or value % multiple:
            raise OpbaseError(
                f"{name}: {key} is a multiple of {multiple} up to {most}, not {value!r}"
            )
