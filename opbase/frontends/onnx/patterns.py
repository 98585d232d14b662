"""Finds the operators that exporters spell out in arithmetic, and makes each one node again."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from opbase.frontends.onnx.file import Constant
from opbase.frontends.onnx.node import Node

# A pattern is (kind, input patterns...), a name that binds a value, or a constant's value.
Pattern = tuple[Any, ...] | str | float
_COMMUTATIVE = ("Add", "Mul")


def _divided_by_rms(x: Pattern) -> list[Pattern]:
    squares = [("Pow", x, 2.0), ("Mul", x, x)]
    roots = [("Sqrt", ("Add", ("ReduceMean", square), "eps")) for square in squares]
    return [
        form
        for root in roots
        for form in (
            ("Div", x, root),
            ("Mul", x, ("Div", 1.0, root)),
            ("Mul", x, ("Reciprocal", root)),
        )
    ]


def _half_x_times(gate: Pattern) -> list[Pattern]:
    return [
        ("Mul", ("Mul", "x", gate), 0.5),
        ("Mul", ("Mul", "x", 0.5), gate),
        ("Mul", ("Mul", gate, 0.5), "x"),
    ]


_CENTRED = _divided_by_rms(("Sub", "x", ("ReduceMean", "x")))
_CUBES = [("Pow", "x", 3.0), ("Mul", "x", ("Mul", "x", "x"))]
_TANH_GATES = [
    ("Add", ("Tanh", ("Mul", ("Add", "x", ("Mul", cube, 0.044715)), math.sqrt(2 / math.pi))), 1.0)
    for cube in _CUBES
]
_ERF_GATES = [
    ("Add", ("Erf", scaled), 1.0)
    for scaled in (("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5)))
]
# The kind and attributes of the new node, and the forms that it replaces. Longer forms come first.
_RULES: list[tuple[str, dict[str, Any], list[Pattern]]] = [
    (
        "LayerNormalization",
        {},
        [
            *[("Add", ("Mul", form, "weight"), "bias") for form in _CENTRED],
            *[("Mul", form, "weight") for form in _CENTRED],
            *_CENTRED,
        ],
    ),
    (
        "RMSNormalization",
        {},
        [*[("Mul", form, "weight") for form in _divided_by_rms("x")], *_divided_by_rms("x")],
    ),
    ("Gelu", {}, [form for gate in _ERF_GATES for form in _half_x_times(gate)]),
    ("Gelu", {"approximate": "tanh"}, [f for gate in _TANH_GATES for f in _half_x_times(gate)]),
    ("Swish", {}, [("Mul", "x", ("Sigmoid", "x"))]),
    ("NanToZero", {}, [("Where", ("IsNaN", "x"), 0.0, "x")]),
]
_RULES_BY_ROOT: dict[str, list[tuple[str, dict[str, Any], Pattern]]] = {}
for _kind, _attrs, _forms in _RULES:
    for _form in _forms:
        assert isinstance(_form, tuple)
        _RULES_BY_ROOT.setdefault(_form[0], []).append((_kind, _attrs, _form))
# Every form has one of these within reach of its last node, which rules out most nodes quickly.
_LANDMARKS, _REACH = ("Sqrt", "Erf", "Tanh", "Sigmoid", "IsNaN"), 4

Bindings = dict[str | Node, str]  # what each name stands for, and the nodes that were matched


def recompose(
    nodes: Sequence[Node], constants: Mapping[str, Constant], outputs: Sequence[str]
) -> list[Node]:
    matcher = _Matcher(nodes, constants, outputs)
    replaced: set[Node] = set()
    kept = []
    for node in reversed(nodes):
        if node not in replaced:
            whole, parts = matcher.find(node) or (node, [])
            replaced.update(parts)
            kept.append(whole)
    return kept[::-1]


class _Matcher:
    def __init__(
        self, nodes: Sequence[Node], constants: Mapping[str, Constant], outputs: Sequence[str]
    ) -> None:
        self._constants = constants
        self._producers = {node.outputs[0]: node for node in nodes if len(node.outputs) == 1}
        self._uses = Counter([*outputs, *[name for node in nodes for name in node.inputs]])
        self._distance: dict[str, int] = {}
        for name, node in self._producers.items():
            nearest = min(
                (self._distance.get(each, _REACH) for each in node.inputs), default=_REACH
            )
            self._distance[name] = 0 if node.kind in _LANDMARKS else nearest + 1

    def find(self, root: Node) -> tuple[Node, list[Node]] | None:
        """One node for the form that ends at `root`, and the nodes that it replaces."""
        if len(root.outputs) != 1 or self._distance[root.outputs[0]] >= _REACH + 1:
            return None
        for kind, attrs, form in _RULES_BY_ROOT.get(root.kind, ()):
            bound = self._match(form, root.outputs[0], {}, lambda b: b if self._fits(b) else None)
            parts = [key for key in bound or () if isinstance(key, Node)]
            if bound and self._is_private(parts, root):
                inputs = [bound.get(name, "") for name in ("x", "weight", "bias")]
                if "eps" in bound:
                    attrs = {"epsilon": self._number(bound["eps"])}
                return Node(kind, inputs, root.outputs, attrs, root.name, root.guards), parts
        return None

    def _match(
        self,
        pattern: Pattern,
        name: str,
        bound: Bindings,
        then: Callable[[Bindings], Bindings | None],
    ) -> Bindings | None:
        """`then` matches the rest of the form, so that a wrong order of operands can be undone."""
        if isinstance(pattern, str):
            return then({**bound, pattern: name}) if bound.get(pattern, name) == name else None
        if isinstance(pattern, float):
            return then(bound) if self._is_about(name, pattern) else None
        node = self._producers.get(name)
        if node is None or node.kind != pattern[0] or len(node.inputs) < len(pattern) - 1:
            return None
        bound = {**bound, node: name}
        if node.kind == "ReduceMean" and not self._is_over_last_axis(node):
            return None
        orders = [node.inputs, node.inputs[::-1]] if node.kind in _COMMUTATIVE else [node.inputs]
        for inputs in orders:
            rest = then
            for part, operand in reversed([*zip(pattern[1:], inputs, strict=False)]):
                rest = partial(self._match, part, operand, then=rest)
            if found := rest(bound):
                return found
        return None

    def _fits(self, bound: Bindings) -> bool:
        affine = [self._constants.get(bound[name]) for name in ("weight", "bias") if name in bound]
        return ("eps" not in bound or self._number(bound["eps"]) is not None) and all(
            each is not None and len(each.shape) == 1 for each in affine
        )

    def _is_private(self, parts: list[Node], root: Node) -> bool:
        inside = Counter(name for node in parts for name in node.inputs)
        results = [node.outputs[0] for node in parts if node is not root]
        return all(inside[name] == self._uses[name] for name in results)

    def _number(self, name: str) -> float | None:
        constant = self._constants.get(name)
        if constant is None or constant.shape not in ((), (1,)):
            return None
        return float(constant.read().item())

    def _is_about(self, name: str, value: float) -> bool:
        """As rounded to the constant's dtype, or as people type it."""
        if (number := self._number(name)) is None:
            return False
        dtype = self._constants[name].dtype
        is_rounded = dtype.kind not in "biu" and number == float(dtype.type(value))
        return is_rounded or math.isclose(number, value, rel_tol=2e-5)

    def _is_over_last_axis(self, node: Node) -> bool:
        axes = [self._number(name) for name in node.inputs[1:]] or node.attrs.get("axes")
        return axes == [-1] and bool(node.attrs.get("keepdims", 1))
