"""Nodes that are worked out at import: shape arithmetic, and whatever only touches constants."""

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError
from opbase.frontends.onnx.file import Constant
from opbase.frontends.onnx.node import Node, Site

_READ_ONLY_SHAPES = ("Shape", "Size")
# Their results differ from run to run, or they hold graphs of their own.
_NEVER_FOLDED = ("Random", "Bernoulli", "Multinomial", "Loop", "Scan")
_MOST_ELEMENTS = 1 << 28  # of a constant that is made from a shape


def foldable(nodes: Sequence[Node], constants: set[str]) -> set[Node]:
    """The nodes that can be folded, given the names of the weights."""
    known, folded = constants | {""}, set()
    for node in nodes:
        read = node.inputs[:1] if node.kind == "CastLike" else node.inputs
        is_constant = node.proto and known.issuperset(read) and _can_fold(node.kind)
        if is_constant or node.kind in _READ_ONLY_SHAPES:
            known.update(node.outputs)
            folded.add(node)
    return folded


@cache
def _can_fold(kind: str) -> bool:
    return onnx.defs.has(kind) and not kind.startswith(_NEVER_FOLDED)


def fold(site: Site) -> list[Constant]:
    node = site.node
    if node.kind == "Shape":
        sizes = site.shape(0)[node.attrs.get("start") : node.attrs.get("end")]
        return [Constant.of(np.array(sizes, np.int64))]
    if node.kind == "Size":
        return [Constant.of(np.int64(prod(site.shape(0))))]
    if node.kind == "CastLike":
        return [Constant.of(site.known(0).astype(_host_dtype(site, 1)))]
    if node.kind == "If":
        return [Constant.of(site.known(position)) for position in taken_results(site)]
    if node.kind == "Identity" and isinstance(same := site.value(0), Constant):
        return [same]
    assert node.proto is not None
    inputs = {name: site.known(n) for n, name in enumerate(node.proto.input) if name}
    if node.kind == "ConstantOfShape":  # as a view, since some files make their weights this way
        fill = (
            numpy_helper.to_array(node.attrs["value"]) if "value" in node.attrs else np.float32(0)
        )
        return [Constant.of(np.broadcast_to(fill.reshape(()), site.known(0).tolist()))]
    _check_size(node, [*inputs.values()])
    return [Constant.of(result) for result in _evaluate(node.proto, inputs, site.opset)]


def taken_results(site: Site) -> range:
    """Which inputs of an If are the results of the branch that its condition picks."""
    count = len(site.node.outputs)
    first = 1 if site.known(0).item() else 1 + count
    return range(first, first + count)


def _host_dtype(site: Site, position: int) -> Any:
    """The dtype that an input most likely has in the file, whatever it has on the chip."""
    value, dtype = site.value(position), site.dtype(position)
    if isinstance(value, Constant):
        return value.dtype
    if dtype.is_float and site.values.floats is not None:
        return np.float32
    return site.values.stood_for.get(site.name(position), dtype.numpy)


def _check_size(node: Node, inputs: list[Array]) -> None:
    size: float = max((each.size for each in inputs if not all(each.strides)), default=0)
    if node.kind in ("Expand", "Tile") and inputs:
        size = prod(inputs[-1].ravel().tolist()) * (inputs[0].size if node.kind == "Tile" else 1)
    elif node.kind == "Range" and len(inputs) == 3 and inputs[2]:
        size = (inputs[1].item() - inputs[0].item()) / inputs[2].item()
    if size > _MOST_ELEMENTS:
        raise OpbaseError(
            f"it makes a constant of {size:,.0f} elements, and the limit is {_MOST_ELEMENTS:,}; "
            "use smaller dimensions"
        )


def _evaluate(node: onnx.NodeProto, inputs: dict[str, Array], opset: int) -> Any:
    from onnx.reference import ReferenceEvaluator

    if node.op_type == "DequantizeLinear":
        opset = max(opset, 19)  # onnx has no reference for earlier ones, which mean the same
    graph = helper.make_graph(
        [node],
        "fold",
        [helper.make_empty_tensor_value_info(name) for name in inputs],
        [helper.make_empty_tensor_value_info(name) for name in node.output],
    )
    try:
        with np.errstate(all="ignore"):
            return ReferenceEvaluator(graph, opsets={"": opset}).run(None, inputs)
    except Exception as error:  # whatever NumPy or onnx makes of a malformed node
        raise OpbaseError(f"cannot be worked out from its constant inputs: {error}") from None
