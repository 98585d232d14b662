"""The gradient of the rotary position embedding."""

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array
from opbase.ops.transformer.rope import Rope
from opbase.runtime.operators.registry import register_kernel


@register_kernel("rope_grad")
class RopeGrad(Rope):
    """The gradient of `rope` for its `x`, given that of its output: the transposed rotation."""

    def turn(self, x: tk.View, cos: tk.View, sin: tk.View) -> tk.View:
        first, second = (..., slice(1), slice(None)), (..., slice(1, 2), slice(None))
        crossed = x * sin
        tk.mul(x, cos, out=x)
        tk.add(x[first], crossed[second], out=x[first])
        tk.sub(x[second], crossed[first], out=x[second])
        return x

    def reference(self, x: Array, cos: Array, sin: Array) -> Array:
        first, second = np.split(x * sin[..., None, :], 2, axis=-1)
        result: Array = x * cos[..., None, :] + np.concatenate([second, -first], -1)
        return result
