"""One rank's forward pass over the tokens of one step: what every part launches through."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from opbase import ops
from opbase.core.dtypes import Array, DType
from opbase.core.layout import Layout, Shape
from opbase.frontends.huggingface.parts.parallel import Place
from opbase.frontends.huggingface.parts.weights import Tensors
from opbase.runtime.caller import call_site
from opbase.runtime.calls.copies import initialize
from opbase.runtime.calls.host import host_work
from opbase.runtime.calls.memory import create_tensor
from opbase.runtime.device import current_device
from opbase.runtime.launch.compiler import infer
from opbase.runtime.launch.launch import unplaced
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.operators.registry import make_operator

# The work of a step that follows its tokens, its sequences' lengths, and its sequences.
Part = Literal["tokens", "attention", "head"]
# What costs a framework time on the host, unless the step is a graph.
CALLS = ("operator", "collective", "experts")


class Group(NamedTuple):
    """Sequences that each gain `tokens`, after `starts` others. Each has the next cache slot."""

    tokens: int
    starts: tuple[int, ...]
    first: int = 0  # the cache slot of the first

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.starts)

    @property
    def end(self) -> int:
        return max(self.starts) + self.tokens

    @property
    def slots(self) -> slice:
        return slice(self.first, self.first + self.count)

    def positions(self) -> Array:
        return np.add.outer(self.starts, np.arange(self.tokens))


class Quantized(NamedTuple):
    levels: Tensor
    scale: Tensor  # of each row, or of each block of one in an MX format


@dataclass
class Pass:
    """Tokens are rows, in the order of `groups`. With `only`, the other parts launch nothing."""

    groups: tuple[Group, ...]
    place: Place
    dtype: DType
    eps: float
    fused: bool = True
    only: Part | None = None
    calls: Counter[str] = field(default_factory=Counter)  # by CALLS
    # Without them, kernels are timed by their `assumed_` attributes, which is quicker and the same.
    fills_tables: bool = True
    delays_us: Mapping[str, float] = field(default_factory=dict)  # of the host, before each call
    # What a layer leaves for later ones, such as the keys that its indexer chose.
    carried: dict[Hashable, Tensor] = field(default_factory=dict)
    part: Part = "tokens"
    _is_counted: bool = True
    _tables: dict[Hashable, Tensor] = field(default_factory=dict)

    @cached_property
    def tokens(self) -> int:
        return sum(group.count * group.tokens for group in self.groups)

    @property
    def tp(self) -> int:
        return self.place.parallel.tp

    @property
    def is_muted(self) -> bool:
        return self.only not in (None, self.part)

    def many(self, name: str, *inputs: Tensor | None, **attrs: Any) -> Any:
        """As `ob.ops.NAME`."""
        if self.is_muted:
            if (out := attrs.pop("out", None)) is not None:
                return out
            given = tuple(each.layout for each in inputs if each is not None)
            results = [
                self.empty(r.shape, r.dtype) for r in infer(make_operator(name, attrs), given)
            ]
            return results[0] if len(results) == 1 else results
        self.count("operator")
        return getattr(ops, name)(*inputs, **attrs)

    def op(self, name: str, *inputs: Tensor | None, **attrs: Any) -> Tensor:
        result: Tensor = self.many(name, *inputs, **attrs)
        return result

    def collective(self, name: str, *inputs: Tensor, **attrs: Any) -> Any:
        if not self.is_muted:
            self.count("collective")
        return self.many(name, *inputs, **attrs)

    def count(self, kind: str) -> None:
        if self._is_counted:
            self.calls[kind] += 1
            if delay_us := self.delays_us.get(kind):
                host_work("framework", delay_us)

    def summed(self, part: Tensor) -> Tensor:
        """Over the tensor-parallel group."""
        if self.tp == 1:
            return part
        total: Tensor = self.collective("all_reduce", part, group=self.place.tensor_group)
        return total

    def empty(self, shape: Shape, dtype: DType | None = None) -> Tensor:
        layout = Layout.dense(shape, self.dtype if dtype is None else dtype)
        return unplaced(current_device(), layout, call_site())

    def reshaped(self, x: Tensor, *shape: int) -> Tensor:
        """A view if the strides allow one, and otherwise a copy."""
        view = x.view(shape)
        return self.reshaped(self.op("copy", x), *shape) if view is None else view

    def table(self, key: Hashable, shape: Shape, dtype: DType, make: Callable[[], Any]) -> Tensor:
        """What the host prepares once for all layers, such as positions. Its cost is the step's."""
        if key not in self._tables:
            device = current_device()
            with device.host.at_no_cost():
                self._tables[key] = create_tensor(shape, dtype)
                if self.fills_tables:
                    initialize(self._tables[key], lambda: np.reshape(make(), shape))
        return self._tables[key]

    def positions(self) -> Array:
        return np.concatenate([group.positions().ravel() for group in self.groups])

    def attending(self, *tensors: Tensor) -> Iterator[tuple[Group, list[Tensor]]]:
        """Each group, with its rows of the tensors as B,S,.... The loop's body is its attention.

        A framework launches one kernel for all groups, so the host pays for the first alone.
        """
        if self.only == "tokens":
            return
        self.part, row = "attention", 0
        for group in self.groups:
            rows = slice(row, row := row + group.count * group.tokens)
            shape = group.count, group.tokens
            yield group, [self.reshaped(x[rows], *shape, *x.shape[1:]) for x in tensors]
            self._is_counted = False
        self.part, self._is_counted = "tokens", True

    def norm(self, x: Tensor, gain: Tensor | None = None, eps: float | None = None) -> Tensor:
        return self.op("rms_norm", x, gain, eps=eps or self.eps)

    def project(self, x: Tensor | Quantized, weights: Tensors, name: str) -> Tensor:
        return self._project(self.taken_by(name, x, weights), weights, name, slice(None))

    def project_parts(self, x: Tensor, weights: Tensors, name: str, *sizes: int) -> list[Tensor]:
        """Fused, the parts are views of one matmul."""
        ends = np.cumsum(sizes).tolist()
        parts = [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]
        if self.fused:
            whole = self.project(x, weights, name)
            return [whole[:, part] for part in parts]
        taken = self.taken_by(name, x, weights)
        return [self._project(taken, weights, name, part) for part in parts]

    def taken_by(self, name: str, x: Tensor | Quantized, weights: Tensors) -> Tensor | Quantized:
        """`x` as the projection takes it."""
        scheme = weights.schemes.get(name)
        if isinstance(x, Quantized) or scheme is None or scheme.activations == 16:
            return x
        if scheme.is_mx:
            return Quantized(*self.many("dynamic_mx_quant", x, dtype=scheme.dtype))
        return Quantized(*self.many("dynamic_quant", x))

    def _project(self, x: Tensor | Quantized, weights: Tensors, name: str, part: slice) -> Tensor:
        weight, bias, scale = (weights.get(name + end) for end in ("", "_bias", "_scale"))
        assert weight is not None
        if part != slice(None):
            weight, bias = weight[part], None if bias is None else bias[part]
            if scale is not None:
                scale = scale[part] if weights.schemes[name].is_mx else scale[..., part]
        if scale is None:
            assert isinstance(x, Tensor)
            return self.op("linear", x, weight, bias)
        if isinstance(x, Tensor):
            y = self.op("weight_quant_matmul", x, weight, scale, transpose_b=True)
        elif weights.schemes[name].is_mx:
            y = self.op("mx_matmul", x.levels, weight, x.scale, scale, **self._dequantized)
        elif weight.dtype is DType.INT4:
            y = self.op("w4a8_matmul", x.levels, weight, scale, x.scale, **self._dequantized)
        else:
            inputs = x.levels, weight, scale, x.scale, bias
            return self.op("quant_matmul", *inputs, **self._dequantized)
        return y if bias is None else self.op("add", y, bias)

    @property
    def _dequantized(self) -> dict[str, Any]:
        return {"transpose_b": True, "out_dtype": self.dtype}


def wants_int8(weights: Tensors, name: str) -> bool:
    scheme = weights.schemes.get(name)
    return scheme is not None and scheme.activations == 8 and not scheme.is_mx
