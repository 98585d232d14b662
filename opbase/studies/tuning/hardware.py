"""A matrix product's tiling in the terms of catlass and of Ascend C's TCubeTiling."""

from typing import Any

from opbase.core.layout import ceil_div
from opbase.ops.blas.policy import Policy, Problem
from opbase.ops.blas.template import Product
from opbase.runtime.launch.compiler import Compiled

_CATLASS_STAGES = 2


def hardware_forms(compiled: Compiled) -> dict[str, Any]:
    """Empty for an operator that is not a matrix product."""
    if not isinstance(compiled.operator, Product):
        return {}
    problem = compiled.operator.problem(*compiled.inputs)
    policy = Policy(**{k: v for k, v in compiled.tiling.items() if k in Policy._fields})
    return {
        "catlass": _catlass(policy, problem),
        "TCubeTiling": _cube_tiling(policy, problem, compiled.timed.cube_cores),
    }


def _band(policy: Policy, problem: Problem) -> tuple[int, int]:
    swizzle = policy.swizzle
    band, way = (swizzle, int(problem.m <= problem.n)) if isinstance(swizzle, int) else swizzle
    return (band, way) if band else (1, way if not isinstance(swizzle, int) else 0)


def _catlass(policy: Policy, problem: Problem) -> list[str]:
    """Lines of C++."""
    band, way = _band(policy, problem)
    scheduler = "GemmSplitk" if policy.split_k > 1 else "Gemm"
    lines = [
        f"using L1TileShape = GemmShape<{', '.join(map(str, policy.l1))}>;",
        f"using L0TileShape = GemmShape<{', '.join(map(str, policy.l0))}>;",
        f"using BlockScheduler = Gemm::Block::{scheduler}IdentityBlockSwizzle<{band}, {way}>;",
    ]
    if policy.split_k > 1:
        lines.append(f"uint32_t splitkFactor = {policy.split_k};")
    if policy.buffers != _CATLASS_STAGES:
        lines.append(
            f"// Needs a dispatch policy with {policy.buffers} L1 stages. For ping-pong, which "
            "has 2, tune with --vary tiling.buffers=2."
        )
    if policy.depths != (policy.l1[2],) * 2:
        lines.append(
            "// A is loaded {} deep and B {}, which one L1 tile cannot say.".format(*policy.depths)
        )
    return lines


def _cube_tiling(policy: Policy, problem: Problem, cores: int) -> dict[str, int]:
    (rows, cols, _), (base_m, base_n, base_k) = policy.l1, policy.l0
    step_m, step_n = ceil_div(rows, base_m), ceil_div(cols, base_n)
    step_ka, step_kb = (ceil_div(depth, base_k) for depth in policy.depths)
    if policy.split:
        rows *= ceil_div(ceil_div(problem.m, rows), policy.split[0])
        cols *= ceil_div(ceil_div(problem.n, cols), policy.split[1])
    depth = ceil_div(ceil_div(problem.k, max(policy.depths)), policy.split_k) * max(policy.depths)
    # TCubeTiling has single and double buffering only.
    stages = min(policy.buffers, 2)
    return {
        "usedCoreNum": cores,
        "M": problem.m,
        "N": problem.n,
        "Ka": problem.k,
        "Kb": problem.k,
        "singleCoreM": min(rows, problem.m),
        "singleCoreN": min(cols, problem.n),
        "singleCoreK": min(depth, problem.k),
        "baseM": base_m,
        "baseN": base_n,
        "baseK": base_k,
        "depthA1": step_m * step_ka * stages,
        "depthB1": step_n * step_kb * stages,
        "stepM": step_m,
        "stepN": step_n,
        "stepKa": step_ka,
        "stepKb": step_kb,
        "isBias": int(problem.has_rows),
        "iterateOrder": _band(policy, problem)[1],
        "dbL0A": policy.l0_slots,
        "dbL0B": policy.l0_slots,
        "dbL0C": 1,
    }
