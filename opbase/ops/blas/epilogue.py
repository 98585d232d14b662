"""What happens to an accumulator between L0C and global memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError, unknown
from opbase.ops.blas.policy import Policy
from opbase.ops.elementwise import Elementwise
from opbase.ops.templates.boxes import without_repeats
from opbase.runtime.operators.registry import make_operator

_TILE_SHARE_OF_UB = 0.27  # for each of two slots
_ACTIVATIONS = {
    **{name: (name, {}) for name in ("relu", "gelu", "silu", "sigmoid", "tanh", "mish")},
    "gelu_tanh": ("gelu", {"approximate": "tanh"}),
}


class Place(NamedTuple):
    """Where a tile lies in the output: its leading indices, its first element and its size."""

    batch: tuple[tk.Int, ...]
    row: tk.Int
    col: tk.Int
    rows: tk.Int
    cols: tk.Int

    def of(self, view: tk.View) -> tk.View:
        """This part of a view that has the output's shape."""
        return view[self.batch].window((self.row, self.rows, 1), (self.col, self.cols, 1))

    def load(self, view: tk.View) -> tk.View:
        """The same part in UB. An axis that is broadcast is loaded once."""
        part = self.of(view)
        once = without_repeats(part)
        if once.dims[0] == 1 and part.dims[0] > 1:
            return tk.copy(once[0], tk.UB(2))
        return tk.copy(once, tk.UB(2))

    def slabs(self, most: int) -> Iterator[tuple[tk.Int, Place]]:
        """A loop over at most that many rows at a time, with the number of rows before each."""
        for step in tk.loop(tk.ceil_div(self.rows, most)):
            before = step * most
            rows = tk.maximum(tk.minimum(self.rows - before, most), 0)
            yield before, self._replace(row=self.row + before, rows=rows)


class Epilogue(NamedTuple):
    """Vector work on the accumulator: `apply(place, tile, *operand_tiles)`, all in UB.

    `tile` is float32, or int32 for int8 inputs. `operands` broadcast to the output. `apply` returns
    the tile to store, in any dtype, or None if it has stored its results itself.
    """

    apply: Callable[..., tk.View | None]
    operands: Sequence[tk.View] = ()

    def then(self, later: Epilogue | None) -> Epilogue:
        if later is None:
            return self
        own = len(self.operands)

        def both(place: Place, tile: tk.View, *tiles: tk.View) -> tk.View | None:
            return later.apply(place, self.apply(place, tile, *tiles[:own]), *tiles[own:])

        return Epilogue(both, [*self.operands, *later.operands])


class Activation:
    """An elementwise operator by name, or none, as the last step of a matmul."""

    def __init__(self, name: str | None) -> None:
        if name is not None and name not in _ACTIVATIONS:
            raise OpbaseError(unknown("activation", name, _ACTIVATIONS))
        self.name = name

    def before(self, later: Epilogue | None) -> tuple[bool, Epilogue | None]:
        """Whether the copy out of L0C applies ReLU, and the vector work that is left."""
        if self.name in (None, "relu"):
            return self.name == "relu", later
        return False, Epilogue(lambda _, tile: self.apply(tile)).then(later)

    def apply(self, tile: tk.View) -> tk.View:
        return tile if self.name is None else self._operator().apply(tk.cast(tile, tk.f32))

    def reference(self, values: Array) -> Array:
        return values if self.name is None else np.asarray(self._operator().reference(values))

    def _operator(self) -> Elementwise:
        operator = make_operator(*_ACTIVATIONS[str(self.name)])
        assert isinstance(operator, Elementwise)
        return operator


class Output(NamedTuple):
    """Where an accumulator goes. `scale`, one for each column, and `relu` precede the epilogue."""

    view: tk.View | None
    epilogue: Epilogue | None = None
    relu: bool = False
    scale: tk.View | None = None

    def drain(self, acc: tk.View, place: Place, policy: Policy) -> None:
        scale = None
        if self.scale is not None:
            scale = tk.copy(self.scale.window((place.col, place.cols, 1)), tk.L1(policy.l0_slots))
        chip = tk.chip()
        # Only FIX can transpose on the way out.
        if (
            self.epilogue is None
            and self.view is not None
            and (chip.is_split or not lies_by_columns(self.view))
        ):
            tk.copy(acc, place.of(self.view), relu=self.relu, scale=scale)
            return
        dtype = acc.dtype if scale is None else tk.f32
        # Split cores hand the whole tile over at once, so that the cube can go on.
        if chip.is_split:
            share = dtype.nbytes(acc.size) // chip.vector_cores_per_core
            is_direct = "l0c_to_ub" in chip.routes and share <= _TILE_SHARE_OF_UB * chip.buffers.ub
            acc = tk.copy(
                acc,
                tk.UB(2) if is_direct else tk.Workspace(2),
                dtype=dtype,
                relu=self.relu,
                scale=scale,
            )
        height = max(policy.tile // acc.dims[1], 1) * max(chip.vector_cores_per_core, 1)
        for before, slab in place.slabs(height):
            part = acc.window((before, slab.rows, 1), (0, slab.cols, 1))
            if chip.is_split:
                self.store(part if part.space == "UB" else tk.copy(part, tk.UB(2)), slab)
            else:
                self.store(tk.copy(part, tk.UB(), dtype=dtype, relu=self.relu, scale=scale), slab)

    def finish(self, acc: tk.View, place: Place) -> None:
        """As `drain`, for an accumulator that is in UB already."""
        if self.scale is not None:
            scale = tk.copy(self.scale.window((place.col, place.cols, 1)), tk.UB(2))
            acc = tk.cast(acc, tk.f32) * scale
        self.store(tk.relu(acc) if self.relu else acc, place)

    def store(self, tile: tk.View, place: Place) -> None:
        result: tk.View | None = tile
        if self.epilogue is not None:
            result = self.epilogue.apply(place, tile, *map(place.load, self.epilogue.operands))
        if result is not None and self.view is not None:
            result, target = tk.cast(result, self.view.dtype), place.of(self.view)
            if lies_by_columns(self.view):
                result, target = tk.transpose(result), target.T
            tk.copy(tk.buffered(result, 2), target)

    def views(self) -> list[tk.View]:
        operands = [] if self.epilogue is None else list(self.epilogue.operands)
        return operands if self.view is None else [self.view, *operands]

    def mapped(self, change: Callable[[tk.View], tk.View]) -> Output:
        """With the same change to each view that has the output's shape."""
        epilogue = self.epilogue
        if epilogue is not None:
            epilogue = epilogue._replace(operands=[change(view) for view in epilogue.operands])
        view = None if self.view is None else change(self.view)
        return self._replace(view=view, epilogue=epilogue)


def lies_by_columns(view: tk.View) -> bool:
    *_, down, across = tk.stored_strides(view)
    return down == 1 and across > 1 and min(view.dims[-2:]) > 1
