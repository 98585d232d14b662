"""Our fused operators that aten has no name for, as operators of PyTorch in `torch.ops.opbase`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map

from opbase.core.dtypes import DTypeLike
from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout
from opbase.frontends.torch.aten.table import Entry
from opbase.frontends.torch.context import npu, stream_of
from opbase.frontends.torch.eager.dispatch import Kernel
from opbase.frontends.torch.eager.translation import Translation
from opbase.frontends.torch.errors import NoKernel
from opbase.frontends.torch.modules import script_line
from opbase.frontends.torch.tensors import TORCH_DTYPES, Unsupported, region_of
from opbase.runtime.caller import call_site
from opbase.runtime.launch.launch import unplaced
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.tensor import Tensor

_library = torch.library.Library("opbase", "DEF")


def custom(
    schema: str,
    has_gradient: bool = False,
    is_random: bool = False,
    meta: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., Any]], Any]:
    """Makes an operator from a function that has the form of an entry of the table.

    `meta` gives `torch.compile` its results' shapes. Without one it is compiled for each shape.
    """

    def define(function: Callable[..., Any]) -> Any:
        name = _library.define(schema, tags=[torch.Tag.nondeterministic_seeded] * is_random)
        op = getattr(torch.ops.opbase, name).default
        kernel = Kernel(op, Entry(function, pure=not is_random, sets_strides=True))
        _library.impl(name, kernel, "PrivateUse1")
        _library.impl(name, meta or partial(_shapes_only, kernel), "Meta")
        if not has_gradient:
            gradient(op, lambda inputs, outputs: [name])(_no_gradient)
        return op

    return define


def gradient(op: Any, save: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """`save(inputs, outputs)` picks what the gradient needs, which it gets before the outputs'."""

    def remember(ctx: Any, inputs: Any, output: Any) -> None:
        saved = save(inputs, output)
        ctx.save_for_backward(*[each for each in saved if isinstance(each, torch.Tensor)])
        ctx.others = [... if isinstance(each, torch.Tensor) else each for each in saved]
        ctx.set_materialize_grads(False)
        ctx.arguments = len(ctx.needs_input_grad)

    def register(function: Callable[..., Any]) -> Any:
        def backward(ctx: Any, *grads: Any) -> Any:
            tensors = iter(ctx.saved_tensors)
            saved = [next(tensors) if each is ... else each for each in ctx.others]
            results = function(*saved, *grads) if any(g is not None for g in grads) else ()
            return *results, *[None] * (ctx.arguments - len(results))

        torch.library.register_autograd(op, backward, setup_context=remember, lib=_library)
        return function

    return register


def _no_gradient(name: str, *_: Any) -> None:
    raise OpbaseError(
        f"{name} has no gradient; call it under torch.no_grad(), or detach its result"
    )


def uninitialised(shape: Sequence[int], dtype: DTypeLike) -> Tensor:
    """For a kernel to fill."""
    return unplaced(npu(), Layout.dense(shape, dtype), call_site())


def blank(shape: Sequence[int], like: Tensor) -> Tensor:
    """The same, with its rows in memory in the order of those of `like`."""
    *leading, last = range(len(shape))
    order = [*sorted(leading, key=lambda axis: -(like.strides[axis] or like.buffer.size)), last]
    stored = uninitialised([shape[axis] for axis in order], like.dtype)
    return stored.permute(*map(order.index, range(len(shape))))


def _shapes_only(kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    """For `torch.compile`: runs the entry on tensors with no memory, and drops its launches."""
    device, source = npu(), script_line()

    def stand_in(tensor: torch.Tensor) -> Tensor:
        shape, strides = tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride()))
        layout = region_of(shape, strides, 0, tensor.dtype).layout
        return Tensor(Buffer(device, layout.span_bytes, "ddr", source), layout)

    def on_meta(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        dtype = TORCH_DTYPES[value.dtype]
        return torch.empty_strided(value.shape, value.strides, dtype=dtype, device="meta")

    device.flush()
    with device.lock, Translation(device, stream_of(device), source):
        try:
            return tree_map(on_meta, kernel.translate(args, kwargs, stand_in))
        except Unsupported as why:
            raise NoKernel(str(why)) from None
