"""Finds the values that are further from those expected than so many units in the last place."""

import numpy as np

from opbase.core.dtypes import Array, as_dtype

ACCUMULATOR_EPS = float(np.finfo(np.float32).eps)
# Elements that are compared at once, so that the temporaries stay in the host's cache.
_BLOCK = 1 << 15


def outliers(got: Array, expected: Array, ulps: float, slack: Array | None = None) -> Array:
    """The flat positions of the values that are too far off."""
    dtype, got, expected = as_dtype(got.dtype), got.ravel(), expected.ravel()
    if not ulps or not (dtype.is_float or expected.dtype.kind == "f"):
        return _unequal(got, expected.astype(got.dtype, copy=False))
    if dtype.is_float:
        relative = ulps * float(dtype.finfo.eps)
        absolute = relative * _typical(expected) + ulps * float(dtype.finfo.smallest_subnormal)
        most = float(dtype.finfo.max)
    else:  # the reference gives the values before they are rounded
        relative, absolute, most = ulps * ACCUMULATOR_EPS, 0.5, np.inf
    wide = np.promote_types(expected.dtype if expected.dtype.kind == "f" else float, np.float32)
    found = [np.empty(0, np.intp)]
    for start in range(0, got.size, _BLOCK):
        part = slice(start, start + _BLOCK)
        values, wanted = got[part].astype(wide), expected[part].astype(wide, copy=False)
        allowed = relative * np.abs(wanted) + absolute
        if slack is not None:
            allowed += np.asarray(slack).reshape(-1)[part]
        if not (np.abs(values - wanted) < allowed).all():
            found.append(start + np.flatnonzero(_are_far(values, wanted, allowed, most)))
    return np.concatenate(found)


def _are_far(values: Array, wanted: Array, allowed: Array, most: float) -> Array:
    """Infinity stands for any value beyond `most`."""
    near = np.abs(values.clip(-most, most) - wanted.clip(-most, most)) <= allowed
    same = (values == wanted) | (np.isnan(values) & np.isnan(wanted))
    far: Array = ~(same | (near & np.isfinite(wanted)))
    return far


def _unequal(got: Array, expected: Array) -> Array:
    bits = f"u{got.itemsize}"
    differing = np.flatnonzero(got.view(bits) != expected.view(bits))
    a, b = got[differing], expected[differing]
    unequal: Array = differing[(a != b) & ((a == a) | (b == b))]
    return unequal


def _typical(values: Array) -> float:
    """The root mean square of a sample, without the few huge values that would hide all errors."""
    sample = np.abs(values[:: values.size // 4096 | 1].astype(float))
    sample = np.sort(sample[np.isfinite(sample) & (sample > 0)])
    if not sample.size:
        return 0.0
    return float(np.sqrt(np.mean(np.square(np.minimum(sample, sample[sample.size * 3 // 4] * 4)))))
