import inspect

import numpy as np
import pytest

import opbase as ob


def launch(kernel, inputs, out, chip="ascend910b2", values=True, exact=False, **tiling):
    """Runs a kernel whose one output has `out`'s shape, dtype and first values."""
    with ob.Device(chip, values=values, exact=exact) as device:
        result = ob.from_numpy(out)
        ob.launch_kernel(kernel, *map(ob.from_numpy, inputs), out=result, tiling=tiling)
        return result.numpy() if values else None, device


@pytest.fixture
def values_of():
    return lambda *args, **kwargs: launch(*args, **kwargs)[0]


@pytest.fixture
def refused_here():
    """Checks that the error has the remedy, and blames the kernel's line that says `# here`."""

    def check(kernel, x, remedy):
        lines, first = inspect.getsourcelines(kernel)
        line = first + next(n for n, text in enumerate(lines) if "# here" in text)
        with pytest.raises(ob.OpbaseError, match=remedy) as caught:
            launch(kernel, [x], 0 * x)
        assert f"(at {inspect.getfile(kernel)}:{line})" in str(caught.value)

    return check


@pytest.fixture
def timing_of():
    return lambda *args, **kwargs: launch(*args, **kwargs)[1].trace.kernels[0].timing


@pytest.fixture
def normal():
    rng = np.random.default_rng(7)
    return lambda *shape, dtype=np.float32: rng.standard_normal(shape).astype(dtype)
