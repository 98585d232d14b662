"""Describes one instruction, at known sizes, in the hardware's terms."""

from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

from hwmodel.program.instructions import MatrixProduct, ScalarWork, Transfer, VectorWork, Work
from opbase.core.dtypes import DType, Format
from opbase.core.layout import BLOCK_BYTES, FRACTAL_ROWS, Shape, block_elements, ceil_div, round_up
from opbase.tile.ir import expr
from opbase.tile.ir.memory import Ref, Storage
from opbase.tile.ir.nodes import Compute, Copy, Instruction, Mmad, TracedKernel
from opbase.tile.ir.plan import StagePlan
from opbase.tile.ir.terms import level_of, linear_terms

# UB's 16 bank groups of 32 bytes. A repeat reads half of them.
_BANK_SPAN = 512


class _GlobalCopy(NamedTuple):
    """What a copy to or from global memory has at every size."""

    dtype: DType
    strides: Shape  # in memory
    block_height: int  # to which its blocked format pads the rows; 0 if it is copied as plain runs
    alignment: int  # of its start
    for_cube: bool
    reformat: bool
    handover: bool
    is_beside_others: bool  # its runs are whole lines, and other tasks take the bytes next to them


class WorkDescriber:
    def __init__(self, plan: StagePlan, kernel: TracedKernel) -> None:
        self._plan, self._operands = plan, kernel.operands
        self._copies: dict[Copy, _GlobalCopy | None] = {}
        self._addresses: dict[Storage, int] = {}
        address = 0
        for storage in plan.users:
            if storage.space == "UB":
                self._addresses[storage] = address
                address += plan.slot_bytes(storage)

    def describe(self, instruction: Instruction, sizes: Shape, access: int | None) -> Work:
        if isinstance(instruction, Copy):
            return self._transfer(instruction, sizes, access)
        if isinstance(instruction, Mmad):
            return MatrixProduct(sizes[0], sizes[1], sizes[2], instruction.mode)
        if isinstance(instruction, Compute):
            if instruction.route is not None:
                kept = _fractal_bytes(sizes, instruction.writes[0].dtype)
                return Transfer(instruction.route, 1, kept * instruction.gap)
            return self._vector(instruction, _one_lane(sizes, self._plan.lanes_of(instruction)))
        return ScalarWork(loads=1)

    def _transfer(self, copy: Copy, sizes: Shape, access: int | None) -> Transfer:
        if copy not in self._copies:
            self._copies[copy] = self._global_copy(copy)
        if (known := self._copies[copy]) is None:
            return self._on_chip(copy, sizes)
        dtype, strides, block_height, alignment, for_cube, reformat, handover, is_beside = known
        lanes = min(self._plan.lanes_of(copy), sizes[0]) if len(sizes) > 1 else 1
        sizes = _one_lane(sizes, lanes)
        if block_height:
            bursts, burst_bytes = _block_columns(sizes, dtype, block_height)
            return Transfer(copy.route, bursts, burst_bytes, 512, access, False, lanes)
        bursts, burst_bytes, step = _bursts(sizes, strides, dtype, for_cube)
        alignment, pitch = gcd(alignment, step), step & -step
        placing = reformat, lanes, handover, pitch, is_beside or step == burst_bytes
        return Transfer(copy.route, bursts, burst_bytes, alignment, access, *placing)

    def _on_chip(self, copy: Copy, sizes: Shape) -> Transfer:
        source = copy.reads[0]
        if copy.pipe.on_vector_side:
            sizes = _one_lane(sizes, self._plan.lanes_of(copy))
        if copy.route == "ub_to_ub":
            return Transfer(copy.route, *_bursts(sizes, source.strides, source.dtype, False)[:2])
        handover = "ub" in copy.route and self._plan.chip.is_split
        return Transfer(copy.route, 1, _fractal_bytes(sizes, source.dtype), handover=handover)

    def _global_copy(self, copy: Copy) -> _GlobalCopy | None:
        source, target = copy.reads[0], copy.writes[0]
        far, near = (source, target) if source.space in ("GM", "workspace") else (target, source)
        if far.space not in ("GM", "workspace"):
            return None
        strides, height, for_cube = far.strides, 0, near.space != "UB"
        layout = self._operands[far.storage.operand] if far.space == "GM" else None
        if layout is not None and layout.format.is_blocked:
            strides = tuple(map(layout.stored_stride, strides))
            is_image = layout.format is Format.NC1HWC0 and not for_cube
            height = int(strides[-1:] == (1,)) if is_image else FRACTAL_ROWS
        offset_bytes = far.dtype.nbytes(expr.step(far.offset))
        return _GlobalCopy(
            far.dtype,
            strides,
            height,
            gcd(512 if layout is None else layout.alignment, offset_bytes),
            for_cube,
            reformat=for_cube and far is source and len(copy.sizes) > 1,
            handover=layout is None and far is target and self._plan.kind == "mixed",
            is_beside_others=layout is not None and self._is_beside_others(far),
        )

    def _is_beside_others(self, far: Ref) -> bool:
        run = prod([size for size, step in zip(far.dims, far.strides, strict=True) if step == 1])
        if far.dtype.nbytes(run) < self._plan.chip.sram.line or not self._plan.grids:
            return False
        level = level_of(self._plan.grids[0].index)
        terms = linear_terms(far.offset).items()
        return any(step == run and term is not None and term.level == level for term, step in terms)

    def _vector(self, compute: Compute, sizes: Shape) -> Work:
        tiles = (*compute.reads, *compute.writes)
        is_wide = compute.name not in _MOVES and any(tile.dtype is DType.INT64 for tile in tiles)
        is_wide &= "int64" not in self._plan.chip.vector.dtypes
        if is_wide or "scalar" in compute.passes:
            return ScalarWork(elements=prod(sizes) * len(compute.passes))
        itemsize, width = compute.itemsize, self._plan.chip.vector.width
        # A column of values, one for each row, is packed like a row.
        axis = max((n for n, size in enumerate(compute.sizes) if expr.high(size) > 1), default=-1)
        row_bytes = round_up((sizes[axis] if sizes else 1) * itemsize, BLOCK_BYTES)
        rows = prod(sizes[:axis]) if axis > 0 else 1
        per_row = ceil_div(row_bytes, width)
        if compute.reduces == axis:
            folds = [("basic", rows * (per_row - 1))] if per_row > 1 else []
            return VectorWork(tuple([*folds, ("reduce", rows)] * len(compute.passes)), itemsize)
        spread = [t for t in compute.reads if t.size < prod(map(expr.high, compute.sizes))]
        by_rows = spread or any(tile.steps and not _is_dense(tile) for tile in tiles)
        repeats = rows * per_row if by_rows else ceil_div(rows * row_bytes, width)
        passes = [(kind, repeats) for kind in compute.passes]
        if compute.name == "cast":  # each step has the bytes of its wider dtype
            passes = [("cast", ceil_div(repeats * size, itemsize)) for size in compute.attrs]
        if any(tile.ndim > axis >= 0 and tile.dims[axis] == 1 and tile.size > 1 for tile in spread):
            passes.append(("basic", ceil_div(rows * BLOCK_BYTES, width)))  # each value to a block
        return VectorWork(
            tuple(passes), itemsize, bool(passes) and self._share_banks(compute, spread)
        )

    def _share_banks(self, compute: Compute, spread: list[Ref]) -> bool:
        streams = {tile.storage for tile in compute.reads if tile not in spread}
        if len(streams) != 2:
            return False
        first, second = (self._addresses[storage] for storage in streams)
        return (first - second) % _BANK_SPAN != _BANK_SPAN // 2


_MOVES = frozenset({"cast", "fill", "transpose", "take", "gather", "scatter", "where", "bitcast"})


def _is_dense(tile: Ref) -> bool:
    block = block_elements(tile.dtype)
    return tile.ndim < 2 or tile.strides[-2] <= round_up(tile.dims[-1], block)


def _one_lane(sizes: Shape, lanes: int) -> Shape:
    """The rows that one of so many vector cores takes."""
    return (ceil_div(sizes[0], lanes), *sizes[1:]) if lanes > 1 and len(sizes) > 1 else sizes


def _block_columns(sizes: Shape, dtype: DType, height: int) -> tuple[int, int]:
    """The number and bytes of a blocked tile's runs: columns 32 bytes wide, padded to `height`."""
    *outer, cols = sizes or [1]
    rows = round_up(outer.pop(), height) if outer else 1
    return prod(outer) * ceil_div(cols, block_elements(dtype)), rows * BLOCK_BYTES


@lru_cache(maxsize=1024)
def _fractal_bytes(sizes: Shape, dtype: DType) -> int:
    return prod(_block_columns(sizes, dtype, FRACTAL_ROWS))


def _bursts(sizes: Shape, strides: Shape, dtype: DType, for_cube: bool) -> tuple[int, int, int]:
    """The number and bytes of a view's contiguous runs, and what divides the steps between them.

    Rows join into one run only if they fill whole blocks, since each starts a block on chip. The
    cube's fractals are filled a row at a time, so there they never join.
    """
    axes = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size > 1]
    if for_cube:
        axes.sort(key=lambda axis: axis[1] == 1)
    run = 1
    while (
        axes
        and axes[-1][1] == run
        and (run == 1 or (not for_cube and run % block_elements(dtype) == 0))
    ):
        run *= axes.pop()[0]
    bursts, step = 1, 0
    for size, stride in axes:
        bursts, step = bursts * size, gcd(step, dtype.nbytes(stride))
    return bursts, dtype.nbytes(run), step
