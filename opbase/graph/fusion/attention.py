"""Standard attention, whole or as matmul, scale, mask, softmax and matmul, becomes flash."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import inf, prod
from typing import Any

from opbase.graph.fusion.dataflow import Dataflow, name_of
from opbase.graph.fusion.dispatch import dispatch
from opbase.graph.fusion.views import all_or_none, broadcast
from opbase.ops.elementwise import Elementwise
from opbase.ops.tensor.shapes import Transpose
from opbase.runtime.launch.launch import Launch
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.operators.registry import make_operator


def fuse_attention(flow: Dataflow) -> None:
    for launch in flow.each():
        if name_of(launch) == "attention":
            attrs = launch.compiled.operator.attrs
            _dispatch(flow, [launch], launch.inputs, launch.outputs[0], attrs)
        elif _is_plain_product(launch) and (path := _path(flow, launch)):
            try:
                _as_flash(flow, path)
            except _UnmatchedError as reason:
                flow.decline("attention", path, str(reason))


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


class _UnmatchedError(Exception):
    """It is attention, in a form that the fused kernel does not have."""


def _path(flow: Dataflow, first: Launch) -> list[Launch] | None:
    """The launches that the scores pass, from the first product over a softmax to the second."""
    path, matrix, is_normalized = [first], first.outputs[0].shape[-2:], False
    while (step := flow.consumer(path[-1])) is not None:
        own = [tensor for tensor in step.inputs if tensor.buffer is path[-1].outputs[0].buffer]
        if len(own) != 1 or own[0].shape[-2:] != matrix:
            return None
        path.append(step)
        if is_normalized and _is_plain_product(step):
            is_left = step.inputs[0] is own[0] and not _attr(step, "transpose_a")
            return path if is_left else None
        if step.outputs[0].shape != own[0].shape or not step.outputs[0].dtype.is_float:
            return None
        if name_of(step) == "softmax" and not is_normalized:
            is_normalized = True
        elif not isinstance(step.compiled.operator, Elementwise):
            return None
    return None


def _scale_and_mask(flow: Dataflow, path: Sequence[Launch]) -> tuple[float, Tensor | None]:
    scale, mask, is_normalized = 1.0, None, False
    for before, step in pairwise(path[:-1]):
        name, attrs, shape = name_of(step), step.compiled.operator.attrs, step.outputs[0].shape
        others = [t for t in step.inputs if t.buffer is not before.outputs[0].buffer]
        if name == "cast":
            continue
        if is_normalized:
            raise _UnmatchedError(f"{name} comes after the softmax")
        if name == "softmax":
            if attrs.get("axis", -1) not in (-1, len(shape) - 1):
                raise _UnmatchedError("the softmax is not over the last axis")
            is_normalized = True
        elif name in ("mul", "div"):
            if not (attrs.get("scalar") or 0) > 0 or (mask is not None and mask.dtype.is_float):
                raise _UnmatchedError("a scale must be a positive `scalar`, before any added mask")
            scale *= attrs["scalar"] if name == "mul" else 1 / attrs["scalar"]
        elif name in ("add", "where") and others and mask is None:
            if name == "where" and not _is_minus_infinity(flow, step, step.inputs[2]):
                raise _UnmatchedError("the last input of where must be a fill of -inf in the graph")
            mask = broadcast(others[0], shape)
        else:
            raise _UnmatchedError(f"{name} is neither a scale nor the one mask")
    return scale, mask


def _is_minus_infinity(flow: Dataflow, reader: Launch, tensor: Tensor) -> bool:
    """An uploaded constant could change, and a finite one counts where a whole row is hidden."""
    fill = flow.producer(reader, tensor)
    return fill is not None and name_of(fill) == "fill" and _attr(fill, "value") == -inf


def _as_flash(flow: Dataflow, path: Sequence[Launch]) -> None:
    first, last, parts = path[0], path[-1], [*path]
    scale, mask = _scale_and_mask(flow, path)
    leading = first.outputs[0].shape[:-2]
    if last.outputs[0].shape[:-2] != leading:
        raise _UnmatchedError("the values have other leading axes than the scores")
    for step in (step for step in path if name_of(step) == "where"):
        fill = flow.producer(step, step.inputs[2])
        if fill is not None and flow.consumer(fill) is step:
            parts.append(fill)
    q, k, v = (_operand(flow, *each, last, parts) for each in ((first, 0), (first, 1), (last, 1)))
    k, out = _swapped(k), _result(flow, last, parts)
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
        raise _UnmatchedError("the operands have no view as batch, tokens, heads, size")
    out = operands.pop(3)
    _dispatch(flow, parts, operands, out, {"scale": scale})


def _operand(
    flow: Dataflow, product: Launch, number: int, last: Launch, parts: list[Launch]
) -> Tensor:
    """As the product multiplies it. Transposes that only it needs become views, and parts."""
    reader, tensor = product, product.inputs[number]
    axes = [*range(tensor.ndim)]
    while (
        (transpose := flow.producer(reader, tensor)) is not None
        and (order := _order(transpose))
        and transpose.outputs[0].shape == tensor.shape
        and flow.consumer(transpose) is reader
        and flow.can_move(transpose, last, parts)
    ):
        parts += [transpose] * (transpose not in parts)
        reader, tensor, axes = transpose, transpose.inputs[0], [order[axis] for axis in axes]
    tensor = tensor.permute(*axes)
    return _swapped(tensor) if _attr(product, ("transpose_a", "transpose_b")[number]) else tensor


def _result(flow: Dataflow, product: Launch, parts: list[Launch]) -> Tensor:
    """Where the product's result goes, which may be through a transpose."""
    out, transpose = product.outputs[0], flow.consumer(product)
    if transpose is None or not (order := _order(transpose)):
        return out
    if transpose.inputs[0].shape != out.shape or order[-1] != out.ndim - 1:
        return out
    if not flow.can_move(transpose, product, parts):
        return out
    parts.append(transpose)
    return transpose.outputs[0].permute(*map(order.index, range(out.ndim)))


def _order(launch: Launch) -> list[int]:
    """The axes of a transpose that a view can stand for. More axes might no longer be joined."""
    operator, tensors = launch.compiled.operator, (*launch.inputs, *launch.outputs)
    if not isinstance(operator, Transpose) or launch.compiled.given_tiling:
        return []
    is_plain = all(tensor.ndim <= 4 and not tensor.format.is_blocked for tensor in tensors)
    return operator.order(tensors[0].ndim) if is_plain else []


def _by_token(tensor: Tensor, leading: tuple[int, ...], batch: int) -> Tensor | None:
    """A batch of matrices as B,S,N,D."""
    matrix = tensor.shape[-2:]
    by_head = broadcast(tensor, (*leading, *matrix)).view((batch, -1, *matrix))
    return None if by_head is None else by_head.permute(0, 2, 1, 3)


def _is_plain_product(launch: Launch) -> bool:
    return (
        name_of(launch) == "matmul"
        and len(launch.inputs) == 2
        and _attr(launch, "activation") is None
        and all(t.ndim > 1 and t.size and not t.format.is_blocked for t in launch.inputs)
    )


def _attr(launch: Launch, name: str) -> Any:
    return launch.compiled.operator.attrs.get(name)


def _swapped(tensor: Tensor) -> Tensor:
    *leading, rows, cols = range(tensor.ndim)
    return tensor.permute(*leading, cols, rows)
