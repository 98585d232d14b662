"""What a back end in C++ gets through hooks that PyTorch does not offer to one in Python."""

import sys
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

import torch
from torch.utils._device import _device_constructors

from opbase.core.errors import OpbaseError
from opbase.frontends.imports import when_imported
from opbase.frontends.torch.memory import storage_methods
from opbase.frontends.torch.memory.pinned import pinned
from opbase.frontends.torch.memory.storage import check_device
from opbase.frontends.torch.memory.valueless import known
from opbase.frontends.torch.operators.autocast import forget_weights
from opbase.frontends.torch.tensors import NPU

Function = Callable[..., Any]
_PINNING = ("empty", "zeros", "ones", "full", "rand", "randn", "randint", "arange", "tensor")
_LIKE = tuple(f"{name}_like" for name in _PINNING[:7])
FACTORIES = (*_PINNING, *_LIKE, "as_tensor", "asarray", "eye", "linspace", "normal", "randperm")
_ACCELERATOR = """synchronize current_stream set_stream empty_cache memory_stats memory_allocated
    max_memory_allocated memory_reserved max_memory_reserved reset_peak_memory_stats"""


def wrap_function(owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
    _device_constructors()  # `with torch.device(...)` must know the originals
    original = getattr(owner, name)
    wrapper = wrap(original)
    if isinstance(owner, ModuleType):  # so that it can be pickled
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    setattr(owner, name, staticmethod(wrapper) if name == "__new__" else wrapper)
    if builtin := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(wrapper, builtin)


def _pinning(factory: Function) -> Function:
    @wraps(factory)
    def make(*args: Any, pin_memory: bool | None = False, **kwargs: Any) -> Any:
        tensor = factory(*args, **kwargs)
        return pinned(tensor) if pin_memory and tensor.is_cpu else tensor

    return make


class _Generator(torch.Generator):
    """One for the npu lives on the host, and gives each random kernel its seed."""

    def __new__(cls) -> Any:
        return super().__new__(cls)

    def __init__(self) -> None:
        pass

    @property
    def device(self) -> torch.device:
        return NPU


def _or_for_npu(original: Any, for_npu: Function, default_device: str) -> Any:
    """A class that stands for `original`, but calls `for_npu` when its device is the npu."""

    def make(cls: Any, *args: Any, **options: Any) -> Any:
        if cls is not stand_in:  # a subclass
            return type(original).__call__(cls, *args, **options)
        device = (args[0] if args else options.get("device")) or default_device
        if "stream_id" in options or len(args) > 2 or torch.device(device).type != NPU.type:
            return original(*args, **options)
        check_device(torch.device(device))
        return for_npu(**{name: value for name, value in options.items() if name != "device"})

    def has_subclass(cls: Any, other: type) -> bool:
        return bool(type.__subclasscheck__(original if cls is stand_in else cls, other))

    methods = {
        "__call__": make,
        "__subclasscheck__": has_subclass,
        "__instancecheck__": lambda cls, instance: has_subclass(cls, type(instance)),
    }
    metaclass = type("StandIn", (type(original),), methods)
    stand_in = metaclass(original.__name__, (original,), {"__module__": "torch"})
    return stand_in


def _printing_from_host(original: Function) -> Function:
    """Printing a tensor is one copy, and not the dozen kernels that choose its number format."""

    def text(tensor: torch.Tensor, indent: int) -> Any:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        return original(known(tensor.cpu()) if is_plain and not tensor.is_meta else tensor, indent)

    return text


def _with_weights_forgotten(original: Function) -> Function:
    def clear() -> None:
        forget_weights()
        original()

    return clear


def _unscaling_in_float32(original: Function) -> Function:
    """`GradScaler` inverts its scale in float64, which would send that one number to the host."""

    def unscale(scaler: Any, optimizer: Any) -> None:
        scale = getattr(scaler, "_scale", None)
        own = vars(scale) if scale is not None and scale.is_npu else {}
        own["double"] = lambda: scale
        try:
            original(scaler, optimizer)
        finally:
            del own["double"]

    return unscale


def _refusing_hccl(original: Function) -> Function:
    @wraps(original)
    def init(backend: str | None = None, *args: Any, **options: Any) -> Any:
        if "hccl" in str(backend).lower():
            raise OpbaseError(
                "a PyTorch script has one simulated chip, and no hccl back end; run it without "
                "torch.distributed, or simulate several chips with `opbase model` or ob.Cluster"
            )
        return original(backend, *args, **options)

    return init


def _keep_float_masks() -> None:
    """On an npu `transformers` makes a float mask boolean, which loses any bias in it."""
    name = "transformers.integrations.sdpa_attention"
    when_imported(name, lambda: setattr(sys.modules[name], "_is_torch_npu_available", False))


def install(npu: ModuleType) -> None:
    for name in (*_PINNING, *_LIKE):
        wrap_function(torch, name, _pinning)
    for name, wrapper in storage_methods.WRAPPERS.items():
        wrap_function(torch.UntypedStorage, name, wrapper)
    wrap_function(torch._tensor_str, "_tensor_str", _printing_from_host)
    wrap_function(torch.amp.GradScaler, "unscale_", _unscaling_in_float32)
    wrap_function(torch, "clear_autocast_cache", _with_weights_forgotten)
    if torch.distributed.is_available():
        wrap_function(torch.distributed, "init_process_group", _refusing_hccl)
    torch.Generator = _or_for_npu(torch.Generator, _Generator, "cpu")
    torch.Stream = _or_for_npu(torch.Stream, npu.Stream, NPU.type)
    torch.Event = _or_for_npu(torch.Event, npu.Event, NPU.type)
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods.append(torch.Tensor.npu)
    # The fast path's kernels, some on nested tensors, exist only for the CPU and CUDA.
    torch.backends.mha.set_fastpath_enabled(False)
    _keep_float_masks()
    for name in _ACCELERATOR.split():
        setattr(torch.accelerator, name, getattr(npu, name))
