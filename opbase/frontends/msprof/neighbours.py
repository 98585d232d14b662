"""What a row does not show but the rows around it do, or the user: added to it as attributes."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from opbase.core.layout import ceil_div
from opbase.frontends.msprof.profile import Profile
from opbase.frontends.msprof.rows import Row, family
from opbase.ops.templates.groups import experts_reached, scattered_ends

_ATTENTION = (
    "fusedinferattention", "increflashattention", "pagedattention", "pagedmultilatent",
    "sparseflashatt", "unpadflashattention",
)  # fmt: skip
_ON_ROUTED_ROWS = (
    "groupedmatmul", "moegroupedmatmul", "gmmdeq", "dequantswigluquant", "swigluquant",
)  # fmt: skip


class Assumptions(NamedTuple):
    kv_length: int | None = None  # the mean tokens in the cache of a sequence
    routed_rows: int | None = None  # that the experts of one rank receive in one layer


class Routing(NamedTuple):
    """`copies` rows, from `tokens` different tokens, go uniformly to `experts` experts."""

    capacity: int  # the rows of the buffer that one rank's experts get
    copies: int
    tokens: int
    top_k: int
    experts: int | None  # None if the rank has them all

    def ends(self, groups: int) -> list[int]:
        """Where each expert's rows end, on a rank with that many."""
        experts = max(self.experts or groups, groups)
        reached = experts_reached(self.tokens * self.top_k, experts, self.top_k)
        rows = min(ceil_div(self.copies * groups, experts), self.capacity)
        return scattered_ends(rows, min(max(round(reached * groups / experts), 1), rows), groups)


def completed(profile: Profile, assumed: Assumptions) -> list[Row]:
    rows, devices = [*profile.rows], defaultdict(list)
    if profile.protocols is None:
        for number, row in enumerate(rows):
            devices[row.device].append(number)
    for numbers in devices.values():
        own = _with_routing(_with_cleared_tensors([rows[number] for number in numbers]))
        for number, row in zip(numbers, own, strict=True):
            rows[number] = row
    return [_with_assumptions(row, assumed, profile.protocols is not None) for row in rows]


def _is_attention(name: str) -> bool:
    return name == "mla" or name.startswith(_ATTENTION)


def _with_assumptions(row: Row, assumed: Assumptions, is_benchmark: bool) -> Row:
    """A benchmark fills its tensors, unless its attributes say otherwise."""
    name = family(row.op_type)
    if _is_attention(name):
        return row.given(kv_length=assumed.kv_length, is_full=is_benchmark)
    if name.startswith(_ON_ROUTED_ROWS):
        return row.given(routed_rows=assumed.routed_rows, is_full=is_benchmark)
    return row


def _with_cleared_tensors(rows: list[Row]) -> list[Row]:
    """MemSet has no shapes. It clears what the next kernel adds to: its smallest output."""
    return [
        row._replace(outputs=tuple(sorted(following.outputs, key=lambda slot: slot.size)[:1]))
        if not row.outputs and family(row.op_type) in ("memset", "atomicaddrclean")
        else row
        for row, following in zip(rows, [*rows[1:], Row("")], strict=True)
    ]


def _with_routing(rows: list[Row]) -> Iterator[Row]:
    """A row takes the last routing that filled a buffer of its size, or else the first."""
    routings = dict(_routings(rows))
    latest = {routing.capacity: routing for routing in reversed(routings.values())}
    for number, row in enumerate(rows):
        if number in routings:
            latest[routings[number].capacity] = routings[number]
            row = row.given(routing=tuple(routings[number]))
        elif family(row.op_type).startswith(_ON_ROUTED_ROWS) and row.input(0).shape:
            routing = latest.get(row.input(0).shape[0])
            row = row.given(routing=tuple(routing)) if routing else row
        yield row


def _routings(rows: list[Row]) -> Iterator[tuple[int, Routing]]:
    gate_width, attended, are_shared = None, 0, False
    for number, row in enumerate(rows):
        name, x, out = family(row.op_type), row.input(0), row.output()
        if _is_attention(name) and x.shape:
            attended, are_shared = x.shape[0], False
        elif "allreduce" in name:
            are_shared = True
        elif name.startswith(("moegatingtopk", "fusedaddtopkdiv")) and x.shape:
            gate_width = x.shape[-1]
        elif name.startswith(("moedistributedispatch", "moeinitrouting", "moetokenpermute")):
            choices = [slot for slot in row.inputs if slot.is_index and len(slot.shape) == 2]
            if "grad" in name or not (choices and choices[0].size and len(out.shape) == 2):
                continue
            tokens, top_k = choices[0].shape
            routing = Routing(out.shape[0], tokens * top_k, tokens, top_k, gate_width)
            if "distribute" in name:
                routing = _among_ranks(routing, row, are_shared and attended == tokens)
            yield number, routing


def _among_ranks(own: Routing, dispatch: Row, are_shared: bool) -> Routing:
    """Every rank sends as many tokens. After an all-reduce they are the same tokens on all.

    The outputs count the rows of each local expert (the fourth), and from each rank (the fifth).
    A wider gate has experts that do nothing.
    """
    local, received = dispatch.output(3), dispatch.output(4)
    if local.shape and received.shape:
        ranks = max(min(received.size, own.experts or received.size) // max(local.size, 1), 1)
        experts = own.experts or ranks * local.size
    else:
        # The buffer is sized for all of every rank's copies to come to this one.
        ranks, experts = max(own.capacity // own.copies, 1), own.experts or 0
    tokens = own.tokens * (1 if are_shared else ranks)
    if not experts:
        return own
    return Routing(own.capacity, own.copies * ranks, tokens, own.top_k, experts)
