"""`torch.npu`. Its times and sizes are the simulated chip's."""

from typing import Any

import torch

from opbase.frontends.torch.torch_npu.npu import amp
from opbase.frontends.torch.torch_npu.npu import devices as utils
from opbase.frontends.torch.torch_npu.npu.amp import (
    get_amp_supported_dtype,
    get_autocast_dtype,
    is_autocast_enabled,
    is_bf16_supported,
)
from opbase.frontends.torch.torch_npu.npu.devices import (
    _is_in_bad_fork,
    aclnn,
    config,
    conv,
    current_device,
    device,
    device_count,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_initialized,
    matmul,
    set_compile_mode,
    set_device,
    synchronize,
)
from opbase.frontends.torch.torch_npu.npu.graphs import (
    NPUGraph,
    graph,
    graph_pool_handle,
    is_current_stream_capturing,
)
from opbase.frontends.torch.torch_npu.npu.memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    memory_summary,
    reset_max_memory_allocated,
    reset_peak_memory_stats,
)
from opbase.frontends.torch.torch_npu.npu.seeds import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from opbase.frontends.torch.torch_npu.npu.streams import (
    Event,
    Stream,
    current_stream,
    default_stream,
    set_stream,
    stream,
)

_initialized = True  # or else checkpointing does not restore our generator

__all__ = [
    "Event",
    "NPUGraph",
    "Stream",
    "_is_in_bad_fork",
    "aclnn",
    "amp",
    "config",
    "conv",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_autocast_dtype",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "graph",
    "graph_pool_handle",
    "init",
    "initial_seed",
    "is_autocast_enabled",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "matmul",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_compile_mode",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stream",
    "synchronize",
    "utils",
]


def __getattr__(name: str) -> Any:
    """`FloatTensor` and its like."""
    if name.endswith("Tensor") and hasattr(torch, name):
        return lambda *args: getattr(torch, name)(*args).npu()
    raise AttributeError(f"opbase's torch.npu has no {name}")
