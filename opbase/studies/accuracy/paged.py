"""The attention table's decode rows, timed as what was measured: attention against pages."""

from collections.abc import Iterator

from opbase.core.dtypes import DType
from opbase.core.layout import Layout, ceil_div
from opbase.runtime.launch.compiler import compile_kernel
from opbase.runtime.operators.registry import make_operator
from opbase.studies.accuracy.launches import launches_of
from opbase.studies.replay import Replay, as_timed, benchmarked

_PAGE = 128  # of the measured runs. The table restates their caches as B,S,N,D.


def paged_errors(table: Replay) -> Iterator[tuple[str, str, float]]:
    """Chip, operator and error, for each row with one query in a sequence."""
    assert table.profile.protocols is not None
    for launch in launches_of(table):
        q, keys = launch.compiled.inputs[:2]
        if q.shape[1] > 1:
            continue
        batch, length, *token = keys.shape
        pages = ceil_div(length, _PAGE)
        cache = Layout.dense((batch * pages, _PAGE, *token), keys.dtype)
        paging = [Layout.dense(shape, DType.INT32) for shape in ((batch, pages), (batch,))]
        operator = make_operator("paged_attention", {"assumed_lengths": length})
        inputs = (q, cache, cache, *paging)
        compiled = compile_kernel(operator, table.chip, inputs, operator.outputs_for(inputs))
        protocol = table.profile.protocols[launch.rows[0]]
        timing = compiled.timed.timing(benchmarked(compiled, protocol))
        for measured_us in launch.measured_us:
            error = abs(as_timed(timing, launch.event_timer) / measured_us - 1)
            yield table.chip.name, operator.name, error
