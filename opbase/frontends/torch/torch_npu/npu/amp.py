"""`torch.npu.amp`, and what `torch.autocast` asks of a device."""

from functools import partial
from typing import Any

import torch

from opbase.core.dtypes import DType
from opbase.frontends.torch.context import has_npu, npu

custom_fwd = partial(torch.amp.custom_fwd, device_type="npu")
custom_bwd = partial(torch.amp.custom_bwd, device_type="npu")
is_autocast_enabled = partial(torch.is_autocast_enabled, "npu")
get_autocast_dtype = partial(torch.get_autocast_dtype, "npu")


class autocast(torch.autocast):
    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__("npu", dtype, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("npu", *args, **kwargs)


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return not has_npu() or DType.BFLOAT16.label in npu().chip.cube.depth


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, *[torch.bfloat16] * is_bf16_supported(), torch.float32]
