"""What operators on batches of images share."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType, Format
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout
from opbase.ops.templates.vector import FLOATS, VectorOperator
from opbase.runtime.operators.examples import Example

_SIZES = {"small": (1, 3, 32, 32), "large": (8, 3, 512, 512), "ragged": (3, 3, 331, 499)}


class ImageOperator(VectorOperator):
    """Images are NCHW, or NHWC if their tensor has that format or `channels_last` is set."""

    dtypes = (*FLOATS, tk.u8)
    channels_last = False
    benchmark_attrs: ClassVar[Mapping[str, Any]] = {}

    def planar_shape(self, x: Layout) -> tuple[int, ...]:
        """The input's shape as N, C, H, W."""
        self.input_dtype(x)
        if x.ndim != 4:
            raise invalid_tensor(f"{self.name} needs images with four axes, not {list(x.shape)}")
        return tuple(x.shape[axis] for axis in (0, 3, 1, 2)) if self.is_packed(x) else x.shape

    def is_packed(self, x: Layout | tk.View) -> bool:
        return self.channels_last or x.format is Format.NHWC

    def result(self, x: Layout, planar: tuple[int, ...], dtype: DType | None = None) -> Layout:
        shape = tuple(planar[axis] for axis in (0, 2, 3, 1)) if self.is_packed(x) else planar
        format = Format.ND if x.format is Format.NZ else x.format
        return Layout.dense(shape, x.dtype if dtype is None else dtype, format)

    def planar_reference(self, x: Array) -> Array:
        raise NotImplementedError

    def reference(self, x: Array) -> Array:
        if not self.channels_last:
            return self.planar_reference(x)
        return self.planar_reference(x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)

    def reference_for(self, layouts: Any) -> Any:
        if self.channels_last or not self.is_packed(layouts[0]):
            return self.reference
        return type(self)(**{**self.attrs, "channels_last": True}).reference

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {size: Example([shape], cls.benchmark_attrs) for size, shape in _SIZES.items()}


def to_pixels(tile: tk.View, dtype: DType) -> tk.View:
    """Bytes round to the nearest, and saturate."""
    if dtype is tk.u8:
        tile = tk.rint(tk.minimum(tk.maximum(tile, 0.0), 255.0))
    return tk.cast(tile, dtype)
