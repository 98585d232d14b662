"""What one rank holds for good: its part of the weights, and its KV cache."""

from collections.abc import Iterator, Mapping

import numpy as np

from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout, ceil_div
from opbase.frontends.huggingface.architecture import Architecture, Block
from opbase.frontends.huggingface.deployment import Deployment
from opbase.frontends.huggingface.weights import Checkpoint, Weight, layer_weights, outer_weights
from opbase.runtime.calls.copies import initialize
from opbase.runtime.calls.memory import create_tensor
from opbase.runtime.device import current_device
from opbase.runtime.memory.tensor import Tensor

Tensors = dict[str, Tensor]


def stored_layouts(weights: Mapping[str, Weight], plan: Deployment) -> Iterator[tuple[str, Layout]]:
    """The tensors that hold the weights on each rank. One in int8 has a `NAME_scale` beside it."""
    for name, weight in weights.items():
        shape, axis = weight.shape_on(plan.tp), weight.inputs_axis
        if plan.quantized and axis is not None:
            yield name, Layout.dense(shape, DType.INT8)
            yield f"{name}_scale", Layout.dense(shape[:axis] + shape[axis + 1 :], DType.FLOAT32)
        else:
            yield name, Layout.dense(shape, plan.dtype)


def cache_layout(model: Architecture, block: Block, plan: Deployment) -> Layout:
    """Of a layer's keys, or of its values."""
    heads = ceil_div(model.kv_heads, plan.tp)
    return Layout.dense((plan.batch, plan.cache_length(block), heads, model.head_dim), plan.dtype)


class Shard:
    """It is on the current device from before time zero. Values need a `checkpoint`."""

    def __init__(
        self, model: Architecture, plan: Deployment, rank: int, checkpoint: Checkpoint | None
    ) -> None:
        self._plan, self._rank, self._checkpoint = plan, rank, checkpoint
        device = current_device()
        if device.values and checkpoint is None:
            raise OpbaseError("a config.json has no weights, so it can only be timed")
        with device.setting_up():
            self.outer = self._load(outer_weights(model), "")
            self.layers = [
                self._load(layer_weights(model, block), f"{layer}.")
                for layer, block in enumerate(model.blocks)
            ]
            for tensors, block in zip(self.layers, model.blocks, strict=True):
                layout = cache_layout(model, block, plan)
                tensors |= {
                    n: create_tensor(layout.shape, layout.dtype) for n in ("keys", "values")
                }
            if not model.classic:
                self._add_rotations(model)

    def _load(self, weights: Mapping[str, Weight], prefix: str) -> Tensors:
        tensors = {
            name: create_tensor(layout.shape, layout.dtype)
            for name, layout in stored_layouts(weights, self._plan)
        }
        if self._checkpoint is not None:
            for name, weight in weights.items():
                part = weight.part(self._checkpoint[prefix + name], self._rank, self._plan.tp)
                if f"{name}_scale" in tensors:
                    part, scale = _quantized(part, weight.inputs_axis)
                    initialize(tensors[f"{name}_scale"], scale)
                initialize(tensors[name], part)
        return tensors

    def _add_rotations(self, model: Architecture) -> None:
        tokens, depth = self._plan.tokens, model.head_dim
        for name, function in (("cos", np.cos), ("sin", np.sin)):
            self.outer[name] = create_tensor((tokens, depth), self._plan.dtype)
            if self._checkpoint is not None:
                angles = np.outer(
                    range(tokens), model.rope_theta ** -(np.arange(0, depth, 2) / depth)
                )
                initialize(self.outer[name], np.tile(function(angles), 2))


def _quantized(weight: Array, axis: int | None) -> tuple[Array, Array]:
    """Symmetric, with a scale for each output channel."""
    scale = np.maximum(np.abs(weight).max(axis, keepdims=True), 1e-12) / 127
    return np.rint(weight / scale), scale.squeeze(axis)
