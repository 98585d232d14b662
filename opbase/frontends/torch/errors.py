"""The runtime's errors in PyTorch's terms."""

import torch

from opbase.core.errors import OpbaseError, Status

_WAIT = "call wait_stream on the later stream, with the earlier one, or torch.npu.synchronize()"


class OutOfMemoryError(OpbaseError, torch.OutOfMemoryError):
    """Scripts that search for the largest batch catch it."""


class NoKernel(OpbaseError):
    """One of our fused operators, which the host lacks, does not take these arguments."""


def for_scripts(error: OpbaseError) -> OpbaseError:
    if error.status is Status.OUT_OF_MEMORY:
        return OutOfMemoryError(str(error), error.status)
    finding, _, remedy = str(error).rpartition("; ")
    return OpbaseError(f"{finding}; {_WAIT}", error.status) if "record_event" in remedy else error
