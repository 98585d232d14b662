"""Nodes that are worked out at import: shape arithmetic, and whatever only touches constants."""

from collections.abc import Sequence
from functools import cache
from math import prod
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError
from opbase.frontends.onnx.file import Constant, stored_constant
from opbase.frontends.onnx.node import Node, Site

_READ_ONLY_SHAPES = ("Shape", "Size")
# Their results differ from run to run, or they hold graphs of their own.
_NEVER_FOLDED = ("Random", "Bernoulli", "Multinomial", "If", "Loop", "Scan")
_MOST_ELEMENTS = 1 << 28  # of a constant that is made from a shape


def foldable(nodes: Sequence[Node], constants: set[str]) -> set[Node]:
    """The nodes that can be folded, given the names of the weights."""
    known, folded = constants | {""}, set()
    for node in nodes:
        is_constant = node.proto and known.issuperset(node.inputs) and _can_fold(node.kind)
        if is_constant or node.kind in _READ_ONLY_SHAPES:
            known.update(node.outputs)
            folded.add(node)
    return folded


@cache
def _can_fold(kind: str) -> bool:
    return onnx.defs.has(kind) and not kind.startswith(_NEVER_FOLDED)


def literal(node: Node, path: Path) -> Constant:
    """The value of a Constant node."""
    key, value = next(iter(node.attrs.items()), ("", None))
    if key == "value":
        return stored_constant(value, path)
    if not key.startswith(("value_int", "value_float")):
        raise OpbaseError(f"{node} holds no dense tensor of numbers")
    return Constant.of(np.array(value, np.float32 if "float" in key else np.int64))


def fold(site: Site) -> list[Constant]:
    node = site.node
    if node.kind == "Shape":
        sizes = site.shape(0)[node.attrs.get("start") : node.attrs.get("end")]
        return [Constant.of(np.array(sizes, np.int64))]
    if node.kind == "Size":
        return [Constant.of(np.int64(prod(site.shape(0))))]
    if node.kind == "Identity" and isinstance(same := site.value(0), Constant):
        return [same]
    inputs = {name: site.known(n) for n, name in enumerate(node.inputs) if name}
    _check_size(node, [*inputs.values()])
    return [Constant.of(result) for result in _evaluate(node, inputs, site.opset)]


def _check_size(node: Node, inputs: list[Array]) -> None:
    size = 0.0
    if node.kind in ("ConstantOfShape", "Expand", "Tile") and inputs:
        size = prod(inputs[-1].ravel().tolist()) * (inputs[0].size if node.kind == "Tile" else 1)
    elif node.kind == "Range" and len(inputs) == 3 and inputs[2]:
        size = (inputs[1].item() - inputs[0].item()) / inputs[2].item()
    if size > _MOST_ELEMENTS:
        raise OpbaseError(
            f"it makes a constant of {size:,.0f} elements, and the limit is {_MOST_ELEMENTS:,}; "
            "use smaller dimensions"
        )


def _evaluate(node: Node, inputs: dict[str, Array], opset: int) -> list[Array]:
    from onnx.reference import ReferenceEvaluator

    assert node.proto is not None
    graph = helper.make_graph(
        [node.proto],
        "fold",
        [helper.make_empty_tensor_value_info(name) for name in inputs],
        [helper.make_empty_tensor_value_info(name) for name in node.outputs],
    )
    try:
        with np.errstate(all="ignore"):
            return list(ReferenceEvaluator(graph, opsets={"": opset}).run(None, inputs))
    except Exception as error:  # whatever NumPy or onnx makes of a malformed node
        raise OpbaseError(f"cannot be worked out from its constant inputs: {error}") from None
