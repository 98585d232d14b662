"""A node of the graph, and what a converter sees of it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx

from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError
from opbase.core.layout import Shape
from opbase.frontends.onnx.file import Constant
from opbase.frontends.onnx.values import Value, Values
from opbase.ops.decompositions.calls import normalized_axis
from opbase.ops.decompositions.matmuls import cube_dtype
from opbase.ops.tensor.convert import check_fits
from opbase.runtime.device import current_device
from opbase.runtime.memory.tensor import Tensor


class Guard(NamedTuple):
    condition: str
    taken: bool


@dataclass(eq=False)
class Node:
    kind: str
    inputs: list[str]  # an optional input that is left out is ""
    outputs: list[str]
    attrs: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    guards: tuple[Guard, ...] = ()  # the branches that it lies in, outermost first
    proto: onnx.NodeProto | None = None  # None for a node that stands for several

    @classmethod
    def parse(cls, proto: onnx.NodeProto) -> Node:
        attrs = {each.name: onnx.helper.get_attribute_value(each) for each in proto.attribute}
        for key, value in attrs.items():
            if isinstance(value, bytes):
                attrs[key] = value.decode(errors="replace")
        kind = proto.op_type
        if proto.domain not in ("", "ai.onnx"):
            kind = f"{proto.domain}.{kind}"
        return cls(kind, list(proto.input), list(proto.output), attrs, proto.name, (), proto)

    def __str__(self) -> str:
        return f"{self.kind} node {self.name or next(iter(self.outputs), '')!r}"


class Site:
    """A node with the values of its inputs, which are asked for by position."""

    def __init__(self, node: Node, values: Values) -> None:
        self.node, self.values = node, values
        self.attrs, self.opset = node.attrs, values.opset

    def has(self, position: int) -> bool:
        return position < len(self.node.inputs) and bool(self.node.inputs[position])

    def name(self, position: int) -> str:
        if not self.has(position):
            raise OpbaseError(f"input {position} is missing")
        return self.node.inputs[position]

    def value(self, position: int) -> Value:
        return self.values[self.name(position)]

    def shape(self, position: int) -> Shape:
        return self.value(position).shape

    def dtype(self, position: int) -> DType:
        return self.values.dtype(self.name(position))

    def tensor(self, position: int, dtype: DType | None = None) -> Tensor:
        return self.values.tensor(self.name(position), dtype)

    def optional(self, position: int, dtype: DType | None = None) -> Tensor | None:
        return self.tensor(position, dtype) if self.has(position) else None

    def parameter(self, position: int) -> Tensor | None:
        """A norm's parameter. A float32 constant stays so, whatever the activations are in."""
        if not self.has(position):
            return None
        is_wide = isinstance(value := self.value(position), Constant) and value.dtype.itemsize > 2
        return self.tensor(position, DType.FLOAT32 if is_wide else None)

    def for_cube(self, position: int) -> Tensor:
        """An operand of the cube. A weight is stored in the dtype in which that multiplies."""
        value, dtype = self.value(position), self.dtype(position)
        if position == 0 or not isinstance(value, Constant) or cube_dtype(dtype) is dtype:
            return self.tensor(position)
        if current_device().values:
            check_fits(value.read(), cube_dtype(dtype))
        return self.tensor(position, cube_dtype(dtype))

    def scalar(self, position: int) -> Any:
        """The input as a Python number if it is a constant with one element, or else None."""
        value = self.value(position)
        return value.read().item() if isinstance(value, Constant) and value.size == 1 else None

    def known(self, position: int) -> Array:
        """An input that has to be known at import."""
        return self.values.known(self.name(position))

    def setting(self, attribute: str, position: int, default: Any = None) -> Any:
        """What older opsets give as an attribute, and newer ones as an input."""
        if self.has(position):
            return self.known(position).tolist()
        return self.attrs.get(attribute, default)

    def axis(self, default: int, position: int = 0) -> int:
        return normalized_axis(self.attrs.get("axis", default), len(self.shape(position)))

    def constant(self, values: Any, dtype: DType) -> Tensor:
        return self.values.resident(Constant.of(np.asarray(values)), dtype)


Convert = Callable[[Site], Value | Sequence[Value]]
AnyConvert = TypeVar("AnyConvert", bound=Convert)


class Converter(NamedTuple):
    convert: Convert
    only: dict[str, Collection[Any]]  # for some attributes, the values that it supports


CONVERTERS: dict[str, Converter] = {}


def converts(*kinds: str, **only: Collection[Any]) -> Callable[[AnyConvert], AnyConvert]:
    def register(convert: AnyConvert) -> AnyConvert:
        CONVERTERS.update(dict.fromkeys(kinds, Converter(convert, only)))
        return convert

    return register
