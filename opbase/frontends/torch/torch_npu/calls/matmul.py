"""Quantised and grouped matmuls."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from opbase import ops
from opbase.core.dtypes import DType
from opbase.frontends.torch.operators.custom import custom
from opbase.frontends.torch.torch_npu.calls.vendor import Refused, dtype_argument, vendor
from opbase.ops.decompositions.matmuls import as_stored
from opbase.runtime.memory.tensor import Tensor

Tensors = Sequence[torch.Tensor] | None
_ACTIVATIONS = {0: None, 1: "relu"}
_HALVES = (torch.float16, torch.bfloat16)


@custom(
    "quant_matmul(Tensor a, Tensor b, Tensor? scale, Tensor? row_scale, "
    "Tensor? bias, ScalarType dtype) -> Tensor"
)
def _quant_matmul(a: Tensor, b: Tensor, *rest: Any) -> Any:
    b, transpose_b = as_stored(b)
    scale, row_scale, bias, dtype = rest
    if scale is None:
        return ops.matmul(a, b, bias, transpose_b=transpose_b)
    if row_scale is None and bias is not None and bias.dtype.is_float:
        row_scale = ops.fill(shape=a.shape[:-1], dtype=DType.FLOAT32, value=1)
    optional = [each for each in (row_scale, bias) if each is not None]
    return ops.quant_matmul(a, b, scale, *optional, transpose_b=transpose_b, out_dtype=dtype)


@vendor(
    """npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None,
    Tensor? pertoken_scale=None, Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None,
    int? x2_dtype=None, int? pertoken_scale_dtype=None, int? scale_dtype=None,
    int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor"""
)
def npu_quant_matmul(
    x1: torch.Tensor,
    x2: torch.Tensor,
    scale: torch.Tensor,
    offset: torch.Tensor | None,
    pertoken_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    output_dtype: int | None,
) -> torch.Tensor:
    dtype = dtype_argument(
        "output_dtype", output_dtype, torch.int8, torch.int32, *_HALVES, torch.float32
    )
    if x1.dtype is not torch.int8 or x2.dtype is not torch.int8:
        raise Refused(f"operands of {x1.dtype} and {x2.dtype}, only int8")
    if offset is not None and dtype is not torch.int8:
        raise Refused("an offset, unless the result is int8")
    if bias is not None and bias.numel() != bias.shape[-1]:
        raise Refused("a bias for each of the batch")
    bias = None if bias is None else bias.flatten()
    if dtype is torch.int32:  # the accumulators, to which the vendor applies no scale either
        if pertoken_scale is not None:
            raise Refused("pertoken_scale with an int32 result")
        return _quant_matmul(x1, x2, None, None, bias, dtype)
    rows = None if pertoken_scale is None else _row_scales(pertoken_scale, x1.shape[:-1])
    wide = dtype if dtype.is_floating_point else torch.float32
    out = _quant_matmul(x1, x2, _float_scale(scale), rows, bias, wide)
    if dtype is torch.int8:
        return (out if offset is None else out.add_(offset)).round_().clamp_(-128, 127).to(dtype)
    return out


def _row_scales(scales: torch.Tensor, rows: torch.Size) -> torch.Tensor:
    return scales.reshape(rows) if scales.numel() == rows.numel() else scales.expand(rows)


def _float_scale(scale: torch.Tensor) -> torch.Tensor:
    if not scale.is_floating_point():
        raise Refused("a scale packed by npu_trans_quant_param; pass the float scale itself")
    return scale.float()


@custom(
    "grouped_matmul(Tensor x, Tensor weight, Tensor ends, Tensor? bias, str? activation) -> Tensor"
)
def _grouped_matmul(x: Tensor, weight: Tensor, *rest: Any) -> Any:
    weight, transpose_b = as_stored(weight)
    *tensors, activation = rest
    options = {"transpose_b": transpose_b, "activation": activation, "padded": True}
    return ops.grouped_matmul(x, weight, *tensors, **options)


@custom(
    "quant_grouped_matmul(Tensor x, Tensor weight, Tensor ends, Tensor scale, "
    "Tensor row_scale, ScalarType dtype) -> Tensor"
)
def _quant_grouped_matmul(x: Tensor, weight: Tensor, *rest: Any) -> Any:
    weight, transpose_b = as_stored(weight)
    *tensors, dtype = rest
    options = {"transpose_b": transpose_b, "out_dtype": dtype, "padded": True}
    return ops.quant_grouped_matmul(x, weight, *tensors, **options)


_GROUPED = """Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None,
    Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None,
    Tensor[]? per_token_scale=None, {}? group_list=None, Tensor[]? activation_input=None,
    Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None,
    int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0"""


@vendor(
    f"""npu_grouped_matmul({_GROUPED.format("Tensor")}, int[]? tuning_config=None,
    int? output_dtype=None, int? x_dtype=None, int? weight_dtype=None, int? scale_dtype=None,
    int? per_token_scale_dtype=None) -> Tensor[]""",
    f"""npu_grouped_matmul.List({_GROUPED.format("int[]")}, ScalarType? output_dtype=None)
    -> Tensor[]""",
)
def npu_grouped_matmul(
    x: Sequence[torch.Tensor],
    weight: Sequence[torch.Tensor],
    bias: Tensors,
    scale: Tensors,
    per_token_scale: Tensors,
    group_list: torch.Tensor | list[int] | None,
    split_item: int | None,
    group_type: int | None,
    group_list_type: int | None,
    act_type: int | None,
    output_dtype: int | torch.dtype | None,
) -> list[torch.Tensor]:
    if group_type not in (None, -1, 0):
        raise Refused(f"group_type={group_type}, only groups of rows")
    if group_list_type not in (None, 0, 1):
        raise Refused(f"group_list_type={group_list_type}, only ends (0) and counts (1)")
    if (act_type := act_type or 0) not in _ACTIVATIONS:
        raise Refused(f"act_type={act_type}, only none (0) and ReLU (1)")
    if split_item not in (None, 0, 1, 2, 3):
        raise Refused(f"split_item={split_item}")
    is_joined, are_counts = split_item in (2, 3), group_list_type == 1
    if len(x) == len(weight) == 1 and weight[0].ndim == 3 and group_list is not None:
        if not is_joined:
            raise Refused("a weight with an axis of groups unless split_item is 2 or 3")
        ends = torch.as_tensor(group_list, device=x[0].device)
        ends = ends.cumsum(0) if are_counts else ends
        options = bias, scale, per_token_scale
        firsts = [each[0] if each else None for each in options]
        return [
            _in_one_kernel(x[0], weight[0], ends, *firsts, _ACTIVATIONS[act_type], output_dtype)
        ]

    if scale or per_token_scale or not x[0].is_floating_point():
        raise Refused("quantisation with a list of weights; stack them")
    dtype_argument("output_dtype", output_dtype, x[0].dtype)
    if len(x) == 1 and group_list is not None:
        bounds = group_list if isinstance(group_list, list) else group_list.tolist()
        bounds = [*accumulate(bounds)] if are_counts else bounds
        x = [x[0][start:end] for start, end in zip([0, *bounds], bounds, strict=False)]
    outs = [
        rows @ matrix if added is None else (rows @ matrix + added).to(rows.dtype)
        for rows, matrix, added in zip(x, weight, bias or [None] * len(x), strict=True)
    ]
    outs = [out.relu() for out in outs] if act_type else outs
    return [torch.cat(outs)] if is_joined else outs


def _in_one_kernel(x: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor, *rest: Any) -> Any:
    bias, scale, row_scale, activation, output_dtype = rest
    if scale is None:
        if row_scale is not None:
            raise Refused("per_token_scale without scale")
        if x.is_floating_point():
            dtype_argument("output_dtype", output_dtype, x.dtype)
        else:
            dtype_argument("output_dtype", output_dtype or torch.int8, torch.int32)
        return _grouped_matmul(x, weight, ends, bias, activation)
    if bias is not None or activation is not None:
        raise Refused("a bias or an activation together with scale")
    dtype = dtype_argument("output_dtype", output_dtype or x.dtype, *_HALVES)
    row_scale = x.new_ones(len(x), dtype=torch.float32) if row_scale is None else row_scale
    return _quant_grouped_matmul(x, weight, ends, _float_scale(scale), row_scale, dtype)
