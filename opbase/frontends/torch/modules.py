"""Which line, module and phase of training each operator belongs to.

It reads the Python stack, where hooks would slow every module and change what `torch.compile` sees.
"""

from __future__ import annotations

import contextlib
import copy
import os
import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch

from opbase.core.source import PACKAGE_FOLDER, Source
from opbase.frontends.modules import Mark, ModuleInfo, Phase
from opbase.runtime.device import Device
from opbase.runtime.launch.launch import Launch
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.stream import Stream

_LIBRARIES = (
    PACKAGE_FOLDER,
    os.path.dirname(torch.__file__) + os.sep,
    contextlib.__file__,
    copy.__file__,
    "<eval_with_key>",
)
_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
_running_node = torch._C._current_autograd_node
_next_node_number = torch.autograd._get_sequence_nr
_source = lru_cache(maxsize=4096)(Source)


def script_line() -> Source:
    """The innermost call that is made neither by PyTorch nor by opbase."""
    frame = sys._getframe(1)
    while _is_library(file := frame.f_code.co_filename) and (outer := frame.f_back) is not None:
        frame = outer
    return _source(file, frame.f_lineno)


@cache
def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def _module_call(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_code is not _MODULE_CALL:
        frame = frame.f_back
    return frame


class ModuleTracker:
    def __init__(self) -> None:
        self.marks: list[Mark] = []
        self.known: dict[str, ModuleInfo] = {}
        self._paths: WeakKeyDictionary[torch.nn.Module, str] = WeakKeyDictionary()
        self._parameter_paths: dict[int, str] = {}  # by the parameter's id
        self._namesakes: Counter[str] = Counter()
        # Autograd numbers its nodes in order, so each run of numbers has one module and stream.
        self._first_nodes = [0]
        self._node_origins = [("", 0)]
        self._last_node = 0
        self._label: tuple[Phase, str | None] = ("forward", "")
        self._optimizer: torch.optim.Optimizer | None = None
        self._owners: dict[int, str] = {}  # during an optimiser's step, by the buffer's id

    def note(self, device: Device, stream: Stream, buffers: Sequence[Buffer]) -> int:
        """Records where the next operator belongs. Gives the stream that ran its forward."""
        call, node = _module_call(sys._getframe(2)), _running_node()
        path = "" if call is None else self._path(call)
        origin = stream.number
        phase: Phase = "forward"
        if node is not None:
            phase = "backward"
            node_path, origin = self._origin(node)
            path = path or node_path
        elif call is None and self._optimizer is not None:
            phase, path = "optimizer", self._owner(buffers)
        if (path, stream.number) != self._node_origins[-1]:
            self._first_nodes.append(self._last_node)
            self._node_origins.append((path, stream.number))
        self._last_node = _next_node_number()
        if (phase, path) != self._label:
            self._label = phase, path
            device.memory.reclaim()  # what the last module has dropped counts for it
            machine = device.machine
            self.marks.append(Mark(machine.host.now_us, phase, path, len(machine.trace.memory)))
        return origin

    def note_batch(self, launches: Sequence[Launch]) -> None:
        """State that an optimiser has just made belongs to the parameter that it is used with."""
        for launch in launches if self._optimizer is not None else ():
            if launch.inputs and (path := self._owners.get(id(launch.inputs[0].buffer))):
                for tensor in launch.outputs:
                    self._owners.setdefault(id(tensor.buffer), path)

    def note_parts(self, device: Device, parts: Sequence[Launch]) -> None:
        """The next launch does all of these. Each gets the share of its time that it writes."""
        if self._label[0] == "optimizer":
            sizes = [max(sum(tensor.nbytes for tensor in part.outputs), 1) for part in parts]
            paths = [self._owner([t.buffer for t in (*p.inputs, *p.outputs)]) for p in parts]
            shares = [(path, size / sum(sizes)) for path, size in zip(paths, sizes, strict=True)]
            now_us, samples = device.machine.host.now_us, len(device.machine.trace.memory)
            self.marks.append(Mark(now_us, "optimizer", paths[0], samples, shares))
            self._label = "optimizer", None

    def note_results(self, buffers: Sequence[Buffer]) -> None:
        if self._optimizer is not None:
            self._owners.update(dict.fromkeys(map(id, buffers), self._label[1] or ""))

    def start_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                state = optimizer.state.get(parameter, {}).values()
                for tensor in (parameter, parameter.grad, *state):
                    if isinstance(tensor, torch.Tensor) and tensor.is_npu:
                        buffer = tensor.untyped_storage().buffer
                        self._owners[id(buffer)] = self._parameter_paths.get(id(parameter), "")

    def end_step(self) -> None:
        self._optimizer, self._owners = None, {}

    def _owner(self, buffers: Sequence[Buffer]) -> str:
        for buffer in buffers:
            if (path := self._owners.get(id(buffer))) is not None:
                return path
        # An optimiser makes a parameter's state just after it has listed that parameter.
        assert self._optimizer is not None
        latest = next(reversed(self._optimizer.state), None)
        path = self._parameter_paths.get(id(latest), "")
        self._owners.update(dict.fromkeys(map(id, buffers), path))
        return path

    def _origin(self, node: Any) -> tuple[str, int]:
        if (leaf := getattr(node, "variable", None)) is not None:  # it accumulates a gradient
            return self._parameter_paths.get(id(leaf), ""), self._node_origins[-1][1]
        return self._node_origins[bisect_right(self._first_nodes, node._sequence_nr()) - 1]

    def _path(self, call: FrameType) -> str:
        module = call.f_locals["self"]
        path = self._paths.get(module)
        if path is None:
            outer = _module_call(call.f_back)
            prefix = "" if outer is None else f"{self._path(outer)}."
            path = self._paths.get(module) or self._register(module, prefix)
        return path

    def _register(self, root: torch.nn.Module, prefix: str) -> str:
        """A module that is no attribute of its caller is named by its class."""
        root = getattr(root, "_orig_mod", root)  # which `torch.compile` wraps
        name = prefix + type(root).__name__
        if root in self._paths:
            return self._paths[root]
        if next(root.parameters(), None) is not None:
            self._namesakes[name] += 1
            name += f"#{self._namesakes[name]}" if self._namesakes[name] > 1 else ""
        for path, module in root.named_modules(prefix=name):
            if module not in self._paths:
                self._paths[module] = path
                own = [p for p in module.parameters(False) if id(p) not in self._parameter_paths]
                self._parameter_paths.update(dict.fromkeys(map(id, own), path))
                size = sum(parameter.nbytes for parameter in own if parameter.is_npu)
                self.known.setdefault(path, ModuleInfo(type(module).__name__, size))
        return name
