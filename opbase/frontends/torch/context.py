"""What PyTorch's back end keeps for each device."""

import threading
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from opbase.core.errors import OpbaseError
from opbase.core.frameworks import FrameworkLike
from opbase.core.source import Source
from opbase.frontends.host_costs import dispatch_us, set_framework
from opbase.frontends.torch.block_reuse import BlockReuse
from opbase.frontends.torch.errors import for_scripts
from opbase.frontends.torch.modules import ModuleTracker, script_line
from opbase.graph.scheduling.dependencies import dependencies
from opbase.graph.scheduling.merging import merge_groups, merged
from opbase.runtime.device import Device, active, current_device
from opbase.runtime.launch.launch import Launch
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.stream import Event, Stream

_MAIN_THREAD = threading.main_thread()


class Context:
    """It must not refer to its device, which would then never be collected."""

    def __init__(self, device: Device) -> None:
        self.dispatch_us = dispatch_us(device)
        self.allow_hf32 = dict(next_device_hf32)  # for "matmul" and "conv", if the script has said
        self.assume_zeros = False
        self.assumed_at: dict[Source, None] = {}
        self.generator = torch.Generator().manual_seed(next_device_seed[0])
        self.fallback_calls: Counter[str] = Counter()
        self.fallback_reasons: dict[str, str] = {}
        self.notes: dict[str, None] = {}
        self.graph_reports: dict[str, None] = {}
        self.plans: dict[tuple[Any, ...], Any] = {}
        self.modules = ModuleTracker()
        self.batch: list[Launch] | None = None  # during a call on lists of tensors
        self.batch_line: Source | None = None  # which all parts of that call share
        self.impure_calls = 0  # those that a graph cannot simply replay
        self.npu_graph_draws: int | None = None  # its random kernels, while one is captured
        self.peaks = 0, 0, 0  # memory samples seen, and their most live and reserved bytes
        self.streams_made = 0
        self.reuse = BlockReuse(device.default_stream.number)


_contexts: WeakKeyDictionary[Device, Context] = WeakKeyDictionary()
# A script may set these before it has a device.
next_device_seed = [torch.initial_seed()]
next_device_hf32: dict[str, bool] = {}


def context_of(device: Device) -> Context:
    try:
        return _contexts[device]
    except KeyError:
        return _contexts.setdefault(device, Context(device))


def has_npu() -> bool:
    return bool(active.devices or (_contexts and threading.current_thread() is not _MAIN_THREAD))


def npu() -> Device:
    """The device for new tensors. A thread that has entered none uses the latest of the others."""
    return [*_contexts][-1] if not active.devices and has_npu() else current_device()


def stream_of(device: Device) -> Stream:
    stream = active.stream
    return stream if stream is not None and stream.device is device else device.default_stream


def begin_call(
    device: Device, context: Context, buffers: Sequence[Buffer] = ()
) -> tuple[Stream, Source]:
    """Every call that takes the device's time or memory starts here."""
    device.flush()
    stream, source = stream_of(device), context.batch_line or script_line()
    number = context.modules.note(device, stream, buffers)
    if number != stream.number:
        # Autograd orders a backward operator after the stream that ran its forward.
        forward = [*device.streams][number]
        if not stream.is_after({number: forward.tick}) and forward.destroyed_at is None:
            event = Event(device, "backward")
            forward.record(event, source)
            stream.wait_for(event, source)
    elif context.streams_made and follows_reuse(device, context):
        context.reuse.note_uses(buffers, stream, source)
    return stream, source


def follows_reuse(device: Device, context: Context) -> bool:
    """A graph plans its own memory, and autograd records the streams of its own tensors."""
    is_forward = torch._C._current_autograd_node() is None
    return (
        bool(context.streams_made and device.sanitize and is_forward) and not device.streams.guard
    )


def note_results(
    device: Device, context: Context, buffers: Sequence[Buffer], stream: Stream, source: Source
) -> None:
    """For the buffers that a call has allocated and written."""
    context.modules.note_results(buffers)
    if context.streams_made and follows_reuse(device, context):
        context.reuse.note_allocations(buffers, stream)
        context.reuse.note_uses(buffers, stream, source)


def submit(device: Device, context: Context, launch: Launch, stream: Stream) -> None:
    if device.streams.guard is not None:  # a graph is being captured
        device.scheduler.schedule(device, deque([launch]), False)
    elif context.batch is not None:
        context.batch.append(launch)
    else:
        _launch(launch, stream)


def _launch(launch: Launch, stream: Stream) -> None:
    try:
        launch.submit(stream)
    except OpbaseError as error:
        raise for_scripts(error) from None


def submit_batch(device: Device, context: Context) -> None:
    """Small tensors share a launch, as in the vendor's kernels for lists."""
    if context.batch:
        launches, context.batch = context.batch, []
        context.modules.note_batch(launches)
        groups = merge_groups(launches, dependencies(launches))
        queue = deque([launches[number] for number in group] for group in groups)
        del launches  # so that each temporary is freed after its last use
        while queue:
            parts = queue.popleft()
            (launch,) = merged(parts, [[*range(len(parts))]])
            stream, _ = begin_call(device, context, [tensor.buffer for tensor in launch.inputs])
            context.modules.note_parts(device, parts)
            _launch(launch, stream)


def configure(engine: FrameworkLike | None = None, assume_zeros: bool | None = None) -> None:
    """Sets for the current device what `opbase exec` takes as `--engine` and `--assume-zeros`."""
    device = npu()
    context = context_of(device)
    if engine is not None:
        set_framework(device, engine)
        context.dispatch_us = dispatch_us(device)
    if assume_zeros is not None:
        context.assume_zeros = assume_zeros


def next_seed(generator: torch.Generator | None = None) -> int | None:
    """A seed for one random kernel. The device's own generator leaves the CPU's undisturbed.

    In an `NPUGraph` there is none, so that each replay draws afresh.
    """
    context = context_of(npu())
    if context.npu_graph_draws is not None:
        if generator is not None:
            raise RuntimeError("a graph draws only from the device's generator; drop `generator=`")
        context.npu_graph_draws += 1
        return None
    generator = generator or context.generator
    return int(torch.randint(1 << 62, (), generator=generator, device="cpu"))
