"""Counts the least work of a tiling without tracing it, so that the tuner can rule it out."""

from functools import lru_cache
from itertools import product

from hwmodel.fast.lower_bound import Tasks
from hwmodel.program.instructions import MatrixProduct, Transfer
from opbase.ops.blas.policy import Policy, Problem


@lru_cache(maxsize=1024)
def least_work(problem: Problem, policy: Policy, mode: str, line: int) -> list[Tasks]:
    """Loads count as whole lines in one run, which is the best that they can be."""
    kinds = []
    cuts = (
        (problem.m, policy.l1[0]),
        (problem.n, policy.l1[1]),
        (problem.k, policy.part_depth(problem.k)),
    )
    for (m, down), (n, across), (k, parts) in product(*[_pieces(*cut) for cut in cuts]):
        work: list[tuple[Transfer | MatrixProduct, int]] = [
            (MatrixProduct(m, n, depth, mode), times) for depth, times in _pieces(k, policy.l0[2])
        ]
        for side, deepest in zip((m, n), policy.depths, strict=True):
            for depth, times in _pieces(k, deepest):
                if size := problem.dtype.nbytes(side * depth) // line * line:
                    work.append((Transfer("gm_to_l1", 1, size, line), times))
        kinds.append(Tasks(problem.batch * down * across * parts, work))
    return kinds


def _pieces(size: int, part: int) -> list[tuple[int, int]]:
    """The sizes that cutting gives, and how many there are of each."""
    whole, rest = divmod(size, max(part, 1))
    return [(length, count) for length, count in ((part, whole), (rest, 1)) if length and count]
