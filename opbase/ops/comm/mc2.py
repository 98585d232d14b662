"""MC2: a matmul and a collective, overlapped in chunks of rows."""

from collections.abc import Sequence
from typing import Any

from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape, ceil_div, round_up
from opbase.ops.blas.matmul import Matmul
from opbase.ops.comm import exchanges
from opbase.ops.comm.collectives import Members, by_rank, share
from opbase.runtime.arguments import whole_number
from opbase.runtime.device import device_of
from opbase.runtime.distributed.collective import Collective, Steps
from opbase.runtime.distributed.rendezvous import Exchange
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.registry import register_kernel

_TILE_ROWS, _TILE_COLS = 128, 256
_MOST_CHUNKS = 8


class _Overlapped(Collective, Matmul):
    """`a` is [..., M, K] and `b` is [K, N]. The tiling is matmul's, and `chunks`."""

    multiplies = True

    def init(self, *, transpose_b: bool = False, group: Members = None) -> None:  # type: ignore[override]
        super().init(transpose_b=transpose_b)
        self.set_group(group)

    def infer(self, a: Layout, b: Layout) -> Layout:  # type: ignore[override]
        if a.ndim < 2 or b.ndim != 2:
            raise invalid_tensor(
                f"{self.name} multiplies [..., M, K] by a matrix, not {list(a.shape)} by "
                f"{list(b.shape)}"
            )
        return super().infer(a, b)

    def _multiply(self, steps: Steps, a: Tensor, b: Tensor, out: Tensor) -> None:
        tiling = {key: value for key, value in steps.tiling.items() if key != "chunks"}
        if a.ndim > 2 and not b.format.is_blocked:
            # The rows of different ranks lie apart, so each rank's are tiled by themselves.
            b = b.strided((*a.shape[:-2], *b.shape), (*[0] * (a.ndim - 2), *b.strides))
        steps.kernel("matmul", [a, b], out, tiling, transpose_b=self.transpose_b)

    @classmethod
    def examples(cls, rng: Any, dtype: Any) -> Sequence[Example]:
        return [
            Example([(3, 67, 131), (131, 37)]),
            Example([(5, 43), (29, 43)], {"transpose_b": True}),
        ]


def _row_chunks(steps: Steps, rows: int, elements: int) -> list[slice]:
    """Cuts `rows` at whole tiles. By default each chunk of the `elements` fills all cores once."""
    chunks, chip = steps.tiling.get("chunks"), steps.stream.device.chip
    if chunks is None:
        tiles = elements // (_TILE_ROWS * _TILE_COLS)
        chunks = max(min(tiles // chip.cores, rows // _TILE_ROWS, _MOST_CHUNKS), 1)
    step = ceil_div(max(rows, 1), whole_number(chunks, "chunks", 1))
    step = round_up(step, _TILE_ROWS) if step > _TILE_ROWS else step
    return [slice(start, start + step) for start in range(0, max(rows, 1), step)]


def _send(steps: Steps, exchange: Exchange, result: Tensor, target: Tensor) -> None:
    """Exchanges a chunk once it is computed, and lets the cube go on meanwhile."""
    steps.order(steps.stream, steps.side_stream)
    steps.exchange(exchange, result, target, steps.side_stream)


def _in_whole_lines(steps: Steps, weight: Tensor) -> Tensor:
    """Every chunk reads the weight, so one whose rows start inside a line of L2 is copied first."""
    line = weight.dtype.elements_in(device_of(steps.stream).chip.sram.line)
    (rows, width), pitch = weight.shape, weight.strides[0]
    if weight.format.is_blocked or width < line or pitch % line == 0:
        return weight
    padded = steps.temporary((rows, round_up(width, line)), weight)[:, :width]
    steps.kernel("copy", [weight], padded)
    return padded


def _flat_rows(*tensors: Tensor) -> Sequence[Tensor]:
    """Leading axes become more rows, where that needs no copy."""
    views = [tensor.view([-1, tensor.shape[-1]]) if tensor.size else None for tensor in tensors]
    flat = [view for view in views if view is not None]
    return flat if len(flat) == len(tensors) else tensors


@register_kernel("matmul_all_reduce")
class MatmulAllReduce(_Overlapped):
    """`all_reduce(a @ b)`: each chunk of rows is sent while the next is computed."""

    def issue(self, steps: Steps, a: Tensor, b: Tensor, out: Tensor) -> None:
        a, out = _flat_rows(a, out)
        for rows in _row_chunks(steps, out.shape[-2], out.size):
            part = out[..., rows, :]
            self._multiply(steps, a[..., rows, :], b, part)
            _send(steps, exchanges.all_reduce(part.nbytes, steps.ranks), part, part)
        steps.order(steps.side_stream, steps.stream)


@register_kernel("matmul_reduce_scatter")
class MatmulReduceScatter(_Overlapped):
    """`reduce_scatter(a @ b)` along M: each chunk of rows is sent while the next is computed."""

    def shape_among(self, ranks: int, alone: Shape) -> Shape:
        return share(self.name, alone, len(alone) - 2, ranks)

    def issue(self, steps: Steps, a: Tensor, b: Tensor, out: Tensor) -> None:
        a = by_rank(a, a.ndim - 2, steps.ranks)
        for rows in _row_chunks(steps, out.shape[-2], out.size * steps.ranks):
            part = out[..., rows, :]
            result = steps.temporary((steps.ranks, *part.shape), out)
            self._multiply(steps, a[..., rows, :], b, result)
            _send(steps, exchanges.reduce_scatter(result.nbytes, steps.ranks), result, part)
        steps.order(steps.side_stream, steps.stream)


@register_kernel("all_gather_matmul")
class AllGatherMatmul(_Overlapped):
    """`all_gather(a) @ b` along M: each chunk of rows is multiplied while the next arrives.

    A rank starts with its own rows, which need no exchange.
    """

    def shape_among(self, ranks: int, alone: Shape) -> Shape:
        return (*alone[:-2], alone[-2] * ranks, alone[-1])

    def issue(self, steps: Steps, a: Tensor, b: Tensor, out: Tensor) -> None:
        out = by_rank(out, out.ndim - 2, steps.ranks)
        steps.order(steps.stream, steps.side_stream)
        own, chunks = steps.group.index(steps.rank), _row_chunks(steps, a.shape[-2], out.size)
        b = _in_whole_lines(steps, b) if len(chunks) > 1 else b
        self._multiply(steps, a, b, out[own])
        for rows in chunks:
            part = a[..., rows, :]
            gathered = steps.temporary((steps.ranks, *part.shape), a)
            exchange = exchanges.all_gather(part.nbytes, steps.ranks)
            steps.exchange(exchange, part, gathered, steps.side_stream)
            steps.order(steps.side_stream, steps.stream)
            for others in (slice(own), slice(own + 1, None)):
                if gathered[others].size:
                    self._multiply(steps, gathered[others], b, out[others, ..., rows, :])
