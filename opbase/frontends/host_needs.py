"""What computing values takes of this computer's memory, beside the tensors themselves."""

from hwmodel.system.trace import Trace
from opbase.runtime.launch.launch import KernelDetail

# A kernel's operands are widened to compute it, and again for its reference.
_WORKING_BYTES_PER_ELEMENT = 8


def working_bytes(trace: Trace) -> int:
    """From the trace of a run that only timed."""
    details = [span.detail for span in trace.kernels]
    kernels = {detail.compiled for detail in details if isinstance(detail, KernelDetail)}
    elements = max((sum(x.size for x in (*k.inputs, *k.outputs)) for k in kernels), default=0)
    return _WORKING_BYTES_PER_ELEMENT * elements
