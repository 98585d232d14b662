"""Operators on lists of tensors: `foreach`, the fused optimisers and gradient scaling."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from opbase import ops
from opbase.frontends.torch.aten.table import Entry
from opbase.frontends.torch.context import begin_call, context_of, submit_batch
from opbase.frontends.torch.eager.dispatch import Kernel
from opbase.frontends.torch.modules import script_line
from opbase.frontends.torch.signatures import overload
from opbase.frontends.torch.tensors import owner_of
from opbase.runtime.memory.tensor import Tensor

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd
Tensors = Sequence[Tensor]


def _as_one_call(op: Any, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The host pays for one call, and for each launch."""
    tensors = next(each for each in args if isinstance(each, list))
    first = next((tensor for tensor in tensors if tensor.is_npu), None)
    if first is None or context_of(device := owner_of(first)).batch is not None:
        return kernel(*args, **kwargs)
    context = context_of(device)
    with device.lock:
        if device.streams.guard is None:
            begin_call(device, context, [first.untyped_storage().buffer])
            device.host.spend(op._schema.name, context.dispatch_us)
        context.batch, context.batch_line = [], script_line()
        try:
            return kernel(*args, **kwargs)
        finally:
            try:
                submit_batch(device, context)
            finally:
                context.batch = context.batch_line = None


def _scalars(
    lr: float | Tensor, grad_scale: Tensor | None, found_inf: Tensor | None
) -> tuple[Tensor, ...]:
    """They are tensors, so that a new learning rate needs no new kernel."""
    values = [lr]
    if grad_scale is not None or found_inf is not None:
        values += [1 if grad_scale is None else grad_scale, 0 if found_inf is None else found_inf]
    return tuple(
        each[(0,) * each.ndim]
        if isinstance(each, Tensor)
        else ops.fill(shape=(), dtype="float32", value=each)
        for each in values
    )


def _fused_adam(
    decoupled: bool,
    params: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    largest: Tensors,
    steps: Tensors,
    *,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
    **options: Any,
) -> Tensors:
    scalars = _scalars(lr, grad_scale, found_inf)
    for number, (param, grad, step) in enumerate(zip(params, grads, steps, strict=True)):
        state = [each[number] for each in (means, squares, largest)[: 2 + options["amsgrad"]]]
        ops.fused_adam(
            *(param, grad, *state, step, *scalars),
            out=[param, *state, *[grad] * (len(scalars) > 1)],
            betas=(beta1, beta2),
            decoupled=decoupled,
            scaled=len(scalars) > 1,
            **options,
        )
    return params


def _fused_sgd(
    params: Tensors,
    grads: Tensors,
    velocities: Tensors,
    *,
    lr: float | Tensor,
    is_first_step: bool,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
    **options: Any,
) -> Tensors:
    scalars = _scalars(lr, grad_scale, found_inf)
    for number, (param, grad) in enumerate(zip(params, grads, strict=True)):
        state = velocities[number : number + bool(options["momentum"])]
        dampening = options["dampening"]
        if is_first_step and state:  # the velocity is uninitialised, and becomes the gradient
            ops.fill(shape=param.shape, dtype=state[0].dtype, out=state[0])
            dampening = 0
        ops.fused_sgd(
            *(param, grad, *state, *scalars),
            out=[param, *state, *[grad] * (len(scalars) > 1)],
            scaled=len(scalars) > 1,
            **options | {"dampening": dampening},
        )
    return params


def _check_and_unscale(
    grads: Sequence[torch.Tensor], found_inf: torch.Tensor, inverse_scale: torch.Tensor
) -> None:
    peaks = [torch.linalg.vector_norm(grad, torch.inf) for grad in grads if grad.numel()]
    if peaks:
        found_inf.masked_fill_(~(torch.stack(peaks).amax() < torch.inf), 1)
    torch._foreach_mul_(grads, inverse_scale.view(()))


def _update_scale(
    scale: torch.Tensor,
    good_steps: torch.Tensor,
    found_inf: torch.Tensor,
    growth: float,
    backoff: float,
    interval: int,
) -> torch.Tensor:
    overflowed = (found_inf != 0).view(())
    count = torch.where(overflowed, 0, good_steps + 1)
    is_due, grown = count == interval, scale * growth
    kept = torch.where(is_due & (grown < torch.inf), grown, scale)
    scale.copy_(torch.where(overflowed, scale * backoff, kept))
    good_steps.copy_(torch.where(is_due, 0, count))
    return scale


def kernels() -> dict[Any, Callable[..., Any]]:
    foreach = [
        overload(name)
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::_foreach_") and not name.endswith("out")
    ]
    on_lists: dict[Any, Callable[..., Any]] = {op: partial(op._op_dk, _COMPOSITE) for op in foreach}
    fused: dict[str, Callable[..., Any]] = {
        "_fused_adam_": partial(_fused_adam, False),
        "_fused_adamw_": partial(_fused_adam, True),
        "_fused_sgd_": _fused_sgd,
    }
    for name, function in fused.items():
        for op in (overload(name), overload(f"{name}.tensor_lr")):
            on_lists[op] = Kernel(op, Entry(function))
    on_lists[aten._amp_foreach_non_finite_check_and_unscale_.default] = _check_and_unscale
    batched = {op: partial(_as_one_call, op, kernel) for op, kernel in on_lists.items()}
    return {**batched, aten._amp_update_scale_.default: _update_scale}
