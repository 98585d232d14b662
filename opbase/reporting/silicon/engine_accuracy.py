"""The tables of docs/serving.md: whole models against their measured latency."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import mean

from opbase.reporting.silicon.accuracy import markdown_table
from opbase.studies.accuracy.language_models import Predictor, Row

_KINDS = {
    ("total", "vllm"): "Static batches, with graphs",
    ("total", "vllm-eager"): "Static batches, eager",
    ("serving_tpot", "vllm"): "Served, time per token",
    ("serving_ttft", "vllm"): "Served, time to first token",
}


def engine_tables(rows: Sequence[Row]) -> dict[str, str]:
    predictor = Predictor()
    predicted = dict(zip(rows, predictor.predict_us(rows).tolist(), strict=True))
    errors, held_out = (
        {row: time_us / row.measured_us - 1 for row, time_us in each.items()}
        for each in (predicted, predictor.held_out_us(rows))
    )
    batches: dict[tuple[object, ...], list[str]] = defaultdict(list)
    served: dict[tuple[object, ...], list[str]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: (row.metric, row.generate)):
        cell = f"{row.measured_us / 1e3:,.1f} ({errors[row]:+.1%})"
        if row.metric == "total":
            batches[row.model, f"`{row.engine}`", row.batch].append(cell)
        else:
            served[row.model, row.batch].append(cell)
    lengths = sorted({row.generate for row in rows if row.metric == "total"})
    return {
        "summary": markdown_table(
            ("Rows", "Count", "Mean error", "On a model kept out of the fit", "Worst"),
            _summary(errors, held_out),
        ),
        "batches": markdown_table(
            ("Model", "Engine", "Batch", *map(str, lengths)),
            ((*key, *cells) for key, cells in batches.items()),
        ),
        "served": markdown_table(
            ("Model", "Clients", "Time per token", "Time to first token"),
            ((*key, *cells) for key, cells in served.items()),
        ),
    }


def _summary(errors: Mapping[Row, float], held_out: Mapping[Row, float]) -> Iterator[list[object]]:
    for kind, label in _KINDS.items():
        fitted, unseen = (
            [error for row, error in each.items() if (row.metric, row.engine) == kind]
            for each in (errors, held_out)
        )
        means = [f"{mean(map(abs, each)):.1%}" if each else "" for each in (fitted, unseen)]
        yield [label, len(fitted), *means, f"{max(fitted, key=abs):+.1%}"]
