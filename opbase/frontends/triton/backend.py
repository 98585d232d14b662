"""Takes Triton's launches, and its autotuner's measurements, to the current device."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import triton
import triton.testing
from triton.runtime import Autotuner, JITFunction, KernelInterface

from opbase.core.source import PACKAGE_FOLDER, Source, caller_outside
from opbase.frontends.host_costs import dispatch_us
from opbase.frontends.imports import provide, when_imported
from opbase.frontends.triton.addresses import watch_data_ptr
from opbase.frontends.triton.calls import Call
from opbase.frontends.triton.compiler import LIBRARY
from opbase.frontends.triton.driver import Driver, do_bench, do_bench_npu
from opbase.frontends.triton.trials import Autotuning
from opbase.runtime.caller import called_from
from opbase.runtime.calls.operators import call_operator
from opbase.runtime.launch.planning import plan_launches
from opbase.runtime.operators.registry import freeze

observers: list[Callable[[Call], None]] = []  # each sees a call just before its launch
_warned: dict[Any, Any] = {}
_outermost: list[Call] = []  # as the script made it, before heuristics and autotuning
_autotuning: ContextVar[Autotuning] = ContextVar("autotuning")
_triton_run_autotuned = Autotuner.run


@cache
def install() -> None:
    triton.runtime.driver.set_active(Driver())
    triton.testing.do_bench = do_bench
    KernelInterface.__getitem__ = _with_grid
    JITFunction.run = _run
    Autotuner.run, Autotuner._bench = _run_autotuned, _bench
    # Its cache on disk would not know one simulated chip from another.
    Autotuner.check_disk_cache = lambda self, key, configs, benchmark: bool(benchmark())
    when_imported("opbase.frontends.torch.backend", _join_torch)
    provide("tbe", "opbase.frontends.triton.tbe", needs="triton")
    for module, owner, name, ours in (
        ("backends.ascend.testing", None, "do_bench_npu", do_bench_npu),
        ("backends.ascend.runtime.autotuner", "AutoTilingTuner", "_batch_bench", _bench_all),
        ("language.extra.cann.extension.core", None, "NPUUtils", Driver),
        ("runtime.libentry", "LibEntry", "run", _run_inner),
    ):
        _replace_when_imported(f"triton.{module}", owner, name, ours)


def _join_torch() -> None:
    watch_data_ptr(import_module("torch").Tensor)
    for function in (_run_outermost, _run):
        import_module("opbase.frontends.torch.untraced").untraced(function)


def _replace_when_imported(module: str, owner: str | None, name: str, ours: Any) -> None:
    def replace() -> None:
        imported = import_module(module)
        setattr(getattr(imported, owner) if owner else imported, name, ours)

    when_imported(module, replace)


def _source() -> Source:
    return caller_outside((PACKAGE_FOLDER, LIBRARY))


def _call(kernel: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], grid: Any) -> Call:
    names = kernel.arg_names
    if len(args) > len(names):
        raise TypeError(f"the kernel takes {len(names)} arguments, but got {len(args)}")
    if twice := kwargs.keys() & names[: len(args)]:
        raise TypeError(f"the kernel got multiple values for argument {twice.pop()!r}")
    return Call(kernel, {**dict(zip(names, args, strict=False)), **kwargs}, grid, _source())


def _with_grid(kernel: Any, grid: Any) -> Callable[..., Any]:
    return partial(_run_outermost, kernel, grid)


def _run_outermost(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
    _outermost[:] = [_call(kernel, args, kwargs, grid)] if observers else []
    try:
        return kernel.run(*args, grid=grid, warmup=False, **kwargs)
    finally:
        _outermost.clear()


def _run(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> CompiledKernel:
    for hook in function.pre_run_hooks:
        hook(*args, **kwargs)
    call = _call(function, args, kwargs, grid)
    with call.explaining_faults():
        if not warmup and all(call.sizes):
            for observer in observers:
                observer(call if not _outermost else _outermost[0])
            _launch(call)
    return CompiledKernel(call)


def _launch(call: Call) -> None:
    device, (tensors, _, inputs, _) = call.device, call.operands
    with device.lock, called_from(call.source):
        device.flush()
        device.host.spend(call.operator.name, dispatch_us(device, is_triton=True))
        if any(each.is_from_torch for each in call.pointers.values()):
            torch = import_module("opbase.frontends.torch.context")
            context = torch.context_of(device)
            stream, _ = torch.begin_call(device, context, [x.buffer for x in tensors[:inputs]])
            planned = tensors[:inputs], tensors[inputs:], freeze(call.tiling), call.source
            (launch,), _ = plan_launches(device, call.operator, *planned)
            torch.submit(device, context, launch, stream)
        else:
            call_operator(call.operator, tensors[:inputs], tensors[inputs:], call.tiling)
    if not device.values:
        for race in (call.compiled.kernel.shared_writes or {}).values():
            doubt = "It is harmless if their values are equal, which a run with values checks"
            warnings.warn_explicit(
                f"{race}. {doubt}", RuntimeWarning, *call.source, registry=_warned
            )


class CompiledKernel:
    """What a launch gives back. It holds none of the launch's tensors."""

    n_regs = n_spills = 0

    def __init__(self, call: Call) -> None:
        function = self._function = call.function
        names = {param.name for param in function.params if not param.is_constexpr}
        self._settings = {k: v for k, v in call.arguments.items() if k not in names}
        self.name = function.__name__
        self.metadata = SimpleNamespace(name=self.name, shared=0)
        self.asm = {"ttir": call.binding.module.text} if "binding" in vars(call) else {}

    def _init_handles(self) -> None:
        """There is nothing to load."""

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        def launch(*args: Any, stream: object = None) -> None:
            given = dict(zip(self._function.arg_names, args, strict=False))
            self._function[grid](**(self._settings | given))

        return launch


def _run_autotuned(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    token = _autotuning.set(Autotuning())
    try:
        return _triton_run_autotuned(tuner, *args, **kwargs)
    finally:
        _autotuning.reset(token)


def _bench(tuner: Any, *args: Any, config: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    return _autotuning.get(Autotuning()).bench(_call(tuner.fn, args, kwargs, grid), config)


def _bench_all(
    tuner: Any, *args: Any, configs: list[Any], grid: Any, warmup: bool, **kwargs: Any
) -> dict[Any, Any]:
    autotuning, call = Autotuning(), _call(tuner.fn, args, kwargs, grid)
    return {config: autotuning.bench(call, config) for config in configs}


def _run_inner(entry: Any, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """`libentry` only keeps compiled kernels at hand."""
    return entry.fn.run(*args, **kwargs), {}
