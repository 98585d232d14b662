"""The one device that a script has."""

from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import NamedTuple, TypeAlias

import torch

from opbase.frontends.torch.context import context_of, has_npu, next_device_hf32, npu
from opbase.frontends.torch.memory.storage import check_device
from opbase.runtime.device import Device

DeviceLike: TypeAlias = torch.device | str | int | None
# Tensors always keep PyTorch's own layout, whatever a script sets here.
config = SimpleNamespace(allow_internal_format=False)


class _Precision:
    """Whether one kind of operator rounds float32 operands to HF32."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    @property
    def allow_hf32(self) -> bool:
        return _hf32_settings().get(self._kind, False)

    @allow_hf32.setter
    def allow_hf32(self, is_allowed: bool) -> None:
        if has_npu() and bool(is_allowed) != self.allow_hf32:
            context_of(npu()).plans.clear()
        _hf32_settings()[self._kind] = bool(is_allowed)


def _hf32_settings() -> dict[str, bool]:
    return context_of(npu()).allow_hf32 if has_npu() else next_device_hf32


matmul = _Precision("matmul")
conv = aclnn = _Precision("conv")


class Properties(NamedTuple):
    name: str
    total_memory: int
    cube_core_num: int
    vector_core_num: int
    L2_cache_size: int


def simulated(device: DeviceLike = None) -> Device:
    set_device(device)
    return npu()


def set_device(device: DeviceLike) -> None:
    if isinstance(device, int):
        device = torch.device("npu", max(device, 0))
    if device is not None:
        check_device(torch.device("npu", torch.device(device).index))


def device(device: DeviceLike) -> AbstractContextManager[None]:
    set_device(device)
    return nullcontext()


def is_available() -> bool:
    return has_npu()


is_initialized = is_available


def init() -> None:
    npu()


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return int(has_npu())


def current_device() -> int:
    return 0


def synchronize(device: DeviceLike = None) -> None:
    simulated(device).synchronize()


def get_device_properties(device: DeviceLike = None) -> Properties:
    chip = simulated(device).chip
    return Properties(
        get_device_name(), chip.ddr.size, chip.cores, chip.vector_cores, chip.sram.size
    )


def get_device_name(device: DeviceLike = None) -> str:
    """As the driver spells it: Ascend910B2."""
    name = simulated(device).chip.name
    return f"Ascend{name.removeprefix('ascend').upper()}" if name.startswith("ascend") else name


def set_compile_mode(jit_compile: bool = False) -> None:
    """Either way, the simulated time leaves compiling out."""
