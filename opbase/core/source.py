"""Places in the user's code, for errors and traces."""

import os
import sys
from functools import lru_cache
from typing import NamedTuple

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Source(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


_source = lru_cache(maxsize=1024)(Source)


def is_ours(file: str) -> bool:
    return file.startswith(PACKAGE_FOLDER)


def caller_outside(folder: str | tuple[str, ...] = PACKAGE_FOLDER, depth: int = 1) -> Source:
    """The innermost call that is not made from a file in `folder`.

    Looking at a frame is slow, so the search starts `depth` calls up.
    """
    frame = sys._getframe(depth)
    while frame.f_code.co_filename.startswith(folder) and frame.f_back is not None:
        frame = frame.f_back
    return _source(frame.f_code.co_filename, frame.f_lineno)
