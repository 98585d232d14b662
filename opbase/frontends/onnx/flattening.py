"""Reads a graph into one list of nodes. Both branches of an If join it, each under its guard."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx

from opbase.core.errors import OpbaseError
from opbase.frontends.onnx.file import Constant, stored_constant
from opbase.frontends.onnx.node import Guard, Node

_BRANCHES = {"then_branch": True, "else_branch": False}


class FlatGraph:
    """An If's inputs become its condition, its first branch's results, and its second's."""

    def __init__(self, graph: onnx.GraphProto, path: Path) -> None:
        self._path = path
        self.constants: dict[str, Constant] = {}
        self.nodes: list[Node] = []
        self._add(graph, {}, ())
        self.nodes = _needed(self.nodes, [each.name for each in graph.output])

    def _add(
        self, graph: onnx.GraphProto, names: Mapping[str, str], guards: tuple[Guard, ...]
    ) -> None:
        for tensor in graph.initializer:
            self.constants[names.get(tensor.name, tensor.name)] = stored_constant(
                tensor, self._path
            )
        for proto in graph.node:
            node = Node.parse(proto)
            node.inputs, node.outputs = (
                [names.get(name, name) for name in listed] for listed in (node.inputs, node.outputs)
            )
            node.guards = guards
            if node.kind == "Constant" and node.outputs:
                self.constants[node.outputs[0]] = self._literal(node)
                continue
            if node.kind == "If":
                self._add_branches(node, names)
            self.nodes.append(node)

    def _add_branches(self, node: Node, outer: Mapping[str, str]) -> None:
        for key, taken in _BRANCHES.items():
            branch = node.attrs.get(key)
            if not (isinstance(branch, onnx.GraphProto) and node.inputs and node.outputs):
                raise OpbaseError(f"{node} lacks its condition, its outputs or its {key}")
            # The two branches may use the same names for different values.
            own = [t.name for t in branch.initializer] + [o for n in branch.node for o in n.output]
            names = {**outer, **{name: f"{node.outputs[0]}/{key}/{name}" for name in own if name}}
            self._add(branch, names, (*node.guards, Guard(node.inputs[0], taken)))
            node.inputs += [names.get(each.name, each.name) for each in branch.output]

    def _literal(self, node: Node) -> Constant:
        key, value = next(iter(node.attrs.items()), ("", None))
        if isinstance(value, onnx.TensorProto):
            return stored_constant(value, self._path)
        if not key.startswith(("value_int", "value_float")):
            raise OpbaseError(f"{node} holds no dense tensor of numbers")
        return Constant.of(np.array(value, np.float32 if "float" in key else np.int64))


def _needed(nodes: list[Node], outputs: Iterable[str]) -> list[Node]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.outputs):
            node.outputs[1:] = [name if name in wanted else "" for name in node.outputs[1:]]
            wanted.update(filter(None, node.inputs))
            kept.append(node)
    return kept[::-1]
