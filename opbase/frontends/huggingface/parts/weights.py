"""A weight: its shape, the part of it that a rank holds, and how that is stored."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from opbase.core.dtypes import Array, DType
from opbase.core.layout import Layout, Shape, ceil_div
from opbase.frontends.huggingface.parts.parallel import Parallel, Place
from opbase.runtime.memory.tensor import Tensor

MX_BLOCK = 32  # inputs that share a scale
_GROUP_MULTIPLE = 16  # which the kernels need


class Scheme(NamedTuple):
    """A projection's quantisation, in bits. `group` inputs share a scale; by default all do."""

    weights: int
    activations: int
    group: int | None = None
    format: str = "int"  # or fp8, mxfp8, mxfp4, nvfp4

    def __str__(self) -> str:
        return f"w{self.weights}a{self.activations}" if self.format == "int" else self.format

    @property
    def is_mx(self) -> bool:
        return self.format.startswith("mx")

    @property
    def dtype(self) -> DType:
        if self.is_mx:
            return DType.FLOAT8_E4M3FN if self.weights == 8 else DType.FLOAT4_E2M1FN
        return DType.INT8 if self.weights == 8 else DType.INT4


MXFP8, MXFP4 = Scheme(8, 8, MX_BLOCK, "mxfp8"), Scheme(4, 4, MX_BLOCK, "mxfp4")


class Section(NamedTuple):
    """A stretch of an axis that is dealt out to the ranks in whole units, such as heads."""

    units: int
    unit: int = 1
    shared: bool = False  # with fewer units than ranks, ranks hold copies


class Weight(NamedTuple):
    """A projection's inputs run along axis 1: it is outputs × inputs, or experts × that turned."""

    shape: Shape
    axis: int = 0
    sections: tuple[Section, ...] = ()  # of `axis`. With none, every rank holds all of it.
    modules: tuple[str, ...] = ()  # a checkpoint's names for a projection that may be quantised
    is_summed: bool = False  # a bias whose result is summed over ranks, so only one adds it
    of_experts: bool = False  # its first axis runs over them
    is_parameter: bool = True  # and not a buffer, which no count includes

    def _ways(self, parallel: Parallel) -> int:
        return parallel.expert_slices if self.of_experts else parallel.tp

    def shape_on(self, parallel: Parallel) -> Shape:
        shape, ways = [*self.shape], self._ways(parallel)
        if self.sections:
            shape[self.axis] = sum(ceil_div(units, ways) * unit for units, unit, _ in self.sections)
        if self.of_experts:
            shape[0] //= parallel.ep
        return tuple(shape)

    def part(self, whole: Array, place: Place) -> Array:
        """Where the units run out before the last rank's part is full, the rest is zero."""
        ways = self._ways(place.parallel)
        way = place.tensor % ways
        if self.of_experts:
            share = place.column * place.parallel.lockstep + place.data
            whole = np.split(whole, place.parallel.ep)[share]
        if not self.sections:
            return np.zeros_like(whole) if self.is_summed and way else whole
        rows, parts = np.moveaxis(whole, self.axis, 0), []
        for units, unit, shared in self.sections:
            section, rows = rows[: units * unit], rows[units * unit :]
            count = ceil_div(units, ways)
            first = way * units // ways if shared else way * count
            own = section[first * unit : (first + count) * unit]
            parts += [own, np.zeros((count * unit - len(own), *own.shape[1:]), own.dtype)]
        return np.moveaxis(np.concatenate(parts), 0, self.axis)


Weights = dict[str, Weight]


class Tensors(dict[str, Tensor]):
    """A layer's weights and caches on one rank. A quantised weight has `NAME_scale` beside it."""

    schemes: Mapping[str, Scheme] = {}


def stored(
    name: str, weight: Weight, scheme: Scheme | None, parallel: Parallel, dtype: DType
) -> dict[str, Layout]:
    """The tensors that hold a weight on each rank."""
    shape = weight.shape_on(parallel)
    if scheme is None:
        return {name: Layout.dense(shape, dtype)}
    if scheme.is_mx:
        blocks = Layout.dense(
            (shape[0], ceil_div(shape[1], MX_BLOCK), *shape[2:]), DType.FLOAT8_E8M0FNU
        )
        return {name: Layout.dense(shape, scheme.dtype), f"{name}_scale": blocks}
    *experts, outputs = shape[::2]
    groups = _groups(shape[1], scheme.group)
    scales = (*experts, *[groups] * (groups > 1), outputs)
    return {
        name: Layout.dense(shape, scheme.dtype),
        f"{name}_scale": Layout.dense(scales, dtype if scheme.activations == 16 else DType.FLOAT32),
    }


def _groups(inputs: int, group: int | None) -> int:
    """Where a rank's inputs are no multiple of the group, the groups grow until they are."""
    sizes = range(
        ceil_div(group or inputs, _GROUP_MULTIPLE) * _GROUP_MULTIPLE, inputs, _GROUP_MULTIPLE
    )
    return next((inputs // size for size in sizes if inputs % size == 0), 1)


def quantized(values: Array, scheme: Scheme, scales: Shape) -> tuple[Array, Array]:
    """Symmetric: `values ≈ levels · scale`, with the largest of each group at the top level."""
    if scheme.is_mx:
        from opbase.ops.inference.mx_quant import to_mx  # which timing never needs

        return to_mx(values, scheme.dtype, axis=1)
    turned = values if values.ndim == 3 else values.T
    *experts, inputs, outputs = turned.shape
    groups = scales[-2] if len(scales) == values.ndim else 1
    grouped = turned.reshape(*experts, groups, -1, outputs)
    scale = np.maximum(np.abs(grouped).max(-2, keepdims=True), 1e-4) / scheme.dtype.iinfo.max
    levels = np.rint(grouped / scale).astype(np.int8).reshape(*experts, inputs, outputs)
    return (levels if experts else levels.T), scale.reshape(scales)


def by_outputs(
    name: str, sections: tuple[Section, ...], inputs: int, modules: tuple[str, ...], bias: bool
) -> Weights:
    """A projection whose outputs are split over the ranks."""
    size = sum(units * unit for units, unit, _ in sections)
    biases = {f"{name}_bias": Weight((size,), 0, sections)} if bias else {}
    return {name: Weight((size, inputs), 0, sections, modules), **biases}


def by_inputs(name: str, section: Section, outputs: int, module: str, bias: bool) -> Weights:
    """A projection whose inputs are split, so that the ranks' results add up."""
    biases = {f"{name}_bias": Weight((outputs,), is_summed=True)} if bias else {}
    shape = (outputs, section.units * section.unit)
    return {name: Weight(shape, 1, (section,), (module,)), **biases}


def gains(size: int, *names: str) -> Weights:
    return dict.fromkeys(names, Weight((size,)))
