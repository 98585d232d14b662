import numpy as np
import pytest

import opbase as ob
from opbase.core.dtypes import as_dtype
from opbase.runtime.operators.examples import random_array


@pytest.fixture
def rng(request):
    callspec = getattr(request.node, "callspec", None)
    return np.random.default_rng(callspec.params.get("seed", 0) if callspec else 0)


@pytest.fixture
def random(rng):
    return lambda shape, dtype="float16": random_array(rng, tuple(shape), as_dtype(dtype))


@pytest.fixture
def run():
    """An operator's result for NumPy inputs."""

    def launch(name, *arrays, chip="ascend910b2", **settings):
        with ob.Device(chip):
            return getattr(ob.ops, name)(*map(ob.from_numpy, arrays), **settings).numpy()

    return launch


@pytest.fixture
def timed():
    """The trace of an operator on inputs of the given shapes."""

    def launch(name, *shapes, chip="ascend910b2", dtype="float16", exact=False, **settings):
        with ob.Device(chip, values=False, exact=exact) as device:
            getattr(ob.ops, name)(*[ob.create_tensor(s, dtype) for s in shapes], **settings)
            ob.synchronize()
        return device.trace

    return launch


@pytest.fixture
def assert_close():
    """Within a few roundings of the result's dtype, at the scale of its largest value."""

    def check(got, wanted):
        assert got.shape == wanted.shape
        tolerance = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5}.get(got.dtype.name, 0)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got.astype(np.float64), wanted, rtol=0, atol=tolerance * scale)

    return check
