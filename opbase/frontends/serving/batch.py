"""A static batch: requests of one length that are prefilled, and then decode together."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opbase.core.layout import ceil_div
from opbase.frontends.huggingface.decoder import Decoder, Tokens
from opbase.frontends.huggingface.deployment import Deployment, counted
from opbase.frontends.huggingface.parts.cache import CacheCapacity
from opbase.frontends.huggingface.parts.forward import CALLS, Group, Pass
from opbase.frontends.serving.costs import is_replayed
from opbase.frontends.serving.interpolation import RecurringSizes
from opbase.runtime.calls.host import host_work, profile_range
from opbase.runtime.device import current_device
from opbase.runtime.memory.tensor import Tensor

MOST_TOKENS = 1 << 24
_MOST_SEQUENCES = 1 << 16


@dataclass(frozen=True)
class Batch:
    size: int
    prompt: int
    decode: int  # steps after the first token, which prefill gives

    @classmethod
    def checked(
        cls,
        plan: Deployment,
        batch: int | None = None,
        prompt: int | None = None,
        decode: int | None = None,
    ) -> "Batch":
        """The default lengths stop at the model's last position."""
        positions = plan.model.positions
        prompt = counted("prompt", prompt, 1, MOST_TOKENS, min(512, positions))
        decode = counted("decode", decode, 0, 1 << 20, max(min(128, positions - prompt), 0))
        plan.check_positions(prompt, decode)
        return cls(counted("batch", batch, 1, _MOST_SEQUENCES), prompt, decode)

    @property
    def tokens(self) -> int:
        """How many positions of each sequence pass through the model."""
        return self.prompt + self.decode

    def divided(self, ways: int) -> "Batch":
        """The largest share."""
        return Batch(ceil_div(self.size, ways), self.prompt, self.decode)

    def prefill_step(self, plan: Deployment) -> tuple[int, int]:
        """The tokens of each prompt and the number of prompts: whole ones, or a chunk of one."""
        budget = plan.framework.batch_tokens or self.size * self.prompt
        return min(budget, self.prompt), min(max(budget // self.prompt, 1), self.size)

    def prefills(self, plan: Deployment) -> Iterator[Group]:
        chunk, together = self.prefill_step(plan)
        for first in range(0, self.size, together):
            for start in range(0, self.prompt, chunk):
                starts = (start,) * min(together, self.size - first)
                yield Group(min(chunk, self.prompt - start), starts, first)

    def recurring_sizes(self, plan: Deployment) -> RecurringSizes:
        (chunk, together), rows = self.prefill_step(plan), self.size * (1 + plan.drafted)
        counts = {self.size, together, self.size % together} - {0}
        chunks = {chunk, self.prompt % chunk} - {0}
        tokens = {each * count for each in chunks for count in (1, *counts)} | {self.size, rows}
        return RecurringSizes(tokens, counts | {rows}, (self.prompt, self.tokens - 1))

    def cache_capacity(self, plan: Deployment) -> CacheCapacity:
        chunk, _ = self.prefill_step(plan)
        return CacheCapacity(self.size, self.tokens, chunk if chunk < self.prompt else 1)


def generate(decoder: Decoder, plan: Deployment, batch: Batch, prefill: bool = True) -> None:
    """Every pass of one rank's batch, on the current device."""
    for group in batch.prefills(plan) if prefill else ():
        run_step(decoder, plan, group, batch.prompt)
    for start in range(batch.prompt, batch.tokens):
        run_step(decoder, plan, Group(1, (start,) * batch.size), batch.prompt)


def run_step(decoder: Decoder, plan: Deployment, group: Group, prompt: int) -> None:
    """With the framework's costs on the host, which waits for the step if it is alone."""
    from opbase.graph.graph import Graph  # which an estimate never needs

    device, framework, number = current_device(), plan.framework, group.end - prompt
    with profile_range(f"decode {number}" if number > 0 else "prefill"):
        if host_us := framework.step_us(group.count, plan.parallel.workers):
            host_work("framework", host_us)
        run = decoder.start([group])
        tokens = decoder.upload(np.arange(run.tokens))
        if is_replayed(plan, number <= 0):
            # A server captures its graphs before it takes requests.
            with device.setting_up(), Graph(fuse=False, merge=False, streams=False) as graph:
                graph.keep(*_next_tokens(decoder, run, tokens))
            graph.replay()
        else:
            beyond_us = max(framework.call_us(plan.chip) - plan.chip.host.launch, 0)
            run.delays_us = dict(
                zip(CALLS, (beyond_us, framework.collective, framework.experts), strict=True)
            )
            _next_tokens(decoder, run, tokens)
        # A rank cannot wait for a token before the other ranks have made their calls.
        if device.cluster is None or len(device.cluster.devices) == 1:
            device.synchronize()


def _next_tokens(decoder: Decoder, run: Pass, tokens: Tokens | None) -> list[Tensor]:
    """Only the last stage has them."""
    logits = decoder.forward(run, tokens)
    return [] if logits is None else [run.op("argmax", logits, axis=-1)]
