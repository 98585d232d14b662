"""Every operator at a small, a large and a ragged size: timing alone, and values against NumPy.

Name operators on the command line to run only those.
"""

import sys
from functools import partial

import numpy as np
from yardstick import best_of, report, timeout_seconds

import opbase as ob
from opbase.core import storage
from opbase.core.dtypes import as_dtype
from opbase.runtime.launch.compiler import forget_compiled
from opbase.runtime.operators.checking import Expectation
from opbase.runtime.operators.registry import make_operator, operator_classes
from opbase.tile.ir.errors import CubeLacksDtype, VectorLacksDtype

TIMEOUTS = 20_000
TIMEOUTS_WHEN_NESTED = 100_000
VALUE_RATIO = 3


def launch(name, example, inputs):
    getattr(ob.ops, name)(*inputs, tiling=example.tiling, **example.attrs)
    ob.synchronize()


def timing_seconds(name, example, dtype):
    def job():
        with ob.Device(values=False):
            inputs = [
                ob.create_tensor(x.shape, as_dtype(x.dtype))
                if isinstance(x, np.ndarray)
                else ob.create_tensor(x, dtype)
                for x in example.inputs
            ]
            launch(name, example, inputs)

    return best_of(job, before=forget_compiled)


def value_ratio(name, example, arrays):
    """Both sides go from the inputs to new arrays in the outputs' dtypes."""
    operator = make_operator(name, example.attrs)
    with ob.Device():
        inputs = [ob.from_numpy(x) for x in arrays]
        layouts = operator.outputs_for([tensor.layout for tensor in inputs])
        kernel = best_of(partial(launch, name, example, inputs), rounds=2, before=forget_compiled)

    def reference():
        for values, layout in zip(Expectation(operator, arrays).outputs, layouts, strict=True):
            storage.write(np.empty(layout.span_bytes, np.uint8), layout, values)

    return kernel / best_of(reference, rounds=2)


def measure(name, operator, rng, unit):
    dtype, cases = operator.dtypes[0], operator.benchmarks(rng)
    is_nested = "attention" in name or name.startswith("conv2d")
    for size, example in cases.items():
        timeouts = round(timing_seconds(name, example, dtype) / unit)
        limit = TIMEOUTS_WHEN_NESTED if is_nested else TIMEOUTS
        report(f"{name}, {size}, timing only", timeouts, limit, "timeouts")
    ratio = value_ratio(name, cases["large"], cases["large"].arrays(rng, dtype))
    report(f"{name}, large, values", round(ratio, 2), VALUE_RATIO, "x NumPy")


def main(names):
    rng, unit, operators = np.random.default_rng(0), timeout_seconds(), operator_classes()
    for name in names or operators:
        try:
            measure(name, operators[name], rng, unit)
        except (CubeLacksDtype, VectorLacksDtype):
            print(f"{name}: skipped, since the default chip lacks its dtype")


if __name__ == "__main__":
    np.seterr(all="ignore")
    main(sys.argv[1:])
