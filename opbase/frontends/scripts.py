"""Runs a user's Python script, unchanged, with the current device as its `npu`."""

import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from opbase.core.errors import OpbaseError
from opbase.core.frameworks import FrameworkLike
from opbase.core.inputs import note_input
from opbase.core.source import PACKAGE_FOLDER
from opbase.frontends.host_costs import set_framework
from opbase.frontends.imports import provide, when_imported
from opbase.frontends.result import VariantResult
from opbase.frontends.triton import HOW_TO_INSTALL
from opbase.runtime.device import Device, active, current_device

_TORCH, _TRITON = "opbase.frontends.torch", "opbase.frontends.triton.backend"


class ScriptFailure(OpbaseError):
    """The script raised an exception of its own, or exited with a failure."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status


def run_script(
    path: Path,
    arguments: Sequence[str] = (),
    engine: FrameworkLike = "torch",
    assume_zeros: bool = False,
) -> None:
    """A framework is loaded, and given its back end, only when the script imports it."""
    if not path.is_file():
        raise OpbaseError(f"no such script: '{path}'")
    note_input(path)
    device = current_device()
    set_framework(device, engine)

    def set_up_torch() -> None:
        import_module(f"{_TORCH}.backend").install()
        with device.current():
            import_module(f"{_TORCH}.context").configure(engine, assume_zeros)

    # PyTorch would otherwise load the vendor's own package, where that is installed.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    if not device.values:  # so that `transformers` drops each weight before it converts the next
        os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
    provide("torch_npu", f"{_TORCH}.torch_npu", needs="torch")
    with ExitStack() as stack:
        stack.callback(when_imported("torch", set_up_torch))
        stack.callback(when_imported("triton", _set_up_triton))
        stack.enter_context(_as_python_would(path, arguments))
        try:
            runpy.run_path(str(path), run_name="__main__")
        except SystemExit as stop:
            if isinstance(stop.code, int) and stop.code:
                raise ScriptFailure(f"{path} exited with status {stop.code}", stop.code) from None
            if stop.code:
                raise ScriptFailure(str(stop.code)) from None
        except OpbaseError as error:
            raise OpbaseError(f"{error}{_script_lines(error, path)}", error.status) from None
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name == "triton":
                raise ScriptFailure(f"{path} needs Triton: {HOW_TO_INSTALL}") from None
            raise ScriptFailure(f"{path} failed\n{_traceback(error)}") from None


def _set_up_triton() -> None:
    """PyTorch imports any Triton that it finds, so another maker's is no fault yet."""
    if find_spec("triton.backends.ascend"):
        import_module(_TRITON).install()


def add_findings(variant: VariantResult, device: Device) -> None:
    """Adds what is particular to a script: its modules, and what ran on the host."""
    variant.host_fallbacks = {}
    if f"{_TORCH}.backend" in sys.modules:
        import_module(f"{_TORCH}.results").add_to(variant, device)


@contextmanager
def _as_python_would(path: Path, arguments: Sequence[str]) -> Iterator[None]:
    """What the script changes must not outlast it: results go where the command line said."""
    argv, search_path, folder, stream = sys.argv, [*sys.path], os.getcwd(), active.stream
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    try:
        yield
    finally:
        sys.argv, sys.path[:], active.stream = argv, search_path, stream
        os.chdir(folder)


def _script_lines(error: Exception, path: Path) -> str:
    """The way from the script to a fault that lies in a library which it calls."""
    frames = [
        each for each in traceback.extract_tb(error.__traceback__) if each.filename == str(path)
    ]
    if not frames or f"{path}:{frames[-1].lineno}" in str(error):
        return ""
    return "".join(f"\n  from {path}:{frame.lineno}: {frame.line}" for frame in reversed(frames))


def _traceback(error: Exception) -> str:
    start = error.__traceback__
    while start and start.tb_frame.f_code.co_filename.startswith((PACKAGE_FOLDER, "<frozen runpy")):
        start = start.tb_next
    return "".join(traceback.format_exception(type(error), error, start)).rstrip()
