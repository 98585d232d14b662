"""Fourier transforms against NumPy's."""

import numpy as np
import pytest

import opbase as ob


def pairs(values):
    return np.stack([values.real, values.imag], -1)


@pytest.mark.parametrize("chip", ["ascend910b2", "generic910"])
@pytest.mark.parametrize(
    "shape",
    [
        (1,),
        (2,),
        (33, 7),
        (2, 3, 127),
        (40, 130),
        (1, 1000),
        (3, 523),
        (33, 1046),
        (2, 4096),
        (20011,),
    ],
)
def test_any_length(shape, chip, random, run, assert_close):
    x = random((*shape, 2), "float32")
    numbers = x.astype(np.float64) @ [1, 1j]
    assert_close(run("fft", x, chip=chip), pairs(np.fft.fft(numbers)))
    assert_close(run("ifft", x, chip=chip), pairs(np.fft.ifft(numbers)))
    assert_close(run("rfft", x[..., 0].copy(), chip=chip), pairs(np.fft.rfft(numbers.real)))


@pytest.mark.parametrize("radix", [2, 5, 16, 1024])
def test_any_radix(radix, random, run, assert_close):
    x = random((3, 360))
    assert_close(run("rfft", x, tiling={"radix": radix}), pairs(np.fft.rfft(x.astype(np.float64))))


def test_time_grows_about_as_n_log_n(timed):
    short, long = (timed("fft", (64, n, 2)).device_us for n in (1 << 14, 1 << 18))
    assert 10 < long / short < 60


def test_real_input_is_pointed_to_rfft(timed):
    with pytest.raises(ob.OpbaseError, match="use rfft"):
        timed("fft", (4, 8))
