"""The dense feed-forward network."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from opbase.frontends.huggingface.parts.forward import Pass, Quantized, wants_int8
from opbase.frontends.huggingface.parts.weights import (
    Section,
    Tensors,
    Weights,
    by_inputs,
    by_outputs,
)
from opbase.runtime.memory.tensor import Tensor


class Activation(NamedTuple):
    """All but `gelu` are gated: they take the gate and then `up`, in the halves of a row."""

    operator: Literal["swiglu", "geglu", "clipped_swiglu", "gelu"] = "swiglu"
    attrs: tuple[tuple[str, Any], ...] = ()

    def apply(self, run: Pass, x: Tensor, to_int8: bool) -> Tensor | Quantized:
        if to_int8 and run.fused and self.operator == "swiglu":
            return Quantized(*run.many("dequant_swiglu_quant", x))
        return run.op(self.operator, x, **dict(self.attrs))


SWIGLU = Activation()


@dataclass(frozen=True)
class Mlp:
    width: int
    activation: Activation = SWIGLU
    bias: bool = False
    module: str = "mlp"  # its name in a checkpoint

    def weights(self, hidden: int) -> Weights:
        """`mlp_up` stacks the gate above up."""
        names = ["up"] if self.activation.operator == "gelu" else ["gate", "up"]
        modules, width = tuple(f"{self.module}.{name}_proj" for name in names), Section(self.width)
        return {
            **by_outputs("mlp_up", (width,) * len(names), hidden, modules, self.bias),
            **by_inputs("mlp_down", width, hidden, f"{self.module}.down_proj", self.bias),
        }

    def forward(self, run: Pass, x: Tensor, weights: Tensors, residual: Tensor) -> Tensor:
        return run.summed(self.partial(run, x, weights))

    def partial(self, run: Pass, x: Tensor, weights: Tensors) -> Tensor:
        """This rank's term of the result."""
        if run.fused or self.activation.operator != "swiglu":
            up = run.project(x, weights, "mlp_up")
            inner = self.activation.apply(run, up, wants_int8(weights, "mlp_down"))
        else:
            width = weights["mlp_down"].shape[1]
            gate, up = run.project_parts(x, weights, "mlp_up", width, width)
            inner = run.op("mul", run.op("silu", gate), up)
        return run.project(inner, weights, "mlp_down")
