"""What one row of a profile says about a launch. It holds nothing that was measured."""

from __future__ import annotations

import re
from math import prod
from typing import Any, NamedTuple

from opbase.core.dtypes import DType
from opbase.core.layout import Layout, Shape
from opbase.runtime.operators.registry import Frozen, freeze

CANN_DTYPES = {
    DType.FLOAT16: "FLOAT16",
    DType.FLOAT32: "FLOAT",
    DType.BFLOAT16: "DT_BF16",
    DType.INT8: "INT8",
    DType.INT32: "INT32",
    DType.UINT8: "UINT8",
    DType.UINT32: "UINT32",
    DType.INT64: "INT64",
    DType.BOOL: "BOOL",
    DType.INT16: "INT16",
    DType.UINT16: "UINT16",
    DType.INT4: "INT4",
    DType.FLOAT8_E4M3FN: "DT_FLOAT8_E4M3FN",
    DType.FLOAT8_E5M2: "DT_FLOAT8_E5M2",
    DType.FLOAT4_E2M1FN: "DT_FLOAT4_E2M1",
    DType.FLOAT8_E8M0FNU: "DT_FLOAT8_E8M0",
}
# Kernels of the AI cores that exchange data with other ranks, and so wait for them.
_EXCHANGES = (
    "moedistribute", "distributebarrier", "moedispatchnormal", "moecombinenormal", "notifydispatch",
    "dispatchffncombine", "dispatchgmmcombine", "cammoe", "lcal", "lccl", "allreduce", "alltoall",
)  # fmt: skip


class Slot(NamedTuple):
    """An input or output as it is stored. A scalar and an absent input both have no axes."""

    shape: Shape = ()
    dtype: DType = DType.FLOAT32
    format: str = "ND"

    @classmethod
    def of(cls, layout: Layout) -> Slot:
        return cls(layout.shape, layout.dtype)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def layout(self) -> Layout:
        return Layout.dense(self.shape, self.dtype)

    @property
    def is_index(self) -> bool:
        return bool(self.shape) and self.dtype in (DType.INT32, DType.INT64)

    def shaped(self, *shape: int) -> Layout:
        return Layout.dense(shape, self.dtype)


class Row(NamedTuple):
    op_type: str
    inputs: tuple[Slot, ...] = ()
    outputs: tuple[Slot, ...] = ()
    attrs: Frozen = ()
    name: str = ""
    task_type: str = ""
    hf32: bool = False
    device: str = ""
    flaw: str = ""  # what could not be read of its tensors

    def input(self, number: int) -> Slot:
        return self.inputs[number] if number < len(self.inputs) else Slot()

    def output(self, number: int = 0) -> Slot:
        return self.outputs[number] if number < len(self.outputs) else Slot()

    def attr(self, *names: str, default: Any = None) -> Any:
        """The first of these attributes that the row has."""
        attrs = dict(self.attrs)
        return next((attrs[name] for name in names if attrs.get(name) is not None), default)

    def given(self, **attrs: Any) -> Row:
        """With these attributes too, except where it has its own."""
        return self._replace(attrs=freeze(attrs | dict(self.attrs)))

    @property
    def is_communication(self) -> bool:
        return (
            self.task_type.upper() in ("HCCL", "HCCL_AI_CPU", "COMMUNICATION")
            or self.op_type.lower().startswith(_EXCHANGES)
            or any(
                text.lower().startswith(("hcom", "hccl")) or "aicpukernel" in text.lower()
                for text in (self.op_type, self.name)
            )
        )

    @property
    def is_on_ai_cpu(self) -> bool:
        return self.task_type.upper().replace("_", "") == "AICPU"


def family(op_type: str) -> str:
    """`MatMulV3` is a `matmul`, and `ConcatD`, with its constants compiled in, a `concat`.

    `RmsNormKernel` of ATB and `_rms_norm_kernel_0` of Triton are both an `rmsnorm`.
    """
    op_type = re.sub(r"(?<=.)(Kernel|_kernel(_\d+)?)$", "", op_type)
    return re.sub(r"(?<=[a-z])(V\d+)?D?(V\d+)?$|(?<=.)V\d+$|_", "", op_type).lower()


class Protocol(NamedTuple):
    """How a row of a kernel table was benchmarked."""

    rotation: int = 0  # copies of the second input that launches cycle through; 0 flushes L2
    event_timer: bool = False  # the time includes the gap between launches
