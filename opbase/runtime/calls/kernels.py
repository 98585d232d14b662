"""Launches a tile kernel that is no registered operator."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout
from opbase.runtime.arguments import describe
from opbase.runtime.calls.operators import call_operator
from opbase.runtime.memory.tensor import Tensor, as_tensor
from opbase.runtime.operators.instances import Instance
from opbase.runtime.operators.operator import Operator, Tiling
from opbase.runtime.operators.registry import Frozen, freeze
from opbase.runtime.stream import Stream


def launch_kernel(
    kernel: Callable[..., None],
    *inputs: Tensor,
    out: Tensor | Sequence[Tensor],
    tiling: Tiling | None = None,
    stream: Stream | None = None,
    scalars: Mapping[str, int | float] | None = None,
) -> None:
    """Runs `kernel(*inputs, *outputs, **tiling, **scalars)`, as `ob.ops` runs an operator.

    The scalars are symbols in the kernel, so that new values compile nothing.
    """
    if not callable(kernel) or isinstance(kernel, type):
        raise OpbaseError(f"launch_kernel takes a function of views, not {describe(kernel)}")
    outputs = [as_tensor(each) for each in (out if isinstance(out, Sequence) else [out])]
    layouts = tuple(Layout.dense(output.shape, output.dtype) for output in outputs)
    instance = _instance(kernel, layouts, freeze(scalars) if scalars else ())
    call_operator(instance.current(), inputs, outputs, tiling, stream)


@lru_cache(maxsize=1024)
def _instance(
    kernel: Callable[..., None], outputs: tuple[Layout, ...], scalars: Frozen
) -> Instance:
    for name, value in scalars:
        if not isinstance(value, int | float) or hasattr(Operator, name):
            raise OpbaseError(f"{name}={describe(value)} cannot be a scalar of a launch")
    kind = _operator_class(kernel, outputs, tuple(name for name, _ in scalars))
    return Instance(partial(kind, **dict(scalars)))


@lru_cache(maxsize=1024)
def _operator_class(
    kernel: Callable[..., None], outputs: tuple[Layout, ...], names: tuple[str, ...]
) -> type[Operator]:
    class Bare(Operator):
        name, compute = getattr(kernel, "__name__", "kernel"), staticmethod(kernel)

        def infer(self, *inputs: Layout) -> Sequence[Layout]:
            return outputs

    class WithScalars(Bare):
        launch_scalars = names

        def init(self, **scalars: Any) -> None:
            vars(self).update(scalars)

        def trace_into(self, *operands: Any, **tiling: Any) -> object:
            scalars = {name: getattr(self, name) for name in names}
            return super().trace_into(*operands, **tiling, **scalars)

        @cached_property
        def tiling_defaults(self) -> dict[str, Any]:
            return {key: v for key, v in super().tiling_defaults.items() if key not in names}

    return WithScalars if names else Bare
