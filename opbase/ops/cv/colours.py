"""Changes of each pixel's channels: normalisation and colour spaces."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType, DTypeLike, as_dtype
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout
from opbase.ops.cv.images import ImageOperator, to_pixels
from opbase.ops.templates.boxes import map_tiles
from opbase.ops.templates.transfers import load_float32, table
from opbase.ops.templates.vector import FLOATS
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.registry import register_kernel

# ITU-R BT.601 at full range, as JPEG uses it.
_LUMA = np.array([0.299, 0.587, 0.114])
_TO_YUV = np.array([_LUMA, (np.eye(3)[2] - _LUMA) / 1.772, (np.eye(3)[0] - _LUMA) / 1.402])
_CONVERSIONS = (
    "rgb_to_gray",
    "bgr_to_gray",
    "gray_to_rgb",
    "rgb_to_bgr",
    "bgr_to_rgb",
    "rgb_to_yuv",
    "yuv_to_rgb",
)
# With this many, the channels of one packed pixel make a row that is worth a copy.
_MANY_CHANNELS = 32


def _mix_packed(
    x: tk.View, out: tk.View, channels: Array, weights: Array, shift: Array, **tiling: Any
) -> None:
    """Channel c of a result is `shift[c] + Σ weights[c, t] · pixel[channels[c, t]]`.

    Pixels stream through as one long row, against tables that repeat for each pixel of a tile.
    """
    before, after, ub = x.dims[3], out.dims[3], tk.UB(tiling["buffers"])
    pixels = max(min(tiling["tile"] // max(before, after), x.size // before), 1)
    firsts = np.arange(pixels)[:, None] * before
    picks = [tk.copy(table((firsts + term).ravel(), tk.i32), tk.UB()) for term in channels.T]
    factors = [tk.copy(table(np.tile(term, pixels), tk.f32), tk.UB()) for term in weights.T]
    shifts = tk.copy(table(np.tile(shift, pixels), tk.f32), tk.UB())
    sources, targets = x.reshape(-1).tiles(pixels * before), out.reshape(-1).tiles(pixels * after)
    for n in tk.grid(targets.count, cores=tiling["cores"]):
        tile, used = load_float32(sources[n], ub.slots), slice(targets[n].shape[0])
        total = shifts[used]
        for pick, factor in zip(picks, factors, strict=True):
            total = total + tk.take(tile, pick[used]) * factor[used]
        tk.copy(tk.buffered(to_pixels(total, out.dtype), ub.slots), targets[n])


def _mix_planes(
    x: tk.View, out: tk.View, channels: Array, weights: Array, shift: Array, **tiling: Any
) -> None:
    """As `_mix_packed`, with a tile of each plane in UB at once."""

    def mix(*tiles: tk.View) -> list[tk.View]:
        wide, results = [tk.cast(tile, tk.f32) for tile in tiles], []
        for c in range(len(shift)):
            terms = [wide[n] * float(w) for n, w in zip(channels[c], weights[c], strict=True)]
            results.append(to_pixels(reduce(tk.add, terms) + float(shift[c]), out.dtype))
        return results

    sources, targets = ([view[:, c] for c in range(view.dims[1])] for view in (x, out))
    map_tiles(mix, sources, targets, **tiling)


@register_kernel("normalize")
class Normalize(ImageOperator):
    """`(x · scale - mean) / std`, with a mean and a deviation for each channel.

    The result has `dtype`: by default the input's, or float32 for bytes.
    """

    temporaries = 5
    benchmark_attrs = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}  # noqa: RUF012

    def init(
        self,
        *,
        mean: Sequence[float] | float,
        std: Sequence[float] | float,
        scale: float = 1,
        dtype: DTypeLike | None = None,
        channels_last: bool = False,
    ) -> None:
        self.mean, self.std = self._by_channel("mean", mean), self._by_channel("std", std)
        if not self.std.all():
            raise OpbaseError(f"normalize: std cannot be 0, as in {std!r}")
        self.scale, self.channels_last = self.number("scale", scale), channels_last
        self.dtype = None if dtype is None else as_dtype(dtype)

    def _by_channel(self, key: str, given: Sequence[float] | float) -> Array:
        numbers = given if isinstance(given, tuple | list) else [given]
        return np.array([self.number(key, each) for each in numbers], float)

    def infer(self, x: Layout) -> Layout:
        shape, natural = self.planar_shape(x), x.dtype if x.dtype.is_float else tk.f32
        dtype = natural if self.dtype is None else self.dtype
        self.choice("dtype", dtype.label, [each.label for each in FLOATS])
        if {len(self.mean), len(self.std)} - {1, shape[1]}:
            raise invalid_tensor(
                f"normalize needs a mean and a std for each of {shape[1]} channels"
            )
        return self.result(x, shape, dtype)

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        channels = x.dims[3 if self.is_packed(x) else 1]
        gain, shift = (np.broadcast_to(n / self.std, channels) for n in (self.scale, -self.mean))
        if self.is_packed(x) and channels < _MANY_CHANNELS:
            _mix_packed(x, out, np.arange(channels)[:, None], gain[:, None], shift, **tiling)
            return
        shape = (channels,) if self.is_packed(x) else (channels, 1, 1)
        tables = [table(each.reshape(shape), tk.f32) for each in (gain, shift)]
        map_tiles(lambda tile, a, b: tk.cast(tile, tk.f32) * a + b, [x, *tables], [out], **tiling)

    def planar_reference(self, x: Array) -> Array:
        return np.asarray((x * self.scale - self.mean[:, None, None]) / self.std[:, None, None])

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        for shape in ((1, 3, 1, 1), (0, 3, 2, 2), (2, 3, 37, 53), (1, 3, 2, 50021)):
            yield Example([shape], {**cls.benchmark_attrs, "scale": 1 / 255})
        yield Example([(2, 101, 53, 3)], {**cls.benchmark_attrs, "channels_last": True})
        yield Example([(1, 211, 3, 3)], {"mean": 0.5, "std": 2, "dtype": "float16"})
        yield Example([(1, 2, 1, 20011)], {"mean": 0.5, "std": 2, "channels_last": True})


@register_kernel("convert_color")
class ConvertColor(ImageOperator):
    """`code` is rgb_to_gray, bgr_to_gray, gray_to_rgb, rgb_to_bgr, bgr_to_rgb, rgb_to_yuv or
    yuv_to_rgb. YUV is BT.601 at full range, with U and V around 128 in bytes and 0.5 in floats.
    """

    temporaries = 10
    benchmark_attrs = {"code": "rgb_to_yuv"}  # noqa: RUF012

    def init(self, *, code: str, channels_last: bool = False) -> None:
        self.code, self.channels_last = self.choice("code", code, _CONVERSIONS), channels_last

    def _affine(self, is_float: bool) -> tuple[Array, Array]:
        """The result's channels are `matrix @ channels + shift`."""
        centre = np.array([0, 1, 1]) * (0.5 if is_float else 128)
        if self.code == "rgb_to_yuv":
            return _TO_YUV, centre
        if self.code == "yuv_to_rgb":
            return np.linalg.inv(_TO_YUV), -np.linalg.solve(_TO_YUV, centre)
        matrices = {
            "rgb_to_gray": _LUMA[None],
            "bgr_to_gray": _LUMA[None, ::-1],
            "gray_to_rgb": np.ones((3, 1)),
        }
        matrix = matrices.get(self.code, np.eye(3)[::-1])
        return matrix, np.zeros(len(matrix))

    def infer(self, x: Layout) -> Layout:
        batch, channels, *plane = self.planar_shape(x)
        after, before = self._affine(True)[0].shape
        if channels != before:
            raise invalid_tensor(
                f"{self.code} needs {before} channels, and {list(x.shape)} has {channels}"
            )
        return self.result(x, (batch, after, *plane))

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        matrix, shift = self._affine(x.dtype.is_float)
        # Each result takes only the channels that it depends on, so a swap moves NaN with its own.
        used = np.argsort(matrix == 0, kind="stable")[:, : np.count_nonzero(matrix, axis=1).max()]
        mix = _mix_packed if self.is_packed(x) else _mix_planes
        mix(x, out, used, np.take_along_axis(matrix, used, 1), shift, **tiling)

    def planar_reference(self, x: Array) -> Array:
        is_float, (source, target) = x.dtype.kind == "f", self.code.split("_to_")
        centre = 0.5 if is_float else 128
        planes = list(np.moveaxis(x if is_float else x.astype(float), 1, 0))
        r, g, b = {"gray": planes * 3, "bgr": planes[::-1]}.get(source, planes)
        if source == "yuv":
            y, u, v = r, g - centre, b - centre
            r, b = y + 1.402 * v, y + 1.772 * u
            g = (y - 0.299 * r - 0.114 * b) / 0.587
        y = 0.299 * r + 0.587 * g + 0.114 * b
        results = {
            "gray": [y],
            "rgb": [r, g, b],
            "bgr": [b, g, r],
            "yuv": [y, (b - y) / 1.772 + centre, (r - y) / 1.402 + centre],
        }
        result = np.stack(results[target], 1)
        return result if is_float else np.clip(result, 0, 255)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        for code in _CONVERSIONS:
            channels = 1 if code == "gray_to_rgb" else 3
            yield Example([(2, channels, 37, 53)], {"code": code})
            yield Example([(1, 67, 101, channels)], {"code": code, "channels_last": True})
        yield from (Example([shape], cls.benchmark_attrs) for shape in ((1, 3, 1, 1), (0, 3, 2, 2)))
