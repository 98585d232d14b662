"""Rotary position embedding: the angles, with their ways of stretching to longer sequences."""

from dataclasses import dataclass
from math import ceil, floor, log, pi
from typing import Any

import numpy as np

from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError
from opbase.frontends.huggingface.parts.forward import Pass
from opbase.runtime.memory.tensor import Tensor


@dataclass(frozen=True)
class Rope:
    """Turns the first `size` elements of a head. `scaling` has a config's `rope_parameters`."""

    size: int
    theta: float
    kind: str = "default"
    scaling: tuple[tuple[str, Any], ...] = ()

    def apply(self, run: Pass, x: Tensor) -> None:
        """In place, on T,N,D."""
        turned = x.strided((1, *x.shape[:2], self.size), (0, *x.strides))
        run.op("rope", turned, *self.tables(run), out=turned)

    def tables(self, run: Pass) -> list[Tensor]:
        """The cosines and sines of the step's tokens."""

        def table(function: np.ufunc) -> Tensor:
            def make() -> Any:
                frequencies, gain = self._frequencies()
                return np.tile(function(np.outer(run.positions(), frequencies)), 2) * gain

            return run.table((self, function), (run.tokens, self.size), run.dtype, make)

        return [table(np.cos), table(np.sin)]

    @property
    def score_gain(self) -> float:
        """DeepSeek's YaRN also scales the attention scores."""
        given = dict(self.scaling)
        weight = given.get("mscale_all_dim", 0) if self.kind == "yarn" else 0
        return _yarn_gain(given.get("factor", 1), weight) ** 2

    def _frequencies(self) -> tuple[Array, float]:
        """In radians a token, and the gain of the tables. Timing never needs them."""
        given, pairs = dict(self.scaling), np.arange(self.size // 2)
        plain = self.theta ** (-2 * pairs / self.size)
        factor, trained = given.get("factor", 1), given.get("original_max_position_embeddings", 0)
        gain = 1.0
        if self.kind in ("default", "linear"):
            stretched = np.ones(len(pairs))
        elif self.kind == "proportional":
            is_turned = pairs < given.get("partial_rotary_factor", 1) * self.size // 2
            return plain * is_turned / factor, gain
        elif self.kind == "llama3":
            low, high = given["low_freq_factor"], given["high_freq_factor"]
            stretched = (high - plain * trained / (2 * pi)) / (high - low)
        elif self.kind == "yarn":
            stretched, gain = self._yarn(given, pairs)
        else:
            raise OpbaseError(f"rope of type {self.kind!r} can be timed, but has no values here")
        share = np.clip(stretched, 0, 1)
        return plain * (1 - share + share / factor), gain

    def _yarn(self, given: dict[str, Any], pairs: Array) -> tuple[Array, float]:
        def pair_that_turns(times: float) -> float:
            wavelength = given["original_max_position_embeddings"] / times
            return self.size / 2 * log(wavelength / (2 * pi), self.theta)

        low = pair_that_turns(given.get("beta_fast", 32))
        high = pair_that_turns(given.get("beta_slow", 1))
        if given.get("truncate", True):
            low, high = floor(low), ceil(high)
        low, high = max(low, 0), min(high, self.size - 1)
        factor, own, shared = given["factor"], given.get("mscale"), given.get("mscale_all_dim")
        gain = _yarn_gain(factor, 1)
        if own and shared:
            gain = _yarn_gain(factor, own) / _yarn_gain(factor, shared)
        return (pairs - low) / ((high - low) or 1e-3), given.get("attention_factor", gain)


def _yarn_gain(factor: float, weight: float) -> float:
    return 0.1 * weight * log(max(factor, 1)) + 1
