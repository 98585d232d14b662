"""A robust, bounded fit of log times to log parameters.

Timing every sample is the cost, so slopes are measured only a few times, and each set of slopes
serves several steps.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import least_squares

from hwmodel.program.addresses import Floats
from hwmodel.spec.chip import Chip
from opbase.core.chips import load_chip
from opbase.studies.calibration.parameters import Parameter
from opbase.studies.calibration.samples import Sample
from opbase.studies.replay import as_timed

Settings = dict[str, str | float]

# Errors beyond this count in proportion and not squared, so odd kernels do not steer the fit.
_SQUARED_UP_TO = 0.04
# Moving a parameter by its whole spread has to save this share of the errors' scatter, so noisy
# measurements move the chip less than clean ones.
_PRIOR = 0.06
# Wide enough to see past whole cycles and the corners of max().
_PROBE = 0.12
_LEAST_NOISE = 0.005
_LONGEST_STEP = 0.7
_STEPS_PER_ROUND = 4
_WORTH_ANOTHER_ROUND = 0.97
# The log-likelihood that a parameter has to gain to be moved: about one standard error. A few
# long kernels carry most of a profile's weight, so a stricter test would let nearly nothing move.
_EVIDENCE = 0.5


class Fit:
    """A point is the log of each parameter over its value in `base`. Other chips move alike."""

    def __init__(
        self,
        base: Chip,
        parameters: Sequence[Parameter],
        samples: Sequence[Sample],
        prior: float = _PRIOR,
    ):
        self._parameters, self._samples = parameters, samples
        chips = {s.timed.chip.fingerprint: s.timed.chip for s in samples} | {"": base}
        self._chips = {key: (c, [p.written(c) for p in parameters]) for key, c in chips.items()}
        values = [value for value, _ in self._chips[""][1]]
        bounds = [p.bounds(value) for p, value in zip(parameters, values, strict=True)]
        self._low, self._high = np.log(np.array(bounds).T / values)
        self._stiffness = prior**0.5 / np.array([parameter.spread for parameter in parameters])
        self._noise = 1.0
        self._weights = np.array([sample.weight for sample in samples])
        self._weights /= self._weights.sum()

    def solve(self, rounds: int = 4, sparing: bool = False) -> Settings:
        """The parameters that changed, as a chip file writes them.

        `sparing` puts back those whose gain could be chance.
        """
        point = np.zeros(len(self._parameters))
        errors = self._errors(point)
        for _ in range(rounds):
            self._noise = max(self._median(abs(errors - self._median(errors))), _LEAST_NOISE)
            before, slopes = self._loss(point, errors), self._slopes(point, errors)
            point, errors = self._descend(point, errors, slopes)
            if self._loss(point, errors) > before * _WORTH_ANOTHER_ROUND:
                break
        if sparing:
            point = self._pruned(point, errors, slopes)
        return self._settings(np.where(abs(point) < 0.005, 0.0, point))

    def _pruned(self, point: Floats, errors: Floats, slopes: Floats) -> Floats:
        """Pins each parameter at its base, the least useful first, if the others can make up."""
        # A kernel's launches share its modelling error, so together they are one observation.
        by_chance = _EVIDENCE * self._noise * float((self._weights**2).sum())
        for number in np.argsort(abs(point) * (self._weights @ abs(slopes))):
            bounds = self._low[number], self._high[number]
            self._low[number] = self._high[number] = 0.0
            tried = self._best_if_linear(point, errors, slopes, np.inf)
            tried_errors = self._errors(tried)
            if self._loss(tried, tried_errors) < self._loss(point, errors) + by_chance:
                point, errors = tried, tried_errors
            else:
                self._low[number], self._high[number] = bounds
        return self._descend(point, errors, slopes)[0]

    def _median(self, values: Floats) -> float:
        return float(np.quantile(values, 0.5, weights=self._weights, method="inverted_cdf"))

    def _descend(self, point: Floats, errors: Floats, slopes: Floats) -> tuple[Floats, Floats]:
        reach = _LONGEST_STEP
        for _ in range(_STEPS_PER_ROUND):
            tried = self._best_if_linear(point, errors, slopes, reach)
            tried_errors = self._errors(tried)
            if self._loss(tried, tried_errors) < self._loss(point, errors):
                point, errors = tried, tried_errors
            else:
                reach = max(float(abs(tried - point).max()) / 3, 1e-3)
        return point, errors

    def _best_if_linear(
        self, point: Floats, errors: Floats, slopes: Floats, reach: float
    ) -> Floats:
        low, high = np.maximum(self._low, point - reach), np.minimum(self._high, point + reach)
        best, free = np.clip(point, low, high), low < high

        def terms(values: Floats) -> Floats:
            best[free] = values
            return self._terms(best, errors + slopes @ (best - point))

        if free.any():
            best[free] = least_squares(terms, best[free], bounds=(low[free], high[free])).x
        return best

    def _terms(self, point: Floats, errors: Floats) -> Floats:
        """Their squares add up to the loss."""
        softened = errors / np.sqrt(np.hypot(errors, _SQUARED_UP_TO) + _SQUARED_UP_TO)
        return np.concatenate(
            [softened * self._weights**0.5, point * self._stiffness * self._noise**0.5]
        )

    def _loss(self, point: Floats, errors: Floats) -> float:
        return float((self._terms(point, errors) ** 2).sum())

    def _slopes(self, point: Floats, errors: Floats) -> Floats:
        probes = np.where(point + _PROBE > self._high, -_PROBE, _PROBE)
        probes = np.where(point + probes < self._low, self._high - point + 1e-9, probes)
        return np.array(
            [(self._errors(point + row) - errors) / row.sum() for row in np.diag(probes)]
        ).T

    def _settings(self, point: Floats, chip_key: str = "") -> Settings:
        settings: Settings = {}
        for parameter, (base, unit), log in zip(
            self._parameters, self._chips[chip_key][1], point, strict=True
        ):
            if log:
                value = float(f"{base * np.exp(log):.4g}")
                settings[parameter.path] = f"{value:g} {unit}" if unit else value
        return settings

    def _errors(self, point: Floats) -> Floats:
        chips = {
            key: load_chip(chip, self._settings(point, key))
            for key, (chip, _) in self._chips.items()
            if key
        }
        ratios = [
            as_timed(timed.on(chips[timed.chip.fingerprint]).timing(cache_state), event_timer)
            / measured
            for timed, cache_state, event_timer, measured, _ in self._samples
        ]
        return np.log(ratios)
