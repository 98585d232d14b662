"""`torch.compile(backend="opbase")`: each traced graph is captured, fused and replayed."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from opbase.core.errors import OpbaseError
from opbase.frontends.imports import when_imported
from opbase.frontends.torch.context import begin_call, context_of, note_results, npu
from opbase.frontends.torch.tensors import buffer_of, owner_of, storage_for, tensor_on
from opbase.frontends.torch.traced_strides import match_traced_strides
from opbase.graph.capture.optimizer import OptimizedGraph
from opbase.graph.capture.player import Player
from opbase.graph.graph import Graph
from opbase.runtime.device import Device
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.tensor import Tensor, as_tensor


def _on_npu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_npu


def _rebound(program: OptimizedGraph, buffers: dict[Buffer, Buffer]) -> OptimizedGraph:
    def moved(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [
            Tensor(buffers.get(t.buffer, t.buffer), t.layout, t.offset, t.region) for t in tensors
        ]

    launches = [
        replace(x, inputs=moved(x.inputs), outputs=moved(x.outputs)) for x in program.launches
    ]
    return program._replace(launches=launches)


class _Captured:
    """A graph's program on stand-ins for its inputs and outputs, so that it holds neither."""

    def __init__(
        self, device: Device, program: OptimizedGraph, inputs: list[Buffer], results: Any
    ) -> None:
        written = {tensor.buffer for launch in program.launches for tensor in launch.outputs}
        outputs = {buffer_of(each): None for each in results if _on_npu(each)}
        constants = {each for each in outputs if each.block is not None} - written
        own = [*inputs, *[each for each in outputs if each not in inputs and each not in constants]]
        stand_ins = {each: Buffer(device, each.size, "ddr", each.source) for each in own}
        self._stand_ins = [*stand_ins.values()]
        self._program = _rebound(program, stand_ins)
        self._results = [
            (own.index(buffer_of(r)), (r.dtype, r.shape, r.stride(), r.storage_offset()))
            if _on_npu(r) and buffer_of(r) in stand_ins
            else (None, r)
            for r in results
        ]

    def replay(self, device: Device, storages: list[torch.UntypedStorage]) -> list[Any]:
        context = context_of(device)
        stream, source = begin_call(device, context, [each.buffer for each in storages])
        made = [
            Buffer(device, each.size, "ddr", source) for each in self._stand_ins[len(storages) :]
        ]
        with device.host.at_no_cost():
            for buffer in made:
                device.memory.place(buffer, stream)
        storages = [*storages, *map(storage_for, made)]
        buffers = dict(zip(self._stand_ins, (each.buffer for each in storages), strict=True))
        device.host.spend("compiled graph", context.dispatch_us)
        note_results(device, context, made, stream, source)
        Player(device, _rebound(self._program, buffers)).play(stream, source)
        return [
            view if slot is None else tensor_on(storages[slot], *view)
            for slot, view in self._results
        ]


class _CompiledGraph:
    def __init__(self, module: torch.fx.GraphModule) -> None:
        match_traced_strides(module.graph)
        module.recompile()
        self._module = module

    def __call__(self, *args: Any) -> Any:
        tensors = [*filter(_on_npu, args)]
        if not tensors or (device := owner_of(tensors[0])).streams.guard is not None:
            return self._module(*args)
        storages = {buffer_of(each): each.untyped_storage() for each in tensors}
        slots = {buffer: slot for slot, buffer in enumerate(storages)}
        key = tuple(_described(each, slots) for each in args)
        known = context_of(device).plans
        with device.lock, device.current():
            captured = known.get((self, key), ...)
            if captured is ...:
                captured, is_pure = self._capture(device, args, [*storages])
                if is_pure and None not in key:
                    known[self, key] = captured
            if captured is None:
                return self._module(*args)
            return captured.replay(device, [*storages.values()])

    def _capture(
        self, device: Device, args: Any, inputs: list[Buffer]
    ) -> tuple[_Captured | None, bool]:
        """The flag is false if the graph has drawn a seed, and so must be captured at each call."""
        context = context_of(device)
        _, source = begin_call(device, context)
        impure_calls, random_state = context.impure_calls, context.generator.get_state()
        # Stacking weights would copy them again for each call, whose inputs may be others.
        graph = Graph(fuse_qkv=False)
        try:
            with graph:
                results = self._module(*args)
                graph.keep(*[as_tensor(buffer_of(each)) for each in results if _on_npu(each)])
        except OpbaseError as error:
            context.notes[f"the graph compiled at {source} ran eagerly: {error}"] = None
            context.generator.set_state(random_state)
            return None, True
        context.graph_reports[f"compiled at {source}, a {graph.report}"] = None
        is_pure = context.impure_calls == impure_calls and not any(
            isinstance(each, torch.Tensor) and not each.is_npu for each in results
        )
        return _Captured(device, graph.program, inputs, results), is_pure


def _described(value: Any, slots: dict[Buffer, int]) -> Any:
    """All that the graph's launches depend on, or None if that is a tensor on the host."""
    if _on_npu(value):
        view = value.shape, value.stride(), value.storage_offset(), value.dtype
        return slots[buffer_of(value)], buffer_of(value).size, *view
    if isinstance(value, torch.Tensor):
        return None if value.ndim else repr(value.item())
    return repr(value)


def backend(module: torch.fx.GraphModule, example_inputs: Any, **_: Any) -> Any:
    from torch._dynamo.backends.common import aot_autograd  # which takes seconds to load
    from torch._functorch.aot_autograd import make_boxed_func

    def compile(traced: torch.fx.GraphModule, inputs: Any) -> Any:
        return make_boxed_func(_CompiledGraph(traced).__call__)

    if any("stream" in node.meta.get("custom", {}) for node in module.graph.nodes):
        note = "a compiled graph ignores `with stream:`; `with torch.npu.stream(stream):` keeps it"
        context_of(npu()).notes[note] = None
    return aot_autograd(fw_compiler=compile, bw_compiler=compile)(module, example_inputs)


def _for_npu_graphs(inductor: Callable[..., Any]) -> Callable[..., Any]:
    def compile(wrapper: Any, module: torch.fx.GraphModule, inputs: Any, **options: Any) -> Any:
        if any(_on_npu(node.meta.get("example_value")) for node in module.graph.nodes):
            return backend(module, inputs)
        return inductor(wrapper, module, inputs, **options)

    return compile


def install() -> None:
    """It also takes the place of the default back end, which has no code for the npu."""
    registry = "torch._dynamo.backends.registry"
    when_imported(registry, lambda: sys.modules[registry].register_backend(backend, "opbase"))
    default = torch._TorchCompileInductorWrapper
    default.__call__ = _for_npu_graphs(default.__call__)
