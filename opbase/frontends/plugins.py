"""Users' Python files: plugins and scripts. Only an option lets one run; a workload never can."""

import sys
import traceback
from collections.abc import Iterable
from contextlib import redirect_stdout
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path

from opbase.core.errors import OpbaseError
from opbase.core.inputs import note_input, read_text

MODULE_PREFIX = "opbase_plugin_"
_loaded: list[Path] = []
_scripts: set[Path] = set()


def allow_scripts(paths: Iterable[str | Path]) -> None:
    """Lets `script` steps run these files."""
    _scripts.update(Path(path).resolve() for path in paths)


def allowed_scripts() -> list[Path]:
    return sorted(_scripts)


def loaded_plugins() -> list[Path]:
    """What a worker process must load to know the same operators."""
    return list(_loaded)


def load_plugins(paths: Iterable[Path]) -> None:
    """Runs each file, once in a process."""
    for path in paths:
        if not note_input(path).is_file():
            raise OpbaseError(f"no such plugin file: '{path}'")
        if path.resolve() not in _loaded:
            _run(path)
            _loaded.append(path.resolve())


def _run(path: Path) -> None:
    loader = SourceFileLoader(f"{MODULE_PREFIX}{len(_loaded)}", str(path))
    spec = spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = module_from_spec(spec)
    module.__file__ = str(path.absolute())
    try:
        # What the file prints must not mix with JSON, in a worker process either.
        with redirect_stdout(sys.stderr):
            exec(loader.source_to_code(read_text(path), str(path)), vars(module))
    except Exception as error:
        raise OpbaseError(f"cannot load '{path}': {describe_failure(error)}") from None


def plugin_line(error: Exception) -> str | None:
    """The last line of a plugin that the exception passed through."""
    places = [
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(MODULE_PREFIX)
    ]
    return places[-1] if places else None


def describe_failure(error: Exception) -> str:
    place = plugin_line(error)
    return f"{type(error).__name__}{f' at {place}' if place else ''}: {error}"
