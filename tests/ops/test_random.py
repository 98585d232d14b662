"""Random operators against the generator's published answers and SciPy's distributions."""

import numpy as np
import pytest
from scipy import stats

import opbase as ob
from opbase.ops.rand.threefry import random_words


def draw(name, chip="ascend910b2", **settings):
    with ob.Device(chip):
        return getattr(ob.ops, name)(**settings).numpy()


# The known-answer vectors of the Random123 library.
@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ((0, 0), 0, (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF, 0xFFFFFFFF), 2**64 - 1, (0x1CB996FC, 0xBB002BE7)),
        ((0x243F6A88, 0x85A308D3), 0x03707344_13198A2E, (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_gives_the_published_words(counter, key, expected):
    assert tuple(x[0] for x in random_words(key, np.array(counter[:1]), counter[1])) == expected


@pytest.mark.parametrize("name", ["uniform", "normal", "bernoulli"])
def test_values_depend_on_neither_tiling_nor_chip(name):
    usual = draw(name, shape=(301, 67), seed=5)
    other = draw(name, "ascend910a", shape=(301, 67), seed=5, tiling={"tile": 96, "cores": 3})
    np.testing.assert_array_equal(usual, other)
    assert (usual != draw(name, shape=(301, 67), seed=5, offset=1)).mean() > 0.4


def test_the_distributions_are_the_stated_ones():
    uniform = draw("uniform", shape=(50_000,), low=-2, high=3)
    assert stats.kstest(uniform, stats.uniform(-2, 5).cdf).pvalue > 0.01
    normal = draw("normal", shape=(50_000,), mean=1, std=4)
    assert stats.kstest(normal, stats.norm(1, 4).cdf).pvalue > 0.01
    assert (
        stats.binomtest(int(draw("bernoulli", shape=(50_000,), p=0.2).sum()), 50_000, 0.2).pvalue
        > 0.01
    )


def test_narrow_uniform_values_stay_below_one():
    assert draw("uniform", shape=(50_000,), dtype="float16").max() < 1


def test_dropout_drops_where_bernoulli_says():
    with ob.Device():
        kept = ob.ops.dropout(ob.from_numpy(np.ones(999, np.float32)), p=0.75, seed=3).numpy()
    np.testing.assert_array_equal(kept, 4.0 * ~draw("bernoulli", shape=(999,), p=0.75, seed=3))


@pytest.mark.parametrize(("name", "attrs"), [("uniform", {"high": 1e6}), ("normal", {"std": 1e6})])
def test_a_range_that_the_dtype_cannot_hold_is_refused(name, attrs):
    with ob.Device(), pytest.raises(ob.OpbaseError, match="float16 cannot hold"):
        getattr(ob.ops, name)(shape=[8], dtype="float16", **attrs)


@pytest.mark.parametrize("keep", [0.01, 0.5, 0.9])
def test_the_bits_of_dropouts_masks_are_independent(keep):
    def drawn(seed, offset=0):
        mask = ob.ops.dropout_gen_mask(shape=[1 << 15], keep=keep, seed=seed, offset=offset)
        return (np.unpackbits(mask.numpy()) - keep) / (keep * (1 - keep)) ** 0.5

    with ob.Device():
        x, *others = drawn(1), drawn(2), drawn(1 + 2**32), drawn(1, offset=1)
    # Each of these sums is a standard normal if they are. The transforms give every lag at once.
    assert abs(x.sum()) / x.size**0.5 < 4
    for other in (x, *others):
        by_lag = np.fft.irfft(np.fft.rfft(x) * np.fft.rfft(other).conj()) / x.size**0.5
        assert np.abs(by_lag[other is x :]).max() < 6.5
