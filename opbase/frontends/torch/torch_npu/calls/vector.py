"""Norms, rotary embeddings, SwiGLU and quantisation."""

from typing import Any

import torch

from opbase import ops
from opbase.frontends.torch.context import context_of, npu
from opbase.frontends.torch.modules import script_line
from opbase.frontends.torch.operators.custom import blank, custom, gradient
from opbase.frontends.torch.torch_npu.calls.vendor import Refused, dtype_argument, vendor
from opbase.runtime.memory.tensor import Tensor

_PLAIN_FORMATS = (0, 2)  # NCHW and ND


@custom("rms_norm(Tensor x, Tensor gamma, float eps) -> (Tensor, Tensor)", has_gradient=True)
def _rms_norm(x: Tensor, gamma: Tensor, eps: float) -> Any:
    return ops.rms_norm(x, gamma, eps=eps, return_rstd=True)


@custom("rms_norm_grad(Tensor grad, Tensor x, Tensor gamma, float eps) -> (Tensor, Tensor)")
def _rms_norm_grad(grad: Tensor, x: Tensor, gamma: Tensor, eps: float) -> Any:
    return ops.rms_norm_grad(grad, x, gamma, eps=eps)


@gradient(_rms_norm, lambda inputs, outputs: inputs)
def _rms_norm_backward(x: Any, gamma: Any, eps: float, grad: Any, _: Any) -> Any:
    rows = (each.flatten(-gamma.ndim) for each in (grad, x, gamma))
    grad_x, grad_gamma = _rms_norm_grad(*rows, eps)
    return grad_x.view(x.shape), grad_gamma.view(gamma.shape)


@vendor("npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def npu_rms_norm(self: torch.Tensor, gamma: torch.Tensor, epsilon: float) -> Any:
    y, rstd = _rms_norm(self, gamma, epsilon)
    return y, rstd.detach()


@custom(
    "add_rms_norm(Tensor a, Tensor b, Tensor gamma, float eps) -> (Tensor, Tensor, Tensor)",
    has_gradient=True,
)
def _add_rms_norm(a: Tensor, b: Tensor, gamma: Tensor, eps: float) -> Any:
    return ops.add_rms_norm(a, b, gamma, eps=eps, return_rstd=True)


@gradient(_add_rms_norm, lambda inputs, outputs: (outputs[1], *inputs[2:]))
def _add_rms_norm_backward(
    total: Any, gamma: Any, eps: float, grad: Any, grad_total: Any, _: Any
) -> Any:
    if grad is None:
        return grad_total, grad_total
    grad_x, grad_gamma = _rms_norm_backward(total, gamma, eps, grad, None)
    grad_x = grad_x if grad_total is None else grad_x + grad_total
    return grad_x, grad_x, grad_gamma


@vendor(
    """npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06)
    -> (Tensor, Tensor, Tensor)"""
)
def npu_add_rms_norm(
    x1: torch.Tensor, x2: torch.Tensor, gamma: torch.Tensor, epsilon: float
) -> Any:
    y, total, rstd = _add_rms_norm(x1, x2, gamma, epsilon)
    return y, rstd.detach(), total


@custom("rope(Tensor x, Tensor cos, Tensor sin, bool inverse) -> Tensor", has_gradient=True)
def _rope(x: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> Any:
    return (ops.rope_grad if inverse else ops.rope)(x, cos, sin, out=blank(x.shape, like=x))


@gradient(_rope, lambda inputs, outputs: inputs[1:])
def _rope_backward(cos: Any, sin: Any, inverse: bool, grad: Any) -> Any:
    return (_rope(grad, cos, sin, not inverse),)


@vendor(
    """npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half',
    Tensor? rotate=None) -> Tensor"""
)
def npu_rotary_mul(
    self: torch.Tensor,
    r1: torch.Tensor,
    r2: torch.Tensor,
    rotary_mode: str,
    rotate: torch.Tensor | None,
) -> torch.Tensor:
    if rotary_mode not in ("half", "interleave"):
        raise Refused(f"rotary_mode={rotary_mode!r}, only 'half' and 'interleave'")
    self = self.contiguous()  # as the vendor's result is
    learns_angles = torch.is_grad_enabled() and (r1.requires_grad or r2.requires_grad)
    if rotate is not None:
        rotated = self @ rotate
    elif rotary_mode == "interleave":
        rotated = torch.stack((-self[..., 1::2], self[..., ::2]), -1).flatten(-2)
    elif learns_angles or self.ndim > 4:
        first, second = self.chunk(2, -1)
        rotated = torch.cat((-second, first), -1)
    else:
        return _rotate_halves(self, r1, r2)
    return (r1 * self + r2 * rotated).to(self.dtype)


def _rotate_halves(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Our kernel takes B,S,N,D. Any axis along which the tables repeat can be its N."""
    shape = x.shape
    x = x[(None,) * (4 - x.ndim)]
    tables = [table.expand(x.shape) for table in (cos, sin)]
    repeats = (n for n in (2, 1, 0) if x.shape[n] == 1 or not any(t.stride(n) for t in tables))
    if (heads := next(repeats, None)) is None:
        x, *tables = (each.reshape(1, -1, 1, shape[-1]) for each in (x, *tables))
        heads = 2
    out = _rope(x.movedim(heads, 2), *[table.select(heads, 0) for table in tables], False)
    return out.movedim(2, heads).reshape(shape)


@custom("swiglu(Tensor x, int axis) -> Tensor", has_gradient=True)
def _swiglu(x: Tensor, axis: int) -> Any:
    return ops.swiglu(x, axis=axis)


@custom("swiglu_grad(Tensor grad, Tensor x) -> Tensor")
def _swiglu_grad(grad: Tensor, x: Tensor) -> Any:
    return ops.swiglu_grad(grad, x)


@gradient(_swiglu, lambda inputs, outputs: inputs)
def _swiglu_backward(x: Any, axis: int, grad: Any) -> Any:
    return (_swiglu_grad(grad.flatten(axis), x.flatten(axis)).view(x.shape),)


@vendor("npu_swiglu(Tensor self, int dim=-1) -> Tensor")
def npu_swiglu(self: torch.Tensor, dim: int) -> Any:
    return _swiglu(self, dim)


@custom("dynamic_quant(Tensor x) -> (Tensor, Tensor)")
def _dynamic_quant(x: Tensor) -> Any:
    return ops.dynamic_quant(x)


@vendor(
    """npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None,
    int? dst_type=None, str quant_mode="pertoken", float dst_type_max=0.0) -> (Tensor, Tensor)"""
)
def npu_dynamic_quant(
    input: torch.Tensor, smooth_scales: torch.Tensor | None, dst_type: int | None
) -> Any:
    dtype_argument("dst_type", dst_type, torch.int8)
    return _dynamic_quant(input if smooth_scales is None else input.float() * smooth_scales)


@vendor(
    """npu_format_cast(Tensor self, int acl_format, *, int? customize_dtype=None,
    int? input_dtype=None) -> Tensor"""
)
def npu_format_cast(self: torch.Tensor, acl_format: int) -> torch.Tensor:
    if acl_format not in _PLAIN_FORMATS:
        note = f"npu_format_cast at {script_line()} left its tensor in ND, and is timed so"
        context_of(npu()).notes[note] = None
    return self.contiguous()
