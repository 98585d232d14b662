"""Writing a folder of results so that an error leaves no part of them behind."""

import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from opbase.core.errors import OpbaseError

_MAX_NAME = 60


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


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder whose files move into `folder` if the block ends without an error."""
    with output_folder(folder), tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as name:
        draft = Path(name)
        yield draft
        moves = {f: folder / f.relative_to(draft) for f in draft.rglob("*") if f.is_file()}
        for target in moves.values():
            _check_target(target, folder)
        for file, target in moves.items():
            target.parent.mkdir(exist_ok=True)
            file.replace(target)


def _check_target(target: Path, folder: Path) -> None:
    parent = target.parent
    if target.is_dir() or (parent != folder and (parent.is_symlink() or parent.is_file())):
        obstacle = target if target.is_dir() else parent
        raise OpbaseError(f"'{obstacle}' is in the way; remove it or choose another output folder")


def file_names(names: Iterable[str], reserved: Iterable[str] = ()) -> dict[str, str]:
    """For each name a distinct file name that stays in its folder, on any file system."""
    taken, chosen = set(reserved), {}
    for name in names:
        stem = re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$', "_", name[:_MAX_NAME]) or "_"
        chosen[name], copies = stem, 1
        while chosen[name].casefold() in taken:
            copies += 1
            chosen[name] = f"{stem}-{copies}"
        taken.add(chosen[name].casefold())
    return chosen
