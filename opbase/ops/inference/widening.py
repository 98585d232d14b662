"""A matmul whose weight is narrower than what the cube multiplies.

The vector cores widen each tile of the weight on its way to L1, a step ahead of the cube.
"""

from typing import NamedTuple

import opbase.tile as tk
from opbase.core.dtypes import DType
from opbase.core.layout import round_up
from opbase.ops.blas.epilogue import Place, lies_by_columns
from opbase.ops.blas.gemm import Span, copier, multiply_tiles, new_accumulator, span, steps
from opbase.ops.blas.policy import Policy


class NarrowWeight(NamedTuple):
    """`(values + offset) * scale`, K×N. The last two have a row for each equal group of K."""

    values: tk.View
    scale: tk.View | None = None
    offset: tk.View | None = None

    @property
    def group_size(self) -> int:
        return self.values.dims[0] // (1 if self.scale is None else self.scale.dims[0])

    def to_l1(self, terms: Span, cols: Span, dtype: DType, policy: Policy) -> tk.View:
        """`terms` lie within one group, or are whole groups."""
        chip, part = tk.chip(), self.values.window((*terms, 1), (*cols, 1))
        is_transposed = lies_by_columns(self.values)
        stored = part.T if is_transposed else part
        wide = tk.alloc((tk.Workspace if chip.is_split else tk.L1)(2), stored.shape, dtype)
        # As in Huawei's kernels, float16 is widened in float16, which is twice as quick.
        is_half = self.scale is None or self.scale.dtype is dtype is tk.f16
        working = tk.f16 if is_half else tk.f32
        factors = [self._factors(x, terms, cols, working) for x in (self.offset, self.scale)]
        if is_transposed:
            factors = [x if x is None else tk.transpose(x) for x in factors]
        elements = policy.tile * max(chip.vector_cores_per_core, 1)
        height = max(elements // round_up(stored.dims[1], 32) // 16, 1) * 16
        if not is_transposed and part.dims[0] > self.group_size:
            height = group_aligned(height, self.group_size)
        for slab in steps(stored.shape[0], height):
            rows = (*span(stored.shape[0], height, slab), 1)
            narrow = tk.copy(stored.window(rows, (0, stored.shape[1], 1)), tk.UB(2))
            tile = tk.cast(tk.cast(narrow, tk.f16), working)
            for instruction, factor in zip((tk.add, tk.mul), factors, strict=True):
                if factor is not None:
                    grouped, each = self._by_group(tile, factor, rows, is_transposed)
                    instruction(grouped, each, out=grouped)
            tk.copy(tk.buffered(tk.cast(tile, dtype), 2), wide.window(rows, (0, tile.shape[1], 1)))
        in_l1 = tk.copy(wide, tk.L1(policy.buffers)) if chip.is_split else wide
        return in_l1.T if is_transposed else in_l1

    def _factors(
        self, factor: tk.View | None, terms: Span, cols: Span, dtype: DType
    ) -> tk.View | None:
        if factor is None:
            return None
        groups = terms[0] // self.group_size, tk.ceil_div(terms[1], self.group_size), 1
        return tk.cast(tk.copy(factor.window(groups, (*cols, 1)), tk.UB(2)), dtype)

    def _by_group(
        self, tile: tk.View, factor: tk.View, rows: tuple[tk.Int, tk.Int, int], is_transposed: bool
    ) -> tuple[tk.View, tk.View]:
        """The slab and its factors, in shapes that broadcast."""
        size = self.group_size
        if is_transposed:
            own = factor.window(rows, (0, factor.shape[1], 1))
            if own.dims[1] == 1:
                return tile, own
            return tile.reshape(*own.shape, size), own[..., None]
        if factor.dims[0] == 1:
            return tile, factor
        own = factor.window((rows[0] // size, tk.ceil_div(rows[1], size), 1), (0, tile.shape[1], 1))
        if own.dims[0] == 1:
            return tile, own
        return tile.reshape(own.shape[0], size, tile.shape[1]), own[:, None]


def accumulate_widened(
    x: tk.View,
    weight: NarrowWeight,
    place: Place,
    policy: Policy,
    terms: Span,
    bias: tk.View | None = None,
) -> tk.View:
    """One tile of `x @ weight` over a run of K, in L0C."""
    cols, accumulator = (place.col, place.cols), new_accumulator(place.rows, place.cols, x, policy)
    if bias is not None:
        bias = tk.copy(bias.window((*cols, 1)), tk.L1(policy.l0_slots))
    depth = policy.l1[2]
    if weight.group_size < x.dims[1]:
        depth = group_aligned(depth, weight.group_size)
    for step in steps(terms[1], depth):
        first, count = span(terms[1], depth, step)
        own = terms[0] + first, count
        a = tk.copy(x.window((place.row, place.rows, 1), (*own, 1)), tk.L1(policy.buffers))
        b = weight.to_l1(own, cols, x.dtype, policy)
        multiply_tiles(accumulator, (copier(a), copier(b)), count, policy, step == 0, bias, False)
    return accumulator


def group_aligned(most: int, group: int) -> int:
    """The largest size that is whole groups, or else divides one."""
    return most // group * group or max(n for n in range(1, most + 1) if group % n == 0)
