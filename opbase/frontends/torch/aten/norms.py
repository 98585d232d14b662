"""Norms, forward and backward. Their statistics are float32."""

from collections.abc import Sequence

from opbase.core.dtypes import DType
from opbase.frontends.torch.aten.arguments import require
from opbase.frontends.torch.aten.table import entry
from opbase.ops.decompositions.calls import cast, filled, launch, launch_all, reshaped
from opbase.ops.decompositions.norms import as_rows, parameters, row_norm
from opbase.runtime.memory.tensor import Tensor

Optional = Tensor | None
Gradients = tuple[Optional, ...]


def _first_axis(x: Tensor, shape: Sequence[int], *affine: Optional) -> int:
    rows = [x.shape[x.ndim - len(shape) :], *[each.shape for each in affine if each is not None]]
    require(shape and all(row == tuple(shape) for row in rows), "the shapes do not match")
    return x.ndim - len(shape)


def _wanted(
    gradients: Sequence[Tensor], likes: Sequence[Optional], mask: Sequence[bool]
) -> Gradients:
    """Each in the shape and dtype of its tensor, if that is given."""
    return tuple(
        None if not wanted else grad if x is None else reshaped(cast(grad, x.dtype), x.shape)
        for grad, x, wanted in zip(gradients, likes, mask, strict=True)
    )


@entry("native_layer_norm")
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Optional, bias: Optional, eps: float
) -> tuple[Tensor, ...]:
    axis = _first_axis(x, shape, weight, bias)
    return tuple(row_norm("layer_norm_train", x, axis, weight, bias, eps))


@entry("native_layer_norm_backward")
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Optional,
    bias: Optional,
    mask: Sequence[bool],
) -> Gradients:
    axis = _first_axis(x, shape)
    operands = as_rows(grad, axis), as_rows(x, axis), as_rows(mean, 0), as_rows(rstd, 0)
    gradients = launch_all("layer_norm_grad", *operands, *parameters(weight, None))
    return _wanted(gradients, (x, weight, bias), mask)


@entry("_fused_rms_norm")
def rms_norm(x: Tensor, shape: Sequence[int], weight: Optional, eps: float | None) -> Gradients:
    axis = _first_axis(x, shape, weight)
    eps = float(DType.FLOAT32.finfo.eps) if eps is None else eps
    return tuple(row_norm("rms_norm", x, axis, weight, None, eps, return_rstd=True))


@entry("_fused_rms_norm_backward")
def rms_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    rstd: Tensor,
    weight: Optional,
    mask: Sequence[bool],
) -> Gradients:
    axis = _first_axis(x, shape)
    factors = as_rows(filled(shape, 1, x.dtype) if weight is None else weight, 0)
    gradients = launch_all("rms_norm_grad", as_rows(grad, axis), as_rows(x, axis), factors, rstd)
    return _wanted(gradients, (x, weight), mask)


@entry("native_group_norm")
def group_norm(
    x: Tensor, weight: Optional, bias: Optional, n: int, c: int, rest: int, groups: int, eps: float
) -> Gradients:
    operands = reshaped(x, (n, c, rest)), *parameters(weight, bias)
    y, *statistics = launch_all("group_norm_train", *operands, num_groups=groups, eps=eps)
    return reshaped(y, x.shape), *[reshaped(each, (n, groups)) for each in statistics]


@entry("native_group_norm_backward")
def group_norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Optional,
    n: int,
    c: int,
    rest: int,
    groups: int,
    mask: Sequence[bool],
) -> Gradients:
    operands = *[reshaped(each, (n, c, rest)) for each in (grad, x)], as_rows(mean, 0)
    gradients = launch_all(
        "group_norm_grad", *operands, as_rows(rstd, 0), weight, num_groups=groups
    )
    return _wanted(gradients, (x, weight, weight), mask)


@entry("native_batch_norm", "_native_batch_norm_legit")
def batch_norm(
    x: Tensor,
    weight: Optional,
    bias: Optional,
    mean: Optional,
    variance: Optional,
    training: bool,
    momentum: float,
    eps: float,
) -> Gradients:
    require(x.ndim > 1 and (mean is None) == (variance is None), "the operands do not match")
    if mean is not None:
        weight = filled(mean.shape, 1, mean.dtype) if weight is None else weight
        bias = filled(mean.shape, 0, mean.dtype) if bias is None else bias
    operands = x, *parameters(weight, bias), mean, variance
    if training:
        return tuple(launch_all("batch_norm_train", *operands, momentum=momentum, eps=eps)[:3])
    require(mean is not None, "it has no running statistics")
    nothing = [x.strided((0,), (1,))] * 2
    return launch("batch_norm", *operands, eps=eps), *nothing


entry("_native_batch_norm_legit.no_stats")(
    lambda x, weight, bias, *options: batch_norm(x, weight, bias, None, None, *options)
)
entry("_native_batch_norm_legit_no_training")(
    lambda x, weight, bias, mean, var, *more: batch_norm(x, weight, bias, mean, var, False, *more)
)


@entry("native_batch_norm_backward")
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Optional,
    running_mean: Optional,
    running_variance: Optional,
    mean: Optional,
    rstd: Optional,
    training: bool,
    eps: float,
    mask: Sequence[bool],
) -> Gradients:
    if not training and running_variance is not None:
        variance = cast(running_variance, DType.FLOAT32)
        mean, rstd = running_mean, launch("rsqrt", launch("add", variance, scalar=eps))
    require(mean is not None and rstd is not None, "it has no statistics")
    gradients = launch_all("batch_norm_grad", grad, x, mean, rstd, weight, frozen=not training)
    return _wanted(gradients, (x, weight, weight), mask)
