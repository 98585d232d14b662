"""The runtime's errors in PyTorch's terms."""

import torch

from opbase.core.errors import OpbaseError, Status

# By a word of the runtime's own.
_REMEDIES = {
    "record_event": "call wait_stream on the later stream, with the earlier one, or "
    "torch.npu.synchronize()",
    "stream_synchronize": "synchronize the copy's stream, or an event after it, or copy without "
    "non_blocking",
}


class OutOfMemoryError(OpbaseError, torch.OutOfMemoryError):
    """Scripts that search for the largest batch catch it."""


class NoKernel(OpbaseError):
    """One of our fused operators, which the host lacks, does not take these arguments."""


def for_scripts(error: OpbaseError) -> OpbaseError:
    if error.status is Status.OUT_OF_MEMORY:
        return OutOfMemoryError(str(error), error.status)
    finding, _, remedy = str(error).rpartition("; ")
    for word, ours in _REMEDIES.items():
        if word in remedy:
            return OpbaseError(f"{finding}; {ours}", error.status)
    return error
