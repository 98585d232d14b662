"""The tiling keys of a matmul, and which of their values are legal."""

from collections.abc import Mapping
from math import gcd
from typing import Any, NamedTuple

from hwmodel.spec.chip import Chip
from hwmodel.spec.units import format_size
from opbase.core.dtypes import DType
from opbase.core.errors import OpbaseError
from opbase.core.layout import FRACTAL_ROWS, Layout, block_elements, ceil_div, round_up
from opbase.tile.language.buffers import MAX_SLOTS

ACCUMULATOR_BYTES = 4
_LARGEST_SIDE = 1 << 14


class Problem(NamedTuple):
    """What a tiling depends on: `batch` independent matmuls of M×K by K×N."""

    m: int
    n: int
    k: int
    dtype: DType
    batch: int = 1
    transposed: tuple[bool, bool] = (False, False)  # whether A lies as K×M, and B as N×K
    has_rows: bool = False  # a bias or a scale, which takes room in L1
    misaligned: tuple[bool, bool] = (False, False)  # whether `realign` would copy A, and B
    taps: int = 1  # of a convolution, which loads whole channels of that many terms
    width: int = 1  # of its output image, since a tile takes whole rows of that
    only_scales: bool = False  # the cube adds none of the rows
    blocked_b: bool = False  # B lies in fractals already, so any whole number of them loads well

    @property
    def has_bias(self) -> bool:
        return self.has_rows and not self.only_scales

    @property
    def k_unit(self) -> int:
        return block_elements(self.dtype)

    def tiles(self, rows: int, cols: int) -> int:
        whole_rows = rows // self.width * self.width or ceil_div(
            self.width, ceil_div(self.width, rows)
        )
        return self.batch * ceil_div(self.m, whole_rows) * ceil_div(self.n, cols)


class Policy(NamedTuple):
    """A complete tiling. Tiles are M, N, K."""

    l1: tuple[int, int, int] = (128, 256, 256)
    l0: tuple[int, int, int] = (128, 256, 64)
    buffers: int = 2
    depth_a: int | None = None  # K in one load of A to L1, where it differs from `l1`
    depth_b: int | None = None
    cores: int | None = None
    split: tuple[int, int] | None = None  # the output as that many rectangles, one for each core
    swizzle: int | tuple[int, int] = 3  # tiles in a band, and 0 for bands of rows or 1 for columns
    l2: tuple[int, int] | None = None  # the output in blocks this large, in place of bands
    split_k: int = 1
    realign: bool = False  # first copy operands whose rows start inside a 32-byte block
    tile: int = 8192  # elements that a vector core finishes at a time

    @property
    def depths(self) -> tuple[int, int]:
        return self.depth_a or self.l1[2], self.depth_b or self.l1[2]

    @property
    def l0_slots(self) -> int:
        return min(self.buffers, 2)

    def part_depth(self, k: int) -> int:
        """How much of K one task sums."""
        return round_up(ceil_div(k, self.split_k), self.l0[2])


def is_misaligned(matrix: Layout) -> bool:
    """Rows that start inside a block are slow to load into the cube's fractals."""
    steps = [step for size, step in zip(matrix.shape, matrix.strides, strict=True) if size > 1]
    pitch = gcd(*[step for step in steps if step > 1]) % block_elements(matrix.dtype)
    return not matrix.format.is_blocked and matrix.ndim > 1 and pitch != 0


def accumulator_room(chip: Chip) -> int:
    """On a coupled core a result leaves through UB, so it has to fit there too."""
    return chip.buffers.l0c if chip.is_split else min(chip.buffers.l0c, chip.buffers.ub)


def widest_l0(problem: Problem, chip: Chip) -> int:
    """The bias of one instruction has to fit the bias table. A coupled core has none."""
    is_limited = problem.has_bias and chip.is_split
    return chip.buffers.bias_table // ACCUMULATOR_BYTES if is_limited else _LARGEST_SIDE


def row_bytes(problem: Problem, cols: int, buffers: int) -> int:
    """Room in L1 for a bias and a scale."""
    return 2 * buffers * cols * ACCUMULATOR_BYTES if problem.has_rows else 0


def check_values(given: Mapping[str, Any], problem: Problem, chip: Chip) -> None:
    """Each key by itself."""
    ranges = {
        "buffers": (1, MAX_SLOTS),
        "cores": (1, chip.cores),
        "split_k": (1, 4096),
        "tile": (1, 1 << 20),
    }
    for key, value in given.items():
        if value is None and Policy._field_defaults.get(key) is None:
            continue
        if key in ranges:
            least, most = ranges[key]
            is_legal = _is_whole(value, least) and value <= most
            _require(is_legal, key, value, f"a whole number from {least} to {most}")
        elif key in ("l1", "l0"):
            units = (FRACTAL_ROWS, FRACTAL_ROWS, problem.k_unit)
            is_legal = _are_whole(value, 3) and not any(map(int.__mod__, value, units))
            wanted = f"[M, N, K] in multiples of {list(units)} for {problem.dtype}"
            _require(is_legal, key, value, wanted)
        elif key in ("depth_a", "depth_b"):
            is_legal = _is_whole(value) and value % problem.k_unit == 0
            _require(is_legal, key, value, f"a multiple of {problem.k_unit} for {problem.dtype}")
        elif key == "split":
            cores = given.get("cores") if _is_whole(given.get("cores")) else chip.cores
            is_legal = _are_whole(value, 2) and value[0] * value[1] <= cores
            _require(is_legal, key, value, f"[parts of M, parts of N] for at most {cores} cores")
        elif key == "l2":
            _require(_are_whole(value, 2), key, value, "[M, N] of a block of the output")
            _require(not given.get("split"), key, value, "left out where `split` is given")
        elif key == "realign":
            _require(isinstance(value, bool), key, value, "true or false")
        elif key == "swizzle":
            is_pair = _are_whole(value, 2, 0) and value[1] <= 1
            wanted = "the tiles in a band (0 for none), or [tiles, 0 for rows or 1 for columns]"
            _require(is_pair or _is_whole(value, 0), key, value, wanted)


def check_fit(policy: Policy, problem: Problem, chip: Chip) -> None:
    """The keys together. As in a compiled kernel, a tile takes its room whatever the shape."""
    (m1, n1, _), (m0, n0, k0) = policy.l1, policy.l0
    loaded = [m1, n1, min(policy.depths)]
    is_inside = m0 <= m1 and n0 <= n1 and k0 <= loaded[2]
    _require(is_inside, "l0", policy.l0, f"no larger than the tile in L1, {loaded}")
    is_aligned = n0 == n1 or n0 % problem.k_unit == 0
    _require(is_aligned, "l0", policy.l0, f"as wide as l1, or a multiple of {problem.k_unit} wide")
    widest = widest_l0(problem, chip)
    _require(n0 <= widest, "l0", policy.l0, f"at most {widest} wide, to fit the bias table")
    for key in ("l1", "l0"):
        if overflow := _overflow(key, policy, problem, chip):
            space, holds, needed, available = overflow
            fitting = _largest_fitting(key, policy, problem, chip)
            raise OpbaseError(
                f"tiling {key}: {list(getattr(policy, key))} overflows {space} on {chip.name}: "
                f"it needs {format_size(needed)} of {format_size(available)} for {holds}; use "
                f"fewer "
                "buffers or a smaller tile"
                + f": the largest that fits is {fitting}"
                * bool(fitting)
            )


def _overflow(
    key: str, policy: Policy, problem: Problem, chip: Chip
) -> tuple[str, str, int, int] | None:
    """The first space that the tile overflows, what it holds, and the bytes needed and there."""
    room, dtype = chip.buffers, problem.dtype
    if key == "l1":
        (m, n, _), (depth_a, depth_b), slots = policy.l1, policy.depths, policy.buffers
        operands = slots * dtype.nbytes(m * depth_a + depth_b * n) + row_bytes(problem, n, slots)
        if operands > room.l1:
            holds = f"{slots} slots of A {m}x{depth_a} and B {depth_b}x{n} {dtype}"
            return "L1", holds, operands, room.l1
        if (acc := m * n * ACCUMULATOR_BYTES) > accumulator_room(chip):
            return "L0C", f"an accumulator of {m}x{n}", acc, accumulator_room(chip)
        return None
    (m, n, k), slots = policy.l0, policy.l0_slots
    for space, rows, cols, available in (("L0A", m, k, room.l0a), ("L0B", k, n, room.l0b)):
        if (needed := slots * dtype.nbytes(rows * cols)) > available:
            return space, f"{slots} slots of {rows}x{cols} {dtype}", needed, available
    return None


def _largest_fitting(key: str, policy: Policy, problem: Problem, chip: Chip) -> list[int]:
    """Cuts M and N as far as L0C asks, and then K. Empty if that is not enough."""
    tile, step = [min(size, _LARGEST_SIDE) for size in getattr(policy, key)], 2 * FRACTAL_ROWS
    while True:
        changed: dict[str, Any] = {key: tuple(tile)}
        if not _overflow(key, policy._replace(**changed), problem, chip):
            return tile
        crowds_l0c = tile[0] * tile[1] * ACCUMULATOR_BYTES > accumulator_room(chip)
        axis = 2 if tile[2] > step and not crowds_l0c else int(tile[1] > tile[0])
        if tile[axis] <= step:
            return []
        tile[axis] = (tile[axis] - 1) // step * step


def _is_whole(value: Any, least: int = 1) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def _are_whole(values: Any, count: int, least: int = 1) -> bool:
    is_list = isinstance(values, tuple | list) and len(values) == count
    return is_list and all(_is_whole(value, least) for value in values)


def _require(holds: bool, key: str, value: Any, wanted: str) -> None:
    if not holds:
        shown = list(value) if isinstance(value, tuple) else value
        raise OpbaseError(f"tiling {key}: {shown!r} must be {wanted}")
