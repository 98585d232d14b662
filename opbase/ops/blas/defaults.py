"""Completes the tiling of a matrix product, by the rules of the vendor's libraries."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from hwmodel.chip import Chip
from opbase.core.layout import FRACTAL_ROWS, ceil_div, round_up
from opbase.ops.blas.policy import (
    ACCUMULATOR_BYTES,
    Policy,
    Problem,
    accumulator_room,
    check_fit,
    check_values,
    row_bytes,
)

_BASE_COLS = 256
_L0_TILES_IN_A_LOAD = 4
_MOST_L0_DEPTH = 1024


def complete(given: Mapping[str, Any], problem: Problem, chip: Chip) -> Policy:
    """Keeps every key that is given, and derives the others from them."""
    check_values(given, problem, chip)
    policy = Policy(**{key: value for key, value in given.items() if key in Policy._fields})
    if policy.split and policy.cores is None:
        policy = policy._replace(cores=policy.split[0] * policy.split[1])
    stated = given.get("l1") or given.get("l0")
    rows, cols = stated[:2] if stated else _output_tile(problem, chip, policy)
    stated_depths = [depth for depth in (policy.depth_a, policy.depth_b) if depth]
    most = given["l1"][2] if "l1" in given else _fitting_depth(rows, cols, problem, chip, policy)
    l0 = given.get("l0") or _l0_tile(rows, cols, min([most, *stated_depths]), problem, chip, policy)
    needed = ceil_div(max(problem.k, 1), policy.split_k * l0[2])
    steps = max(min(_L0_TILES_IN_A_LOAD, most // l0[2], needed), 1)
    depth = steps * l0[2]
    if problem.taps > 1 and most >= (block := problem.taps * problem.k_unit):
        depth = min(round_up(depth, block), max(most // block * block, depth))
    policy = policy._replace(l1=given.get("l1") or (rows, cols, depth), l0=l0)
    check_fit(policy, problem, chip)
    return policy


def search_space(problem: Problem, chip: Chip) -> dict[str, Sequence[Any]]:
    """L1 tiles that fit with two buffers. The L0 tile follows from each."""
    default = complete({}, problem, chip)
    sides = [
        sorted({min(side, round_up(max(size, 1), FRACTAL_ROWS)) for side in _SIDES})
        for size in (problem.m, problem.n)
    ]
    tiles = [default.l1]
    least_area = default.l1[0] * default.l1[1] / 2
    for rows, cols in product(*sides):
        if least_area <= rows * cols <= accumulator_room(chip) // ACCUMULATOR_BYTES:
            deepest = _power_of_two(_fitting_depth(rows, cols, problem, chip, default))
            deepest = min(deepest, round_up(max(problem.k, 1), problem.k_unit))
            tiles += [(rows, cols, round_up(deepest // part, problem.k_unit)) for part in (1, 2)]
    is_starved = problem.tiles(128, 128) < chip.cores
    return {
        "l1": list(dict.fromkeys(tiles)),
        "buffers": [2, 3],
        "swizzle": [3, 1, 8] if problem.tiles(*default.l1[:2]) > chip.cores else [3],
        "split_k": [1, *[parts for parts in (2, 4, 8) if is_starved and problem.k >= 512 * parts]],
    }


_SIDES = (16, 32, 64, 96, 128, 192, 256, 512)


def _output_tile(problem: Problem, chip: Chip, policy: Policy) -> tuple[int, int]:
    """The base tile fills L0C. It shrinks if that would leave cores without work."""
    area = accumulator_room(chip) // ACCUMULATOR_BYTES
    cols = min(_BASE_COLS, _power_of_two(area // FRACTAL_ROWS))
    while cols * cols > 2 * area:
        cols //= 2
    rows = min(_power_of_two(area // cols), cols)
    if all(problem.transposed):
        rows, cols = cols, rows
    rows = min(rows, round_up(max(problem.m, 1), FRACTAL_ROWS))
    cols = min(cols, round_up(max(problem.n, 1), FRACTAL_ROWS))
    cores = policy.cores or chip.cores
    if problem.tiles(rows, cols) * policy.split_k >= cores:
        return rows, cols

    def loaded_by_a_core(tile: tuple[int, int]) -> int:
        return ceil_div(problem.tiles(*tile) * policy.split_k, cores) * sum(tile)

    return min(product(_halvings(rows), _halvings(cols)), key=loaded_by_a_core)


def _halvings(side: int) -> list[int]:
    return [side, *[half for half in (128, 64, 32, 16) if half < side]]


def _l0_tile(
    rows: int, cols: int, most: int, problem: Problem, chip: Chip, policy: Policy
) -> tuple[int, int, int]:
    """As deep as L0A and L0B allow."""
    per_element = policy.l0_slots * problem.dtype.itemsize
    room_a, room_b = chip.buffers.l0a // per_element, chip.buffers.l0b // per_element
    unit = problem.k_unit
    rows = min(rows, max(_power_of_two(room_a // unit), FRACTAL_ROWS))
    cols = min(cols, max(_power_of_two(room_b // unit), FRACTAL_ROWS))
    depth = _power_of_two(min(room_a // rows, room_b // cols, _MOST_L0_DEPTH))
    depth = min(depth, most, round_up(max(problem.k, 1), unit))
    return rows, cols, max(depth // unit * unit, unit)


def _fitting_depth(rows: int, cols: int, problem: Problem, chip: Chip, policy: Policy) -> int:
    """The most K that L1 holds of the operands whose depth is still open."""
    room = chip.buffers.l1 - row_bytes(problem, cols, policy.buffers)
    elements = room // (policy.buffers * problem.dtype.itemsize)
    elements -= rows * (policy.depth_a or 0) + cols * (policy.depth_b or 0)
    open_sides = rows * (not policy.depth_a) + cols * (not policy.depth_b)
    return elements // open_sides if open_sides else min(policy.depths)


def _power_of_two(most: int) -> int:
    return 1 << max(most.bit_length() - 1, 0)
