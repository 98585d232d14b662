"""Convolution and pooling against loops over the window, and gradients against their definition."""

from itertools import product

import numpy as np
import pytest

import opbase as ob

CHIPS = ("ascend910b2", "generic910")


def random_geometry(rng):
    kernel, stride, dilation = (rng.integers(1, most, 2) for most in (5, 4, 3))
    padding = rng.integers(0, 4, 4) * (rng.random() < 0.7)
    reach = (kernel - 1) * dilation + 1
    size = np.maximum(reach - padding[:2] - padding[2:], 1) + rng.choice([0, 1, 6, 19], 2)
    size[1] += 300 * (rng.random() < 0.15)
    attrs = {"stride": stride.tolist(), "padding": padding.tolist(), "dilation": dilation.tolist()}
    return size.tolist(), kernel.tolist(), attrs


def seen_by_taps(x, kernel, stride, padding, dilation, outside):
    """What each tap sees for every output, as kernel rows × kernel columns × N × C × H × W."""
    pads = [(0, 0), (0, 0), padding[::2], padding[1::2]]
    x = np.pad(x.astype(np.float64), pads, constant_values=outside)
    rows, cols = (
        np.arange(0, x.shape[2 + n] - (kernel[n] - 1) * dilation[n], stride[n]) for n in range(2)
    )
    taps = [
        x[:, :, rows + i * dilation[0]][..., cols + j * dilation[1]]
        for i, j in product(*map(range, kernel))
    ]
    return np.reshape(taps, (*kernel, *taps[0].shape))


def convolved(x, weight, groups, **attrs):
    taps = seen_by_taps(x, weight.shape[2:], outside=0, **attrs)
    pairs = zip(np.split(taps, groups, 3), np.split(weight.astype(float), groups), strict=True)
    return np.concatenate([np.einsum("ijnchw,fcij->nfhw", *p, optimize=True) for p in pairs], 1)


def random_convolution(rng, random, dtype):
    size, kernel, attrs = random_geometry(rng)
    groups, channels, features = [
        (1, 3, 20),
        (1, 70, 5),
        (2, 9, 17),
        (11, 1, 1),
        (3, 1, 2),
        (1, 2, 270),
    ][rng.integers(6)]
    x = random((rng.integers(1, 4), groups * channels, *size), dtype)
    tiling = [{}, {}, {"l1": (48, 32, 64), "l0": (32, 32, 32)}, {"buffers": 1, "cores": 3}]
    weight = random((groups * features, channels, *kernel), dtype)
    return x, weight, {**attrs, "groups": groups}, tiling[rng.integers(4)]


@pytest.mark.parametrize("seed", range(60))
def test_conv2d(seed, rng, random, run, assert_close):
    dtype = "int8" if seed % 5 == 0 else "float16"
    x, weight, attrs, tiling = random_convolution(rng, random, dtype)
    bias = random(weight.shape[:1], "int32" if dtype == "int8" else dtype)
    got = run("conv2d", x, weight, bias, chip=CHIPS[seed % 2], tiling=tiling, **attrs)
    assert_close(got, convolved(x, weight, **attrs) + bias[:, None, None])


@pytest.mark.parametrize("seed", range(40))
def test_conv2d_gradients_are_its_adjoints(seed, rng, random, run):
    chip, dtype, tolerance = (
        (CHIPS[1], "float16", 5e-3) if seed % 4 == 0 else (CHIPS[0], "float32", 1e-5)
    )
    x, weight, attrs, tiling = random_convolution(rng, random, dtype)
    y = convolved(x, weight, **attrs)
    grad, settings = random(y.shape, dtype), {"chip": chip, "tiling": tiling, **attrs}
    for_x = run("conv2d_grad_input", grad, weight, input_size=x.shape, **settings)
    for_weight = run("conv2d_grad_weight", x, grad, kernel_size=weight.shape[2:], **settings)
    wanted = pytest.approx((y * grad).sum(), abs=tolerance * np.linalg.norm(y * grad))
    assert (for_x.astype(float) * x).sum() == wanted
    assert (for_weight.astype(float) * weight).sum() == wanted


@pytest.mark.parametrize(
    ("x", "weight", "attrs"),
    [
        ((1, 3, 32, 64), (5, 3, 32, 32), {"stride": [32, 32]}),
        ((1, 40, 65, 65), (8, 40, 3, 3), {"dilation": [30, 30]}),
        ((1, 512, 40, 40), (8, 512, 1, 1), {"stride": [4, 4]}),
        ((3, 70, 1, 1), (9, 70, 1, 1), {}),
    ],
)
def test_patches_larger_than_their_tiles_still_fit(x, weight, attrs, random, run, assert_close):
    x, weight = random(x), random(weight)
    attrs = {"stride": [1, 1], "padding": [0] * 4, "dilation": [1, 1], "groups": 1, **attrs}
    wanted = convolved(x, weight, **attrs)
    assert_close(run("conv2d", x, weight, **attrs), wanted)
    grad = random(wanted.shape)
    for_x = run("conv2d_grad_input", grad, weight, input_size=x.shape, **attrs)
    for_weight = run("conv2d_grad_weight", x, grad, kernel_size=weight.shape[2:], **attrs)
    total = pytest.approx((wanted * grad).sum(), abs=5e-3 * np.linalg.norm(wanted * grad))
    assert (for_x.astype(float) * x).sum() == total
    assert (for_weight.astype(float) * weight).sum() == total


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
@pytest.mark.parametrize("seed", range(30))
def test_pooling(seed, rng, random, run, assert_close):
    size, kernel, attrs = random_geometry(rng)
    x = random((2, rng.choice([1, 5, 21]), *size), "float32")
    tiling = {"tile": int(rng.choice([100, 1000, 4096]))}
    settings = {"kernel_size": kernel, "chip": CHIPS[seed % 2], "tiling": tiling, **attrs}

    def taps(outside):
        return seen_by_taps(x, kernel, outside=outside, **attrs)

    largest = taps(-np.inf).max((0, 1))
    assert_close(run("max_pool2d", x, **settings), largest)
    assert_close(run("avg_pool2d", x, **settings), taps(0).mean((0, 1)))
    got = run("avg_pool2d", x, count_include_pad=False, **settings)
    assert_close(got, np.nanmean(taps(np.nan), (0, 1)))
    grad = random(largest.shape, "float32")
    terms = np.where(np.isinf(largest), 0, largest) * grad
    routed = (run("max_pool2d_grad", x, grad, **settings).astype(float) * x).sum()
    assert routed == pytest.approx(terms.sum(), abs=1e-5 * np.linalg.norm(terms))


def test_ceil_mode_averages_what_the_last_window_covers(run):
    x = np.arange(1, 6, dtype=np.float32).reshape(1, 1, 1, 5)
    got = run("avg_pool2d", x, kernel_size=(1, 2), ceil_mode=True)
    assert got.ravel().tolist() == [1.5, 3.5, 5]


def test_a_tie_sends_the_gradient_to_the_first(run):
    x, grad = np.ones((1, 1, 2, 2), np.float32), np.full((1, 1, 1, 1), 7, np.float32)
    assert run("max_pool2d_grad", x, grad, kernel_size=2).ravel().tolist() == [7, 0, 0, 0]


def test_global_pooling_of_a_large_image(random, run, assert_close):
    x = random((2, 3, 224, 224), "float32")
    assert_close(run("avg_pool2d", x, kernel_size=224), x.mean((2, 3), np.float64, keepdims=True))


def test_convolution_never_stores_its_columns(timed):
    trace = timed("conv2d", (8, 64, 56, 56), (64, 64, 3, 3), padding="same")
    converted = [layout.shape for layout in trace.kernels[0].detail.compiled.scratch]
    assert converted == [(8, 64, 56, 56), (64, 64, 3, 3)]


@pytest.mark.parametrize(
    ("shapes", "attrs", "message"),
    [
        ([(1, 4, 8, 8), (2, 3, 3, 3)], {}, "does not match a weight"),
        ([(1, 4, 8, 8), (3, 2, 3, 3)], {"groups": 2}, "groups must divide"),
        ([(4, 8, 8), (2, 4, 3, 3)], {}, "4 axes"),
        ([(1, 4, 2, 2), (2, 4, 3, 3)], {}, "does not fit"),
        ([(1, 4, 8, 8), (2, 4, 3, 3)], {"stride": 0}, "stride must be"),
        ([(1, 4, 8, 8), (2, 4, 3, 3)], {"padding": "full"}, "'same' or 'valid'"),
        ([(1, 4, 8, 8), (2, 4, 3, 3)], {"tiling": {"split_k": 2}}, "unknown tiling key"),
    ],
)
def test_bad_convolutions_are_explained(shapes, attrs, message, timed):
    with pytest.raises(ob.OpbaseError, match=message):
        timed("conv2d", *shapes, **attrs)


@pytest.mark.parametrize(
    ("chip", "image", "patch"),
    [("ascend910b2", (32, 224), (32, 32)), ("ascend310p3", (1, 1200), (1, 400))],
)
def test_patch_embeddings_too_large_for_l1(run, random, assert_close, chip, image, patch):
    x, weight = random((1, 3, *image)), random((5, 3, *patch))
    patches = x.astype(float).reshape(3, image[0] // patch[0], patch[0], -1, patch[1])
    y = run("conv2d", x, weight, stride=patch, chip=chip)
    assert_close(y[0], np.einsum("cipjq,fcpq->fij", patches, weight.astype(float)))
    grad = run("conv2d_grad_weight", x, y / 64, kernel_size=patch, stride=patch, chip=chip)
    assert_close(grad, np.einsum("cipjq,fij->fcpq", patches, y[0].astype(float) / 64))


def test_a_large_kernel_that_fits_is_loaded_whole(timed):
    """Cut into rows, AlexNet's first layer would load its images eleven times."""
    x, weight = (32, 8, 224, 224), (64, 8, 11, 11)
    large = timed("conv2d", x, weight, stride=4, padding=2, dtype="float32", hf32=True)
    small = timed("conv2d", x, (64, 8, 7, 7), stride=4, dtype="float32", hf32=True)
    assert large.device_us < 1.5 * 11**2 / 7**2 * small.device_us


def test_the_default_tile_does_not_unfold_again_and_again(timed):
    shapes = (32, 256, 13, 13), (256, 256, 3, 3)
    wide = timed("conv2d", *shapes, padding=1, tiling={"l0": (176, 128, 64)})
    assert timed("conv2d", *shapes, padding=1).device_us < 1.1 * wide.device_us


def test_windows_too_large_for_ub(run, random, assert_close):
    kernel = (1, 3100)
    x, weight = (
        random((1, 2, kernel[0], 2 * kernel[1]), "float32"),
        random((2, 1, *kernel), "float32"),
    )
    windows, ones = x.reshape(2, kernel[0], 2, kernel[1]), np.ones((1, 2, 1, 2), np.float32)
    largest = windows.max((1, 3), keepdims=True)
    assert_close(run("max_pool2d", x, kernel_size=kernel).ravel(), largest.ravel())
    grad = run("max_pool2d_grad", x, ones, kernel_size=kernel)
    assert (grad.ravel() == (windows == largest).ravel()).all()
    depthwise = run("conv2d", x, weight, stride=kernel, groups=2)
    assert_close(depthwise[0, :, 0], np.einsum("cpjq,cpq->cj", windows, weight[:, 0], dtype=float))
