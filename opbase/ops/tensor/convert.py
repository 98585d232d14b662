"""Copies, with or without a change of dtype."""

import opbase.tile as tk
from opbase.core.dtypes import Array, DType, DTypeLike, as_dtype
from opbase.core.layout import Layout
from opbase.ops.elementwise import Elementwise
from opbase.runtime.registry import register_kernel


@register_kernel("copy")
class Copy(Elementwise):
    """The same values in new memory. Either side may be strided."""

    def widen(self, tile: tk.View) -> tk.View:
        return tile

    def apply(self, x: tk.View) -> tk.View:
        return x

    def reference(self, x: Array) -> Array:
        return x


@register_kernel("cast")
class Cast(Copy):
    """Converts to `dtype`, as NumPy's `astype` does."""

    def init(self, *, dtype: DTypeLike) -> None:
        self.dtype = as_dtype(dtype)

    def output_dtype(self, *inputs: Layout) -> DType:
        return self.dtype
