"""Which file a model's path means, and which front end reads it."""

import os
from pathlib import Path

from opbase.core.errors import OpbaseError
from opbase.core.inputs import note_input
from opbase.core.shipped import shipped_folder


def shipped_models() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped_folder("workloads").glob("models/*.json"))}


def model_file(name: object, folder: Path = Path()) -> Path:
    """`name` is a file, a folder with a config.json, or the bare name of a shipped config."""
    path = folder / str(name)
    if os.path.isdir(note_input(path)):
        path /= "config.json"
    if not os.path.isfile(note_input(path)):
        shipped = shipped_models()
        if str(name).lower() in shipped:
            return shipped[str(name).lower()]
        raise OpbaseError(
            f"no such file: '{path}'; give an .onnx file, a config.json, or one of "
            f"{', '.join(shipped)}"
        )
    if path.suffix.lower() not in (".onnx", ".json"):
        raise OpbaseError(f"'{path}' is not an .onnx file or a config.json; export it to ONNX")
    return path


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"
