"""Tries a call with other settings, and leaves its tensors and the timeline alone."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure

from hwmodel.program.timing import CacheState
from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError
from opbase.core.region import Region
from opbase.frontends.triton.calls import Call
from opbase.runtime.launch.compiler import Compiled, SteeringData, steering_data
from opbase.runtime.launch.execution import execute
from opbase.runtime.launch.steering import assumptions
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.contents import Contents
from opbase.tile.checks.capacity import BufferOverflow
from opbase.tile.evaluate.recording import resolve
from opbase.tile.ir.footprints import Boxes, boxes, sites


class Trials:
    """It takes the tensors as they are when it first needs them. The host then waits for them."""

    def __init__(self, call: Call) -> None:
        self.call = call

    @cached_property
    def contents(self) -> dict[int, Contents]:
        """Of the buffer of each operand that is known."""
        device, tensors = self.call.device, self.call.operands.tensors
        if device.values:
            device.synchronize()
            return {n: tensor.buffer.contents.copy() for n, tensor in enumerate(tensors)}
        device.flush()
        states = [(tensor.buffer.known, tensor.region) for tensor in tensors]
        return {n: k.contents.get() for n, (k, at) in enumerate(states) if k and k.covers(at)}

    def time_us(self, call: Call) -> float:
        """With none of its operands in L2, as Triton's autotuner measures it."""
        timed = call.compiled.timed_for(self._steering(call.compiled))
        cold = CacheState((0.0,) * len(timed.program.operands), 0.0, timed.chip.sram.size)
        return timed.timing(cold).duration_us

    def footprint(self, call: Call) -> dict[tuple[int, bool], list[Boxes]]:
        """What it touches of each operand, apart for reads and writes, as far as that is known."""
        kernel, regions = call.compiled.kernel, [x.region for x in call.operands.tensors]
        given = {n: contents.flat(*regions[n]) for n, contents in self.contents.items()}
        data = resolve(kernel, {**given, **call.compiled.scalars}, with_rows=True)
        found = defaultdict(list)
        for site in (site for stage in kernel.stages for site in sites(stage.body)):
            if site.is_decided_by(data):
                found[site.view.storage.operand, site.writes].append(boxes(site, data))
        return found

    def check(self, call: Call) -> None:
        call.compiled.check_races(self._steering(call.compiled))

    def results(self, call: Call) -> list[Array]:
        """What it would leave in the operands that it writes. It needs values."""
        tensors, _, inputs, _ = call.operands
        bound = [
            (self.contents[n] if n < inputs else self.contents[n].copy(), tensor.region)
            for n, tensor in enumerate(tensors)
        ]
        execute(call.compiled, bound, call.source, None, sanitize=True)
        return [contents.flat(*region) for contents, region in bound[inputs:]]

    def _steering(self, compiled: Compiled) -> SteeringData:
        call = self.call
        known = [number for number in compiled.steering if number in self.contents]
        assumptions(compiled, {*known}, call.source, call.device.launches.may_guess)
        regions = [tensor.region for tensor in call.operands.tensors]
        return steering_data((n, self.contents[n].flat(*regions[n])) for n in known)


class Autotuning:
    """The measurements of one launch's configs, which share one copy of its tensors."""

    def __init__(self) -> None:
        self._trials: Trials | None = None

    def bench(self, call: Call, config: Any) -> list[float]:
        """The median and two quantiles, in milliseconds. What would not compile takes for ever."""
        if conflicts := call.named.keys() & config.kwargs.keys():
            raise OpbaseError(f"{', '.join(sorted(conflicts))} is both an argument and autotuned")
        call = call.configured(config.all_kwargs())
        if config.pre_hook:
            config.pre_hook(dict(call.named))
            self._trials = None  # it may have changed the tensors
        with call.explaining_faults():
            try:
                if self._trials is None or _memory_of(self._trials.call) != _memory_of(call):
                    self._trials = Trials(call)
                return [self._trials.time_us(call) / 1000] * 3
            except (BufferOverflow, CompileTimeAssertionFailure):
                return [float("inf")] * 3


def _memory_of(call: Call) -> list[tuple[Buffer, Region]]:
    """A constant can decide which arguments are written, and so the order of the operands."""
    return [(tensor.buffer, tensor.region) for tensor in call.operands.tensors]
