"""How a model is split over chips, and where one rank stands in that."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple


@dataclass(frozen=True)
class Parallel:
    """Tensor, data, pipeline and expert parallelism, on `tp × dp × pp` chips.

    The experts are dealt out to `ep` ranks: first across a tensor-parallel group, and then across
    data-parallel ranks, which have to step together. Those form one instance.
    """

    tp: int = 1
    dp: int = 1
    pp: int = 1
    ep: int = 1

    @property
    def chips(self) -> int:
        return self.tp * self.dp * self.pp

    @property
    def lockstep(self) -> int:
        """How many data-parallel ranks share one set of experts."""
        return max(self.ep // self.tp, 1)

    @property
    def instances(self) -> int:
        return self.dp // self.lockstep

    @property
    def stage_ranks(self) -> int:
        return self.tp * self.lockstep

    @property
    def ranks(self) -> int:
        """Of one instance."""
        return self.stage_ranks * self.pp

    @property
    def workers(self) -> int:
        """The processes that one scheduler drives."""
        return self.tp * self.pp

    @property
    def expert_slices(self) -> int:
        """How many ranks split the columns of one expert."""
        return max(self.tp // self.ep, 1)

    def stages(self, layers: int) -> list[range]:
        bounds = [layers * stage // self.pp for stage in range(self.pp + 1)]
        return [range(*pair) for pair in pairwise(bounds)]

    def __str__(self) -> str:
        sizes = {"tp": self.tp, "dp": self.dp, "pp": self.pp, "ep": self.ep}
        return " ".join(f"--{key} {n}" for key, n in sizes.items() if n > 1 or key == "tp")


class Place(NamedTuple):
    """Ranks run over a tensor-parallel group first, then over data, stages and instances."""

    parallel: Parallel
    rank: int = 0

    @property
    def tensor(self) -> int:
        return self.rank % self.parallel.tp

    @property
    def data(self) -> int:
        return self.rank // self.parallel.tp % self.parallel.lockstep

    @property
    def stage(self) -> int:
        return self.rank // self.parallel.stage_ranks % self.parallel.pp

    @property
    def column(self) -> int:
        """Which of the tensor-parallel group's shares of the experts its tokens go to."""
        return self.tensor // self.parallel.expert_slices

    @property
    def tensor_group(self) -> tuple[int, ...]:
        first = self.rank - self.tensor
        return tuple(range(first, first + self.parallel.tp))

    @property
    def data_group(self) -> tuple[int, ...]:
        tp, first = self.parallel.tp, self.rank - self.data * self.parallel.tp
        return tuple(range(first, first + self.parallel.stage_ranks, tp))
