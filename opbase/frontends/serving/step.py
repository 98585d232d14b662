"""One step of an engine: what it works on, how long it takes, and where the time goes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opbase.core.dtypes import Array
from opbase.frontends.serving.passes import Kernels

US_PER_SECOND = 1e6


class Chunk(NamedTuple):
    """`count` prompts that each gain `tokens` after `start`."""

    tokens: int
    start: int = 0
    count: int = 1  # type: ignore[assignment]


class Step(NamedTuple):
    chunks: Sequence[Chunk] = ()
    contexts: Array | None = None  # the tokens in the cache of each sequence that decodes

    @property
    def decoding(self) -> int:
        return 0 if self.contexts is None else len(self.contexts)


class Duration(NamedTuple):
    stages_us: list[float]  # how long it holds each pipeline stage
    host_us: float  # and the framework, before the next step can start

    @property
    def latency_us(self) -> float:
        return sum(self.stages_us) + self.host_us

    def turn_us(self, lanes: int) -> float:
        """With so many such steps in the pipeline, which all pass its slowest stage."""
        return max(self.latency_us, lanes * max(self.stages_us))


class Cost(NamedTuple):
    time_us: float
    kernels_us: Kernels

    @classmethod
    def total(cls, time_us: float, parts: Iterable[tuple[Kernels, float]]) -> "Cost":
        """Each of the `parts` counts so many times."""
        summed: Kernels = defaultdict(float)
        for kernels_us, times in parts:
            for key, kernel_us in kernels_us.items():
                summed[key] += kernel_us * times
        return cls(time_us, dict(summed))

    @property
    def operators_us(self) -> dict[str, float]:
        """How long each operator ran on a chip."""
        return self._by(0)

    @property
    def idle_us(self) -> float:
        """While the host works, and in the gaps between kernels."""
        return max(self.time_us - sum(self.kernels_us.values()), 0)

    @property
    def bounds_us(self) -> dict[str, float]:
        """The time that each resource was the busiest, the longest first."""
        times = self._by(1) | {"host and gaps": self.idle_us}
        return dict(sorted(times.items(), key=lambda pair: -pair[1]))

    def _by(self, position: int) -> dict[str, float]:
        times: dict[str, float] = defaultdict(float)
        for key, kernel_us in self.kernels_us.items():
            times[key[position]] += kernel_us
        return dict(times)
