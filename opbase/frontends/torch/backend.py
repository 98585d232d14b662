"""Registers the `npu` device and its kernels with PyTorch."""

from functools import cache
from importlib import import_module
from inspect import isfunction
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from opbase.frontends.imports import provide
from opbase.frontends.torch import compiler, patches, torch_npu
from opbase.frontends.torch.aten import table
from opbase.frontends.torch.context import context_of, has_npu, npu
from opbase.frontends.torch.eager.dispatch import Kernel
from opbase.frontends.torch.eager.fallback import run_on_host
from opbase.frontends.torch.memory import storage, transfers, valueless
from opbase.frontends.torch.operators import autocast, copying, optimizers, recurrent
from opbase.frontends.torch.operators.attention import scaled_dot_product_attention
from opbase.frontends.torch.operators.dropout import dropout
from opbase.frontends.torch.signatures import Signature, has_parts, overload
from opbase.frontends.torch.untraced import untraced
from opbase.runtime.operators.registry import operator_classes

_KEY = "PrivateUse1"
# Registrations last as long as their library.
_kernels = torch.library.Library("aten", "IMPL")
_fallbacks = torch.library.Library("_", "IMPL")


@cache
def install() -> None:
    _setup_privateuseone_for_python_backend("npu", torch_npu.npu)
    provide("torch_npu", torch_npu.__name__, needs="torch")
    # One host thread makes all calls, so that simulated time does not depend on a thread switch.
    torch.autograd.set_multithreading_enabled(False)

    kernels = {op: kernel for op, kernel in _table_kernels().items() if _takes_kernels(op)}
    kernels |= storage.KERNELS | transfers.KERNELS | copying.KERNELS | optimizers.kernels()
    # Autograd sees the parts of these.
    composites: dict[Any, Any] = {
        overload("scaled_dot_product_attention"): scaled_dot_product_attention,
        overload("dropout"): dropout,
    }
    written = {overload(name): function for name, function in table.COMPOSITES.items()}
    composites |= {op: function for op, function in written.items() if not _takes_kernels(op)}
    _register(kernels | composites | recurrent.KERNELS, _KEY)
    _register(composites | recurrent.KERNELS, f"Autograd{_KEY}")
    _register(autocast.kernels(), f"Autocast{_KEY}")
    _register(transfers.HOST_KERNELS, "CPU")
    _register(transfers.HOST_KERNELS, _KEY)
    _register(storage.HOST_AUTOGRAD_KERNELS, "AutogradCPU")
    _fallbacks.fallback(untraced(_no_kernel), _KEY)
    _fallbacks.fallback(torch.library.fallthrough_kernel, f"Autocast{_KEY}")

    operator_classes()  # loads the whole library now, which a model would soon do piecemeal
    valueless.install()
    patches.install(torch_npu.npu)
    _watch_optimizers()
    compiler.install()
    _hide_runtime_calls()


def _table_kernels() -> dict[Any, Any]:
    entries = {overload(name): entry for name, entry in table.ENTRIES.items()}
    kernels: dict[Any, Any] = {
        variant: Kernel(variant, entry)
        for op, entry in entries.items()
        for variant in Signature(op).variants()
    }
    kernels |= {op: Kernel(op, entry) for op, entry in entries.items()}
    return kernels | {overload(name): function for name, function in table.COMPOSITES.items()}


def _takes_kernels(op: Any) -> bool:
    """Where PyTorch derives an operator's gradient from its parts, it must see them."""
    has_gradient = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "Autograd")
    return has_gradient or not has_parts(op)


def _register(kernels: dict[Any, Any], key: str) -> None:
    for op, kernel in kernels.items():
        _kernels.impl(op, untraced(kernel), key)


def _hide_runtime_calls() -> None:
    """Those that only ask what the device is may be traced, and end no graph."""
    module = torch_npu.npu
    classes = module.Event, module.NPUGraph, module.Stream, module.stream
    for owner in (*classes, module.memory, module.seeds):
        for function in filter(isfunction, vars(owner).values()):
            if function.__module__.startswith(module.__name__):
                untraced(function)
    for call in (module.synchronize, module.current_stream, module.set_stream):
        untraced(call)


def _no_kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    return run_on_host(op, args, kwargs, "it has no kernel")


def _watch_optimizers() -> None:
    def start(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if has_npu():
            context_of(npu()).modules.start_step(optimizer)

    def end(*_: Any) -> None:
        if has_npu():
            context_of(npu()).modules.end_step()

    hooks = import_module("torch.optim.optimizer")
    hooks.register_optimizer_step_pre_hook(start)
    hooks.register_optimizer_step_post_hook(end)
