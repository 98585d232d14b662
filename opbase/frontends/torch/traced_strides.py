"""Gives a traced graph's tensors the strides that PyTorch expected, where those can be seen.

Our kernels may store a result in another order of axes. PyTorch has by then turned `stride()` into
constants, and rebuilds the outputs that are views from the strides that it traced.
"""

from collections.abc import Sequence
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, Node

from opbase.frontends.torch.eager.memory_formats import inverse

aten = torch.ops.aten
_VIEWS_OR_COPIES = (aten.view.default, aten._unsafe_view.default)


def match_traced_strides(graph: Graph) -> None:
    seen: list[Node] = []
    for node in graph.nodes:
        if node.op == "output" or "as_strided" in str(node.target):
            seen += node.all_input_nodes
    for base in dict.fromkeys(map(_base, seen)):
        traced = base.meta.get("val")
        if base.op == "call_function" and isinstance(traced, torch.Tensor) and traced.is_npu:
            order = sorted(range(traced.ndim), key=lambda axis: -_example(traced.stride(axis)))
            users = [*base.users]
            with graph.inserting_after(base):
                stored = graph.call_function(_stored_in_order, (base, order))
            for user in users:
                user.replace_input_with(base, stored)
    for node in graph.nodes:
        if node.target in _VIEWS_OR_COPIES:
            node.target = aten.reshape.default


def _base(node: Node) -> Node:
    """The node that makes the memory which `node` views."""
    source: Any = node.args[0] if node.target is getitem else node
    is_view = getattr(source.target, "is_view", False) or source.target in _VIEWS_OR_COPIES
    return _base(source.args[0]) if is_view else node


def _example(stride: Any) -> int:
    """A dynamic stride's value in the traced call."""
    return stride if isinstance(stride, int) else stride.node.hint or 0


def _stored_in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    stored = tensor.permute(order)
    if stored.is_contiguous() and not stored.storage_offset():
        return tensor
    copy = stored.clone(memory_format=torch.contiguous_format)
    return copy.permute(inverse(order))
