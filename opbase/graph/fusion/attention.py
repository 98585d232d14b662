"""Standard attention, whole or as matmul, scale, mask, softmax and matmul, becomes flash."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from math import inf, prod
from typing import Any

from opbase.graph.fusion.dataflow import Dataflow, name_of
from opbase.graph.fusion.eligibility import eligibility
from opbase.graph.fusion.views import all_or_none, broadcast
from opbase.ops.elementwise import Elementwise
from opbase.ops.tensor.shapes import Transpose
from opbase.runtime.launch.launch import Launch
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.operators.registry import make_operator

_LONGEST_CHAIN = 8  # of launches between a softmax and either of its matmuls


def fuse_attention(flow: Dataflow) -> None:
    explained: set[Launch] = set()
    for launch in flow.each():
        if name_of(launch) == "attention":
            attrs = launch.compiled.operator.attrs
            _replace_if_eligible(flow, [launch], launch.inputs, launch.outputs[0], attrs)
        elif _is_plain_matmul(launch) and (path := _path(flow, launch)):
            explained.update(path)
            try:
                _as_flash(flow, path)
            except _UnmatchedError as reason:
                flow.decline("attention", path, str(reason))
    for launch in flow.each():
        if name_of(launch) == "softmax" and launch not in explained:
            _explain(flow, launch)


def _explain(flow: Dataflow, softmax: Launch) -> None:
    """Says why a softmax between two matmuls does not even have the form of attention."""
    size = softmax.outputs[0].size

    def before(launch: Launch) -> Iterable[Launch | None]:
        return (flow.producer(launch, each) for each in launch.inputs if each.size == size)

    def after(launch: Launch) -> Iterable[Launch | None]:
        return flow.readers(launch.outputs[0]) if launch.outputs[0].size == size else ()

    first, last = (_to_matmul([softmax], neighbours) for neighbours in (before, after))
    if first and last:
        path = [*reversed(first), *last[1:]]
        shared = [name_of(step) for step in path[:-1] if flow.consumer(step) is None]
        odd = [name_of(step) for step in path[1:-1] if step is not softmax and not _is_step(step)]
        reason = "a matmul has a bias, or the scores change their shape on the way"
        reason = f"{odd[0]} is neither a scale nor a mask" if odd else reason
        reason = f"the result of {shared[0]} is needed elsewhere too" if shared else reason
        flow.decline("attention", path, reason)


def _to_matmul(
    chain: list[Launch], neighbours: Callable[[Launch], Iterable[Launch | None]]
) -> list[Launch] | None:
    if name_of(chain[-1]) == "matmul":
        return chain
    for step in neighbours(chain[-1]) if len(chain) < _LONGEST_CHAIN else ():
        if (
            step is not None
            and step not in chain
            and (found := _to_matmul([*chain, step], neighbours))
        ):
            return found
    return None


def _is_step(launch: Launch) -> bool:
    return isinstance(launch.compiled.operator, Elementwise)


def _replace_if_eligible(
    flow: Dataflow,
    parts: Sequence[Launch],
    inputs: Sequence[Tensor],
    out: Tensor,
    attrs: Mapping[str, Any],
) -> None:
    allowed, reason = eligibility(inputs[:3], "head size")
    if not allowed:
        flow.decline("attention", parts, reason)
        return
    # It saves memory that grows with the square of the length, whatever it does for time.
    flash = make_operator("flash_attention", attrs)
    flow.replace("attention", parts, flash, inputs, [out], reason, compare_times=False)


class _UnmatchedError(Exception):
    """It is attention, in a form that the fused kernel does not have."""


def _path(flow: Dataflow, first: Launch) -> list[Launch] | None:
    """The launches that the scores pass, from the first matmul over a softmax to the second."""
    path, matrix, is_normalized = [first], first.outputs[0].shape[-2:], False
    while (step := flow.consumer(path[-1])) is not None:
        own = [tensor for tensor in step.inputs if tensor.buffer is path[-1].outputs[0].buffer]
        if len(own) != 1 or own[0].shape[-2:] != matrix:
            return None
        path.append(step)
        if is_normalized and _is_plain_matmul(step):
            is_left = step.inputs[0] is own[0] and not _attr(step, "transpose_a")
            return path if is_left else None
        if step.outputs[0].shape != own[0].shape or not step.outputs[0].dtype.is_float:
            return None
        if name_of(step) == "softmax" and not is_normalized:
            is_normalized = True
        elif not _is_step(step):
            return None
    return None


def _scale_and_mask(flow: Dataflow, path: Sequence[Launch]) -> tuple[float, Tensor | None]:
    scale, mask, is_normalized = 1.0, None, False
    for before, step in pairwise(path[:-1]):
        name, attrs, shape = name_of(step), step.compiled.operator.attrs, step.outputs[0].shape
        others = [t for t in step.inputs if t.buffer is not before.outputs[0].buffer]
        if name == "cast" or (is_normalized and _is_guard(step)):
            continue
        if is_normalized:
            raise _UnmatchedError(f"{name} comes after the softmax")
        if name == "softmax":
            if attrs.get("axis", -1) not in (-1, len(shape) - 1):
                raise _UnmatchedError("the softmax is not over the last axis")
            is_normalized = True
        elif name in ("mul", "div"):
            is_factor = name == "mul" or not attrs.get("scalar_first")
            if not (is_factor and (attrs.get("scalar") or 0) > 0) or (
                mask is not None and mask.dtype.is_float
            ):
                raise _UnmatchedError("a scale must be a positive `scalar`, before any added mask")
            scale *= attrs["scalar"] if name == "mul" else 1 / attrs["scalar"]
        elif name in ("add", "where") and others and mask is None:
            if name == "where" and not _is_minus_infinity(flow, step, step.inputs[2]):
                raise _UnmatchedError("the last input of where must be a fill of -inf in the graph")
            mask = broadcast(others[0], shape)
        else:
            raise _UnmatchedError(f"{name} is neither a scale nor the one mask")
    return scale, mask


def _is_guard(launch: Launch) -> bool:
    """Exporters put zeros for the NaN that softmax gives a row whose keys are all hidden."""
    return name_of(launch) == "nan_to_num" and not _attr(launch, "nan")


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
    guard = {"zero_hidden_rows": True} if any(map(_is_guard, path)) else {}
    _replace_if_eligible(flow, parts, operands, out, {"scale": scale, **guard})


def _operand(
    flow: Dataflow, matmul: Launch, number: int, last: Launch, parts: list[Launch]
) -> Tensor:
    """As the matmul multiplies it. Transposes that only it needs become views, and parts."""
    reader, tensor = matmul, matmul.inputs[number]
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
    return _swapped(tensor) if _attr(matmul, ("transpose_a", "transpose_b")[number]) else tensor


def _result(flow: Dataflow, matmul: Launch, parts: list[Launch]) -> Tensor:
    """Where the matmul's result goes, which may be through a transpose."""
    out, transpose = matmul.outputs[0], flow.consumer(matmul)
    if transpose is None or not (order := _order(transpose)):
        return out
    if transpose.inputs[0].shape != out.shape or order[-1] != out.ndim - 1:
        return out
    if not flow.can_move(transpose, matmul, parts):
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


def _is_plain_matmul(launch: Launch) -> bool:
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
