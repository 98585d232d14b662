"""The kernels in examples/ are right, and keep up with the library's."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import opbase as ob

EXAMPLES = Path(__file__).parents[1] / "examples"
ENDS = np.cumsum([700, 0, 310, 1200, 95, 640, 511, 640], dtype=np.int32)
# The example's operator, the library's, and their inputs.
KERNELS = {
    "matmul.py": ("tiled_matmul", "matmul", [(4096, 4096)] * 2),
    "flash_attention.py": ("textbook_attention", "flash_attention", [(1, 2048, 16, 128)] * 3),
    "rms_norm.py": ("row_rms_norm", "rms_norm", [(4096, 4096), (4096,)]),
    "expert_matmul.py": ("expert_matmul", "grouped_matmul", [(4096, 2048), (8, 2048, 4096), ENDS]),
}


def time_us(name, inputs):
    with ob.Device(values=False) as dev:
        tensors = [
            ob.from_numpy(x) if isinstance(x, np.ndarray) else ob.create_tensor(x, "float16")
            for x in inputs
        ]
        getattr(ob.ops, name)(*tensors)
    return dev.trace.kernels[0].timing.duration_us


@pytest.mark.parametrize("file", KERNELS)
def test_an_example_is_right_and_within_30_percent_of_the_library(file, opbase):
    name, built_in, inputs = KERNELS[file]
    runpy.run_path(str(EXAMPLES / file))
    opbase("opcheck", name)
    assert time_us(name, inputs) < 1.3 * time_us(built_in, inputs)
