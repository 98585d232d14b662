"""A matmul's tiling in the terms of catlass and of Ascend C's TCubeTiling.

The rules are those of catlass's `block_swizzle.hpp` and `block_mmad_pingpong*.hpp`, and of the
page on TCubeTiling in the Ascend C API reference.
"""

from collections.abc import Iterator
from typing import Any

from hwmodel.spec.chip import Chip
from opbase.core.layout import ceil_div
from opbase.ops.blas.policy import ACCUMULATOR_BYTES, Policy, Problem, accumulator_room
from opbase.ops.blas.template import MatmulOperator
from opbase.runtime.launch.compiler import Compiled
from opbase.studies.grid import Point

_STAGES = 2  # of catlass's ping-pong, and the most that TCubeTiling has
_M_FIRST, _N_FIRST = 0, 1


def hardware_forms(compiled: Compiled) -> dict[str, Any]:
    """Empty for an operator that is not a matmul."""
    if not isinstance(compiled.operator, MatmulOperator):
        return {}
    policy, problem, chip = _described(compiled)
    return {
        "catlass": [*_catlass(policy, problem), *_catlass_limits(policy, problem, chip)],
        "TCubeTiling": _cube_tiling(_as_rectangles(policy, problem, chip), problem, chip),
    }


def cube_tiling_point(compiled: Compiled) -> Point | None:
    """The tiling that its TCubeTiling really stands for, where that is one matmul."""
    if not isinstance(compiled.operator, MatmulOperator):
        return None
    policy, problem, chip = _described(compiled)
    keys = _as_rectangles(policy, problem, chip)._asdict().items()
    return {k: v for k, v in keys if k in compiled.tiling} if problem.batch == 1 else None


def _described(compiled: Compiled) -> tuple[Policy, Problem, Chip]:
    assert isinstance(compiled.operator, MatmulOperator)
    policy = Policy(**{k: v for k, v in compiled.tiling.items() if k in Policy._fields})
    return policy, compiled.operator.problem(*compiled.inputs), compiled.timed.chip


def _band(policy: Policy, problem: Problem) -> tuple[int, int]:
    """Tiles in a band, and 0 for bands of rows or 1 for bands of columns."""
    if isinstance(policy.swizzle, int):
        return max(policy.swizzle, 1), int(policy.swizzle > 0 and problem.m <= problem.n)
    return max(policy.swizzle[0], 1), policy.swizzle[1]


def _catlass(policy: Policy, problem: Problem) -> Iterator[str]:
    """Lines of C++."""
    band, direction = _band(policy, problem)
    # catlass deals out whole L1 tiles of K, and a part must not be empty.
    depth = max(policy.part_depth(problem.k), policy.l1[2])
    parts = min(policy.split_k, ceil_div(problem.k, depth))
    swizzle = "SplitkGemmIdentityBlockSwizzle" if parts > 1 else "GemmIdentityBlockSwizzle"
    yield f"using L1TileShape = GemmShape<{', '.join(map(str, policy.l1))}>;"
    yield f"using L0TileShape = GemmShape<{', '.join(map(str, policy.l0))}>;"
    yield f"using BlockScheduler = Gemm::Block::{swizzle}<{band}, {direction}>;"
    if parts > 1:
        yield f"uint32_t splitkFactor = {parts};"


def _catlass_limits(policy: Policy, problem: Problem, chip: Chip) -> Iterator[str]:
    """Comments on what the types do not say, or the library does not take."""
    if policy.cores not in (None, chip.cores):
        yield f"// Launch it on {policy.cores} cores."
    if policy.buffers != _STAGES:
        yield (
            f"// Needs a dispatch policy with {policy.buffers} L1 stages. For ping-pong, which "
            "has 2, tune with --vary tiling.buffers=2."
        )
    if policy.l1[:2] != policy.l0[:2]:
        yield "// Most dispatch policies need the same M and N in both tiles, and refuse these."
    if any(problem.dtype.nbytes(side) % 32 for side in policy.l1[:2]):
        yield "// Some dispatch policies need M and N in multiples of 32 bytes, and refuse these."
    if policy.depths != (policy.l1[2],) * 2:
        yield "// A is loaded {} deep and B {}, which one L1 tile cannot say.".format(
            *policy.depths
        )
    if policy.split:
        yield "// Timed with a rectangle of tiles for each core; the scheduler deals them in turn."
    if policy.l2:
        yield "// Timed in blocks of {} x {}, along diagonals; the scheduler goes by bands.".format(
            *policy.l2
        )
    if policy.realign:
        yield "// Timed with misaligned operands padded first, which needs a padding kernel."


def _as_rectangles(policy: Policy, problem: Problem, chip: Chip) -> Policy:
    """The nearest policy that TCubeTiling can state.

    There each core takes one rectangle of the output and all of K, and holds one base block in L0C.
    """
    base_m, base_n, base_k = policy.l0
    rows, cols = (max(ceil_div(*pair), 1) for pair in ((problem.m, base_m), (problem.n, base_n)))
    cores = policy.cores or chip.cores

    def cost(split: tuple[int, int]) -> tuple[int, int]:
        """The tiles of the busiest core, and then the rows and columns that it loads."""
        down, across = ceil_div(rows, split[0]), ceil_div(cols, split[1])
        return down * across, down * base_m + across * base_n

    down, across = policy.split or min(((n, cores // n) for n in range(1, cores + 1)), key=cost)
    # Rounding a rectangle up to whole tiles can leave the last cores with none.
    down, across = ceil_div(rows, ceil_div(rows, down)), ceil_div(cols, ceil_div(cols, across))
    depth_a, depth_b = (depth // base_k * base_k for depth in policy.depths)
    band, direction = _band(policy, problem)
    starts_down = (band > 1) == (direction == 0)
    return policy._replace(
        l1=(base_m, base_n, min(depth_a, depth_b)),
        buffers=min(policy.buffers, _STAGES),
        depth_a=depth_a,
        depth_b=depth_b,
        cores=down * across,
        split=(down, across),
        swizzle=(0, int(starts_down)),
        l2=None,
        split_k=1,
        realign=False,
    )


def _cube_tiling(policy: Policy, problem: Problem, chip: Chip) -> dict[str, int]:
    assert policy.split is not None
    base_m, base_n, base_k = policy.l0
    single_m = ceil_div(ceil_div(problem.m, base_m), policy.split[0]) * base_m
    single_n = ceil_div(ceil_div(problem.n, base_n), policy.split[1]) * base_n
    step_ka, step_kb = (depth // base_k for depth in policy.depths)
    accumulators = accumulator_room(chip) // (base_m * base_n * ACCUMULATOR_BYTES)
    return {
        "usedCoreNum": policy.split[0] * policy.split[1],
        "M": problem.m,
        "N": problem.n,
        "Ka": problem.k,
        "Kb": problem.k,
        "singleCoreM": min(single_m, problem.m),
        "singleCoreN": min(single_n, problem.n),
        "singleCoreK": problem.k,
        "baseM": base_m,
        "baseN": base_n,
        "baseK": base_k,
        "depthA1": step_ka * policy.buffers,
        "depthB1": step_kb * policy.buffers,
        "stepM": 1,
        "stepN": 1,
        "stepKa": step_ka,
        "stepKb": step_kb,
        "isBias": int(problem.has_bias),
        "iterateOrder": _M_FIRST if policy.swizzle == (0, 1) else _N_FIRST,
        "dbL0A": policy.l0_slots,
        "dbL0B": policy.l0_slots,
        "dbL0C": min(policy.l0_slots, accumulators),
    }
