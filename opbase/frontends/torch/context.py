"""What PyTorch's back end keeps for each device, and where in the script a call comes from."""

import os
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from weakref import WeakKeyDictionary

import torch

from opbase.core.source import PACKAGE_FOLDER, Source
from opbase.runtime.device import Device, active, current_device
from opbase.runtime.stream import Stream

_LIBRARIES = (PACKAGE_FOLDER, os.path.dirname(torch.__file__) + os.sep)


@dataclass
class Context:
    fallback_calls: Counter[str] = field(default_factory=Counter)
    fallback_reasons: dict[str, str] = field(default_factory=dict)
    generator: torch.Generator = field(default_factory=lambda: _seeded(torch.initial_seed()))


def _seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


_contexts: WeakKeyDictionary[Device, Context] = WeakKeyDictionary()


def context_of(device: Device) -> Context:
    context = _contexts.get(device)
    if context is None:
        context = _contexts[device] = Context()
    return context


def npu() -> Device:
    """The device for new tensors. Threads that PyTorch starts use the latest of the others."""
    if not active.devices and _contexts and threading.current_thread() is not _MAIN_THREAD:
        return [*_contexts][-1]
    return current_device()


_MAIN_THREAD = threading.main_thread()


def stream_of(device: Device) -> Stream:
    stream = active.stream
    return stream if stream is not None and stream.device is device else device.default_stream


def host_fallbacks(device: Device | None = None) -> list[str]:
    """The operators that had no kernel for their arguments, and so ran on the host."""
    return sorted(context_of(device or npu()).fallback_calls)


def next_seed(generator: torch.Generator | None = None) -> int:
    """A seed for one random kernel. The device's own generator leaves the CPU's undisturbed."""
    generator = generator or context_of(npu()).generator
    return int(torch.randint(1 << 62, (), generator=generator, device="cpu"))


_source = lru_cache(maxsize=4096)(Source)


def script_line() -> Source:
    """The innermost call that is made neither by PyTorch nor by opbase."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return _source(frame.f_code.co_filename, frame.f_lineno)
