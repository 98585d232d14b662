"""Three projections of one input, and the RoPE of the first two, become `qkv_matmul`."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd

from opbase.core.layout import Layout
from opbase.core.source import Source
from opbase.graph.fusion.dataflow import Dataflow, name_of
from opbase.graph.fusion.eligibility import eligibility
from opbase.graph.fusion.views import all_or_none
from opbase.runtime.device import device_of
from opbase.runtime.launch.launch import Launch, unplaced
from opbase.runtime.launch.planning import plan_launches
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.operators.registry import make_operator

# With no RoPE to tell the head size, any common divisor of the widths gives the same values.
_USUAL_HEAD_SIZE = 128


def fuse_qkv(flow: Dataflow) -> None:
    by_input: dict[object, list[Launch]] = {}
    for launch in flow.each():
        if _is_projection(flow, launch):
            x = launch.inputs[0]
            key = (x.buffer, x.region, flow.writes_before(launch, x), len(launch.inputs))
            by_input.setdefault(key, []).append(launch)
    for projections in by_input.values():
        while len(projections) >= 3:
            del projections[: 3 if _match(flow, projections[:3]) else 1]


def _match(flow: Dataflow, projections: list[Launch]) -> bool:
    """Whether they have the shapes of q, k and v, fused or not."""
    ropes = {p: rope for p in projections if (rope := _rope_of(flow, p)) is not None}
    tables = {tuple((t.buffer, t.region) for t in rope.inputs[1:]) for rope in ropes.values()}
    if len(ropes) != 2 or len(tables) != 1:
        ropes = {}
    q, k, v = ordered = sorted(projections, key=lambda p: (p not in ropes, -_width(p)))
    biases = [p.inputs[2][(0,) * (p.inputs[2].ndim - 1)] for p in ordered if len(p.inputs) > 2]
    views = _by_head(ordered, ropes)
    if views is None or _width(k) != _width(v) or len({bias.dtype for bias in biases}) > 1:
        return False
    (tokens, *outputs), angles = views, ropes[q].inputs[1:] if ropes else []
    if any(read.overlaps(output) for read in (tokens, *angles) for output in outputs):
        return False
    parts = [*projections, *ropes.values()]
    allowed, reason = eligibility(outputs, "head size" if ropes else "common width")
    if not allowed:
        flow.decline("qkv", parts, reason)
        return True
    copies: list[Launch] = []
    weight = _stacked([_weight_by_rows(p) for p in ordered], copies, q.source)
    inputs = [tokens, weight, *angles, *([_stacked(biases, copies, q.source)] if biases else [])]
    heads = {"heads": outputs[0].shape[2], "kv_heads": outputs[1].shape[2]}
    reason += "; the weights are stacked once, before the first replay" * bool(copies)
    if flow.replace("qkv", parts, make_operator("qkv_matmul", heads), inputs, outputs, reason):
        flow.preparation += copies
    return True


def _by_head(projections: list[Launch], ropes: dict[Launch, Launch]) -> list[Tensor] | None:
    """The input as B,S,H, and the three results as B,S,N,D."""
    x, results = projections[0].inputs[0], [ropes.get(p, p).outputs[0] for p in projections]
    tokens, depth = (1, x.size // x.shape[-1]), gcd(*map(_width, projections), _USUAL_HEAD_SIZE)
    if ropes:
        (batch, length, _, depth), keys = results[0].shape, results[1].shape
        if (*keys[:2], keys[3]) != (batch, length, depth) or batch * length != tokens[1]:
            return None
        tokens = (batch, length)
    if any(_width(projection) % depth for projection in projections):
        return None
    return all_or_none([x.view((*tokens, -1)), *[r.view((*tokens, -1, depth)) for r in results]])


def _is_projection(flow: Dataflow, launch: Launch) -> bool:
    if name_of(launch) not in ("linear", "matmul"):
        return False
    (x, *weights), attrs = launch.inputs, launch.compiled.operator.attrs
    return (
        not any(value for key, value in attrs.items() if key != "transpose_b")
        and weights[0].ndim == 2
        and all(t.size and not t.format.is_blocked for t in (x, *weights))
        and all(map(flow.is_constant, weights))
    )


def _rope_of(flow: Dataflow, projection: Launch) -> Launch | None:
    rope = flow.consumer(projection)
    if rope is None or name_of(rope) != "rope":
        return None
    own = [tensor.buffer is projection.outputs[0].buffer for tensor in rope.inputs]
    return rope if own == [True, False, False] else None


def _width(projection: Launch) -> int:
    return projection.outputs[0].shape[-1]


def _weight_by_rows(projection: Launch) -> Tensor:
    weight, attrs = projection.inputs[1], projection.compiled.operator.attrs
    is_by_rows = name_of(projection) == "linear" or attrs.get("transpose_b")
    return weight if is_by_rows else weight.permute(1, 0)


def _stacked(pieces: Sequence[Tensor], copies: list[Launch], source: Source) -> Tensor:
    """The pieces along their first axis: a view if they lie so already, and else a copy."""
    first = pieces[0]
    shape = (sum(piece.shape[0] for piece in pieces), *first.shape[1:])
    starts = [sum(piece.shape[0] for piece in pieces[:n]) for n in range(len(pieces))]
    step = first.strides[0] * first.dtype.itemsize
    if all(
        (p.buffer, p.strides, p.offset)
        == (first.buffer, first.strides, first.offset + start * step)
        for p, start in zip(pieces, starts, strict=True)
    ):
        return first.strided(shape, first.strides)
    axes: tuple[int, ...]
    if first.strides[0] < first.strides[-1]:
        stack = unplaced(device_of(first), Layout.dense(shape[::-1], first.dtype), source)
        stack, axes = stack.permute(1, 0), (1, 0)
    else:
        stack = unplaced(device_of(first), Layout.dense(shape, first.dtype), source)
        axes = tuple(range(first.ndim))
    for piece, start in zip(pieces, starts, strict=True):
        rows, target = (t.permute(*axes) for t in (piece, stack[start : start + piece.shape[0]]))
        copy = make_operator("copy", {})
        copies += plan_launches(device_of(first), copy, [rows], [target], (), source)[0]
    return stack
