"""The requests that a server gets: their lengths, and when they come."""

from dataclasses import dataclass
from math import ceil
from numbers import Real
from pathlib import Path

import numpy as np

from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError
from opbase.frontends.huggingface.deployment import Deployment, counted
from opbase.frontends.serving.batch import Batch
from opbase.frontends.serving.step import US_PER_SECOND
from opbase.frontends.serving.traces import MOST_REQUESTS, read_trace

_MOST_CLIENTS = 1 << 16
# By default a load lasts so many times a request's life, at a usual time for a token.
_LIVES, _USUAL_TOKEN_SECONDS = 4, 0.05


@dataclass(frozen=True, eq=False)
class Load:
    """Either requests arrive at their own times, or each of `concurrency` clients waits for one."""

    prompts: Array
    decodes: Array  # tokens after the first
    arrivals_us: Array | None = None
    rate: float | None = None  # a second, if the arrivals were drawn
    concurrency: int | None = None
    prefix_hit: float = 0.0  # the share of each prompt that is already in the cache
    seed: int = 0
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def longest(self) -> Batch:
        at = (self.prompts + self.decodes).argmax()
        return Batch(1, int(self.prompts[at]), int(self.decodes[at]))

    @property
    def is_uniform(self) -> bool:
        return not (np.ptp(self.prompts) or np.ptp(self.decodes))

    def cached(self, prompt: int, page: int) -> int:
        """Whole pages are reused, and the last token is always computed."""
        return min(int(self.prefix_hit * prompt), prompt - 1) // page * page


def make_load(
    plan: Deployment,
    *,
    rate: float | None = None,
    concurrency: int | None = None,
    trace: str | Path | None = None,
    requests: int | None = None,
    prompt: int | None = None,
    decode: int | None = None,
    prefix_hit: float | None = None,
    seed: int | None = None,
) -> Load:
    """With a rate or a concurrency, a trace gives only the lengths."""
    if rate is not None and concurrency is not None:
        raise OpbaseError("give a rate or a concurrency, but not both")
    if rate is None and concurrency is None and trace is None:
        raise OpbaseError("give a load: a rate of requests a second, a concurrency, or a trace")
    if rate is not None:
        rate = _within("rate", rate, 1e-6, 1e9)
    if concurrency is not None:
        concurrency = counted("concurrency", concurrency, 1, _MOST_CLIENTS)
    arrivals_us, notes = None, list[str]()
    if trace is None:
        each = Batch.checked(plan, 1, prompt, decode)
        count = counted("requests", requests, 1, MOST_REQUESTS, _enough(each, rate, concurrency))
        prompts, decodes = np.full(count, each.prompt), np.full(count, each.decode)
    else:
        if prompt is not None or decode is not None:
            raise OpbaseError("a trace has its own lengths; leave out prompt and decode")
        most = None if requests is None else counted("requests", requests, 1, MOST_REQUESTS)
        prompts, decodes, arrivals_us, notes = read_trace(Path(trace), plan.model.positions, most)
        if arrivals_us is None and rate is None and concurrency is None:
            raise OpbaseError(f"{trace} has no times of arrival; give a rate or a concurrency")
    seed = counted("seed", seed, 0, 1 << 62)
    if rate is not None:
        # The gaps are scaled so that this sample's rate is the one asked for.
        gaps = np.random.default_rng(seed).exponential(size=len(prompts))
        arrivals_us = (gaps.cumsum() - gaps[0]) / gaps.mean() * US_PER_SECOND / rate
    hit = _within("prefix_hit", prefix_hit or 0, 0, 1)
    arrivals_us = None if concurrency else arrivals_us
    return Load(prompts, decodes, arrivals_us, rate, concurrency, hit, seed, tuple(notes))


def _enough(each: Batch, rate: float | None, concurrency: int | None) -> int:
    if rate is None:
        return _LIVES * (concurrency or 1)
    life_seconds = max(each.decode * _USUAL_TOKEN_SECONDS, 1)
    return min(max(ceil(_LIVES * life_seconds * rate), 500), 50_000)


def _within(name: str, value: object, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        raise OpbaseError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}")
    return float(value)
