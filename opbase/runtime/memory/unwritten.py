"""Catches reads of device memory that nothing has written. It needs values to be on."""

from collections.abc import Iterable, Sequence

from opbase.core.errors import invalid_tensor
from opbase.core.region import Region
from opbase.core.source import Source
from opbase.runtime.memory.buffer import Touch
from opbase.runtime.memory.tensor import Tensor
from opbase.tile.evaluate.slots import garbage
from opbase.tile.ir.footprints import regions_read
from opbase.tile.ir.nodes import TracedKernel


def check_written(
    tensor: Tensor, what: str, source: Source, parts: Iterable[Region] | None = None
) -> None:
    """`parts` are what is really read, if that may be less than the whole tensor."""
    buffer, device = tensor.buffer, tensor.buffer.device
    if not (device.values and device.sanitize) or buffer.placement == "pinned":
        return
    if buffer.contents.first_unwritten(tensor.region) is None:
        return
    for part in [tensor.region] if parts is None else parts:
        if (byte := buffer.contents.first_unwritten(part)) is not None:
            remedy = (
                "the launch that should have made it failed"
                if buffer.block is None
                else "copy values to it or fill it first"
            )
            raise invalid_tensor(
                f"uninitialised read: {what} at {source} reads memory that was never written, "
                f"from byte {byte:,} of {buffer}; {remedy}"
            )


def check_operands(kernel: TracedKernel, operands: Sequence[Tensor], source: Source) -> None:
    """A kernel may leave parts of an input alone, as attention does the free end of a cache."""
    for number, tensor in enumerate(operands):
        if number in kernel.updated:
            parts = regions_read(kernel, number, tensor.region, tensor.buffer.contents.is_blank)
            check_written(tensor, kernel.name, source, parts)


def poison(outputs: Sequence[Tensor]) -> None:
    """Fills new outputs with garbage, so that what a kernel misses does not pass for zeros."""
    for tensor in outputs:
        if tensor.device.sanitize and tensor.buffer.contents.is_blank:
            tensor.buffer.contents.write(*tensor.region, garbage(tensor.shape, tensor.dtype))


def note_writes(touches: Sequence[Touch]) -> None:
    """Later reads of these bytes find values there."""
    for buffer, region, writes in touches:
        if writes and buffer.device.sanitize:
            buffer.contents.mark_written(region)
