"""The five collectives. `group` lists the ranks that take part, by default all."""

from collections.abc import Sequence

from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.ops.comm import exchanges
from opbase.ops.tensor.convert import Copy
from opbase.runtime.arguments import whole_number
from opbase.runtime.distributed.collective import Collective, Steps
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.operators.registry import register_kernel

Members = Sequence[int] | None


class Plain(Collective, Copy):
    """Alone, a rank only copies."""

    def infer(self, x: Layout) -> Layout:  # type: ignore[override]
        return Layout.dense(x.shape, x.dtype)


class _AlongAxis(Plain):
    def init(self, *, axis: int = 0, group: Members = None) -> None:
        self.axis = axis
        self.set_group(group)

    def axis_in(self, shape: Shape) -> int:
        return self.axis_of(self.axis, len(shape))


def share(name: str, shape: Shape, axis: int, ranks: int) -> Shape:
    """One rank's part of a shape."""
    if shape[axis] % ranks:
        raise invalid_tensor(
            f"{name} cannot split axis {axis} of {list(shape)} evenly among {ranks} ranks; pad it"
        )
    return (*shape[:axis], shape[axis] // ranks, *shape[axis + 1 :])


def by_rank(tensor: Tensor, axis: int, ranks: int) -> Tensor:
    """A view with a new first axis that runs over the equal parts of `axis`."""
    shape, strides = share("", tensor.shape, axis, ranks), tensor.strides
    return tensor.strided((ranks, *shape), (shape[axis] * strides[axis], *strides))


@register_kernel("all_reduce")
class AllReduce(Plain):
    """Every rank gets the `op` (sum, max, min or prod) of all ranks' tensors."""

    def init(self, *, op: str = "sum", group: Members = None) -> None:
        self.op = exchanges.checked_reduction(op)
        self.set_group(group)

    def issue(self, steps: Steps, x: Tensor, out: Tensor) -> None:
        steps.exchange(exchanges.all_reduce(x.nbytes, steps.ranks, self.op), x, out)


@register_kernel("reduce_scatter")
class ReduceScatter(_AlongAxis):
    """As all_reduce, but each rank gets only its own part of `axis`."""

    def init(self, *, op: str = "sum", axis: int = 0, group: Members = None) -> None:
        super().init(axis=axis, group=group)
        self.op = exchanges.checked_reduction(op)

    def shape_among(self, ranks: int, alone: Shape) -> Shape:
        return share(self.name, alone, self.axis_in(alone), ranks)

    def issue(self, steps: Steps, x: Tensor, out: Tensor) -> None:
        parts = by_rank(x, self.axis_in(x.shape), steps.ranks)
        steps.exchange(exchanges.reduce_scatter(x.nbytes, steps.ranks, self.op), parts, out)


@register_kernel("all_gather")
class AllGather(_AlongAxis):
    """Every rank gets all ranks' tensors, joined along `axis`."""

    def shape_among(self, ranks: int, alone: Shape) -> Shape:
        axis = self.axis_in(alone)
        return (*alone[:axis], alone[axis] * ranks, *alone[axis + 1 :])

    def issue(self, steps: Steps, x: Tensor, out: Tensor) -> None:
        parts = by_rank(out, self.axis_in(x.shape), steps.ranks)
        steps.exchange(exchanges.all_gather(x.nbytes, steps.ranks), x, parts)


@register_kernel("all_to_all")
class AllToAll(_AlongAxis):
    """Splits `axis` among the ranks: part j of rank i becomes part i of rank j."""

    def shape_among(self, ranks: int, alone: Shape) -> Shape:
        share(self.name, alone, self.axis_in(alone), ranks)
        return alone

    def issue(self, steps: Steps, x: Tensor, out: Tensor) -> None:
        sent, received = (by_rank(each, self.axis_in(x.shape), steps.ranks) for each in (x, out))
        steps.exchange(exchanges.all_to_all(x.nbytes, steps.ranks), sent, received)


@register_kernel("broadcast")
class Broadcast(Plain):
    """Every rank gets the tensor of rank `root`. The others' tensors only give the shape."""

    def init(self, *, root: int = 0, group: Members = None) -> None:
        self.root = whole_number(root, "the root of a broadcast")
        self.set_group(group)

    def issue(self, steps: Steps, x: Tensor, out: Tensor) -> None:
        if self.root not in steps.group:
            raise OpbaseError(f"the root of the broadcast, rank {self.root}, is not in its group")
        exchange = exchanges.broadcast(x.nbytes, steps.ranks, steps.group.index(self.root))
        steps.exchange(exchange, x, out)
