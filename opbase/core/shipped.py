"""Finding chips, frameworks and workloads: the user's files, and those in the package."""

import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Literal

from opbase.core.errors import OpbaseError, unknown

Kind = Literal["configs", "frameworks", "workloads"]
_NOUNS = {"configs": "chip", "frameworks": "engine", "workloads": "workload"}
_SEPARATORS = re.compile(r"[\s_-]")
_PACKAGE = Path(__file__).parent.parent


@cache
def shipped_folder(kind: Kind) -> Path:
    """In a wheel the folder lies in the package, and in a checkout beside it."""
    return _PACKAGE / kind if (_PACKAGE / kind).is_dir() else _PACKAGE.parent / kind


@cache
def shipped_files(kind: Kind) -> Mapping[str, Path]:
    return {path.stem: path for path in sorted(shipped_folder(kind).rglob("*.yaml"))}


def find_file(kind: Kind, name: str | Path, relative_to: Path = Path()) -> Path:
    """The file at a path, or else the shipped one of that bare name."""
    path, noun = relative_to / name, _NOUNS[kind]
    # Unlike Path.is_file, this does not raise on a name that is too long for a path.
    if os.path.isfile(path):
        return path
    shipped = shipped_files(kind)
    if name in shipped:
        return shipped[str(name)]
    wanted = _letters(str(name))
    for known, file in shipped.items():
        if _letters(known) == wanted:
            return file
    if str(name) and os.path.isdir(path):
        raise OpbaseError(f"'{path}' is a folder; name a {noun} file in it")
    if Path(name).suffix or os.sep in str(name):
        hint = f"; the shipped {noun} is called '{path.stem}'" if path.stem in shipped else ""
        raise OpbaseError(f"no such {noun} file: '{path}'{hint}")
    raise OpbaseError(unknown(noun, str(name), shipped))


def _letters(name: str) -> str:
    """Equal for `Ascend 910B3`, `ascend-910b3` and `910B3`."""
    return _SEPARATORS.sub("", name.lower()).removeprefix("ascend")


def looks_like_workload(path: Path) -> bool:
    """Tells workloads, even faulty ones, from chip files and from other tools' YAML in a folder."""
    if path.suffix.lower() not in (".yaml", ".yml") or not path.is_file():
        return False
    # Keys are ASCII in any encoding, and a file that cannot be decoded must not slip past a gate.
    with path.open(encoding="ascii", errors="ignore") as file:
        text = file.read(1 << 24).replace("\0", "")
    keys = set(re.findall(r"""(?m)(?:^|[{,])[ \t-]*["']?(\w+)["']? *:""", text))
    if "steps" in keys and re.search(r"(?m)(^ *-|\[) *\{? *(model|host|memcpy):", text):
        return True
    return len(keys & {"steps", "tensors", "op", "chip", "claims", "variants"}) >= 2
