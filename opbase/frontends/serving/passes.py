"""Simulating one forward pass, or one part of it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hwmodel.spec.chip import Chip
from hwmodel.system.trace import Span, Trace
from opbase import ops
from opbase.core.chips import load_chip
from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError
from opbase.frontends.huggingface.architecture import Mixer
from opbase.frontends.huggingface.decoder import Decoder, Hidden
from opbase.frontends.huggingface.deployment import Deployment
from opbase.frontends.huggingface.parts.cache import CacheCapacity
from opbase.frontends.huggingface.parts.forward import CALLS, Group, Part, Pass
from opbase.frontends.launching import model_error
from opbase.runtime.calls.memory import create_tensor
from opbase.runtime.device import Device, InOrder
from opbase.runtime.distributed.cluster import Cluster

# The first axis of a timing's figures has the device's time, and then the count of each of CALLS.
DEVICE_US = 0
BODY, HEAD = range(2)
# The host's costs are the framework's, and are added later. Memory is judged by the caller.
_DEVICE_ALONE = {
    **dict.fromkeys(("host.launch", "host.call", "host.synchronize", "host.pool_alloc"), "0 us"),
    "ddr.size": "1000000 TB",
}

# A kernel that keeps no resource this busy is bound by its start-up and its latencies.
_BUSY = 0.3

Kernels = dict[tuple[str, str], float]  # time by operator, and by what bound it


class Timing(NamedTuple):
    figures: Array  # the last axis runs over the pipeline stages
    kernels_us: Kernels
    peak_bytes: int  # beyond the weights and the cache


def open_devices(chip: Chip, ranks: int, exact: bool, representative: int = 0) -> list[Device]:
    """Ranks that do the same work, of which one stands for all unless `exact`."""
    options: dict[str, Any] = {"sanitize": False, "warm": True, "scheduler": InOrder()}
    if ranks == 1:
        return [Device(chip, False, exact, **options)]
    return Cluster(
        chip, ranks, False, exact, identical=True, representative=representative, **options
    ).devices


def send_us(chip: Chip, size: int, source: int, target: int) -> float:
    """How long so many bytes take from one rank to another."""
    chip = load_chip(chip, _DEVICE_ALONE)
    (device,) = open_devices(chip, max(source, target) + 1, False, source)
    with device.current():
        x = create_tensor([size], "int8")
        ops.send(x, source=source, target=target, out=x)
        device.synchronize()
    return device.now_us


class Timer:
    """Layers that are alike take the same time, so one of each kind is simulated unless `exact`."""

    def __init__(self, plan: Deployment, exact: bool = False) -> None:
        self._plan, self._exact, self._chip = plan, exact, load_chip(plan.chip, _DEVICE_ALONE)
        self._stages = plan.parallel.stages(len(plan.model.blocks))
        blocks = plan.model.blocks
        self._layers = self._stand_ins([None, *blocks[1:]])  # the first adds no residual
        self._mixers = self._stand_ins([block.mixer for block in blocks])

    def _stand_ins(self, kinds: Sequence[object]) -> dict[int, Array]:
        """The layers to simulate, each with how many it stands for in each stage."""
        firsts: dict[object, int] = {}
        counts: dict[int, Array] = defaultdict(lambda: np.zeros(len(self._stages)))
        for stage, layers in enumerate(self._stages):
            for layer in layers:
                counts[layer if self._exact else firsts.setdefault(kinds[layer], layer)][stage] += 1
        return dict(counts)

    def time(self, groups: Sequence[Group], sampled: int, only: Part | None, warm: bool) -> Timing:
        """`sampled` rows get logits. If `warm`, L2 holds what the same pass has just left."""
        try:
            return self._time(groups, sampled, only, warm)
        except OpbaseError as error:
            raise model_error(f"this {self._plan.model.family} model cannot run", error) from None

    def _time(self, groups: Sequence[Group], sampled: int, only: Part | None, warm: bool) -> Timing:
        plan = self._plan
        layers = {"head": {}, "attention": self._mixers}.get(only or "", self._layers)
        chunk = max((group.tokens for group in groups if any(group.starts)), default=1)
        capacity = CacheCapacity(groups[-1].slots.stop, max(group.end for group in groups), chunk)
        ranks = []
        for device in open_devices(self._chip, plan.parallel.stage_ranks, self._exact):
            with device.current():
                decoder = Decoder(plan, capacity, layers=layers)
                ranks.append(_Rank(device, decoder, decoder.start(groups, only)))
        resident = ranks[0].device.memory.live_bytes
        for _ in range(1 + warm):
            meter = _Meter(ranks, len(self._stages))
            self._run(meter, layers, sampled, only)
        if only in (None, "tokens"):
            self._add_sends(meter, ranks[0].run.tokens)
        return Timing(
            meter.figures, dict(meter.kernels_us), ranks[0].device.memory.peak_bytes - resident
        )

    def _run(
        self, meter: "_Meter", layers: dict[int, Array], sampled: int, only: Part | None
    ) -> None:
        model, (first, *_, last) = self._plan.model, np.eye(len(self._stages))[[0, -1]]
        if only in (None, "tokens"):
            meter.add(_Rank.embed, first)
            for number, counts in layers.items():
                meter.add(partial(_Rank.layer, number=number), counts)
            meter.add(_Rank.final_norm, last)
        else:
            for rank in meter.ranks:
                with rank.device.current():
                    rank.hidden = Hidden(rank.run.empty((rank.run.tokens, model.hidden)))
        if only == "attention":
            for number, counts in layers.items():
                mixer = model.blocks[number].mixer
                meter.add(partial(_Rank.attend, mixer=mixer, number=number), counts)
        if only in (None, "head"):
            meter.add(partial(_Rank.sample, rows=sampled), last, HEAD)

    def _add_sends(self, meter: "_Meter", tokens: int) -> None:
        plan, width = self._plan, self._plan.parallel.stage_ranks
        size = plan.dtype.nbytes(tokens * plan.model.hidden)
        for stage in range(len(self._stages) - 1):
            time_us = send_us(plan.chip, size, stage * width, (stage + 1) * width)
            meter.figures[DEVICE_US, BODY, stage] += time_us
            meter.figures[1:3, BODY, stage : stage + 2] += 1
            meter.kernels_us["send", "links"] += time_us


class _Rank:
    hidden: Hidden

    def __init__(self, device: Device, decoder: Decoder, run: Pass) -> None:
        self.device, self.decoder, self.run = device, decoder, run
        run.fills_tables = False

    def embed(self) -> None:
        self.run.part = "tokens"
        tokens = self.decoder.upload(np.arange(self.run.tokens))
        assert tokens is not None
        self.hidden = self.decoder.embed(self.run, tokens)

    def layer(self, number: int) -> None:
        self.hidden = self.decoder.layer(self.run, number, self.hidden)

    def attend(self, mixer: Mixer, number: int) -> None:
        mixer.forward(self.run, self.hidden.x, self.decoder.layers[number])

    def final_norm(self) -> None:
        self.hidden = Hidden(self.decoder.final_norm(self.run, self.hidden))

    def sample(self, rows: int) -> None:
        self.run.op("argmax", self.decoder.logits(self.run, self.hidden.x, rows), axis=-1)


class _Meter:
    """Adds up what stretches of a pass cost on the first rank."""

    def __init__(self, ranks: list[_Rank], stages: int) -> None:
        self.ranks, self.figures = ranks, np.zeros((1 + len(CALLS), 2, stages))
        self.kernels_us: Kernels = defaultdict(float)

    def add(self, launch: Callable[[_Rank], None], counts: Array, part: int = BODY) -> None:
        """`counts` says how often each stage has this stretch."""
        device, calls = self.ranks[0].device, self.ranks[0].run.calls
        spans, began_us = device.trace.spans, device.now_us
        recorded, earlier = len(spans), Counter(calls)
        for rank in self.ranks:
            with rank.device.current():
                launch(rank)
        for rank in self.ranks:
            rank.device.synchronize()
        made = calls - earlier
        figures = device.now_us - began_us, *(made[kind] for kind in CALLS)
        self.figures[:, part] += np.outer(figures, counts)
        times = float(counts.sum())
        for span in spans[recorded:]:
            if span.kind in ("kernel", "collective"):
                self.kernels_us[span.name, _bound(device.trace, span)] += span.duration_us * times


def _bound(trace: Trace, span: Span) -> str:
    if span.kind == "collective":
        return "links"
    busy_us = trace.capacity_us(span) | {"latency": _BUSY * span.duration_us}
    return max(busy_us, key=busy_us.__getitem__)
