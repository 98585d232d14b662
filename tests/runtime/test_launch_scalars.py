"""Scalars that are passed at launch change values and time, and compile nothing."""

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk


def kernels_of(device):
    return {span.detail.compiled.kernel for span in device.trace.kernels}


def test_a_new_seed_or_learning_rate_reuses_the_kernel():
    ones = np.ones(100, np.float32)
    with ob.Device(check=True) as device:
        draws = [ob.ops.uniform(shape=[100], seed=seed).numpy() for seed in (1, 2, 2**64 - 1)]
        x = ob.from_numpy(ones)
        steps = [ob.ops.adamw(x, x, x, x, lr=0.1 / n, step=n)[0].numpy()[0] for n in (1, 2, 3)]
    assert len(kernels_of(device)) == 2 and not device.mismatches
    assert len({draw[0] for draw in draws}) == len(set(steps)) == 3


@ob.register_kernel("scaled_by_launch")
class Scaled(ob.Operator):
    launch_scalars = ("rate",)

    def init(self, *, rate, squares=False):
        self.rate, self.extra = rate, rate**2 if squares else 0.0

    def compute(self, x, out):
        tk.copy(tk.copy(x, tk.UB()) * self.rate + self.extra, out)


@pytest.mark.parametrize(
    ("squares", "results", "kernels"), [(False, [2, 3], 1), (True, [6, 12], 2)]
)
def test_a_field_that_follows_from_a_scalar_is_never_stale(squares, results, kernels):
    with ob.Device() as device:
        x = ob.from_numpy(np.ones(1, np.float32))
        got = [ob.ops.scaled_by_launch(x, rate=r, squares=squares).numpy()[0] for r in (2.0, 3.0)]
    assert (got, len(kernels_of(device))) == (results, kernels)


def leading_rows(x, out, *, rows, add):
    for row in tk.loop(rows):
        tk.copy(tk.copy(x[row], tk.UB()) + add, out[row])


@pytest.mark.parametrize("values", [True, False])
def test_a_scalar_steers_the_work_and_is_checked(values):
    with ob.Device(values=values) as device:
        x, out = (ob.from_numpy(np.zeros((8, 8), np.int32)) for _ in range(2))
        for rows in (8, 2):
            ob.launch_kernel(leading_rows, x, out=out, scalars={"rows": rows, "add": rows})
        assert out.numpy()[:, 0].tolist() == [2] * 2 + [8] * 6
        with pytest.raises(ob.OpbaseError, match="index 8 is out of range"):
            ob.launch_kernel(leading_rows, x, out=out, scalars={"rows": 9, "add": 0})
    assert [span.timing.instructions for span in device.trace.kernels] == [24, 6]
    assert len(kernels_of(device)) == 1


@pytest.mark.parametrize("add", [2**31, 0.5])
def test_a_tile_must_hold_the_scalar(add):
    with pytest.raises(ob.OpbaseError, match="int32"), ob.Device():
        x = ob.from_numpy(np.zeros((8, 8), np.int32))
        ob.launch_kernel(leading_rows, x, out=x, scalars={"rows": 1, "add": add})
