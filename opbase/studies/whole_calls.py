"""Tables whose rows time a call of several kernels. Each row runs on simulated devices."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from hwmodel.spec.chip import Chip
from opbase import ops
from opbase.core.errors import OpbaseError, unknown
from opbase.frontends.msprof.neighbours import Routing
from opbase.frontends.msprof.table import Table
from opbase.runtime.calls.memory import create_tensor
from opbase.runtime.calls.streams import on_stream
from opbase.runtime.device import Device
from opbase.runtime.distributed.cluster import Cluster

_ROTATED_WEIGHTS = 6
_FUSED_COLLECTIVES = ("all_gather_matmul", "matmul_all_reduce", "matmul_reduce_scatter")
_EXPERT_TYPES = ("bf16", "w8a8_dynamic")


class _Cells(NamedTuple):
    cells: Mapping[str, str]

    def text(self, title: str, choices: tuple[str, ...]) -> str:
        if (text := self.cells[title].lower()) not in choices:
            raise OpbaseError(unknown(title, self.cells[title], choices))
        return text

    def counts(self, *titles: str) -> list[int]:
        texts = [self.cells[title].removesuffix(".0") for title in titles]
        for title, text in zip(titles, texts, strict=True):
            if not text.isdecimal() or not 0 < int(text[:12]) < 1 << 24:
                raise OpbaseError(
                    f"{title} {self.cells[title]!r} is not a count below 2^24 in plain digits"
                )
        return [*map(int, texts)]


def whole_calls(table: Table, chip: Chip, exact: bool) -> list[tuple[str, float]] | None:
    """Each row's name and predicted time, or None if the table is of another kind."""
    titles = next((titles for titles in _KINDS if all(map(table.has, titles))), None)
    if titles is None or table.has("Input Shapes"):
        return None
    if _KINDS[titles] is _w8a8_linear and "w8a8" not in table.path.name.lower():
        raise OpbaseError(
            f"{table.path}: m, n and k do not say what was timed; for W8A8 linear layers put "
            "'w8a8' in the file's name, and else write a kernel table with 'OP Type' and "
            "'Input Shapes'"
        )
    calls = []
    for number, cells in enumerate(zip(*map(table.column, titles), strict=True)):
        try:
            calls.append(_KINDS[titles](_Cells(dict(zip(titles, cells, strict=True))), chip, exact))
        except OpbaseError as error:
            raise table.error(number, str(error)) from None
    return calls


def _period_us(device: Device, call: Callable[[int], object], calls: int) -> float:
    """What events around a stream of calls measure for each, once L2 has settled."""
    with on_stream(device.default_stream):
        for number in range(2 * calls):
            call(number % calls)
    device.drain()
    kernels = device.trace.kernels
    return float(kernels[-1].end_us - kernels[len(kernels) // 2 - 1].end_us) / calls


def _w8a8_linear(row: _Cells, chip: Chip, exact: bool) -> tuple[str, float]:
    m, n, k = row.counts("m", "n", "k")
    with Device(chip, values=False, exact=exact) as device:
        x, scale = create_tensor((m, k), "bfloat16"), create_tensor((n,), "float32")
        weights = [create_tensor((k, n), "int8", format="NZ") for _ in range(_ROTATED_WEIGHTS)]
        quantized = create_tensor((m, k), "int8"), create_tensor((m,), "float32")
        out = create_tensor((m, n), "bfloat16")

        def call(number: int) -> None:
            rows, row_scale = ops.dynamic_quant(x, out=quantized)
            inputs = rows, weights[number], scale, row_scale
            ops.quant_matmul(*inputs, out_dtype="bfloat16", out=out)

        return "w8a8_linear", _period_us(device, call, len(weights))


def _expert_block(row: _Cells, chip: Chip, exact: bool) -> tuple[str, float]:
    """As its benchmark runs one rank's experts, whose int8 weights are NZ: on their own rows.
    The results are padded with zeros for the other ranks' rows, and all of those are combined.
    """
    kind = row.text("Quant Type", _EXPERT_TYPES)
    tokens, hidden, inner, experts, top_k, local = row.counts(*_EXPERT_COLUMNS[1:])
    copies = tokens * top_k
    assumed = Routing(copies, copies, tokens, top_k, experts).ends(local)
    with Device(chip, values=False, exact=exact) as device:
        shapes = (local, hidden, 2 * inner), (local, inner, hidden)
        dtype, format = ("bfloat16", "ND") if kind == "bf16" else ("int8", "NZ")
        up, down = (create_tensor(shape, dtype, format=format) for shape in shapes)
        x, ends = create_tensor((assumed[-1], hidden), "bfloat16"), create_tensor((local,), "int32")
        up_scale, down_scale = (create_tensor(shape[::2], "float32") for shape in shapes)
        routes = [create_tensor((tokens, top_k), each) for each in ("float32", "int32")]

        def call(_: int) -> None:
            if kind == "bf16":
                both = ops.grouped_matmul(x, up, ends, assumed_ends=assumed)
                results = ops.grouped_matmul(ops.swiglu(both), down, ends, assumed_ends=assumed)
            else:
                project = partial(
                    ops.quant_grouped_matmul, out_dtype="bfloat16", assumed_ends=assumed
                )
                narrow, scale = ops.dynamic_quant(ops.copy(x))
                both = project(narrow, up, ends, up_scale, scale)
                narrow, scale = ops.dequant_swiglu_quant(both, ends=ends, assumed_ends=assumed)
                results = project(narrow, down, ends, down_scale, scale)
            if len(results) < copies:
                own, results = results, ops.fill(shape=(copies, hidden), dtype="bfloat16")
                ops.copy(own, out=results[: len(own)])
            ops.moe_combine(results, *routes)

        return f"experts_{kind}", _period_us(device, call, 2)


def _fused_collective(row: _Cells, chip: Chip, exact: bool) -> tuple[str, float]:
    name = row.text("operator", _FUSED_COLLECTIVES)
    (ranks, m, k, n), dtype = row.counts("ranks", "m", "k", "n"), row.cells["dtype"]
    is_turned = row.text("transpose_b", ("true", "false")) == "true"
    with Cluster(chip, ranks, values=False, exact=exact, identical=True) as cluster:
        for _ in cluster:
            a, b = (
                create_tensor((m, k), dtype),
                create_tensor((n, k) if is_turned else (k, n), dtype),
            )
            getattr(ops, name)(a, b, transpose_b=is_turned)
        cluster.synchronize()
        return name, float(cluster.now_us)


_EXPERT_COLUMNS = (
    "Quant Type", "Num Tokens", "Hidden Size", "Intermediate Size", "Num Experts", "TopK",
    "Local Experts",
)  # fmt: skip
# Each kind of table by its columns.
_KINDS: dict[tuple[str, ...], Callable[[_Cells, Chip, bool], tuple[str, float]]] = {
    ("operator", "ranks", "m", "k", "n", "dtype", "transpose_b"): _fused_collective,
    _EXPERT_COLUMNS: _expert_block,
    ("m", "n", "k"): _w8a8_linear,
}
