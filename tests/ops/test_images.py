"""Image operators against SciPy and against colours worked out by hand."""

import numpy as np
import pytest
from scipy import ndimage

import opbase as ob

IMAGE = np.random.default_rng(0).random((2, 3, 17, 23), np.float32)


def apply(name, images, format="ND", **attrs):
    with ob.Device(check=True) as device:
        result = getattr(ob.ops, name)(ob.from_numpy(images, format), **attrs).numpy()
    assert device.mismatches == []
    return result


@pytest.mark.parametrize("align_corners", [False, True])
def test_bilinear_resize_matches_scipy(align_corners):
    zoom = (1, 1, 40 / 17, 11 / 23)
    expected = ndimage.zoom(IMAGE, zoom, order=1, mode="nearest", grid_mode=not align_corners)
    got = apply("resize", IMAGE, size=(40, 11), align_corners=align_corners)
    np.testing.assert_allclose(got, expected, atol=1e-6)


def test_nearest_resize_repeats_pixels():
    got = apply("resize", IMAGE, size=(34, 69), mode="nearest")
    np.testing.assert_array_equal(got, IMAGE.repeat(2, 2).repeat(3, 3))
    got = apply("resize", IMAGE, scale_factor=2, mode="nearest")
    np.testing.assert_array_equal(got, IMAGE.repeat(2, 2).repeat(2, 3))
    assert apply("resize", IMAGE, size=5).shape == (2, 3, 5, 5)


@pytest.mark.parametrize(
    ("name", "attrs"),
    [
        ("resize", {"size": (9, 30)}),
        ("crop", {"top": 1, "left": 2, "height": 3, "width": 4}),
        ("normalize", {"mean": (1, 2, 3), "std": (4, 5, 6)}),
        ("convert_color", {"code": "bgr_to_gray"}),
    ],
)
def test_the_format_says_where_the_channels_are(name, attrs):
    packed = apply(name, IMAGE.transpose(0, 2, 3, 1), "NHWC", **attrs)
    np.testing.assert_allclose(packed.transpose(0, 3, 1, 2), apply(name, IMAGE, **attrs), atol=1e-6)


def test_primary_colours_have_their_jpeg_values():
    primaries = (255 * np.eye(3, dtype=np.uint8)).reshape(1, 1, 3, 3)
    yuv = apply("convert_color", primaries, "NHWC", code="rgb_to_yuv")
    assert yuv[0, 0].tolist() == [[76, 85, 255], [150, 44, 21], [29, 255, 107]]
