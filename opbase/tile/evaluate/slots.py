"""The contents of on-chip buffers, for a batch of tasks at once."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import numpy as np

from opbase.core.dtypes import Array, DType
from opbase.core.layout import Shape
from opbase.tile.evaluate.accumulators import Accumulator
from opbase.tile.evaluate.windows import Window
from opbase.tile.ir.memory import Ref, Storage
from opbase.tile.ir.scope import Scope

# An array's first axis runs over the tasks, or has size 1 if they all hold the same.
Contents = Array | Window | Accumulator | None


class _Private:
    """An array that nothing else refers to, so that parts of it can be overwritten in place."""

    def __init__(self, values: Array) -> None:
        self.values = values


def garbage(shape: Shape, dtype: DType) -> Array:
    """What memory holds before it is written: values that spoil any result that uses them."""
    value = 6 if dtype.is_packed else np.nan if dtype.is_float else 0x5A
    return np.full(shape, value, dtype.numpy)


def as_array(contents: Array | Window | Accumulator) -> Array:
    return contents if isinstance(contents, np.ndarray) else contents.read()


class Slots:
    def __init__(self, scope: Scope, unwritten: Callable[[Shape, DType], Array] = garbage) -> None:
        self._scope, self._unwritten = scope, unwritten
        self._slots: dict[Storage, deque[Contents | _Private]] = {}
        self._shapes: dict[Storage, deque[Shape]] = {}

    def advance(self, storage: Storage) -> None:
        if storage not in self._slots:
            self._slots[storage] = deque([None] * storage.slots, storage.slots)
            self._shapes[storage] = deque([storage.capacity] * storage.slots, storage.slots)
        self._slots[storage].appendleft(None)
        self._shapes[storage].appendleft(tuple(max(self._scope(size), 0) for size in storage.shape))

    def forget(self, storage: Storage) -> None:
        self._slots.pop(storage, None)

    def holds(self, view: Ref) -> bool:
        """Whether anything has been written to the view's slot."""
        return self._slots[view.storage][view.age] is not None

    def accumulator(self, view: Ref, shape: Shape) -> Accumulator | None:
        """The accumulator in the view, if that is exactly what it holds."""
        held = self._slots[view.storage][view.age]
        return (
            held
            if isinstance(held, Accumulator) and not view.steps and held.shape == shape
            else None
        )

    def read(self, view: Ref, shape: Shape) -> Array | Window:
        held = self._slots[view.storage][view.age]
        if isinstance(held, _Private):
            held = self._slots[view.storage][view.age] = held.values
        if isinstance(held, Window) and (window := self._window_part(held, view, shape)):
            return window
        if view.steps or held is None or not _covers(_shape_of(held), shape):
            return _corner(self._follow(self._whole(view, held), view), shape)
        if isinstance(held, Window):
            held = self._slots[view.storage][view.age] = held.read()
        return _corner(as_array(held), shape)

    def write(self, view: Ref, shape: Shape, contents: Array | Window | Accumulator) -> None:
        slots = self._slots[view.storage]
        held = slots[view.age]
        if not view.steps and (held is None or _covers(shape, _shape_of(held))):
            slots[view.age] = contents
            return
        values = as_array(contents)
        if not isinstance(held, _Private) or len(held.values) < len(values):
            whole = self._whole(view, held.values if isinstance(held, _Private) else held)
            tasks = max(len(whole), len(values))
            held = slots[view.age] = _Private(
                np.broadcast_to(whole, (tasks, *whole.shape[1:])).copy()
            )
        target = self._follow(held.values, view)
        if np.may_share_memory(target, held.values):
            _corner(target, shape)[...] = values
        else:  # a reshape that NumPy can only copy
            positions = np.arange(held.values.size).reshape(held.values.shape)
            held.values.flat[_corner(self._follow(positions, view), shape)] = np.broadcast_to(
                values, (len(positions), *shape)
            )

    def _whole(self, view: Ref, held: Contents) -> Array:
        shape = self._shapes[view.storage][view.age]
        if held is None:
            return self._unwritten((1, *shape), view.dtype)
        values = as_array(held)
        if values.shape[1:] == shape:
            return values
        whole = self._unwritten((len(values), *shape), view.dtype)
        _corner(whole, values.shape[1:])[...] = values
        return whole

    def _follow(self, values: Array, view: Ref) -> Array:
        for kind, symbols in view.steps:
            numbers = [self._scope(symbol) for symbol in symbols]
            if kind == "window":
                axes = zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True)
                values = values[
                    (slice(None), *[slice(s, s + n * step, step) for s, n, step in axes])
                ]
            elif kind == "permute":
                values = values.transpose(0, *[axis + 1 for axis in numbers])
            elif kind == "reshape":
                values = values.reshape(len(values), *numbers)
            else:
                values = np.broadcast_to(values, (len(values), *numbers))
        return values

    def _window_part(self, window: Window, view: Ref, shape: Shape) -> Window | None:
        """The view as a window on the same tensor, unless it reaches beyond what was copied."""
        offsets, sizes, strides = window.offsets, window.shape, window.strides
        if not view.steps and view.space == "UB":
            return None
        for kind, symbols in view.steps:
            numbers = [self._scope(symbol) for symbol in symbols]
            if kind == "permute":
                sizes, strides = (
                    tuple(values[axis] for axis in numbers) for values in (sizes, strides)
                )
                continue
            if kind != "window":
                return None
            starts, counts, steps = numbers[::3], numbers[1::3], numbers[2::3]
            if any(
                s + (n - 1) * step >= size
                for s, n, step, size in zip(starts, counts, steps, sizes, strict=True)
            ):
                return None
            offsets = offsets + sum(s * stride for s, stride in zip(starts, strides, strict=True))
            sizes = tuple(counts)
            strides = tuple(stride * step for stride, step in zip(strides, steps, strict=True))
        return Window(window.flat, offsets, shape, strides) if _covers(sizes, shape) else None


def _shape_of(held: Array | Window | Accumulator | _Private) -> Shape:
    if isinstance(held, _Private):
        held = held.values
    return held.shape[1:] if isinstance(held, np.ndarray) else held.shape


def _covers(outer: Shape, inner: Shape) -> bool:
    return outer == inner or all(a >= b for a, b in zip(outer, inner, strict=True))


def _corner(values: Array, shape: Shape) -> Array:
    if values.shape[1:] == shape:
        return values
    return values[(slice(None), *[slice(size) for size in shape])]
