"""Importing this makes a script that was written for CUDA use the npu."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.utils._device import _device_constructors

from opbase.frontends.torch.patches import FACTORIES, wrap_function
from opbase.frontends.torch.torch_npu import npu

_CUDA = re.compile(r"^cuda(?=$|:\d+$)")
_FACTORIES = {*FACTORIES, *(each.__name__ for each in _device_constructors())} & {*dir(torch)}
_TAKE_DEVICES = {
    torch: (*_FACTORIES, "load", "set_default_device", "get_device_module", "is_autocast_enabled"),
    torch.Tensor: ("to", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"),
    torch.nn.Module: ("to", "to_empty"),
    **{type(each): ("__call__",) for each in (torch.Generator, torch.Stream, torch.Event)},
    torch.autocast: ("__init__",),
    torch.amp.GradScaler: ("__init__",),
    torch.amp: ("custom_fwd", "custom_bwd"),
    torch.random: ("fork_rng",),
}


def _moved(value: Any) -> Any:
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    return _CUDA.sub("npu", value) if isinstance(value, str) else value


def _on_npu(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_moved, args), **{name: _moved(v) for name, v in kwargs.items()})

    return call


for _owner, _names in _TAKE_DEVICES.items():
    for _name in _names:
        wrap_function(_owner, _name, _on_npu)
for _name in {*npu.__all__} & {*dir(torch.cuda)} - {"amp", "utils"}:
    setattr(torch.cuda, _name, getattr(npu, _name))
torch.cuda.CUDAGraph = npu.NPUGraph
torch.Tensor.cuda, torch.Tensor.is_cuda = _on_npu(torch.Tensor.npu), torch.Tensor.is_npu
torch.nn.Module.cuda = _on_npu(torch.nn.Module.npu)
