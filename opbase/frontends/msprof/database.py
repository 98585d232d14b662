"""The SQLite export of msprof and of the PyTorch profiler, as the table that a CSV export gives."""

import sqlite3
from contextlib import closing
from pathlib import Path

from opbase.core.errors import OpbaseError
from opbase.core.inputs import note_input
from opbase.frontends.msprof.table import Table

_SIGNATURE = b"SQLite format 3\0"
# The columns of COMPUTE_TASK_INFO that point into STRING_IDS. Older exports lack the last.
_TEXTS = {
    "Op Name": "name", "OP Type": "opType", "Task Type": "taskType",
    "Input Shapes": "inputShapes", "Input Data Types": "inputDataTypes",
    "Input Formats": "inputFormats", "Output Shapes": "outputShapes",
    "Output Data Types": "outputDataTypes", "Output Formats": "outputFormats",
    "HF32 Eligible": "hf32Eligible",
}  # fmt: skip
_HEADER = ["Device_id", "Stream ID", "Task Duration(us)", "Block Num", *_TEXTS]

_Record = tuple[float, dict[str, object]]  # a task's start, and its cells


def is_database(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_SIGNATURE)) == _SIGNATURE
    except OSError:
        return False  # the reader of text says why


def read_database(path: Path) -> Table:
    """Tasks come in the order of their start, and a task's number stands for its line."""
    address = f"{note_input(path).absolute().as_uri()}?mode=ro"
    try:
        with closing(sqlite3.connect(address, uri=True)) as database:
            database.row_factory = sqlite3.Row
            records = sorted(_records(database, path), key=lambda record: record[0])
    except (sqlite3.Error, IndexError, TypeError):
        raise OpbaseError(
            f"{path}: the database is damaged, or its tables are not those of msprof's export"
        ) from None
    cells = [
        ["" if (cell := record.get(title)) is None else str(cell) for title in _HEADER]
        for _, record in records
    ]
    return Table(path, ",", [*_HEADER], cells, [*range(1, len(cells) + 1)])


def _records(database: sqlite3.Connection, path: Path) -> list[_Record]:
    tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    if missing := {"TASK", "COMPUTE_TASK_INFO", "STRING_IDS"} - tables:
        raise OpbaseError(
            f"{path}: there is no table {min(missing)}; give msprof_*.db or "
            "ascend_pytorch_profiler*.db, recorded at profiler level 1 or above"
        )
    strings = dict(map(tuple, database.execute("SELECT id, value FROM STRING_IDS")))
    records = []
    for found in database.execute(
        "SELECT info.*, startNs, endNs, deviceId, streamId "
        "FROM COMPUTE_TASK_INFO AS info JOIN TASK USING (globalTaskId)"
    ):
        task = dict(found)
        cells = {title: strings.get(task.get(column)) for title, column in _TEXTS.items()}
        # Where an export has both, blockDim is the threads of a block.
        cells["Block Num"] = task.get("blockNum", task.get("blockDim"))
        records.append(_timed(found, cells))
    if not records:
        raise OpbaseError(f"{path}: the database has no compute tasks")
    if "COMMUNICATION_OP" in tables:
        for found in database.execute("SELECT * FROM COMMUNICATION_OP"):
            name, op_type = strings.get(found["opName"]), strings.get(dict(found).get("opType"))
            cells = {"Op Name": name, "OP Type": op_type, "Task Type": "COMMUNICATION"}
            records.append(_timed(found, cells))
    return records


def _timed(task: sqlite3.Row, cells: dict[str, object]) -> _Record:
    place = {"Device_id": dict(task).get("deviceId"), "Stream ID": dict(task).get("streamId")}
    duration = (task["endNs"] - task["startNs"]) / 1000
    return task["startNs"], cells | place | {"Task Duration(us)": max(duration, 0)}
