import runpy

import pytest
import torch

from tests.frontends.triton.random_kernels import SIZE, source_of


def run(seed, folder):
    path = folder / f"kernel_{seed}.py"
    path.write_text(source_of(seed))
    kernel = runpy.run_path(str(path))["kernel"]
    x, ints = torch.randint(-9, 9, (SIZE + 64,)).float(), torch.randint(-5, 20, (64,)).int()
    kernel[(3,)](x.npu(), ints.npu(), torch.zeros(3, 2 * SIZE).npu(), 5)


@pytest.mark.parametrize("seed", [*range(6), 33, 45, 105, 122])
def test_random_kernels_match_the_interpreter(judged, tmp_path, seed):
    run(seed, tmp_path)
