"""From a call of an operator to its launches: checks, outputs, and copies where they are needed."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from opbase.core.dtypes import Format
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout
from opbase.core.source import Source
from opbase.runtime.device import Device
from opbase.runtime.launch.compiler import Compiled, compile_kernel, infer
from opbase.runtime.launch.launch import Launch, unplaced
from opbase.runtime.launch.views import scattered_operands
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.operators.operator import Operator
from opbase.runtime.operators.registry import Frozen, make_operator
from opbase.tile.language.view import NeedsContiguous, View

Outputs = Sequence[Tensor | None]  # None, or a short list, leaves the rest to be made
Planned = tuple[list[Launch], list[Tensor]]


def plan_launches(
    device: Device,
    operator: Operator,
    inputs: Sequence[Tensor],
    outputs: Outputs,
    tiling: Frozen,
    source: Source,
) -> Planned:
    """A call's launches and its outputs. One that repeats an earlier call skips the planner."""
    key = _key(device, operator, inputs, outputs, tiling)
    compiled = device.launches.compiled.get(key)
    given: Any = outputs  # all tensors, or else there is no key
    if compiled is not None and not (given and _clobbers(operator, given[0], inputs)):
        results = [*given]
        for region, layout, size in () if given else compiled.results:
            results.append(Tensor(Buffer(device, size, "ddr", source), layout, 0, region))
        return [Launch(compiled, tuple(inputs), tuple(results), source)], results
    if operator.updates(len(inputs)):
        return Planner(device, operator, tiling, source).plan_update(inputs, outputs)
    launches, results = Planner(device, operator, tiling, source).plan(inputs, outputs)
    is_direct = len(launches) == 1 and [*map(id, launches[0].inputs)] == [*map(id, inputs)]
    if key is not None and is_direct and (not outputs or len(results) == 1):
        device.launches.compiled[key] = launches[0].compiled
    return launches, results


def _key(
    device: Device, operator: Operator, inputs: Outputs, outputs: Outputs, tiling: Frozen
) -> Hashable:
    """Equal for calls that compile alike, or None if some operand needs a closer look."""
    key: list[Hashable] = [operator, tiling, len(inputs)]
    for tensor in (*inputs, *outputs) if outputs else inputs:
        if type(tensor) is not Tensor:
            return None
        buffer = tensor.buffer
        if buffer.freed_at or buffer.device is not device or buffer.placement == "pinned":
            return None
        key.append(tensor.layout)
    return tuple(key)


@dataclass
class Planner:
    device: Device
    operator: Operator
    tiling: Frozen
    source: Source

    def plan(self, inputs: Sequence[Tensor], outputs: Outputs) -> Planned:
        inputs = [self.usable(tensor) for tensor in inputs]
        if self.operator.channels_first and any(x.format is Format.NHWC for x in inputs):
            return self._plan_channels_last(inputs, outputs)
        layouts = tuple(tensor.layout for tensor in inputs)
        results = self.outputs(infer(self.operator, layouts), outputs)
        if not outputs and (view := self.operator.view(*layouts)):
            return [], [Tensor(inputs[0].buffer, view, inputs[0].offset)]
        staged = [
            len(inputs) + number
            for number, output in enumerate(results)
            if _clobbers(self.operator, output, inputs)
        ]
        operands = [*inputs, *results]
        if not self.operator.takes_blocked_images:
            staged += [
                number
                for number, x in enumerate(operands)
                if x.format in (Format.NC1HWC0, Format.FRACTAL_Z) and number not in staged
            ]
        return self._launches(operands, len(inputs), staged), results

    def plan_update(self, inputs: Sequence[Tensor], outputs: Outputs) -> Planned:
        """An updated output is its input, or else starts as a copy of it."""
        inputs, updates = [*map(self.usable, inputs)], self.operator.updates(len(inputs))
        layouts = infer(self.operator, tuple(tensor.layout for tensor in inputs))
        given = [*outputs, *[None] * (len(layouts) - len(outputs))]
        for output, number in updates.items():
            given[output] = inputs[number] if given[output] is None else given[output]
        results, copies = self.outputs(layouts, given), []
        for output, number in updates.items():
            old, new = inputs[number], results[output]
            if old.buffer is not new.buffer or old.region != new.region:
                copier = Planner(self.device, make_operator("copy", {}), (), self.source)
                copies += copier.plan([old], [new])[0]
                inputs[number] = new
        return copies + self.plan(inputs, results)[0], results

    def _plan_channels_last(self, inputs: Sequence[Tensor], outputs: Outputs) -> Planned:
        """The operator sees NHWC images as NCHW views. Its own follow the first input."""
        seen = [x.permute(0, 3, 1, 2) if x.format is Format.NHWC else x for x in inputs]
        layouts = infer(self.operator, tuple(x.layout for x in seen))
        turns = [inputs[0].format is Format.NHWC and x.format is Format.NCHW for x in layouts]
        stored = [
            Layout.dense([x.shape[axis] for axis in (0, 2, 3, 1)], x.dtype, Format.NHWC)
            if is_turned
            else x
            for x, is_turned in zip(layouts, turns, strict=True)
        ]
        results = self.outputs(stored, outputs)
        views = [x.permute(0, 3, 1, 2) if t else x for x, t in zip(results, turns, strict=True)]
        return self.plan(seen, views)[0], results

    def usable(self, tensor: Tensor) -> Tensor:
        """The tensor at its present shape, if an operator on this device can use it."""
        name = self.operator.name
        if not isinstance(tensor, Tensor):
            raise not_a_tensor(self.operator, tensor)
        tensor.buffer.check_usable(self.device, name, self.source)
        if tensor.buffer.placement == "pinned":
            raise invalid_tensor(
                f"{name} cannot use {tensor} in host memory; copy it to the device"
            )
        return tensor.fixed()

    def outputs(self, layouts: Sequence[Layout], given: Outputs) -> list[Tensor]:
        """A tensor for each layout: the caller's if it fits, or a new one if there is none."""
        name = self.operator.name
        if len(given) > len(layouts):
            raise OpbaseError(f"{name} has {len(layouts)} outputs, not {len(given)}")
        results: list[Tensor] = []
        for layout, tensor in zip_longest(layouts, given):
            output = self._output(layout, tensor)
            if any(output.overlaps(other) for other in results):
                raise invalid_tensor(
                    f"two outputs of {name} overlap in {output.buffer}; give each its own memory"
                )
            results.append(output)
        return results

    def _output(self, layout: Layout, given: Tensor | None) -> Tensor:
        if given is None:
            return unplaced(self.device, layout, self.source)
        output = self.usable(given.bind(layout.shape) if isinstance(given, Tensor) else given)
        if (output.shape, output.dtype) != (layout.shape, layout.dtype):
            has_infer = type(self.operator).infer is not Operator.infer
            raise invalid_tensor(
                f"{self.operator.name} gives {list(layout.shape)} {layout.dtype}, which does not "
                f"go into {output}" + ("" if has_infer else "; for another shape, write its infer")
            )
        if len({output.format.channel_axis, layout.format.channel_axis} - {None}) > 1:
            raise invalid_tensor(
                f"{self.operator.name} gives {layout.format}, which does not go into {output}; "
                "add a format_cast"
            )
        return output

    def _launches(self, operands: list[Tensor], inputs: int, staged: list[int]) -> list[Launch]:
        """Operands that the kernel cannot use where they lie go through contiguous temporaries."""
        device, used = self.device, operands.copy()
        for number in staged:
            shape, dtype, _, format, _ = used[number].layout
            layout = Layout.dense(shape, dtype, Format.ND if format.is_blocked else format)
            used[number] = unplaced(device, layout, self.source)
        layouts = tuple(tensor.layout for tensor in used)
        ins, outs = layouts[:inputs], layouts[inputs:]
        try:
            compiled = compile_kernel(
                self.operator, device.chip, ins, outs, self.tiling, device.exact
            )
        except NeedsContiguous as error:
            if error.operand >= len(used) or error.operand in staged:
                raise
            return self._launches(operands, inputs, [*staged, error.operand])
        if scattered := self._scattered(compiled):
            return self._launches(operands, inputs, [*staged, *scattered])
        if device.sanitize:
            compiled.check_races()
        launches = [Launch(compiled, used[:inputs], used[inputs:], self.source)]
        updated = compiled.kernel.updated | {inputs + n for n in self.operator.updates(inputs)}
        for number in staged:
            if number < inputs or number in updated:
                launches[:0] = self._copy(operands[number], used[number])
            if number >= inputs:
                launches += self._copy(used[number], operands[number])
        return launches

    def _scattered(self, compiled: Compiled) -> list[int]:
        """A copy is how views are made contiguous, and a cache is touched only in part."""
        operator, inputs = self.operator, len(compiled.inputs)
        if not operator.copies_scattered_views or operator.name == "copy":
            return []
        in_place = {n for out, x in operator.updates(inputs).items() for n in (x, inputs + out)}
        found = scattered_operands(compiled.kernel, compiled.inputs + compiled.outputs)
        return [number for number in found if number not in in_place]

    def _copy(self, source: Tensor, target: Tensor) -> list[Launch]:
        copier = Planner(self.device, make_operator("copy", {}), (), self.source)
        return copier._launches([source, target], 1, [])


def not_a_tensor(operator: Operator, value: object) -> OpbaseError:
    remedy = "from_numpy"
    if isinstance(value, Buffer):
        remedy = "create_tensor(..., buffer=)"
    elif isinstance(value, int | float):
        remedy = "a keyword for a number, such as scalar= or axis="
    elif isinstance(value, View):
        remedy = "the instructions of opbase.tile inside a kernel"
    return invalid_tensor(
        f"{operator.name} takes tensors, not {type(value).__name__}; use {remedy}"
    )


def _clobbers(operator: Operator, output: Tensor, inputs: Sequence[Tensor]) -> bool:
    for tensor in inputs:
        if tensor.buffer is output.buffer:
            is_allowed = operator.in_place and tensor.region == output.region
            if not is_allowed and tensor.overlaps(output):
                return True
    return False
