"""Every file that opbase writes goes through here.

An output replaces only an earlier output of its own kind, and never an input of the job. An error
or an interruption leaves the earlier version whole.
"""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from opbase.core.errors import OpbaseError
from opbase.core.inputs import is_input

_INSPECTED_BYTES = 16 << 20
_SEAL = "# Written by opbase, which does not replace it once it is edited. Checksum "


class Kind(NamedTuple):
    """A kind of output, which is told from users' files by its content and not by its name."""

    noun: str  # as in "a JUnit report"
    recognises: Callable[[str], object]  # given a file's text, with "?" for bytes that are none

    @classmethod
    def starting(cls, noun: str, pattern: str) -> "Kind":
        return cls(noun, lambda text: re.match(pattern, text))

    def wrote(self, path: Path) -> bool:
        if not os.path.isfile(path):
            return False
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return bool(self.recognises(file.read(_INSPECTED_BYTES)))


def check_output(path: Path, kind: Kind | None = None) -> None:
    """Raises unless `path` may be written. Call it before long work too, to fail early."""
    _check(path, kind is not None and kind.wrote(path), kind.noun if kind else "a file")


def write_text(path: Path, text: str, kind: Kind | None = None) -> None:
    with replacing(path, kind) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def replacing(path: Path, kind: Kind | None = None) -> Iterator[Path]:
    """A path to write to, which becomes `path` if the block ends without an error.

    With no `kind`, no existing file counts as an earlier output.
    """
    if path.is_char_device() or path.is_fifo():  # such as /dev/stdout
        yield path
        return
    check_output(path, kind)
    with _draft_of(path) as draft:
        yield draft


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{os.getpid()}.{target.name}")
    try:
        yield draft
        _move(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def update_text(path: Path, text: str) -> None:
    """Replaces an input that the user asked to have updated, with text that was made from it."""
    with _draft_of(path) as draft:
        draft.write_text(text, encoding="utf-8")


def earlier_outputs(folder: Path, kinds: Mapping[str, Kind]) -> set[Path]:
    """Those of the named files in `folder` that opbase wrote."""
    return {folder / name for name, kind in kinds.items() if kind.wrote(folder / name)}


def check_outputs(folder: Path, kinds: Mapping[str, Kind]) -> None:
    for name, kind in kinds.items():
        check_output(folder / name, kind)


@contextmanager
def staged(folder: Path, earlier: Collection[Path]) -> Iterator[Path]:
    """An empty folder, all of whose files move into `folder` if the block ends without an error.

    They take the place of the `earlier` outputs, so those that are not written again are removed.
    """
    with output_folder(folder), tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as name:
        draft = Path(name)
        yield draft
        moves = {folder / f.relative_to(draft): f for f in draft.rglob("*") if f.is_file()}
        for target, file in moves.items():
            if target.is_char_device() or target.is_fifo():
                raise OpbaseError(f"'{target}' is not a file; name one")
            parent = target.parent
            if parent != folder and (parent.is_symlink() or parent.is_file()):
                raise OpbaseError(f"'{parent}' is in the way; move it, or choose another output")
            # Saved inputs, given back as inputs, would be written again as they are.
            if not (target in earlier and is_input(target) and checksum(target) == checksum(file)):
                _check(target, target in earlier, "a file")
        for stale in {*earlier} - moves.keys():
            if not is_input(stale):
                stale.unlink()
            with suppress(OSError):  # it still holds files
                stale.parent.rmdir()
        for target, file in moves.items():
            target.parent.mkdir(exist_ok=True)
            _move(file, target)


@contextmanager
def output_folder(folder: Path) -> Iterator[None]:
    """Makes the folder, and takes it away again if the block leaves it empty."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise OpbaseError(
            f"cannot write into '{folder}': {error.strerror}; choose another output folder"
        ) from None
    finally:
        for path in missing:
            with suppress(OSError):  # it holds results, and stays
                path.rmdir()


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest()[:12]


def sealed(text: str) -> str:
    """For YAML that users may go on to edit: a last line by which `is_sealed` tells if they did."""
    return f"{text}{_SEAL}{hashlib.sha1(text.encode()).hexdigest()[:12]}\n"


def is_sealed(text: str) -> bool:
    return text == sealed(text.rpartition(_SEAL)[0])


def _check(path: Path, is_earlier: bool, noun: str) -> None:
    if path.is_dir():
        raise OpbaseError(f"the folder '{path}' is in the way; move it, or choose another output")
    if not path.is_file():
        return
    if is_input(path):
        raise OpbaseError(f"writing '{path}' would overwrite an input; choose another output")
    if not is_earlier and path.stat().st_size:
        raise OpbaseError(
            f"will not overwrite '{path}': it is not {noun} as opbase wrote it; "
            "move it, or choose another output"
        )


def _move(file: Path, target: Path) -> None:
    if target.exists():
        shutil.copymode(target, file)
    file.replace(target)
