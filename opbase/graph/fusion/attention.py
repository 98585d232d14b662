"""Standard attention, whole or as matmul, scale, mask, softmax and matmul, becomes flash."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from opbase.core.dtypes import Format
from opbase.graph.fusion.dataflow import Dataflow, name_of
from opbase.graph.fusion.dispatch import dispatch
from opbase.graph.fusion.views import all_or_none, broadcast
from opbase.runtime.launch import Launch
from opbase.runtime.registry import make_operator
from opbase.runtime.tensor import Tensor


def fuse_attention(flow: Dataflow) -> None:
    for launch in flow.each():
        if name_of(launch) == "attention":
            attrs = launch.compiled.operator.attrs
            _dispatch(flow, [launch], launch.inputs, launch.outputs[0], attrs)
        elif _is_plain_product(launch):
            _match(flow, launch)


def _dispatch(
    flow: Dataflow,
    parts: Sequence[Launch],
    inputs: Sequence[Tensor],
    out: Tensor,
    attrs: Mapping[str, Any],
) -> None:
    allowed, reason = dispatch(inputs[:3], "head size")
    if not allowed:
        flow.decline("attention", parts, reason)
        return
    # It saves memory that grows with the square of the length, whatever it does for time.
    flash = make_operator("flash_attention", attrs)
    flow.replace("attention", parts, flash, inputs, [out], reason, even_if_slower=True)


def _match(flow: Dataflow, first: Launch) -> None:
    """Follows the scores from the first product to the second."""
    parts, scale, mask, is_normalized = [first], 1.0, None, False
    matrix = first.outputs[0].shape[-2:]
    while (step := flow.consumer(parts[-1])) is not None:
        scores, name, attrs = parts[-1].outputs[0], name_of(step), step.compiled.operator.attrs
        own = [tensor for tensor in step.inputs if tensor.buffer is scores.buffer]
        if len(own) != 1 or own[0].shape[-2:] != matrix:
            return
        parts.append(step)
        if is_normalized and _is_plain_product(step) and step.inputs[0] is own[0]:
            return _as_flash(flow, parts, scale, mask)
        if step.outputs[0].shape != own[0].shape or not step.outputs[0].dtype.is_float:
            return
        if name == "cast":
            continue
        if is_normalized:
            return
        if name == "softmax" and attrs.get("axis", -1) in (-1, own[0].ndim - 1):
            is_normalized = True
        elif name in ("mul", "div") and attrs.keys() == {"scalar"} and mask is None:
            if not attrs["scalar"] > 0:
                return
            scale *= attrs["scalar"] if name == "mul" else 1 / attrs["scalar"]
        elif name == "add" and len(step.inputs) == 2 and not attrs and mask is None:
            mask = broadcast(next(t for t in step.inputs if t is not own[0]), own[0].shape)
        else:
            return


def _as_flash(flow: Dataflow, parts: Sequence[Launch], scale: float, mask: Tensor | None) -> None:
    first, last = parts[0], parts[-1]
    q = _transposed_if(first.inputs[0], first, "transpose_a")
    k = _swapped(_transposed_if(first.inputs[1], first, "transpose_b"))
    v, out = _transposed_if(last.inputs[1], last, "transpose_b"), last.outputs[0]
    leading = first.outputs[0].shape[:-2]
    if last.compiled.operator.attrs.get("transpose_a") or out.shape[:-2] != leading:
        return
    batch = leading[0] if len(leading) > 1 else 1
    heads = prod(leading) // max(batch, 1)
    # Heads that share keys broadcast them along the last of the leading axes.
    is_grouped = bool(leading) and all(t.ndim < 3 or t.shape[-3] == 1 for t in (k, v))
    keys = (*leading[:-1], 1) if is_grouped else leading
    views = [_by_token(t, each, batch) for t, each in ((q, leading), (k, keys), (v, keys))]
    views.append(_by_token(out, leading, batch))
    if mask is not None:
        views.append(mask.view((batch, heads, *mask.shape[-2:])))
    if (operands := all_or_none(views)) is None:
        flow.decline("attention", parts, "the operands have no view as batch, tokens, heads, size")
        return
    out = operands.pop(3)
    _dispatch(flow, parts, operands, out, {"scale": scale})


def _by_token(tensor: Tensor, leading: tuple[int, ...], batch: int) -> Tensor | None:
    """A batch of matrices as B,S,N,D."""
    matrix = tensor.shape[-2:]
    by_head = broadcast(tensor, (*leading, *matrix)).view((batch, -1, *matrix))
    return by_head and by_head.permute(0, 2, 1, 3)


def _is_plain_product(launch: Launch) -> bool:
    return (
        name_of(launch) == "matmul"
        and len(launch.inputs) == 2
        and launch.compiled.operator.attrs.get("activation") is None
        and all(t.ndim > 1 and t.size and t.format is not Format.NZ for t in launch.inputs)
    )


def _transposed_if(tensor: Tensor, launch: Launch, attribute: str) -> Tensor:
    return _swapped(tensor) if launch.compiled.operator.attrs.get(attribute) else tensor


def _swapped(tensor: Tensor) -> Tensor:
    *leading, rows, cols = range(tensor.ndim)
    return tensor.permute(*leading, cols, rows)
