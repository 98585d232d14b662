"""A trace as msprof's `op_summary.csv`, with its columns and their meanings."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from hwmodel.program.instructions import Pipe
from hwmodel.program.timing import KernelTiming
from hwmodel.spec.chip import Chip
from hwmodel.system.trace import Span, Trace
from opbase.core.dtypes import Format
from opbase.core.layout import Layout
from opbase.frontends.msprof.notation import cann_type, write_call
from opbase.frontends.msprof.rows import CANN_DTYPES
from opbase.reporting.activity.pipes import busy_ratio, running_us, stretch_of
from opbase.reporting.exports.sheets import write_csv
from opbase.runtime.launch.compiler import Compiled
from opbase.runtime.launch.launch import KernelDetail

Cells = dict[str, object]

_ABSENT = "N/A"
_NO_MODEL = 2**32 - 1
_TASK_COLUMNS = (
    "Device_id", "Model ID", "Task ID", "Stream ID", "Op Name", "OP Type", "OP State", "Task Type",
    "Task Start Time(us)", "Task Duration(us)", "Task Wait Time(us)", "Block Num", "Mix Block Num",
    "HF32 Eligible", "Input Shapes", "Input Data Types", "Input Formats", "Output Shapes",
    "Output Data Types", "Output Formats", "Context ID",
)  # fmt: skip
_TASK_TYPES = {"cube": "AI_CORE", "vector": "AI_VECTOR_CORE", "mixed": "MIX_AIC"}
# The pipes of each kind of core, under the prefix of its columns.
_SPLIT_CORES = {
    "aic_": {"mac": Pipe.CUBE, "scalar": Pipe.SCALAR, "mte1": Pipe.MTE1, "mte2": Pipe.MTE2,
             "fixpipe": Pipe.FIX},
    "aiv_": {"vec": Pipe.VECTOR, "scalar": Pipe.VECTOR_SCALAR, "mte2": Pipe.VECTOR_MTE2,
             "mte3": Pipe.MTE3},
}  # fmt: skip
_COUPLED_CORES = {
    "": {"vec": Pipe.VECTOR, "mac": Pipe.CUBE, "scalar": Pipe.SCALAR, "mte1": Pipe.MTE1,
         "mte2": Pipe.MTE2, "mte3": Pipe.MTE3},
}  # fmt: skip


def write_op_summary(path: Path, trace: Trace) -> None:
    """One row for each kernel and collective, in order of start."""
    spans = [span for span in trace.spans if span.kind in ("kernel", "collective")]
    columns = [*_TASK_COLUMNS, *_counter_columns(trace.chip)]
    streams: dict[str, int] = {}
    rows, ended = [], None
    for number, span in enumerate(sorted(spans, key=lambda span: span.start_us)):
        cells = _described(span) | {
            "Device_id": 0,
            "Model ID": _NO_MODEL,
            "Task ID": number,
            "Stream ID": streams.setdefault(span.stream, len(streams)),
            "Task Start Time(us)": f"{span.start_us:.3f}",
            "Task Duration(us)": f"{span.duration_us:.3f}",
            "Task Wait Time(us)": f"{0 if ended is None else max(span.start_us - ended, 0):.3f}",
        }
        rows.append([cells.get(column, _ABSENT) for column in columns])
        ended = max(span.end_us, ended or 0.0)
    write_csv(path, columns, rows)


def _cores(chip: Chip) -> dict[str, dict[str, Pipe]]:
    return _SPLIT_CORES if chip.is_split else _COUPLED_CORES


def _time_column(prefix: str) -> str:
    return "aiv_time(us)" if prefix == "aiv_" else "aicore_time(us)"


def _counter_columns(chip: Chip) -> list[str]:
    columns = []
    for prefix, pipes in _cores(chip).items():
        columns += [_time_column(prefix), f"{prefix}total_cycles"]
        columns += [f"{prefix}{pipe}_{what}" for pipe in pipes for what in ("time(us)", "ratio")]
        columns.append(f"{prefix}icache_miss_rate")
    return [*columns, *([] if chip.is_split else ["memory_bound"]), "cube_utilization(%)"]


def _described(span: Span) -> Cells:
    if span.timing is None or not isinstance(span.detail, KernelDetail):
        name = f"hcom_{span.name}"
        return {"Op Name": name, "OP Type": name, "Task Type": "COMMUNICATION", "Block Num": 0}
    return _launch_cells(span.detail.compiled) | _counters(span.timing, stretch_of(span))


@lru_cache(maxsize=1024)
def _launch_cells(compiled: Compiled) -> Cells:
    timed = compiled.timed
    kind = timed.program.kind if timed.chip.is_split else "cube"
    return {
        "Op Name": write_call(compiled),
        "OP Type": cann_type(compiled.operator.name),
        "OP State": "dynamic",
        "Task Type": _TASK_TYPES[kind],
        "Block Num": timed.cube_cores or timed.vector_cores,
        "Mix Block Num": timed.vector_cores if kind == "mixed" else 0,
        "HF32 Eligible": "YES" if compiled.operator.attrs.get("hf32") else "NO",
        **_tensor_cells("Input", compiled.inputs),
        **_tensor_cells("Output", compiled.outputs),
    }


def _tensor_cells(side: str, layouts: Sequence[Layout]) -> Cells:
    if not layouts:
        return {}
    layouts = [layout.as_stored() for layout in layouts]
    shapes = ";".join(",".join(map(str, layout.shape)) for layout in layouts)
    formats = ["FRACTAL_NZ" if each.format is Format.NZ else each.format for each in layouts]
    return {
        f"{side} Shapes": f'"{shapes}"',
        f"{side} Data Types": ";".join(CANN_DTYPES[layout.dtype] for layout in layouts),
        f"{side} Formats": ";".join(formats),
    }


@lru_cache(maxsize=1024)
def _counters(timing: KernelTiming, stretch_us: float) -> Cells:
    """Cycles are summed over cores, times are a core's, and ratios are shares of that time.

    `stretch_us` is how much longer the kernel ran because it shared the chip.
    """
    source, chip = timing.source, timing.source.chip
    cells: dict[str, float] = {}
    for prefix, pipes in _cores(chip).items():
        running, cores = running_us(timing, next(iter(pipes.values())), stretch_us)
        cells[_time_column(prefix)] = running / max(cores, 1)
        cells[f"{prefix}total_cycles"] = round(running * chip.clock)
        for name, pipe in pipes.items():
            ratio = busy_ratio(timing, pipe, stretch_us)
            cells[f"{prefix}{name}_ratio"] = ratio
            cells[f"{prefix}{name}_time(us)"] = ratio * running / max(cores, 1)
    if not chip.is_split and (computing := max(cells["mac_ratio"], cells["vec_ratio"])):
        cells["memory_bound"] = cells["mte2_ratio"] / computing
    occupied = cells["aicore_time(us)"] * source.cube_cores / chip.cores
    cells["cube_utilization(%)"] = 100 * occupied / (timing.duration_us + stretch_us)
    return {column: round(value, 3) for column, value in cells.items()}
