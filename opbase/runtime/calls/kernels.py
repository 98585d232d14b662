"""Launches a tile kernel that is no registered operator."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout
from opbase.runtime.arguments import describe
from opbase.runtime.calls.operators import call_operator
from opbase.runtime.memory.tensor import Tensor, as_tensor
from opbase.runtime.operators.instances import Instance
from opbase.runtime.operators.operator import Operator, Tiling
from opbase.runtime.stream import Stream


def launch_kernel(
    kernel: Callable[..., None],
    *inputs: Tensor,
    out: Tensor | Sequence[Tensor],
    tiling: Tiling | None = None,
    stream: Stream | None = None,
) -> None:
    """Runs `kernel(*inputs, *outputs, **tiling)`, as `ob.ops` runs an operator."""
    if not callable(kernel) or isinstance(kernel, type):
        raise OpbaseError(f"launch_kernel takes a function of views, not {describe(kernel)}")
    outputs = [as_tensor(each) for each in (out if isinstance(out, Sequence) else [out])]
    layouts = tuple(Layout.dense(output.shape, output.dtype) for output in outputs)
    call_operator(_instance(kernel, layouts).current(), inputs, outputs, tiling, stream)


@lru_cache(maxsize=1024)
def _instance(kernel: Callable[..., None], outputs: tuple[Layout, ...]) -> Instance:
    class Bare(Operator):
        name, compute = getattr(kernel, "__name__", "kernel"), staticmethod(kernel)

        def infer(self, *inputs: Layout) -> Sequence[Layout]:
            return outputs

    return Instance(Bare)
