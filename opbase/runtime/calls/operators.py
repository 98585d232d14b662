"""The public calls that create and launch operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opbase.core.errors import OpbaseError
from opbase.runtime.caller import call_site
from opbase.runtime.calls.streams import stream_or_default
from opbase.runtime.device import Device, active, current_device, device_of
from opbase.runtime.distributed.collective import Collective
from opbase.runtime.launch.planning import Planner, not_a_tensor, plan_launches
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.operators.instances import is_built_in
from opbase.runtime.operators.operator import Operator, Tiling
from opbase.runtime.operators.registry import freeze, make_operator
from opbase.runtime.stream import Stream

_WHOLE_NUMBERS = (int, np.integer)
_MOST_OPERANDS = 4096


class Op:
    """An operator with its attributes, its tiling and the tensors of its next launch."""

    def __init__(self, operator: Operator, tiling: Tiling | None) -> None:
        self.operator, self.tiling = operator, tiling
        self.inputs: list[Tensor | None] = []
        self.outputs: list[Tensor | None] = []
        self.is_destroyed = False

    def current(self) -> Operator:
        """A user's operator is made again if the Python that it reads has changed."""
        operator = self.operator
        return operator if is_built_in(operator) else make_operator(operator.name, operator.attrs)


def create_op(name: str, *, tiling: Tiling | None = None, **attrs: Any) -> Op:
    return Op(make_operator(name, attrs), tiling)


def set_input(op: Op, index: int, tensor: Tensor) -> None:
    _set(op, _alive(op).inputs, index, tensor)


def set_output(op: Op, index: int, tensor: Tensor) -> None:
    _set(op, _alive(op).outputs, index, tensor)


def launch_op(op: Op) -> list[Tensor]:
    """Queues the operator for the scheduler. Returns its outputs, making any that were not set."""
    return _launch(op, None)


def launch_op_on_stream(op: Op, stream: Stream | None) -> list[Tensor]:
    """Puts the operator on one stream. It waits for no other."""
    return _launch(op, stream_or_default(stream))


def destroy_op(op: Op) -> None:
    """Launches that were already made still run."""
    _alive(op).is_destroyed = True
    op.inputs, op.outputs = [], []


def call_operator(
    operator: Operator,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor | None] = (),
    tiling: Mapping[str, Any] | None = None,
    stream: Stream | None = None,
) -> list[Tensor]:
    """One launch: through the scheduler, or by hand on `stream`."""
    stream = active.stream if stream is None else stream_or_default(stream)
    owned = inputs[0].buffer if inputs and isinstance(inputs[0], Tensor) else None
    device = device_of(owner) if (owner := stream or owned) else current_device()
    frozen, source = freeze(tiling) if tiling else (), call_site(depth=2)
    with device.lock:
        # In a graph, each replay draws afresh.
        if operator.needs_seed and device.streams.guard is None:
            operator = device.generator.seeded(operator)
        if isinstance(operator, Collective):
            planner = Planner(device, operator, frozen, source)
            launches, results = operator.plan(planner, inputs, outputs)
        else:
            launches, results = plan_launches(device, operator, inputs, outputs, frozen, source)
        if stream is None:
            device.launches.pending += launches
            if isinstance(operator, Collective):
                device.flush()  # so that a mismatch between ranks surfaces at the call
        else:
            device.flush()
            for launch in launches:
                launch.submit(stream)
        if device.launches.scratch:
            _free_scratch(device)
        return results


def _free_scratch(device: Device) -> None:
    """The pool keeps the memory from other streams until the launches that use it are over."""
    device.flush()
    while device.launches.scratch:
        buffer = device.launches.scratch.pop()
        if buffer.freed_at is None:
            device.memory.release(buffer, call_site())


def _launch(op: Op, stream: Stream | None) -> list[Tensor]:
    inputs: list[Any] = _alive(op).inputs
    for tensor in inputs:
        if tensor is None:
            number = [each is None for each in inputs].index(True)
            raise OpbaseError(f"input {number} of {op.operator.name} is not set; call set_input")
    return call_operator(op.current(), inputs, op.outputs, op.tiling, stream)


def _alive(op: Op) -> Op:
    if not isinstance(op, Op):
        raise OpbaseError(f"expected an operator from create_op, not {op!r}")
    if op.is_destroyed:
        raise OpbaseError(f"this {op.operator.name} was destroyed")
    return op


def _set(op: Op, operands: list[Tensor | None], index: int, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise not_a_tensor(op.operator, tensor)
    if not isinstance(index, _WHOLE_NUMBERS) or not 0 <= index < _MOST_OPERANDS:
        raise OpbaseError(f"{index!r} is not the position of an input or an output")
    while len(operands) <= index:
        operands.append(None)
    operands[index] = tensor
