"""A model's weights: their shapes, and the part of each that a rank holds."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from opbase.core.dtypes import Array
from opbase.core.layout import Shape, ceil_div
from opbase.frontends.huggingface.architecture import Architecture, Block


class Section(NamedTuple):
    """A stretch of an axis that is dealt out to the ranks in whole units, such as heads."""

    units: int
    unit: int = 1
    shared: bool = False  # with fewer units than ranks, ranks hold copies


class Weight(NamedTuple):
    shape: Shape
    axis: int = 0
    sections: tuple[Section, ...] = ()  # of `axis`. With none, every rank holds all of it.
    inputs_axis: int | None = None  # of a projection that W8A8 stores in int8
    is_summed: bool = False  # a bias whose result is summed over ranks, so only one adds it

    def shape_on(self, ranks: int) -> Shape:
        if not self.sections:
            return self.shape
        size = sum(ceil_div(units, ranks) * unit for units, unit, _ in self.sections)
        return (*self.shape[: self.axis], size, *self.shape[self.axis + 1 :])

    def part(self, whole: Array, rank: int, ranks: int) -> Array:
        """Where the units run out before the last rank's part is full, the rest is zero."""
        if not self.sections:
            return np.zeros_like(whole) if self.is_summed and rank else whole
        rows, parts = np.moveaxis(whole, self.axis, 0), []
        for units, unit, shared in self.sections:
            section, rows = rows[: units * unit], rows[units * unit :]
            count = ceil_div(units, ranks)
            first = rank * units // ranks if shared else rank * count
            own = section[first * unit : (first + count) * unit]
            parts += [own, np.zeros((count * unit - len(own), *own.shape[1:]), own.dtype)]
        return np.moveaxis(np.concatenate(parts), 0, self.axis)


def outer_weights(model: Architecture) -> dict[str, Weight]:
    """Those before the first layer and after the last."""
    table = Weight((model.vocabulary, model.hidden), 0, (Section(model.vocabulary),))
    weights = {"embedding": table, **_norm(model, "final_norm")}
    if model.classic:
        weights["positions"] = Weight((model.positions or 0, model.hidden))
    return weights if model.tied else {**weights, "lm_head": table}


def layer_weights(model: Architecture, block: Block) -> dict[str, Weight]:
    """Projections are outputs × inputs. `qkv` stacks Q, K and V, and `up` the gate above up."""
    queries = Section(model.heads, model.head_dim)
    keys = Section(model.kv_heads, model.head_dim, shared=True)
    weights = {
        **_norm(model, "attention_norm"),
        **_by_outputs("qkv", (queries, keys, keys), model.hidden, model.qkv_bias),
        **_by_inputs("output", queries, model.hidden, model.output_bias),
        **_norm(model, "mlp_norm"),
    }
    if model.qk_norm:
        weights |= dict.fromkeys(("q_norm", "k_norm"), Weight((model.head_dim,)))
    width, experts, hidden = Section(block.width), block.experts, model.hidden
    if experts:
        return weights | {
            "router": Weight((experts, hidden)),
            "experts_up": Weight((experts, hidden, 2 * block.width), 2, (width, width), 1),
            "experts_down": Weight((experts, block.width, hidden), 1, (width,), 1),
        }
    ups = (width,) if model.classic else (width, width)
    return {
        **weights,
        **_by_outputs("up", ups, hidden, model.mlp_bias),
        **_by_inputs("down", width, hidden, model.mlp_bias),
    }


def all_weights(model: Architecture) -> Iterator[tuple[str, Weight]]:
    """Each weight under its name in a checkpoint, such as `embedding` or `3.qkv`."""
    yield from outer_weights(model).items()
    for layer, block in enumerate(model.blocks):
        yield from ((f"{layer}.{name}", each) for name, each in layer_weights(model, block).items())


Checkpoint = Mapping[str, Array]


def count_parameters(model: Architecture) -> int:
    return sum(prod(weight.shape) for _, weight in all_weights(model))


def _norm(model: Architecture, name: str) -> dict[str, Weight]:
    return dict.fromkeys(
        (name, f"{name}_bias") if model.classic else (name,), Weight((model.hidden,))
    )


def _by_outputs(
    name: str, sections: tuple[Section, ...], hidden: int, has_bias: bool
) -> dict[str, Weight]:
    size = sum(units * unit for units, unit, _ in sections)
    bias = {f"{name}_bias": Weight((size,), 0, sections)} if has_bias else {}
    return {name: Weight((size, hidden), 0, sections, 1), **bias}


def _by_inputs(name: str, section: Section, hidden: int, has_bias: bool) -> dict[str, Weight]:
    bias = {f"{name}_bias": Weight((hidden,), is_summed=True)} if has_bias else {}
    return {name: Weight((hidden, section.units * section.unit), 1, (section,), 1), **bias}
