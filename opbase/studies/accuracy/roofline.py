"""The baseline that the simulator has to beat: a roofline fitted to the measurements.

time = overhead + max(work / rate, bytes / bandwidth)
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product

import numpy as np
from scipy.optimize import least_squares

from hwmodel.program.addresses import Floats
from hwmodel.program.instructions import MatrixProduct
from opbase.studies.accuracy.launches import Launch, errors_over
from opbase.studies.replay import Errors

# As in the simulator's fit, larger errors count in proportion and not squared.
_SQUARED_UP_TO = 0.04
# The corner of max() makes local minima, so the fit starts from several efficiencies.
_STARTS = (0.8, 0.1)


def at_peak_us(launch: Launch) -> tuple[float, float]:
    """Its arithmetic and its operands' bytes, each at the datasheet's rate.

    The arithmetic is that of the cube, or else one vector operation for each element.
    """
    compiled, chip = launch.compiled, launch.compiled.timed.chip
    operands = (*compiled.inputs, *compiled.outputs)
    cycles = sum(
        work.m * work.n * work.k * times / (256 * chip.cube.depth[work.dtype] * chip.cores)
        for stage in compiled.timed.program.stages
        for instruction, times in stage.runs.items()
        if isinstance(work := instruction.work, MatrixProduct)
    ) or 4 * max(x.size for x in operands) / (chip.vector.width * chip.vector_cores)
    return cycles / chip.clock, sum(x.nbytes for x in operands) / chip.ddr.bandwidth


def fit_roofline(peaks_us: Floats, measured_us: Floats) -> Floats:
    """The overhead in µs and the two efficiencies."""

    def errors(logs: Floats) -> Floats:
        return np.asarray(roofline_us(np.exp(logs), peaks_us) / measured_us - 1)

    fits = [
        least_squares(
            errors, np.log([3, *start]), bounds=(-9, 9), loss="soft_l1", f_scale=_SQUARED_UP_TO
        )
        for start in product(_STARTS, repeat=2)
    ]
    return np.asarray(np.exp(min(fits, key=lambda fit: fit.cost).x))


def roofline_us(figures: Floats, peaks_us: Floats) -> Floats:
    return np.asarray(figures[0] + (peaks_us / figures[1:]).max(axis=1))


def predictions(seen: Sequence[Launch], asked: Sequence[Launch]) -> list[tuple[Launch, float]]:
    """From one roofline, which is fitted to the launches that it has `seen`."""
    known, peaks = (np.array([*map(at_peak_us, each)]) for each in (seen, asked))
    figures = fit_roofline(known, np.array([np.median(each.measured_us) for each in seen]))
    return [*zip(asked, roofline_us(figures, peaks).tolist(), strict=True)]


def for_each_operator(launches: Sequence[Launch], is_held_out: bool) -> Errors:
    """Each operator has its own roofline, fitted to all its rows or, by turns, to half of them."""
    by_operator, found = defaultdict(list), []
    for launch in launches:
        by_operator[launch.operator].append(launch)
    for own in by_operator.values():
        if is_held_out and len(own) > 1:
            found += predictions(own[::2], own[1::2]) + predictions(own[1::2], own[::2])
        else:
            found += predictions(own, own)
    return errors_over(found)
