import numpy as np
import pytest

import opbase as ob
from opbase.core.dtypes import as_dtype
from opbase.runtime.calls import call_operator


def launch(kernel, inputs, out, chip="ascend910b2", values=True, exact=False, **tiling):
    """Runs a kernel whose one output has `out`'s shape, dtype and first values."""

    class Wrapped(ob.Operator):
        compute = staticmethod(kernel)

        def infer(self, *_):
            return ob.Layout.dense(out.shape, as_dtype(out.dtype))

    with ob.Device(chip, values=values, exact=exact) as device:
        result = ob.from_numpy(out)
        call_operator(Wrapped(), [ob.from_numpy(x) for x in inputs], [result], tiling)
        return result.numpy() if values else None, device


@pytest.fixture
def values_of():
    return lambda *args, **kwargs: launch(*args, **kwargs)[0]


@pytest.fixture
def timing_of():
    return lambda *args, **kwargs: launch(*args, **kwargs)[1].trace.kernels[0].timing


@pytest.fixture
def normal():
    rng = np.random.default_rng(7)
    return lambda *shape, dtype=np.float32: rng.standard_normal(shape).astype(dtype)
