"""Continuous batching on one data-parallel rank, after vLLM's scheduler.

Every running sequence decodes in each step. Prompts fill the rest of the step's tokens in order of
arrival, in chunks. When the cache runs out, the newest sequence gives up its pages and starts over.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, inf
from typing import NamedTuple

import numpy as np

from opbase.frontends.serving.step import Chunk, Step

_NONE_LEFT = 1e-9  # tokens are fractions where drafts are accepted on average


@dataclass(eq=False, slots=True)
class Request:
    arrival_us: float
    prompt: int  # the tokens to have in the cache before the next one comes out
    remaining: float  # tokens still to come out
    cached: int = 0  # of `prompt`. With all of it there, the request joins those that decode
    prefix: int = 0  # what the prefix cache holds of it
    first_us: float = inf
    end_us: float = inf
    reserved: int = 0  # bytes of the cache, while it is prefilled


class Limits(NamedTuple):
    tokens: int  # in a step
    sequences: int
    cache_bytes: int
    size_of: Callable[..., int]  # the cache that sequences of these lengths take
    stretch: int  # the most decode steps to take at once
    width: int = 1  # tokens that a decoding sequence puts into a step
    gain: float = 1.0  # and that it gains by it
    decodes: bool = True  # or else a request leaves with its first token


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.waiting: deque[Request] = deque()
        self._prefilling: list[Request] = []
        self._decoding: list[Request] = []
        self._lengths, self._remaining = np.empty(0), np.empty(0)  # of those that decode
        self._chunks: list[Chunk] = []  # of the first of `_prefilling`, in the planned step
        self.requests = self.preemptions = self.peak_bytes = 0

    def submit(self, request: Request) -> None:
        self.waiting.append(request)
        self.requests += 1

    def plan(self) -> int:
        """Chooses the next step, and says how often it may repeat; 0 if there is nothing to do."""
        limits, preemptions = self._limits, self.preemptions
        while (used := self._needed(1)) > limits.cache_bytes:
            self._preempt()
        budget = limits.tokens - len(self._decoding) * limits.width
        budget -= sum(each.prompt - each.cached for each in self._prefilling)
        while self.waiting and budget > 0 and self.preemptions == preemptions:
            request = self.waiting[0]
            joins = request.cached == request.prompt
            size = limits.size_of(request.prompt + joins * min(limits.width, request.remaining))
            running = len(self._decoding) + len(self._prefilling)
            if running >= limits.sequences or used + size > limits.cache_bytes:
                break
            self.waiting.popleft()
            used += size
            if joins:
                self._start_decoding(request)
            else:
                request.reserved = size
                self._prefilling.append(request)
            budget -= limits.width if joins else request.prompt - request.cached
        self.peak_bytes = max(self.peak_bytes, used)
        self._chunks = self._next_chunks()
        if self._chunks or not self._decoding:
            return int(bool(self._chunks))
        steps = min(ceil(self._remaining.min() / limits.gain - _NONE_LEFT), limits.stretch)
        while steps > 1 and self._needed(steps) > limits.cache_bytes:
            steps //= 2
        return steps

    def step(self, steps: int) -> Step:
        """The middle one of so many planned steps."""
        chunks: list[Chunk] = []
        for chunk in self._chunks:
            if chunks and chunks[-1][:2] == chunk[:2]:
                chunk = chunk._replace(count=chunks.pop().count + 1)
            chunks.append(chunk)
        return Step(chunks, self._lengths + (steps - 1) / 2 * self._limits.gain)

    @property
    def gives_tokens(self) -> bool:
        """Whether the planned step does. If not, the next one need not wait for its result."""
        pairs = zip(self._prefilling, self._chunks, strict=False)
        return bool(self._decoding) or any(r.cached + c.tokens == r.prompt for r, c in pairs)

    def advance(self, steps: int, now_us: float) -> tuple[float, list[Request]]:
        """Takes the planned steps. Gives the tokens that came out, and the requests that leave."""
        tokens, leaving = 0.0, []
        if self._decoding:
            gained = np.minimum(self._remaining, steps * self._limits.gain)
            self._lengths += gained
            self._remaining -= gained
            tokens = float(gained.sum())
            if self._remaining.min() < _NONE_LEFT:
                stays = self._remaining >= _NONE_LEFT
                for at in np.flatnonzero(~stays)[::-1].tolist():
                    leaving.append(self._decoding.pop(at))
                    leaving[-1].remaining = 0
                self._lengths, self._remaining = self._lengths[stays], self._remaining[stays]
        for request, chunk in zip([*self._prefilling], self._chunks, strict=False):
            request.cached += chunk.tokens
            if request.cached == request.prompt:
                self._prefilling.remove(request)
                tokens += min(request.remaining, 1)
                request.remaining = max(request.remaining - 1, 0)
                request.first_us = min(request.first_us, now_us)
                if self._limits.decodes and request.remaining >= _NONE_LEFT:
                    self._start_decoding(request)
                else:
                    leaving.append(request)
        self.requests -= len(leaving)
        return tokens, leaving

    def _next_chunks(self) -> list[Chunk]:
        chunks, budget = [], self._limits.tokens - len(self._decoding) * self._limits.width
        for request in self._prefilling:
            if budget <= 0:
                break
            chunks.append(Chunk(min(request.prompt - request.cached, budget), request.cached))
            budget -= chunks[-1].tokens
        return chunks

    def _needed(self, steps: int) -> int:
        """The bytes of the cache in use by the end of so many steps."""
        limits, reserved = self._limits, sum(each.reserved for each in self._prefilling)
        growth = np.minimum(self._remaining, (steps - 1) * limits.gain + limits.width)
        return reserved + limits.size_of(self._lengths + growth)

    def _start_decoding(self, request: Request) -> None:
        self._decoding.append(request)
        self._lengths = np.concatenate([self._lengths, [request.prompt]])
        self._remaining = np.concatenate([self._remaining, [request.remaining]])

    def _preempt(self) -> None:
        if self._prefilling:
            request = self._prefilling.pop()
        else:
            # What it has generated is prefilled with its prompt.
            request = self._decoding.pop()
            request.prompt, request.remaining = int(self._lengths[-1]) + 1, self._remaining[-1]
            self._lengths, self._remaining = self._lengths[:-1], self._remaining[:-1]
        request.cached = request.prefix
        self.waiting.appendleft(request)
        self.preemptions += 1
