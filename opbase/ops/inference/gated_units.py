"""Gated linear units other than plain SwiGLU."""

from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array
from opbase.ops.nn.activations import SwiGlu, logistic, sigmoid
from opbase.runtime.operators.registry import make_operator, register_kernel


@register_kernel("geglu")
class GeGlu(SwiGlu):
    """As `swiglu`, with GELU in its tanh form as the gate's activation."""

    def gated(self, gate: tk.View, up: tk.View) -> tk.View:
        activated: tk.View = _gelu().apply(gate)
        return activated * up

    def gated_reference(self, gate: Array, up: Array) -> Any:
        return _gelu().reference(gate) * up

    def absolute_error(self, *inputs: Array) -> float:
        """Far below zero, 1 + tanh cancels in the reference."""
        return 1e-6


def _gelu() -> Any:
    return make_operator("gelu", {"approximate": "tanh"})


@register_kernel("clipped_swiglu")
class ClippedSwiGlu(SwiGlu):
    """gpt-oss's `g · sigmoid(alpha · g) · (u + 1)`, with `g = min(gate, limit)`, `|u| ≤ limit`."""

    def init(self, *, axis: int = -1, alpha: float = 1.702, limit: float = 7.0) -> None:
        super().init(axis=axis)
        self.alpha = float(self.number("alpha", alpha))
        self.limit = float(self.number("limit", limit, least=0))

    def gated(self, gate: tk.View, up: tk.View) -> tk.View:
        gate, up = tk.minimum(gate, self.limit), tk.maximum(tk.minimum(up, self.limit), -self.limit)
        result: tk.View = gate * sigmoid(gate * self.alpha) * (up + 1.0)
        return result

    def gated_reference(self, gate: Array, up: Array) -> Any:
        gate, up = np.minimum(gate, self.limit), np.clip(up, -self.limit, self.limit)
        return gate * logistic(self.alpha * gate) * (up + 1)
