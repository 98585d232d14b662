"""An operator's launches, with slots for buffers, so that a repeated call skips the table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from opbase.core.layout import dense_strides
from opbase.core.region import Region
from opbase.core.source import Source
from opbase.frontends.torch.context import Context, submit
from opbase.frontends.torch.tensors import TORCH_DTYPES, storage_for, tensor_filling, tensor_on
from opbase.runtime.device import Device
from opbase.runtime.launch.compiler import Compiled
from opbase.runtime.launch.launch import Launch
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.stream import Stream

_Operands = list[tuple[int, Region]]


class _Result(NamedTuple):
    slot: int
    view: tuple[torch.dtype, Sequence[int], Sequence[int], int]
    is_usual: bool  # contiguous, and not empty


class Plan:
    """The first slots are the arguments' buffers; the rest are made for each run."""

    def __init__(self, arguments: Sequence[Buffer], launches: Sequence[Launch], results: Any):
        self._slots = {buffer: slot for slot, buffer in enumerate(arguments)}
        self._steps: list[tuple[Compiled, _Operands, _Operands]] = [
            (each.compiled, self._operands(each.inputs), self._operands(each.outputs))
            for each in launches
            if any(tensor.size for tensor in each.outputs)
        ]
        self._results = self._template(results)
        self.made = [*self._slots][len(arguments) :]  # for the first run, which drops them
        self._sizes = [buffer.size for buffer in self.made]
        self._slots = {}

    def _slot(self, tensor: Tensor) -> int:
        return self._slots.setdefault(tensor.buffer, len(self._slots))

    def _operands(self, tensors: Sequence[Tensor]) -> _Operands:
        return [(self._slot(tensor), tensor.region) for tensor in tensors]

    def _template(self, result: Any) -> Any:
        if isinstance(result, list | tuple):
            return type(result)(map(self._template, result))
        if not isinstance(result, Tensor):
            return result
        dtype = TORCH_DTYPES[result.dtype]
        view = dtype, result.shape, result.strides, result.offset // dtype.itemsize
        is_usual = (
            result.size and not result.offset and result.strides == dense_strides(result.shape)
        )
        return _Result(self._slot(result), view, bool(is_usual))

    def run(
        self,
        device: Device,
        context: Context,
        buffers: list[Buffer],
        stream: Stream,
        source: Source,
    ) -> Any:
        """`buffers` are the arguments'. It adds those that it makes."""
        made, self.made = self.made, []
        buffers += made or [Buffer(device, size, "ddr", source) for size in self._sizes]
        for compiled, inputs, outputs in self._steps:
            read = [Tensor(buffers[slot], at.layout, at.offset, at) for slot, at in inputs]
            written = [Tensor(buffers[slot], at.layout, at.offset, at) for slot, at in outputs]
            submit(device, context, Launch(compiled, read, written, source), stream)
        return _filled(self._results, buffers)


def _filled(template: Any, buffers: Sequence[Buffer]) -> Any:
    if type(template) is _Result:
        slot, view, is_usual = template
        if is_usual:
            return tensor_filling(buffers[slot], view[0], view[1])
        return tensor_on(storage_for(buffers[slot]), *view)
    if isinstance(template, list | tuple):
        return type(template)([_filled(each, buffers) for each in template])
    return template
