"""Operators on each element."""

from collections.abc import Callable

from opbase import ops
from opbase.frontends.torch.aten.table import entry
from opbase.runtime.memory.tensor import Tensor

Operand = Tensor | float


def _binary(name: str, a: Operand, b: Operand) -> Tensor:
    if not isinstance(a, Tensor):
        assert isinstance(b, Tensor)
        a = ops.fill(shape=(), dtype=b.dtype, value=a)
    result: Tensor = getattr(ops, name)(a, b)
    return result


def _scaled(value: Operand, factor: float) -> Operand:
    if factor == 1:
        return value
    return _binary("mul", value, factor) if isinstance(value, Tensor) else value * factor


@entry("add.Tensor", "add.Scalar", promote="self other")
def add(a: Operand, b: Operand, alpha: float) -> Tensor:
    return _binary("add", a, _scaled(b, alpha))


@entry("sub.Tensor", "sub.Scalar", promote="self other")
def sub(a: Operand, b: Operand, alpha: float) -> Tensor:
    return _binary("sub", a, _scaled(b, alpha))


def _same(name: str) -> Callable[..., Tensor]:
    return lambda a, *b: _binary(name, a, *b) if b else getattr(ops, name)(a)


entry("mul.Tensor", "mul.Scalar", promote="self other")(_same("mul"))
entry("div.Tensor", "div.Scalar", promote="self other", floats=True)(_same("div"))
for _name in ("exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "sigmoid", "reciprocal"):
    entry(_name, promote="self", floats=True)(_same(_name))
for _name in ("neg", "abs", "relu", "silu"):
    entry(_name)(_same(_name))


@entry("fill_.Scalar")
def fill(x: Tensor, value: float) -> Tensor:
    result: Tensor = ops.fill(shape=x.shape, dtype=x.dtype, value=x.dtype.numpy.type(value).item())
    return result


@entry("zero_")
def zero(x: Tensor) -> Tensor:
    return fill(x, 0)
