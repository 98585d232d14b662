"""The shapes of dynamic tensors that a graph's kernels are built for."""

from __future__ import annotations

from typing import Any

from opbase.core.errors import invalid_tensor
from opbase.core.layout import Shape
from opbase.core.source import Source
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.dynamic import DynamicTensor


class DynamicShapes:
    def __init__(self) -> None:
        self._needed: dict[DynamicTensor, Shape] = {}  # those that the block did not bind first
        self._given: dict[DynamicTensor, Shape] = {}
        self._buffers: dict[DynamicTensor, Buffer] = {}

    def note(self, tensor: Any, binds: bool) -> None:
        self._buffers[tensor] = tensor.buffer
        if binds:
            self._given[tensor] = tensor.shape
        elif tensor not in self._given:
            self._needed.setdefault(tensor, tensor.shape)

    def rewind(self) -> None:
        """The block runs nothing, so its inputs keep their shapes until a replay."""
        for tensor, shape in self._needed.items():
            tensor.bind(shape)

    def check(self, graph: Source, replay: Source) -> None:
        for tensor, buffer in self._buffers.items():
            shape = self._needed.get(tensor, tensor.shape)
            if shape != tensor.shape or buffer is not tensor.buffer:
                captured = "in the memory" if shape == tensor.shape else f"{list(shape)}, the shape"
                raise invalid_tensor(
                    f"the replay at {replay} uses {tensor} from {buffer.source}, which is no "
                    f"longer {captured} that the graph at {graph} was captured with; capture a "
                    "graph for each shape"
                )

    def advance(self) -> None:
        for tensor, shape in self._given.items():
            tensor.bind(shape)
