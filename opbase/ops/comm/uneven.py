"""Traffic that differs from pair to pair: a send, and an all-to-all of blocks of any size."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout
from opbase.ops.comm.collectives import Members, Plain
from opbase.ops.templates.compose import inline
from opbase.ops.templates.vector import EVERY_DTYPE
from opbase.runtime.arguments import whole_number
from opbase.runtime.distributed.collective import Collective, Steps
from opbase.runtime.distributed.rendezvous import Exchange
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.registry import register_kernel


@register_kernel("send")
class Send(Plain):
    """Ranks `source` and `target` both call it, and both get the tensor of `source`.

    The target's tensor only gives the shape. No other rank takes part.
    """

    def init(self, *, source: int = 0, target: int = 0) -> None:
        ends = whole_number(source, "the source of a send"), whole_number(target, "its target")
        self.group = tuple(dict.fromkeys(ends))

    def issue(self, steps: Steps, x: Tensor, out: Tensor) -> None:
        exchange = Exchange("send", (), lambda xs: [xs[0]] * 2, (0,), lambda *_: (0, x.nbytes))
        steps.exchange(exchange, x, out)


@register_kernel("all_to_all_v")
class AllToAllV(Collective):
    """Sends runs of rows of `x` of any length. `ends` is a matrix of where each run ends in `x`.

    Its `axis` runs over the ranks that the runs go to, and its other axis over kinds of run, such
    as a rank's experts. The results are the rows received, in room for `capacity`, and their ends.
    That matrix is transposed: ranks × kinds becomes kinds × ranks, so sending the results along
    the other axis brings every row back. Timing without values takes each rank to be sent
    `assumed_rows` (one number, or one for each), by default an equal share of `x`.
    """

    dtypes, ulps = EVERY_DTYPE, 0

    def init(
        self,
        *,
        axis: int = 0,
        capacity: int | None = None,
        assumed_rows: Sequence[float] | float | None = None,
        group: Members = None,
    ) -> None:
        if axis not in (0, 1):
            raise OpbaseError(f"{self.name}: axis is 0 or 1, an axis of the ends, not {axis!r}")
        self.axis, self.assumed_rows = axis, assumed_rows
        self.capacity = None if capacity is None else whole_number(capacity, "the capacity")
        self.set_group(group)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return {"axis": self.axis}

    def agreed_inputs(self, inputs: Sequence[Tensor]) -> list[str]:
        x, ends = inputs
        return [f"rows of {list(x.shape[1:])} {x.dtype}", f"{list(ends.shape)} {ends.dtype}"]

    def infer(self, x: Layout, ends: Layout) -> Sequence[Layout]:
        return self.outputs_among(1, [x, ends])

    def outputs_among(self, ranks: int, inputs: Sequence[Layout]) -> Sequence[Layout]:
        if len(inputs) != 2:
            raise OpbaseError(f"{self.name} takes the inputs x and ends, not {len(inputs)}")
        x, ends = inputs
        fits = ends.ndim == 2 and ends.size and ends.shape[self.axis] == ranks
        if not (x.ndim and fits and ends.dtype in (tk.i32, tk.i64)):
            raise invalid_tensor(
                f"{self.name} needs rows, and a matrix of integer ends with {ranks} along axis "
                f"{self.axis}, not {list(x.shape)} and {list(ends.shape)} {ends.dtype}"
            )
        rows = x.shape[0] * ranks if self.capacity is None else self.capacity
        received = Layout.dense((rows, *x.shape[1:]), x.dtype)
        return received, Layout.dense(ends.shape[::-1], ends.dtype)

    def issue(self, steps: Steps, x: Tensor, ends: Tensor, *outputs: Tensor) -> None:
        row = Layout.dense((1, *x.shape[1:]), x.dtype)
        assumed = self._assumed(x.shape[0], steps.ranks)

        def sizes(*inputs: Array) -> Sequence[float]:
            rows = assumed
            if inputs:
                rows = _lengths(inputs[1], ends.shape, x.shape[0]).sum(1 - self.axis).tolist()
            return [count * row.nbytes for count in rows]

        values = partial(self._received, ends.shape, row.size)
        exchange = Exchange(self.name, (), values, sizes=sizes)
        steps.exchange_all(exchange, [x, ends], outputs, steps.stream)

    def _assumed(self, rows: int, ranks: int) -> Sequence[float]:
        given = rows / ranks if self.assumed_rows is None else self.assumed_rows
        each = given if isinstance(given, Sequence) else [given] * ranks
        if len(each) != ranks or not all(type(n) in (int, float) and 0 <= n <= rows for n in each):
            raise OpbaseError(
                f"{self.name}: assumed_rows is a number from 0 to {rows}, or one for each of "
                f"{ranks} ranks, not {given!r}"
            )
        return each

    def _received(
        self, shape: tuple[int, ...], width: int, xs: Sequence[Array], ends: Sequence[Array]
    ) -> list[Array]:
        runs = [np.split(x, each * width) for x, each in zip(xs, ends, strict=True)]
        numbers = np.arange(ends[0].size).reshape(shape)
        rows, new_ends = [], []
        for position in range(len(xs)):
            own = np.moveaxis(numbers, self.axis, 0)[position]
            if self.axis == 0:
                arrived = [source[number] for number in own for source in runs]
            else:
                arrived = [source[number] for source in runs for number in own]
            rows.append(np.concatenate(arrived))
            new_ends.append(np.cumsum([run.size // max(width, 1) for run in arrived]))
        return rows + new_ends

    def compute(self, x: tk.View, ends: tk.View, out: tk.View, new_ends: tk.View) -> None:
        if out.dims[0] < x.dims[0]:
            raise invalid_tensor(
                f"{self.name} on one rank needs a capacity of all {x.dims[0]} rows"
            )
        inline("copy", [x], [out[: x.dims[0]]])
        inline("copy", [ends.T], [new_ends])

    def reference(self, x: Array, ends: Array) -> Sequence[Array]:
        return np.resize(x, (self.capacity or len(x), *x.shape[1:])), ends.T

    def unspecified(self, expected: Array, *inputs: Array) -> Array:
        is_spare = np.arange(len(expected)) >= len(inputs[0])
        return np.broadcast_to(is_spare.reshape(-1, *[1] * (expected.ndim - 1)), expected.shape)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield Example([(7, 33), np.array([[2, 2, 7]], np.int32)])
        yield Example([(5,), np.array([[1], [5]], np.int32)], {"axis": 1})

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        sizes = {"small": (16, 256), "large": (4096, 2048), "ragged": (1013, 1001)}
        return {label: Example([size, np.array([size[:1]])]) for label, size in sizes.items()}


def _lengths(ends: Array, shape: tuple[int, ...], rows: int) -> Array:
    lengths = np.diff(ends, prepend=0)
    if lengths.min() < 0 or ends[-1] > rows:
        raise invalid_tensor(
            f"all_to_all_v: the ends must never fall, and stay within the {rows} rows; they are "
            f"{np.array2string(ends, threshold=16)}"
        )
    return lengths.reshape(shape)
