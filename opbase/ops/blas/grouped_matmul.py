"""Matmuls of consecutive groups of rows, each with its own weight."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import ClassVar

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType, DTypeLike
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, ceil_div
from opbase.ops.blas.epilogue import Activation, Epilogue, Output, Place
from opbase.ops.blas.gemm import accumulate, with_depth
from opbase.ops.blas.order import output_tiles
from opbase.ops.blas.policy import Policy, Problem
from opbase.ops.blas.template import FLOATS, MatmulOperator, as_multiplied
from opbase.ops.templates.groups import Groups, check_ends, check_rising, typical_group
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel

# A group, the first of its rows in a tile, how many there are, and the tile's column.
GroupTile = tuple[tk.Int, tk.Int, tk.Int, tk.Int]

# The vendor's kernel takes a group with up to this many rows of tiles one row after another.
_MOST_ROWS_IN_TURN = 5


@register_kernel("grouped_matmul")
class GroupedMatmul(MatmulOperator):
    """`x[start:end] @ weight[g] + bias[g]` for each group g of rows, with `weight` G×K×N.

    `group_list` gives the end of each group; the last is the number of rows. Without it the third
    input is an integer tensor of ends, and `bias` comes fourth. Timing without values then takes
    the ends to be `assumed_ends`, or else the groups to be equal. With `padded`, rows past the last
    end are spare capacity: they cost nothing, and their results are undefined.
    """

    # The vendor's kernel takes as long to start as a mixed one, however small the groups.
    launches_mixed = True
    dtypes: ClassVar[tuple[DType, ...]] = (*FLOATS, tk.i8)
    fixed_keys = ("l2", "split_k", "realign")

    def init(
        self,
        *,
        group_list: Sequence[int] | None = None,
        assumed_ends: Sequence[int] | None = None,
        padded: bool = False,
        transpose_b: bool = False,
        activation: str | None = None,
        out_dtype: DTypeLike | None = None,
    ) -> None:
        for key, ends in (("group_list", group_list), ("assumed_ends", assumed_ends)):
            check_rising(self.name, key, ends)
        self.group_list, self.assumed_ends, self.padded = group_list, assumed_ends, padded
        self.transpose_b = transpose_b
        self.activation, self.out_dtype = Activation(activation), out_dtype

    def infer(self, x: Layout, weight: Layout, *optional: Layout) -> Layout:
        if x.ndim != 2 or weight.ndim != 3 or x.shape[1] != weight.shape[1 + self.transpose_b]:
            wanted = "[G, N, K]" if self.transpose_b else "[G, K, N]"
            raise invalid_tensor(
                f"{self.name} needs shapes [M, K] and {wanted}, not {list(x.shape)} and "
                f"{list(weight.shape)}"
            )
        m, groups, n = x.shape[0], weight.shape[0], weight.shape[2 - self.transpose_b]
        biases = optional[self.group_list is None :]
        self._check_ends(optional[: len(optional) - len(biases)], groups, m)
        if len(biases) > 1:
            raise invalid_tensor("grouped_matmul takes group_list or a tensor of ends, not both")
        self.check_bias(biases[0] if biases else None, (groups, n), x.dtype)
        return Layout.dense((m, n), self.result_dtype(x, weight, self.out_dtype, self.activation))

    def _check_ends(self, tensors: Sequence[Layout], groups: int, m: int) -> None:
        for listed in (self.group_list, self.assumed_ends):
            check_ends(self.name, listed, groups, m, self.padded)
        has_tensor = any(x.shape == (groups,) and not x.dtype.is_float for x in tensors)
        if self.group_list is None and not (groups and has_tensor):
            raise invalid_tensor(
                f"{self.name} needs the end of each group: give group_list, or {groups} integers "
                "in a third input"
            )

    def problem(self, x: Layout, weight: Layout, *optional: Layout) -> Problem:
        (m, k), n = x.shape, weight.shape[2 - self.transpose_b]
        groups, height = typical_group(self.group_list or self.assumed_ends, weight.shape[0], m)
        has_bias = len(optional) > (self.group_list is None)
        transposed = (False, self.transpose_b)
        problem = Problem(height, n, k, x.dtype, groups, transposed, has_bias)
        return problem._replace(blocked_b=weight.format.is_blocked)

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        tiling = super().choose_tiling(chip, inputs, given)
        is_low = self.problem(*inputs).m <= _MOST_ROWS_IN_TURN * tiling["l1"][0]
        return {**tiling, "swizzle": 0} if is_low and "swizzle" not in given else tiling

    def multiply(
        self, inputs: Sequence[tk.View], out: tk.View, policy: Policy, then: Epilogue | None = None
    ) -> None:
        x, weight, *optional = inputs
        ends = optional.pop(0) if self.group_list is None else None
        relu, epilogue = self.activation.before(then)
        self.run(x, weight, ends, Output(out, epilogue, relu), policy, *optional)

    def run(
        self,
        x: tk.View,
        weight: tk.View,
        ends: tk.View | None,
        output: Output,
        policy: Policy,
        bias: tk.View | None = None,
    ) -> None:
        """The bias and the output's scale have a row for each group."""
        x, weight = with_depth(x, weight.T if self.transpose_b else weight)
        m, n = x.dims[0], weight.dims[2]
        output = output.mapped(lambda view: view.broadcast_to(m, n))
        for group, place in self.places(ends, m, n, policy):
            own_bias, own_scale = (
                None if view is None else view.reshape(-1, n)[group]
                for view in (bias, output.scale)
            )
            acc = accumulate(x, weight[group], place, policy, own_bias)
            output._replace(scale=own_scale).drain(acc, place, policy)

    def places(
        self, ends: tk.View | None, m: int, n: int, policy: Policy
    ) -> Iterator[tuple[tk.Int, Place]]:
        """The grid over the tiles of the output, each with its group."""
        if ends is None:
            tiles = _listed_tiles(self.group_list or (), n, policy)
        else:
            tiles = _loaded_tiles(Groups(ends, self.assumed_ends, m, self.padded), n, policy)
        width = policy.l1[1]
        for group, row, rows, j in tiles:
            yield group, Place((), row, j * width, rows, tk.minimum(n - j * width, width))

    def rows_in_use(self, output: int, *inputs: Array) -> int:
        ends = inputs[2] if self.group_list is None else self.group_list
        return int((0, *ends)[-1])

    def reference(self, x: Array, weight: Array, *optional: Array) -> Array:
        ends, *bias = (
            optional if self.group_list is None else (np.array(self.group_list), *optional)
        )
        x = as_multiplied(x)
        weight = weight.mT if self.transpose_b else weight
        result = np.zeros((len(x), weight.shape[2]), x.dtype)
        for group, (start, end) in enumerate(pairwise([0, *ends])):
            result[start:end] = x[start:end] @ weight[group]
            if bias:
                result[start:end] += bias[0][..., group, :].ravel()
        return self.activation.reference(result)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        ends = (3, 3, 290, 307)
        bias = (4, 67) if dtype.is_float else rng.integers(-999, 999, (4, 67), np.int32)
        yield Example([(1, 1), (1, 1, 1)], {"group_list": (1,)})
        yield Example([(0, 5), (2, 5, 3)], {"group_list": (0, 0)})
        yield Example([(307, 131), (4, 131, 67), bias], {"group_list": ends})
        yield Example([(307, 37), (4, 67, 37), np.array(ends), bias], {"transpose_b": True})
        yield Example([(400, 37), (4, 37, 67), np.array(ends)], {"padded": True})

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        uneven = (97, 97, 410, 777, 1009)
        return {
            "small": Example([(64, 64), (4, 64, 64)], {"group_list": (16, 32, 48, 64)}),
            "large": Example([(4096, 1024), (8, 1024, 2048), np.arange(1, 9) * 512]),
            "ragged": Example([(1009, 523), (5, 523, 1511)], {"group_list": uneven}),
        }


def _listed_tiles(ends: Sequence[int], n: int, policy: Policy) -> Iterator[GroupTile]:
    height = policy.l1[0]
    bands = [
        (group, row, min(height, end - row))
        for group, (start, end) in enumerate(pairwise([0, *ends]))
        for row in range(start, end, height)
    ]
    # Bands of one group share a weight, so they run together unless the tiling says otherwise.
    if isinstance(policy.swizzle, int):
        policy = policy._replace(swizzle=(policy.swizzle, 0))
    for _, i, j in output_tiles(1, len(bands) * height, n, policy):
        group, row, rows = (tk.lookup(column, i) for column in zip(*bands, strict=True))
        yield group, row, rows, j


def _loaded_tiles(groups: Groups, n: int, policy: Policy) -> Iterator[GroupTile]:
    """The grid suits the typical group. A point takes further turns in a group that is larger."""
    height = policy.l1[0]
    lanes = ceil_div(groups.typical_rows, height)
    for group, lane, j in output_tiles(groups.count, lanes * height, n, policy):
        for row, rows in groups.bands(group, lane, lanes, height):
            yield group, row, rows, j
