"""Activation functions."""

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array
from opbase.ops.elementwise import Elementwise
from opbase.runtime.registry import register_kernel


@register_kernel("relu")
class Relu(Elementwise):
    """`max(x, 0)`."""

    apply = tk.relu

    def reference(self, x: Array) -> Array:
        return np.where(x < 0, 0, x)
