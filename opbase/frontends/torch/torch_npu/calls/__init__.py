"""The vendor's fused calls, in `torch.ops.npu`, with the signatures of torch_npu 2.15."""

from opbase.frontends.torch.torch_npu.calls import attention, matmul, vector
from opbase.frontends.torch.torch_npu.calls.vendor import NAMES

__all__ = ["NAMES", "attention", "matmul", "vector"]
