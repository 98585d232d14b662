"""The step between the two int8 matmuls of a feed-forward block."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape, ceil_div, round_up
from opbase.ops.nn.activations import silu
from opbase.ops.nn.quantize import LEVELS, quantization_levels, unrounded
from opbase.ops.templates.groups import Groups, check_ends, check_rising, group_of_rows
from opbase.ops.templates.optional import OptionalInputs
from opbase.ops.templates.transfers import load_float32
from opbase.ops.templates.vector import FLOATS
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.registry import register_kernel

# A group, the first of some of its rows, and how many.
Band = tuple[tk.Int, tk.Int, tk.Int]


@register_kernel("dequant_swiglu_quant")
class DequantSwigluQuant(OptionalInputs):
    """`dynamic_quant(swiglu(x * weight_scale * row_scale) * quant_scale)` for `x` of M × 2H.

    `x` is a float, or the int32 of an int8 matmul. The scales are float32: 2H, M and H of them.
    With `ends`, as for a padded `grouped_matmul`, each group has its own row of `weight_scale` and
    `quant_scale`, and rows past the last end cost nothing and give undefined results. Without
    `gate_first`, SiLU is applied to the second half.
    """

    fetches_tiling = True
    dtypes = (*FLOATS, tk.i32)

    def init(
        self,
        *,
        gate_first: bool = True,
        assumed_ends: Sequence[int] | None = None,
        omit: Sequence[str] = (),
    ) -> None:
        check_rising(self.name, "assumed_ends", assumed_ends)
        self.gate_first, self.assumed_ends = gate_first, assumed_ends

    def infer(
        self,
        x: Layout,
        weight_scale: Layout | None = None,
        row_scale: Layout | None = None,
        quant_scale: Layout | None = None,
        ends: Layout | None = None,
    ) -> Sequence[Layout]:
        if x.ndim != 2 or x.shape[1] % 2 or not x.shape[1] or x.dtype not in self.dtypes:
            raise invalid_tensor(
                f"{self.name} needs floats or int32 of M × 2H, not {list(x.shape)} {x.dtype}"
            )
        (rows, both), groups = x.shape, 1
        if ends is not None:
            if ends.ndim != 1 or ends.dtype.is_float or not ends.size:
                raise invalid_tensor(f"{self.name} needs an integer end for each group")
            groups = ends.size
            check_ends(self.name, self.assumed_ends, groups, rows, padded=True)
        for name, scale, shape in (
            ("weight_scale", weight_scale, (groups, both)),
            ("row_scale", row_scale, (rows, 1)),
            ("quant_scale", quant_scale, (groups, both // 2)),
        ):
            if scale and (_squeezed(scale.shape) != _squeezed(shape) or scale.dtype is not tk.f32):
                raise invalid_tensor(
                    f"{self.name} needs a float32 {name} of {_squeezed(shape)}, not "
                    f"{list(scale.shape)} {scale.dtype}"
                )
        return Layout.dense((rows, both // 2), tk.i8), Layout.dense((rows,), tk.f32)

    def compute(
        self, *operands: tk.View, tile: int = 4096, rows: int | None = None, buffers: int = 1
    ) -> None:
        x, weight_scale, row_scale, quant_scale, ends = self.spelled(operands[:-2])
        (out, scales), half = operands[-2:], x.dims[1] // 2
        width, pieces = min(half, tile), ceil_div(half, tile)

        def load(matrix: tk.View, rows: tuple[tk.Int, tk.Int], col: tk.Int, first: int) -> tk.View:
            columns = (first + col * width, tk.minimum(half - col * width, width), 1)
            return load_float32(matrix.window((*rows, 1), columns), buffers)

        def activated(band: Band, col: tk.Int) -> tk.View:
            group, rows = (band[0], 1), band[1:]
            halves = [load(x, rows, col, first) for first in (0, half)]
            if weight_scale is not None:
                for part, first in zip(halves, (0, half), strict=True):
                    part *= load(weight_scale.reshape(-1, 2 * half), group, col, first)
            if row_scale is not None:
                column = tk.copy(row_scale.reshape(-1).window((*rows, 1)), tk.UB(buffers))
                for part in halves:
                    part *= column[:, None]
            gate, up = halves if self.gate_first else halves[::-1]
            up *= silu(gate)
            if quant_scale is not None:
                up *= load(quant_scale.reshape(-1, half), group, col, 0)
            return up

        # Outside groups, Huawei's kernel takes int32 rows one at a time. It waits for the scale of
        # each float row, which measures as tiles of two rows do.
        rows = rows or (tile if ends is not None else 1 if x.dtype is tk.i32 else 2)
        for band in self._bands(ends, x.dims[0], min(max(tile // round_up(width, 32), 1), rows)):
            own, largest = (*band[1:], 1), tk.full(tk.UB(), (band[2], 1), 0.0, tk.f32)
            for col in tk.loop(pieces) if pieces > 1 else (0,):
                values = activated(band, col)
                tk.maximum(largest, tk.reduce_max(tk.absolute(values)), out=largest)
            scale = tk.div(largest, LEVELS, out=tk.UB(buffers))
            tk.copy(scale.reshape(band[2]), scales.window(own))
            for col in tk.loop(pieces) if pieces > 1 else (0,):
                levels = quantization_levels(activated(band, col) if pieces > 1 else values, scale)
                target = out.window(own, (0, half, 1)).tiles(values.dims[0], width)[0, col]
                tk.copy(tk.cast(levels, tk.i8, out=tk.UB(buffers)), target)

    def _bands(self, ends: tk.View | None, rows: int, most: int) -> Iterator[Band]:
        cores = tk.chip().vector_cores
        if ends is None:
            height = min(most, ceil_div(rows, cores))
            for i in tk.grid(ceil_div(rows, height)):
                yield 0, i * height, tk.minimum(rows - i * height, height)
            return
        groups = Groups(ends, self.assumed_ends, rows, padded=True)
        lanes = min(max(cores // groups.in_use, 1), groups.typical_rows)
        height = min(most, ceil_div(groups.typical_rows, lanes))
        for group, lane in tk.grid(groups.count, lanes):
            for band in groups.bands(group, lane, lanes, height):
                yield group, *band

    def reference(self, x: Array, *optional: Array) -> Sequence[Array]:
        weight_scale, row_scale, quant_scale, ends = optional
        x = x if x.dtype.kind == "f" else x.astype(np.float64)
        group = np.zeros(len(x), int) if ends is None else group_of_rows(ends, len(x))
        if weight_scale is not None:
            x = x * weight_scale.reshape(-1, x.shape[1])[group]
        x = x if row_scale is None else x * row_scale.reshape(-1, 1)
        gate, up = np.split(x, 2, 1)[:: 1 if self.gate_first else -1]
        hidden = gate / (1 + np.exp(-gate)) * up
        if quant_scale is not None:
            hidden = hidden * quant_scale.reshape(-1, hidden.shape[1])[group]
        return unrounded(hidden)

    def rows_in_use(self, output: int, *inputs: Array) -> int | None:
        ends = self.spelled(inputs)[-1]
        return None if ends is None else int(ends[-1])

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        def scales(*shape: int) -> Array:
            return rng.uniform(0.05, 0.2, shape).astype(np.float32)

        yield Example([(1, 2), scales(2)])
        yield Example([(0, 6)])
        yield Example([(3, 20022), scales(20022), scales(3), scales(10011)], {"gate_first": False})
        yield Example([(1013, 26), scales(1013)], {"omit": ("weight_scale",)})
        ends = np.array([3, 3, 290, 301])
        yield Example([(307, 74), scales(4, 74), scales(307), scales(4, 37), ends])

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        shapes = {"small": (16, 512), "large": (2048, 8192), "ragged": (1009, 4106)}
        return {size: Example([shape]) for size, shape in shapes.items()}


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]
