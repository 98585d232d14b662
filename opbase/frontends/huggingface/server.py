"""A model on its chips, timed one forward pass at a time."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from hwmodel.spec.chip import Chip
from opbase import ops
from opbase.frontends.huggingface.architecture import Architecture
from opbase.frontends.huggingface.decoder import Decoder, Tokens
from opbase.frontends.huggingface.deployment import Deployment
from opbase.graph.graph import Graph
from opbase.runtime.calls.host import profile_range
from opbase.runtime.device import Device, current_device
from opbase.runtime.distributed.cluster import Cluster


class Cost(NamedTuple):
    time_us: float
    operators_us: dict[str, float]  # how long each operator ran on a chip


def _upload(decoder: Decoder, plan: Deployment, start: int) -> Tokens:
    return decoder.upload(np.zeros((plan.batch, 1 if start else plan.prompt), np.int32), start)


def _capture(decoder: Decoder, tokens: Tokens) -> Graph:
    # A server captures its graphs before it takes requests. The decoder has picked fused kernels.
    with current_device().setting_up(), Graph(fuse=False, merge=False, streams=False) as graph:
        graph.keep(ops.argmax(decoder.logits(tokens), axis=-1))
    return graph


def launch_pass(decoder: Decoder, plan: Deployment, start: int) -> None:
    """Queues the pass that follows `start` tokens on the current device. At 0 it is the prefill."""
    tokens = _upload(decoder, plan, start)
    if plan.fused:
        _capture(decoder, tokens).replay()
    else:
        ops.argmax(decoder.logits(tokens), axis=-1)


def pass_name(plan: Deployment, start: int) -> str:
    return f"decode {start - plan.prompt + 1}" if start else "prefill"


def generate(decoder: Decoder, plan: Deployment, prefill: bool = True) -> None:
    """Every pass of a batch of requests, on the current device."""
    device = current_device()
    # A rank cannot wait for a token before the other ranks have made their calls.
    waits = device.cluster is None or len(device.cluster.devices) == 1
    for start in [0] * prefill + [*range(plan.prompt, plan.tokens)]:
        with profile_range(pass_name(plan, start)):
            launch_pass(decoder, plan, start)
            if waits:
                device.synchronize()


class Server:
    """The ranks do the same work, so the first one's `device` speaks for them all."""

    def __init__(
        self, model: Architecture, plan: Deployment, chip: Chip, exact: bool = False
    ) -> None:
        devices = (
            Cluster(chip, plan.tp, False, exact, identical=True, sanitize=False, warm=True).devices
            if plan.tp > 1
            else [Device(chip, False, exact, sanitize=False, warm=True)]
        )
        self.device, self._plan, self._decoders = devices[0], plan, {}
        for device in devices:
            with device.current():
                self._decoders[device] = Decoder(model, plan, device.rank)

    def step(self, start: int) -> Cost:
        """The host waits for each token before it starts on the next."""
        spans, began_us = self.device.trace.spans, self.device.now_us
        recorded = len(spans)
        with self.device.current(), profile_range(pass_name(self._plan, start)):
            for device, decoder in self._decoders.items():
                with device.current():
                    launch_pass(decoder, self._plan, start)
            for device in self._decoders:
                device.synchronize()
        operators: dict[str, float] = defaultdict(float)
        for span in spans[recorded:]:
            if span.kind in ("kernel", "collective"):
                operators[span.name] += span.duration_us
        return Cost(self.device.now_us - began_us, dict(operators))

    def pass_bytes(self, start: int) -> int:
        """The peak of a pass's results, from capturing it without timing it."""
        decoder = self._decoders[self.device]
        with self.device.current():
            memory = _capture(decoder, _upload(decoder, self._plan, start)).report.memory
        return memory.planned_bytes if self._plan.fused else memory.eager_bytes
