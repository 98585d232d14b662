"""Layer and RMS norms over any last axes."""

from math import prod

from opbase.core.dtypes import DType
from opbase.ops.decompositions.calls import filled, launch, launch_all, reshaped
from opbase.runtime.memory.tensor import Tensor


def as_rows(x: Tensor, axis: int) -> Tensor:
    """The axes from this one on, joined."""
    return reshaped(x, (*x.shape[:axis], prod(x.shape[axis:])))


def parameters(weight: Tensor | None, bias: Tensor | None) -> list[Tensor]:
    """As the kernels take them: flat, and a bias only after a weight."""
    if weight is None and bias is not None:
        weight = filled(bias.shape, 1, DType.FLOAT32)
    return [as_rows(each, 0) for each in (weight, bias) if each is not None]


def row_norm(
    name: str,
    x: Tensor,
    axis: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    **attrs: bool,
) -> list[Tensor]:
    """The result of that kernel over the axes from `axis` on, and any statistics that it has.

    Parameters in another shape than a row's broadcast, in launches of their own.
    """
    is_fused = all(each is None or each.shape == x.shape[axis:] for each in (weight, bias))
    fused = parameters(weight, bias) if is_fused else []
    y, *statistics = launch_all(name, as_rows(x, axis), *fused, eps=eps, **attrs)
    y = reshaped(y, x.shape)
    for step, operand in () if is_fused else (("mul", weight), ("add", bias)):
        y = y if operand is None else launch(step, y, operand)
    kept = (*x.shape[:axis], *[1] * (x.ndim - axis))
    return [y, *[reshaped(each, kept) for each in statistics]]
