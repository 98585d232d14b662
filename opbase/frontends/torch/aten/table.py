"""The table from aten overloads to functions of opbase tensors.

    @entry("mul.Tensor", "mul.Scalar", promote="self other")
    def mul(a: Tensor, b: Tensor | float) -> Tensor:
        return ops.mul(a, b)

An entry gets every argument of the schema, defaults included, with our tensors and dtypes in place
of PyTorch's, and without `layout`, `device`, `pin_memory` and `memory_format`. It returns what the
schema returns, in the right shape and dtype, with any strides: it then gets PyTorch's.

- The in-place and `out=` overloads follow from the functional one, and its last kernel writes
  straight to their tensor. An entry for an in-place overload, such as `normal_`, likewise returns
  the new value of `self`. Any other argument that it changes, it writes with `out=`.
- A result may be an argument, or a view of one; it is then copied.
- `Unsupported`, or an error from one of our operators, drops the entry's launches and runs the
  operator on the host. That also gives PyTorch's own error for bad arguments.
- An overload with no entry runs PyTorch's composite kernel if it has one, and else on the host.
  Those that autograd sees only in parts (`linear`, `matmul`, `layer_norm`) take no entry.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Entry:
    function: Callable[..., Any]
    promote: Sequence[str] = ()
    floats: bool = False
    pure: bool = True
    wide: str = ""
    sets_strides: bool = False  # for an operator of our own, whose results keep theirs


class Assertion(NamedTuple):
    """For values that the CPU refuses, and that our kernels would take."""

    argument: str
    holds: Callable[..., object]  # of its values, and then of the `others`
    demand: str
    others: Sequence[str] = ()


ENTRIES: dict[str, Entry] = {}
ASSERTIONS: dict[str, list[Assertion]] = {}  # by the operator's name
COMPOSITES: dict[str, Callable[..., Any]] = {}


def entry(
    *overloads: str, promote: str = "", floats: bool = False, pure: bool = True, wide: str = ""
) -> Callable[[Function], Function]:
    """`promote` names the arguments that are first converted to their common dtype.

    Any of those may arrive as a Python number. With `floats`, that dtype is a float.
    The one named `wide` stays as it is if it is a float32 tensor with no axes.
    A `pure` entry's launches depend only on its arguments' layouts and numbers, so a repeated call
    may reuse them. One that draws a seed, uploads an array or reads a value is not.
    """

    def register(function: Function) -> Function:
        for name in overloads:
            ENTRIES[name] = Entry(function, promote.split(), floats, pure, wide)
        return function

    return register


def asserts(name: str, *assertion: Any) -> None:
    ASSERTIONS.setdefault(name, []).append(Assertion(*assertion))


def composite(*overloads: str) -> Callable[[Function], Function]:
    """An operator that is written with PyTorch's own calls, on its own tensors."""

    def register(function: Function) -> Function:
        COMPOSITES.update(dict.fromkeys(overloads, function))
        return function

    return register
