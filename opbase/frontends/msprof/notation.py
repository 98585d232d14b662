"""A launch of the simulator's own, written as an `Op Name`: `matmul(transpose_b=True)`."""

import ast
import re
import sys
from enum import Enum
from math import copysign, isfinite
from typing import Any

from opbase.core.dtypes import Format
from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout
from opbase.frontends.msprof.mapping import Call
from opbase.frontends.msprof.mapping.matmul import matrix
from opbase.frontends.msprof.rows import Row
from opbase.runtime.launch.compiler import Compiled
from opbase.runtime.operators.registry import freeze

_CANN_TYPES = {
    "adamw": "ApplyAdamWV2", "concat": "ConcatD", "conv2d": "Conv2D", "copy": "TensorMove",
    "conv2d_grad_input": "Conv2DBackpropInput", "conv2d_grad_weight": "Conv2DBackpropFilter",
    "div": "RealDiv", "embedding": "GatherV2", "flash_attention": "FusedInferAttentionScore",
    "flash_attention_grad": "FlashAttentionScoreGrad", "format_cast": "TransData",
    "gather": "GatherV2", "layer_norm": "LayerNormV3", "linear": "MatMulV2",
    "log_softmax": "LogSoftmaxV2", "matmul": "MatMulV2", "max": "ReduceMax", "mean": "ReduceMean",
    "min": "ReduceMin", "quant_matmul": "QuantBatchMatmulV3", "rope": "RotaryPositionEmbedding",
    "rope_grad": "RotaryPositionEmbeddingGrad", "silu": "Swish", "softmax": "SoftmaxV2",
    "kv_cache_write": "ScatterPaKvCache", "mla_attention": "FusedInferAttentionScore",
    "mla_cache_write": "KvRmsNormRopeCache", "moe_combine": "MoeFinalizeRoutingV2",
    "moe_dispatch": "MoeInitRoutingV3", "moe_route": "MoeGatingTopK",
    "weight_quant_matmul": "WeightQuantBatchMatmulV2",
    "sum": "ReduceSum", "swiglu": "SwiGlu", "swiglu_grad": "SwiGluGrad", "where": "SelectV2",
}  # fmt: skip
_WRITTEN = re.compile(r"\w+\(.*\)")


def cann_type(operator: str) -> str:
    """The type under which a real profile lists the same work."""
    return _CANN_TYPES.get(operator) or operator.title().replace("_", "")


def write_call(compiled: Compiled) -> str:
    """The tiling is written only if it is not the default one."""
    operator = compiled.operator
    settings = dict(operator.attrs)
    if compiled.given_tiling:
        settings["tiling"] = dict(compiled.given_tiling)
    # The cells give shapes as stored, which hide the sizes and the order that the kernel saw.
    if images := {
        number: (x.shape, x.format, x.strides)
        for number, x in enumerate(compiled.inputs)
        if x.format.channel_axis and x.as_stored() != Layout.dense(x.shape, x.dtype, x.format)
    }:
        settings["images"] = images
    try:
        words = [f"{key}={_literal(value)!r}" for key, value in settings.items()]
    except TypeError:
        return operator.name
    return f"{operator.name}({', '.join(words)})"


def _literal(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _literal(each) for key, each in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_literal, value))
    if isinstance(value, Enum):
        return str(value)
    if isinstance(value, float) and not isfinite(value):
        return copysign(sys.float_info.max, value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"{value!r} has no literal")


def is_written_call(name: str) -> bool:
    return _WRITTEN.fullmatch(name) is not None


def read_call(row: Row) -> Call:
    """Only literals are read; nothing is run."""
    try:
        parsed = ast.parse(row.name, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        parsed = None
    if not isinstance(parsed, ast.Call):
        raise OpbaseError(f"{row.name[:80]!r} is not a call")
    attrs = {str(word.arg): ast.literal_eval(word.value) for word in parsed.keywords}
    tiling = dict(attrs.pop("tiling", {}))
    inputs = [
        Layout.dense(slot.shape, slot.dtype, Format(slot.format))
        if slot.format in ("NCHW", "NHWC")
        else matrix(slot)
        for slot in row.inputs
    ]
    for number, (shape, format, strides) in attrs.pop("images", {}).items():
        inputs[number] = Layout(shape, inputs[number].dtype, strides, Format(format))
    return Call(row.name.partition("(")[0], tuple(inputs), freeze(attrs), freeze(tiling))
