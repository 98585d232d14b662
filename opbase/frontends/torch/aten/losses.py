"""Losses, forward and backward."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

from opbase.core.dtypes import DType
from opbase.frontends.torch.aten.arguments import REDUCTIONS, are_probabilities, require
from opbase.frontends.torch.aten.table import asserts, entry
from opbase.ops.decompositions.calls import broadcast_shape, cast, launch, launch_all, reshaped
from opbase.runtime.memory.tensor import Tensor


@entry("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    require(target.dtype in (DType.INT64, DType.UINT8), "the targets are not int64")
    operands = (x, target) if x.ndim > 1 else (reshaped(x, (1, x.size)), reshaped(target, [-1]))
    attrs = {"reduction": REDUCTIONS[reduction], "ignore_index": ignored}
    loss, total = launch_all("nll_loss", *operands, weight, **attrs)
    return loss if x.ndim > 1 else reshaped(loss, ()), total


@entry("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Tensor:
    target = target if x.ndim > 1 else reshaped(target, [1])
    grad = reshaped(grad, () if reduction else target.shape)
    attrs = {"reduction": REDUCTIONS[reduction], "ignore_index": ignored}
    y = launch("nll_loss_grad", grad, target, total, weight, classes=x.shape[x.ndim > 1], **attrs)
    return reshaped(y, x.shape)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return launch(REDUCTIONS[reduction], losses) if reduction else losses


def _share(x: Tensor, target: Tensor, reduction: int) -> float:
    """What one element counts for in the reduced loss."""
    count = prod(broadcast_shape(x.shape, target.shape))
    return 1 / max(count, 1) if REDUCTIONS[reduction] == "mean" else 1


def _register(name: str, kernel: str, options: Callable[..., dict[str, float]]) -> None:
    @entry(name, promote="self target")
    def forward(x: Tensor, target: Tensor, reduction: int, *more: Any) -> Tensor:
        return _reduced(launch(kernel, x, target, **options(*more)), reduction)

    @entry(f"{name}_backward", promote="grad_output self target")
    def backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, *more: Any) -> Tensor:
        attrs = options(*more)
        attrs["scale"] = attrs.get("scale", 1) * _share(x, target, reduction)
        return launch(f"{kernel}_grad", grad, x, target, **attrs)


def _huber(is_smooth_l1: bool, delta: float) -> dict[str, float]:
    require(delta > 0, "delta is not positive")
    return {"delta": delta, "scale": 1 / delta if is_smooth_l1 else 1}


_register("mse_loss", "squared_error", dict)
_register("huber_loss", "huber", partial(_huber, False))
_register("smooth_l1_loss", "huber", partial(_huber, True))


def _weighted(x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else launch("mul", x, cast(weight, x.dtype))


for _name in ("self", "target"):
    asserts("binary_cross_entropy", _name, are_probabilities, "must be from 0 to 1")


@entry("binary_cross_entropy")
def binary_cross_entropy(
    p: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    return _reduced(_weighted(launch("binary_cross_entropy", p, target), weight), reduction)


@entry("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    grad: Tensor, p: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    scale = _share(p, target, reduction)
    return _weighted(launch("binary_cross_entropy_grad", grad, p, target, scale=scale), weight)
