"""The reduction behind the norm of a gradient."""

from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array
from opbase.ops.reduction import Reduction
from opbase.runtime.operators.registry import register_kernel


@register_kernel("square_sum")
class SquareSum(Reduction):
    """`sum(x * x)` over `axis`, accumulated in float32."""

    def prologue(self, *tiles: tk.View) -> tk.View:
        x = tk.cast(tiles[0], tk.f32)
        return x * x

    def reference(self, x: Array) -> Any:
        return self.reduced(np.sum, x * x)
