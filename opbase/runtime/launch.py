"""One launch of an operator, from the call to its place in a stream."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import zip_longest
from operator import attrgetter
from typing import NamedTuple, cast

from hwmodel.l2 import Range
from hwmodel.tasks import KernelTask
from hwmodel.timing import TimedProgram
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout
from opbase.core.source import Source
from opbase.runtime import ordering
from opbase.runtime.buffer import Buffer
from opbase.runtime.compiler import Compiled, compile_kernel, infer
from opbase.runtime.device import Device
from opbase.runtime.execution import Bound, execute
from opbase.runtime.operator import Operator
from opbase.runtime.registry import Frozen, make_operator
from opbase.runtime.stream import Stream
from opbase.runtime.tensor import Tensor
from opbase.runtime.unwritten import check_inputs
from opbase.tile.view import NeedsContiguous

_NO_BYTES = Range(0, 0)
_span_bytes = lru_cache(maxsize=4096)(attrgetter("span_bytes"))


class KernelDetail(NamedTuple):
    """The `detail` of a kernel's span in the trace."""

    compiled: Compiled
    source: Source


@dataclass(eq=False, slots=True)
class Launch:
    compiled: Compiled
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    source: Source
    scratch: Sequence[Tensor] = ()  # from the pool, unless a graph has planned it

    def submit(self, stream: Stream, by_host: bool = True) -> None:
        device, compiled, source = stream.device, self.compiled, self.source
        name, reads = compiled.operator.name, len(self.inputs)
        tensors = [*self.inputs, *self.outputs]
        touches = [(t.buffer, t.region, n >= reads) for n, t in enumerate(tensors)]
        stream.prepare(touches, name, source)
        if device.values:
            check_inputs(compiled.kernel, self.inputs, source)
        if compiled.scratch:
            scratch = self.scratch or [unplaced(device, each, source) for each in compiled.scratch]
            touches += [(t.buffer, t.region, True) for t in scratch]
            tensors += scratch
        ranges = [placed_range(tensor, stream) for tensor in tensors]
        if name not in device.loaded_kernels:
            load_kernel(device, name)
        if by_host:
            device.spend(f"launch {name}", device.chip.host.launch)
        stream.submit(self.task(device, ranges), touches, source)

    def task(self, device: Device, ranges: Sequence[Range]) -> KernelTask:
        """What a stream runs. `ranges` are those of the inputs, the outputs and the scratch."""
        compiled, source = self.compiled, self.source
        task = KernelTask(compiled.operator.name, compiled.timed, ranges)
        task.detail = KernelDetail(compiled, source)
        if device.values:
            bound = [(t.buffer.contents, t.region) for t in (*self.inputs, *self.outputs)]
            task.effect = partial(
                execute, compiled, bound, source, device.mismatches if device.check else None
            )
            if compiled.steering:
                task.late_program = partial(_steered, compiled, bound)
        return task


def load_kernel(device: Device, name: str) -> None:
    device.loaded_kernels.add(name)
    device.spend(f"load {name}", device.chip.host.kernel_load)


def placed_range(tensor: Tensor, stream: Stream) -> Range:
    """The tensor's addresses. If it has none yet, it gets memory that the stream may use."""
    buffer = tensor.buffer
    if buffer.block is None:
        stream.device.memory.place(buffer, stream)
    if buffer.block is None:
        return _NO_BYTES
    start = buffer.block.address + tensor.offset
    return Range(start, start + _span_bytes(tensor.layout), buffer.placement == "sram")


def _steered(compiled: Compiled, bound: list[Bound]) -> TimedProgram:
    return compiled.timed_for({n: bound[n][0].flat(*bound[n][1]) for n in compiled.steering})


def unplaced(device: Device, layout: Layout, source: Source) -> Tensor:
    """A tensor that gets its memory when the first launch that uses it is scheduled."""
    return Tensor(Buffer(device, layout.nbytes, "ddr", source), layout)


def plan_launches(
    device: Device,
    operator: Operator,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor | None],
    tiling: Frozen,
    source: Source,
) -> tuple[list[Launch], list[Tensor]]:
    """Checks a call, and makes its missing outputs. Returns its launches and its outputs."""
    key = _key(device, inputs, outputs, operator, tiling)
    compiled = device.compiled.get(key)
    given = cast("Sequence[Tensor]", outputs)  # or else there is no key
    if compiled is not None and not (given and _clobbers(operator, given[0], inputs)):
        results = [*given] or [
            Tensor(Buffer(device, size, "ddr", source), region.layout, 0, region)
            for region, size in compiled.results
        ]
        return [Launch(compiled, (*inputs,), (*results,), source)], results
    launches, results = _plan_afresh(device, operator, inputs, outputs, tiling, source)
    if key is not None and len(launches) == 1 and (not outputs or len(results) == 1):
        device.compiled[key] = launches[0].compiled
    return launches, results


def _key(
    device: Device, inputs: Sequence[object], outputs: Sequence[object], *settings: Hashable
) -> Hashable:
    """Equal for calls that compile alike, or None if some operand needs a closer look."""
    key = [len(inputs), *settings]
    for tensor in (*inputs, *outputs):
        if type(tensor) is not Tensor:
            return None
        buffer = tensor.buffer
        if buffer.freed_at or buffer.device is not device or buffer.placement == "pinned":
            return None
        key.append(tensor.layout)
    return tuple(key)


def _plan_afresh(
    device: Device,
    operator: Operator,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor | None],
    tiling: Frozen,
    source: Source,
) -> tuple[list[Launch], list[Tensor]]:
    inputs = usable(operator, device, inputs, source)
    layouts = infer(operator, tuple([tensor.layout for tensor in inputs]))
    results = given_outputs(operator, device, layouts, outputs, source)
    staged = [
        len(inputs) + number
        for number, output in enumerate(results[: len(outputs)])
        if _clobbers(operator, output, inputs)
    ]
    operands = [*inputs, *results]
    return _with_copies(device, operator, operands, len(inputs), staged, tiling, source), results


def usable(
    operator: Operator, device: Device, tensors: Sequence[Tensor], source: Source
) -> list[Tensor]:
    """The tensors at their present shapes, if an operator on this device can use them."""
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise not_a_tensor(operator, tensor)
        ordering.check_usable(tensor.buffer, device, operator.name, source)
        if tensor.buffer.placement == "pinned":
            raise invalid_tensor(
                f"{operator.name} cannot use {tensor} in host memory; copy it to the device"
            )
    return [tensor.fixed() for tensor in tensors]


def not_a_tensor(operator: Operator, value: object) -> OpbaseError:
    remedy = "create_tensor(..., buffer=)" if isinstance(value, Buffer) else "from_numpy"
    return invalid_tensor(
        f"{operator.name} takes tensors, not {type(value).__name__}; use {remedy}"
    )


def given_outputs(
    operator: Operator,
    device: Device,
    layouts: Sequence[Layout],
    outputs: Sequence[Tensor | None],
    source: Source,
) -> list[Tensor]:
    """A tensor for each layout: the caller's if it fits, or a new one if there is none."""
    if len(outputs) > len(layouts):
        raise OpbaseError(f"{operator.name} has {len(layouts)} outputs, not {len(outputs)}")
    results: list[Tensor] = []
    for layout, given in zip_longest(layouts, outputs):
        if given is None:
            results.append(unplaced(device, layout, source))
            continue
        bound = given.bind(layout.shape) if isinstance(given, Tensor) else given
        (output,) = usable(operator, device, [bound], source)
        if (output.shape, output.dtype) != (layout.shape, layout.dtype):
            raise invalid_tensor(
                f"{operator.name} gives {list(layout.shape)} {layout.dtype}, which does not go "
                f"into {output}"
            )
        if any(output.overlaps(other) for other in results):
            raise invalid_tensor(
                f"two outputs of {operator.name} overlap in {output.buffer}; give each its own "
                "memory"
            )
        results.append(output)
    return results


def _clobbers(operator: Operator, output: Tensor, inputs: Sequence[Tensor]) -> bool:
    for tensor in inputs:
        if tensor.buffer is output.buffer:
            is_allowed = operator.in_place and tensor.region == output.region
            if not is_allowed and tensor.overlaps(output):
                return True
    return False


def _with_copies(
    device: Device,
    operator: Operator,
    operands: list[Tensor],
    inputs: int,
    staged: list[int],
    tiling: Frozen,
    source: Source,
) -> list[Launch]:
    """Operands that the kernel cannot use where they lie go through contiguous temporaries."""
    used = operands.copy()
    for number in staged:
        used[number] = unplaced(
            device, Layout.dense(used[number].shape, used[number].dtype), source
        )
    layouts = tuple([tensor.layout for tensor in used])
    try:
        compiled = compile_kernel(
            operator, device.chip, layouts[:inputs], layouts[inputs:], tiling, device.exact
        )
    except NeedsContiguous as error:
        if error.operand >= len(used) or used[error.operand].layout.is_contiguous:
            raise
        return _with_copies(
            device, operator, operands, inputs, [*staged, error.operand], tiling, source
        )
    if device.sanitize:
        compiled.check_races()
    launches = [Launch(compiled, used[:inputs], used[inputs:], source)]
    for number in staged:
        pair = (
            [operands[number], used[number]]
            if number < inputs
            else [used[number], operands[number]]
        )
        copy = _with_copies(device, make_operator("copy", {}), pair, 1, [], (), source)
        launches = copy + launches if number < inputs else launches + copy
    return launches
