"""What one instance of a model can take of a load: its limits, and its pace in the long run."""

from bisect import bisect_left
from math import ceil, inf
from typing import NamedTuple

import numpy as np

from opbase.frontends.huggingface.deployment import Deployment
from opbase.frontends.serving.batch import Batch
from opbase.frontends.serving.capacity import check_fits, needed_memory
from opbase.frontends.serving.costs import STRETCH, StepCosts
from opbase.frontends.serving.interpolation import RecurringSizes
from opbase.frontends.serving.load import Load
from opbase.frontends.serving.memory import CacheSize, Memory, weight_bytes
from opbase.frontends.serving.scheduler import Limits
from opbase.frontends.serving.step import US_PER_SECOND, Chunk, Step

_UNLIMITED = 1 << 40


class Pace(NamedTuple):
    """The chips' time for one request, when each scheduler always has `batch` sequences."""

    batch: int
    prefill_us: float
    decode_us: float

    @property
    def requests_per_second(self) -> float:
        return US_PER_SECOND / (self.prefill_us + self.decode_us)


class Instance:
    """The chips that step together. Instances of one deployment are alike, and share this.

    It has a scheduler for each data-parallel rank and lane. A lane is one of the batches that
    are under way in a pipeline at once.
    """

    def __init__(
        self, plan: Deployment, load: Load, every_step: bool = False, exact: bool = False
    ) -> None:
        self.plan, self._load, framework, longest = plan, load, plan.framework, load.longest
        recurring = _recurring_sizes(plan, load)
        self.costs = StepCosts(plan, recurring)
        together = max((framework.batch_tokens or 0) // longest.prompt, 1)
        if load.concurrency:
            together = min(together, load.concurrency)
        prefilled = Batch(together * plan.parallel.pp, longest.prompt, 0)
        activations = needed_memory(self.costs, prefilled).activations
        stages = [
            (framework.usable_bytes(plan.chip) - weights - activations, CacheSize(plan, n), weights)
            for n, weights in enumerate(weight_bytes(plan))
        ]
        room, size_of, weights = min(stages, key=lambda s: s[0] / s[1](longest.tokens))
        self.memory = Memory(weights, max(room, size_of(longest.tokens)), activations)
        check_fits(plan, longest, self.memory)
        if every_step or exact:
            self.costs = StepCosts(plan, recurring, every_step, exact)
        self.lanes = min(plan.parallel.pp, room // size_of(longest.tokens))
        width, tokens = 1 + plan.drafted, framework.batch_tokens or _UNLIMITED
        self.limits = Limits(
            tokens=max(tokens, width),
            sequences=min(
                ceil((framework.batch_sequences or _UNLIMITED) / self.lanes),
                max(tokens // width, 1),
            ),
            cache_bytes=room // self.lanes,
            size_of=size_of,
            stretch=1 if self.costs.every_step or plan.parallel.pp > 1 else STRETCH,
            width=width,
            gain=plan.tokens_a_step,
        )
        # A sequence counts for as long as it decodes.
        self._context = float(np.average(load.prompts + load.decodes / 2, weights=load.decodes + 1))

    @property
    def schedulers(self) -> int:
        return self.lanes * self.plan.parallel.lockstep

    @property
    def cached_sequences(self) -> int:
        """How many of the load's sequences a scheduler's cache holds."""
        return max(self.limits.cache_bytes // self.limits.size_of(self._context), 1)

    def pace(self, batch: float = _UNLIMITED) -> Pace:
        """At best: with at most that batch, and with prompts that fill their steps."""
        count = max(min(ceil(batch), self.limits.sequences, self.cached_sequences), 1)
        steps = float(np.ceil(self._load.decodes / self.limits.gain).mean())
        contexts = np.full(count if steps else 0, self._context)
        decode_us = self._turn_us(Step((), contexts)) if steps else 0
        prompt = round(float(self._load.prompts.mean()))
        chunks = self.chunks(prompt)
        room = self.limits.tokens - len(contexts) * self.limits.width
        middle, new = chunks[(len(chunks) - 1) // 2], sum(chunk.tokens for chunk in chunks)
        middle = middle._replace(tokens=max(min(middle.tokens, room), 1))
        filling = middle._replace(count=min(max(room // middle.tokens, 1), count))
        extra_us = self._turn_us(Step([filling], contexts)) - decode_us
        prefill_us = extra_us * new / (filling.tokens * filling.count)
        return Pace(
            count, prefill_us / self.schedulers, steps * decode_us / count / self.schedulers
        )

    def best_pace(self, rate: float, tpot_us: float = inf) -> Pace:
        """The fastest within a mean time for a token, or the first that reaches `rate`.

        By Little's law, a request stays for `batch / rate`.
        """
        life_us = max(float(self._load.decodes.mean()), 1) * tpot_us

        def is_quick(batch: int) -> bool:
            pace = self.pace(batch)
            return (pace.batch - 1) * self.schedulers * (
                pace.prefill_us + pace.decode_us
            ) <= life_us

        low = 1
        while (pace := self.pace(low)).requests_per_second < rate and pace.batch == low:
            if not is_quick(2 * low):
                beyond = bisect_left(range(low, 2 * low), True, key=lambda n: not is_quick(n))
                return self.pace(low + beyond - 1)
            low *= 2
        return pace

    def chunks(self, prompt: int) -> list[Chunk]:
        """Of a prompt that has the steps to itself."""
        first, most = self._load.cached(prompt, self.plan.framework.page), self.limits.tokens
        return [Chunk(min(most, prompt - start), start) for start in range(first, prompt, most)]

    def mostly(self, step: Step) -> str:
        """What takes most of a step's time."""
        cost = self.costs.cost(step)
        times = {
            f"in {name}, bound by {bound}": us for (name, bound), us in cost.kernels_us.items()
        }
        times["on the host"] = cost.idle_us
        place = max(times, key=times.__getitem__)
        return f"{times[place] / cost.time_us:.0%} of it {place}"

    def limit(self, pace: Pace) -> str:
        """Why it cannot go faster."""
        if (share := pace.prefill_us / (pace.prefill_us + pace.decode_us)) > 0.5:
            step = Step(self.chunks(round(float(self._load.prompts.mean())))[:1])
            return f"prefill takes {share:.0%} of the time, {self.mostly(step)}"
        if pace.batch == self.cached_sequences:
            return f"the KV cache holds only {pace.batch * self.schedulers:,} sequences at once"
        step = Step((), np.full(pace.batch, self._context))
        cause = "the engine" if pace.batch == self.limits.sequences else "the time for a token"
        return (
            f"{cause} allows {pace.batch * self.lanes:,} sequences at once, and decoding takes "
            f"{1 - share:.0%} of the time, {self.mostly(step)}"
        )

    def _turn_us(self, step: Step) -> float:
        return self.costs.duration(step).turn_us(self.lanes)


def _recurring_sizes(plan: Deployment, load: Load) -> RecurringSizes:
    """A full step, all clients decoding, and what a load of one length shares with one request."""
    tokens, sequences, contexts = {plan.framework.batch_tokens or 1}, set[int](), set[int]()
    if load.is_uniform:
        alone, cached = (
            load.longest.recurring_sizes(plan),
            load.cached(load.longest.prompt, plan.framework.page),
        )
        tokens |= {*alone.tokens, load.longest.prompt - cached}
        sequences, contexts = {*alone.sequences}, {*alone.contexts, cached}
    if load.concurrency:
        rows = load.concurrency * (1 + plan.drafted)
        tokens, sequences = tokens | {rows}, sequences | {load.concurrency, rows}
    return RecurringSizes(tokens, sequences, contexts)
