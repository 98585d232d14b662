"""Registers the `npu` device and its kernels with PyTorch."""

from functools import cache, partial
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from opbase.frontends.torch import storage, transfers
from opbase.frontends.torch.aten import table
from opbase.frontends.torch.copying import copy
from opbase.frontends.torch.dispatch import Kernel
from opbase.frontends.torch.fallback import run_on_host
from opbase.frontends.torch.signatures import Signature, overload

_KEY = "PrivateUse1"
# Registrations last as long as their library.
_kernels = torch.library.Library("aten", "IMPL")
_fallback = torch.library.Library("_", "IMPL")


@cache
def install() -> None:
    _setup_privateuseone_for_python_backend("npu")
    # One host thread makes all calls, so that simulated time does not depend on a thread switch.
    torch.autograd.set_multithreading_enabled(False)
    entries = {overload(name): entry for name, entry in table.ENTRIES.items()}
    kernels: dict[Any, Any] = {
        variant: Kernel(variant, entry)
        for op, entry in entries.items()
        for variant in Signature(op).variants()
    }
    kernels |= {op: Kernel(op, entry) for op, entry in entries.items()}
    kernels |= {overload(name): function for name, function in table.COMPOSITES.items()}
    kernels |= storage.KERNELS | transfers.KERNELS | {overload("copy_"): copy}
    for op, kernel in kernels.items():
        if _takes_kernels(op):
            _kernels.impl(op, kernel, _KEY)
    _fallback.fallback(_no_kernel, _KEY)
    _format_on_host()


def _format_on_host() -> None:
    """Printing a tensor is one copy, and not the dozen kernels that choose its number format."""
    formatted = torch._tensor_str._tensor_str

    def on_host(tensor: torch.Tensor, indent: int) -> Any:
        return formatted(tensor.cpu() if tensor.is_npu else tensor, indent)

    torch._tensor_str._tensor_str = on_host


def _no_kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    return run_on_host(op, args, kwargs, "it has no kernel")


def _takes_kernels(op: Any) -> bool:
    """Where PyTorch derives an operator's gradient from its parts, it must see them."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return bool(has_kernel("Autograd") or not has_kernel("CompositeImplicitAutograd"))
