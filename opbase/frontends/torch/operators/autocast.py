"""`torch.autocast("npu")`, with the dtypes that PyTorch chooses on a GPU."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opbase.frontends.torch.signatures import Signature, overload

_LOWER = """_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot
    linear addbmm baddbmm bmm chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell scaled_dot_product_attention"""
_FLOAT32 = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm
    group_norm frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss
    cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss
    huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm
    logsumexp upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d
    _upsample_nearest_exact2d upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
    _upsample_bicubic2d_aa norm.Scalar norm.ScalarOpt_dim"""
_FLOAT32_RESULT = """prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
    linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList"""
_WIDEST = (
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
)

_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
# A weight is converted once in an autocast block. The weight is held so that its id stays its own.
_weights: dict[tuple[int, torch.dtype, bool], tuple[torch.Tensor, torch.Tensor]] = {}


def _is_eligible(value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_float and value.is_npu and value.dtype is not torch.float64


def _cast(dtype: torch.dtype, value: Any) -> Any:
    if isinstance(value, list):
        return [_cast(dtype, each) for each in value]
    if not _is_eligible(value) or value.dtype is dtype:
        return value
    is_weight = value.dtype is torch.float32 and value.requires_grad and value.is_leaf
    if not (is_weight and torch.is_autocast_cache_enabled() and not value._is_view()):
        return value.to(dtype)
    key = id(value), dtype, torch.is_grad_enabled()
    if key not in _weights:
        _weights[key] = value, value.to(dtype)
    return _weights[key][1]


def _in_dtype(op: Any, choose: Callable[[Any], torch.dtype], *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        cast = partial(_cast, choose(args))
        return op(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})


def _widest(args: Any) -> torch.dtype:
    dtypes = [each.dtype for each in tree_leaves(args) if _is_eligible(each)]
    return reduce(torch.promote_types, dtypes, torch.get_autocast_dtype("npu"))


def _giving_float32(signature: Signature, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        if _is_eligible(args[0]) and signature.bind(args, kwargs)["dtype"] is None:
            kwargs["dtype"] = torch.float32
        return signature.op(*args, **kwargs)


def kernels() -> dict[Any, Callable[..., Any]]:
    choices: dict[str, Callable[[Any], torch.dtype]] = {
        _LOWER: lambda _: torch.get_autocast_dtype("npu"),
        _FLOAT32: lambda _: torch.float32,
        _WIDEST: _widest,
    }
    table: dict[Any, Callable[..., Any]] = {
        op: partial(_in_dtype, op, choose)
        for names, choose in choices.items()
        for op in map(overload, names.split())
    }
    results = map(overload, _FLOAT32_RESULT.split())
    return table | {op: partial(_giving_float32, Signature(op)) for op in results}


def forget_weights() -> None:
    _weights.clear()
