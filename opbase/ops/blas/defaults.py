"""Completes the tiling of a matmul, by the rules of the vendor's libraries."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import isqrt, prod
from typing import Any

from hwmodel.spec.chip import Chip
from opbase.core.layout import FRACTAL_ROWS, ceil_div, round_up
from opbase.ops.blas.policy import (
    ACCUMULATOR_BYTES,
    Policy,
    Problem,
    accumulator_room,
    check_fit,
    check_values,
    row_bytes,
    widest_l0,
)

_BASE_COLS = 256
_L1_PER_COLUMN = 256  # bytes, so that even a small L1 holds two tiles of each operand
_L0_TILES_IN_A_LOAD = 4
_MOST_L0_DEPTH = 1024
_LONG_K, _MOST_PARTS = 27392, 16
# With this many tiles for each core, a last wave that is not full no longer matters.
_MANY_WAVES = 6
# Starting one more core takes about as long as loading this many bytes.
_WORTH_A_CORE = 16 * 1024
# Above this many misaligned bytes for one core, a stage that copies them costs less than it saves.
_WORTH_A_COPY = 384 * 1024
# What moving a row to L0A and a column to L0B costs, as a share of loading it to L1. It matters
# in a convolution, which unfolds many rows from each that it loads.
_UNFOLDING = (3 / 8, 3 / 4)
# Each tile of a convolution loads its patch in short runs, with a halo, however few its channels.
_WORTH_A_PATCH = 4 * 1024
# MatMulV3's limits for a block: its share of L2, and the cores that may want one tile at once.
_SHARE_OF_L2, _MOST_SHARERS = 100 / 192, 6
_USUAL_SIDES = (16, 32, 64, 96, 128, 192, 256, 512)
_BALANCED_TILES = 12

# Sizes to try for one side of a tile, each with the elements that loading it fetches.
Sides = dict[int, int]


def complete(given: Mapping[str, Any], problem: Problem, chip: Chip) -> Policy:
    """Keeps every key that is given, and derives the others from them."""
    check_values(given, problem, chip)
    policy = Policy(**{key: value for key, value in given.items() if key in Policy._fields})
    if policy.split and policy.cores is None:
        policy = policy._replace(cores=policy.split[0] * policy.split[1])
    if "split_k" not in given and not policy.split:
        policy = policy._replace(split_k=_parts_of_k(problem, policy.cores or chip.cores))
    stated = given.get("l1") or given.get("l0")
    rows, cols = stated[:2] if stated else _output_tile(problem, chip, policy)
    stated_depths = [depth for depth in (policy.depth_a, policy.depth_b) if depth]
    most = given["l1"][2] if "l1" in given else _fitting_depth(rows, cols, problem, chip, policy)
    l0 = given.get("l0") or _l0_tile(rows, cols, min([most, *stated_depths]), problem, chip, policy)
    needed = ceil_div(max(problem.k, 1), policy.split_k * l0[2])
    steps = max(min(_L0_TILES_IN_A_LOAD, _power_of_two(most // l0[2]), needed), 1)
    depth = steps * l0[2]
    if problem.taps > 1 and most >= (block := problem.taps * problem.k_unit):
        depth = min(round_up(depth, block), max(most // block * block, depth))
    policy = policy._replace(l1=given.get("l1") or (rows, cols, depth), l0=l0)
    if not given.keys() & {"l2", "swizzle"} and not policy.split and policy.split_k == 1:
        policy = policy._replace(l2=_l2_block(problem, policy, chip))
    if "realign" not in given and any(problem.misaligned):
        policy = policy._replace(realign=_realigning_pays(problem, policy, chip))
    check_fit(policy, problem, chip)
    return policy


def search_space(problem: Problem, chip: Chip) -> dict[str, Sequence[Any]]:
    """L1 tiles that fit with two buffers. The L0 tile follows from each."""
    default = complete({}, problem, chip)
    sizes = _padded(problem.m), _padded(problem.n)
    usual = product(*[sorted({min(side, size) for side in _USUAL_SIDES}) for size in sizes])
    every = [_sides(min(size, _USUAL_SIDES[-1]), False, problem, chip) for size in sizes]
    balanced = _best_first(every[0], every[1], problem, chip, default)[:_BALANCED_TILES]
    tiles, area = [default.l1], accumulator_room(chip) // ACCUMULATOR_BYTES
    for rows, cols in [*balanced, *usual]:
        if prod(default.l1[:2]) / 2 <= rows * cols <= area and cols <= widest_l0(problem, chip):
            deepest = _power_of_two(_fitting_depth(rows, cols, problem, chip, default))
            deepest = min(deepest, max(problem.k, 2))
            tiles += [(rows, cols, round_up(deepest // part, problem.k_unit)) for part in (1, 2)]
    splits = [2, 4, 8] if problem.tiles(128, 128) < chip.cores else []
    tasks = max(problem.tiles(*default.l1[:2]), 1)
    # The fewest cores that need no more waves start sooner, and leave each other more bandwidth.
    enough = ceil_div(tasks, ceil_div(tasks, chip.cores))
    return {
        "l1": list(dict.fromkeys(tiles)),
        "buffers": [2, 3] if problem.k > default.l1[2] else [2, 1],
        "cores": [None, enough] if enough < chip.cores else [None],
        # A plain band runs along the longer side of the output; the last runs across it.
        "swizzle": [3, 1, 8, (1, int(problem.m > problem.n))] if tasks > chip.cores else [3],
        "split_k": sorted({1, default.split_k, *[n for n in splits if problem.k >= 512 * n]}),
    }


def _parts_of_k(problem: Problem, cores: int) -> int:
    """K is split only where it is very long and the output is too small to occupy the cores."""
    tiles = max(problem.tiles(128, 128), 1)
    return min(cores // tiles, _MOST_PARTS) if problem.k >= _LONG_K and 2 * tiles < cores else 1


def _l2_block(problem: Problem, policy: Policy, chip: Chip) -> tuple[int, int] | None:
    """If the matrices overflow L2: the block that fits it and leaves fewest cores on one tile."""
    (height, width, _), cores = policy.l1, policy.cores or chip.cores
    room = problem.dtype.elements_in(int(chip.sram.size * _SHARE_OF_L2))

    def fits(m: int, n: int) -> bool:
        return (m + n) * problem.k + m * n <= room

    if fits(problem.m, problem.n):
        return None
    heights, widths = _cuts(problem.m, height, cores), _cuts(problem.n, width, cores)
    blocks = [block for block in product(heights, widths) if fits(*block)]
    return min(blocks, key=lambda b: (heights[b[0]] + widths[b[1]], sum(b)), default=None)


def _cuts(size: int, tile: int, cores: int) -> dict[int, int]:
    """Sides of a block, each with how many cores then share a row or column of the last block."""
    tiles, found = ceil_div(size, tile), {}
    for count in {max(size // (tile * side), 1) for side in range(1, cores + 1)}:
        side = ceil_div(tiles, count)
        if (sharers := ceil_div(cores, (tiles - 1) % side + 1)) <= _MOST_SHARERS:
            found[side * tile] = sharers
    return found


def _realigning_pays(problem: Problem, policy: Policy, chip: Chip) -> bool:
    rows, cols = min(policy.l1[0], problem.m), min(policy.l1[1], problem.n)
    waves = ceil_div(
        problem.tiles(rows or 1, cols or 1) * policy.split_k, policy.cores or chip.cores
    )
    sides = rows * problem.misaligned[0] + cols * problem.misaligned[1]
    return problem.dtype.nbytes(waves * sides * policy.part_depth(problem.k)) > _WORTH_A_COPY


def _base_tile(problem: Problem, chip: Chip) -> tuple[int, int]:
    """It fills L0C, and is wider than high unless both operands are transposed."""
    area = accumulator_room(chip) // ACCUMULATOR_BYTES
    cols = min(_BASE_COLS, _power_of_two(min(isqrt(2 * area), chip.buffers.l1 // _L1_PER_COLUMN)))
    rows = min(_power_of_two(area // cols), cols)
    return (cols, rows) if all(problem.transposed) else (rows, cols)


def _output_tile(problem: Problem, chip: Chip, policy: Policy) -> tuple[int, int]:
    """The base tile, or a smaller one if that leaves the busiest core less to do."""
    base = _base_tile(problem, chip)
    cores = policy.cores or chip.cores
    # Unfolding multiplies what is loaded of A, so a convolution gains from a high tile.
    rows = min(base[0] if problem.taps == 1 else max(base), _padded(problem.m))
    cols = min(base[1], _padded(problem.n))
    if problem.taps == 1 and problem.tiles(rows, cols) >= _MANY_WAVES * cores:
        return rows, cols
    heights = _sides(rows, problem.transposed[0], problem, chip)
    widths = _sides(cols, not problem.transposed[1], problem, chip)
    if problem.blocked_b:
        most = min(2 * base[1], _padded(problem.n), max(widest_l0(problem, chip), cols))
        widths = {side: side for side in (cols, most, *range(problem.k_unit, most, problem.k_unit))}
    return _best_first(heights, widths, problem, chip, policy)[0]


def _best_first(
    heights: Sides, widths: Sides, problem: Problem, chip: Chip, policy: Policy
) -> list[tuple[int, int]]:
    """The tiles that fit L0C, by how much they give the busiest core to do."""
    base, cores = _base_tile(problem, chip), policy.cores or chip.cores
    balance, depth = prod(base) / sum(base), problem.dtype.nbytes(problem.k) / policy.split_k

    def burden(tile: tuple[int, int]) -> float:
        """In bytes loaded. At the base tile, the cube takes as long as the loads."""
        height, width = tile
        tasks = problem.tiles(height, width) * policy.split_k
        each = max(heights[height] / problem.taps + widths[width], height * width / balance)
        if problem.taps > 1:
            each = max(each, height * _UNFOLDING[0] + width * _UNFOLDING[1])
        task = each * depth + _WORTH_A_PATCH * (problem.taps > 1)
        return ceil_div(tasks, cores) * task + min(tasks, cores) * _WORTH_A_CORE

    fitting = (tile for tile in product(heights, widths) if prod(tile) <= prod(base))
    return sorted(fitting, key=burden)


def _sides(most: int, is_contiguous: bool, problem: Problem, chip: Chip) -> Sides:
    """A side that is contiguous in memory keeps to sizes that load in whole requests."""
    if not is_contiguous:
        return {side: side for side in range(most, 0, -FRACTAL_ROWS)}
    # A row of a matrix takes about as long as this to load, however short it is.
    least_bytes = chip.sram.line // 2 if problem.taps == 1 else chip.sram.sector
    least = problem.dtype.elements_in(least_bytes)
    aligned = [most, *[side for side in (128, 64, 32, 16) if side < most]]
    return {side: max(side, least) for side in aligned}


def _padded(size: int) -> int:
    return round_up(max(size, 1), FRACTAL_ROWS)


def _l0_tile(
    rows: int, cols: int, most: int, problem: Problem, chip: Chip, policy: Policy
) -> tuple[int, int, int]:
    """As deep as L0A and L0B allow."""
    sizes = chip.buffers.l0a, chip.buffers.l0b
    room_a, room_b = (problem.dtype.elements_in(size // policy.l0_slots) for size in sizes)
    unit = problem.k_unit
    rows = min(rows, max(_power_of_two(room_a // unit), FRACTAL_ROWS))
    cols = min(cols, max(_power_of_two(room_b // unit), FRACTAL_ROWS), widest_l0(problem, chip))
    depth = _power_of_two(min(room_a // rows, room_b // cols, _MOST_L0_DEPTH))
    depth = min(depth, most, round_up(max(problem.k, 1), unit))
    return rows, cols, max(depth // unit * unit, unit)


def _fitting_depth(rows: int, cols: int, problem: Problem, chip: Chip, policy: Policy) -> int:
    """The most K that L1 holds of the operands whose depth is still open."""
    room = chip.buffers.l1 - row_bytes(problem, cols, policy.buffers)
    elements = problem.dtype.elements_in(room // policy.buffers)
    elements -= rows * (policy.depth_a or 0) + cols * (policy.depth_b or 0)
    open_sides = rows * (not policy.depth_a) + cols * (not policy.depth_b)
    return elements // open_sides if open_sides else min(policy.depths)


def _power_of_two(most: int) -> int:
    return 1 << max(most.bit_length() - 1, 0)
