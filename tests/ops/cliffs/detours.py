"""A call as a user would make it, and ways round to its result by transposes or by padding."""

from functools import partial
from typing import NamedTuple

import opbase as ob
from opbase import ops
from opbase.core.dtypes import as_dtype
from opbase.core.layout import Layout, round_up
from opbase.runtime.operators.registry import make_operator, operator_class
from tests.ops.cliffs.calls import ONLY_ON, recipe_for

# How a view lies in a larger tensor: that one's last size, and the view's part of it.
GAPS = {
    "stepped": lambda width: (2 * width, slice(None, None, 2)),
    "cut": lambda width: (width + 1, slice(1, None)),
    "column": lambda width: (17 * width, slice(3, None, 17)),
}
LAYOUTS = ["dense", *[f"{kind} {side}" for kind in ("transposed", *GAPS) for side in ("in", "out")]]


class Case(NamedTuple):
    name: str
    chip: str
    dtype: str
    sizes: tuple[int, ...]
    axis: int | None = None
    layout: str = "dense"  # of the first input, or of the first output

    def call(self):
        make = recipe_for(self.name).make
        return make(*self.sizes) if self.axis is None else make(self.sizes, self.axis)

    def inputs(self):
        return [
            Layout.dense(shape, as_dtype(own or self.dtype)) for shape, own in self.call().inputs
        ]

    def outputs(self):
        return make_operator(self.name, self.call().attrs).outputs_for(self.inputs())

    def launch(self, inputs, out=None):
        results = getattr(ops, self.name)(*inputs, out=out, **self.call().attrs)
        return results if isinstance(results, tuple) else (results,)


def drawn(name, chip, draw, layout):
    """A seeded case. Where the operand cannot lie as `layout` says, it is dense."""
    recipe, dtypes = recipe_for(name), [each.label for each in operator_class(name).dtypes]
    chip = ONLY_ON.get(name, chip)
    sizes = draw.choice(recipe.sizes)
    axis = draw.randrange(len(sizes)) if recipe.has_axis else None
    usual = ["float16"] if chip == "ascend910a" else ["float16", "float32"]
    dtype = draw.choice([each for each in usual if each in dtypes] or dtypes[:1])
    case = Case(name, chip, dtype, sizes, axis)
    operands = case.inputs() if layout.endswith("in") else case.outputs()
    is_plain = operands and operands[0].ndim > 1 and not operands[0].format.is_blocked
    return case._replace(layout=layout) if is_plain and not _updated(case) else case


def device_us(case, route):
    with ob.Device(case.chip, values=False, warm=True) as device:
        route(case, ob.create_tensor)
    return sum(kernel.end_us - kernel.start_us for kernel in device.trace.kernels)


def direct(case, make):
    """Each route gets its tensors from `make(shape, dtype)`, and gives its results."""
    inputs, outputs = _operands(case, make)
    return case.launch([x.view for x in inputs], [x.view for x in outputs] or None)


def detours(case):
    """By name. A view is made dense; a dense call is padded, or has its axes moved."""
    if case.layout != "dense":
        return {"dense copy": _through_dense}
    found = {}
    for axis, size in enumerate(case.sizes[: None if recipe_for(case.name).pads_last else -1]):
        for multiple in (16, 32) if axis else (32,):
            if size % multiple and size > 1:
                found[f"size {axis} padded to {round_up(size, multiple)}"] = partial(
                    _padded, axis, round_up(size, multiple)
                )
    for axis in range(len(case.sizes) - 1) if case.axis is not None else ():
        found[f"axis {axis} last"] = partial(_axis_last, axis)
    if case.axis is None and any(x.ndim > 1 for x in case.inputs()[:1]) and not _updated(case):
        for axis in {1, case.inputs()[0].ndim - 2} - {case.inputs()[0].ndim - 1}:
            found[f"stored with axis {axis} last"] = partial(_stored_last, axis)
    return found


class _Operand(NamedTuple):
    whole: ob.Tensor
    view: ob.Tensor
    part: slice | None = None  # of the last axis


def _operands(case, make):
    kind, _, side = case.layout.partition(" ")

    def laid_out(layout, kind):
        *outer, width = layout.shape or (1,)
        if kind in GAPS:
            size, part = GAPS[kind](width)
            whole = make((*outer, size), layout.dtype)
            return _Operand(whole, whole[..., part], part)
        if kind == "transposed":
            whole = make((width, *outer), layout.dtype)
            return _Operand(whole, whole.permute(*_first_last(whole)))
        whole = make(layout.shape, layout.dtype)
        return _Operand(whole, whole)

    inputs = [laid_out(x, side == "in" and not n and kind) for n, x in enumerate(case.inputs())]
    return inputs, [laid_out(case.outputs()[0], kind)] if side == "out" else []


def _through_dense(case, make):
    """With the last axis first, the gaps of a view are whole planes."""
    inputs, outputs = _operands(case, make)
    tensors = [x.view for x in inputs]
    whole, view, part = (outputs or inputs)[0]
    planes = whole if part is None else ops.transpose(whole, perm=_last_first(whole))
    if not outputs:
        tensors[0] = ops.transpose(
            planes if part is None else planes[part], perm=_first_last(whole)
        )
        return case.launch(tensors)
    first, *others = case.launch(tensors)
    ops.transpose(first, perm=_last_first(whole), out=planes if part is None else planes[part])
    if part is not None:
        ops.transpose(planes, perm=_first_last(whole), out=whole)
    return view, *others


def _padded(axis, size, case, make):
    """A cache is kept at its padded size, and so are weights of 4 bits."""
    larger = case._replace(sizes=(*case.sizes[:axis], size, *case.sizes[axis + 1 :]))
    inputs, kept = [], _updated(case)
    for number, (x, wanted) in enumerate(zip(case.inputs(), larger.inputs(), strict=True)):
        is_kept = number in kept.values() or x.dtype.is_packed or x.shape == wanted.shape
        widths = [[0, new - old] for old, new in zip(x.shape, wanted.shape, strict=True)]
        tensor = make(wanted.shape if is_kept else x.shape, x.dtype)
        inputs.append(tensor if is_kept else ops.pad(tensor, pad_width=widths, value=1))
    return [
        y if n in kept or y.shape == x.shape else ops.slice(y, start=[0] * x.ndim, end=x.shape)
        for n, (y, x) in enumerate(zip(larger.launch(inputs), case.outputs(), strict=True))
    ]


def _axis_last(axis, case, make):
    order = _swapped(len(case.sizes), axis)
    other = case._replace(sizes=tuple(case.sizes[n] for n in order), axis=order.index(case.axis))
    inputs = [make(x.shape, x.dtype) for x in case.inputs()]
    turn = lambda x: _transposed(x, order) if x.ndim == len(order) else x  # noqa: E731
    return [*map(turn, other.launch([*map(turn, inputs)]))]


def _stored_last(axis, case, make):
    """For an operator whose axes have fixed meanings: it gets views of transposed tensors."""
    inputs, first = [make(x.shape, x.dtype) for x in case.inputs()], case.inputs()[0]
    order, result = _swapped(first.ndim, axis), case.outputs()[0]
    views = [_transposed(x, order).permute(*order) if x.shape == first.shape else x for x in inputs]
    if result.ndim != first.ndim or result.format.is_blocked:
        return case.launch(views)
    stored = ob.create_tensor([result.shape[n] for n in order], result.dtype)
    _, *others = case.launch(views, [stored.permute(*order)])
    return _transposed(stored, order), *others


def _transposed(x, order):
    """A view if it moves only axes of size 1."""
    moved = [axis for axis in order if x.shape[axis] > 1]
    if moved == sorted(moved):
        return ops.reshape(x, shape=[x.shape[axis] for axis in order])
    return ops.transpose(x, perm=order)


def _updated(case):
    return make_operator(case.name, case.call().attrs).updates(len(case.call().inputs))


def _swapped(rank, axis):
    order = [*range(rank)]
    order[axis], order[-1] = order[-1], axis
    return order


def _last_first(x):
    return [x.ndim - 1, *range(x.ndim - 1)]


def _first_last(x):
    return [*range(1, x.ndim), 0]
