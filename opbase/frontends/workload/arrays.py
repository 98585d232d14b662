"""Tensors' values from .npy files."""

import os
from pathlib import Path
from tokenize import TokenError

import numpy as np

from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError
from opbase.core.inputs import note_input


def open_array(path: Path) -> Array:
    """Maps the file, so that a run that only times reads no more than its header."""
    if not os.path.isfile(note_input(path)):
        raise OpbaseError(f"no such file: '{path}'")
    try:
        array: Array = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise OpbaseError(f"cannot read '{path}': {error.strerror}") from None
    except (ValueError, OverflowError, SyntaxError, TypeError, TokenError) as error:
        cause = "it is truncated" if "mmap length" in str(error) else str(error)
        raise OpbaseError(
            f"'{path}' is not a whole .npy file of numbers: {cause}; write it with numpy.save"
        ) from None
    if array.dtype.kind not in "biuf":
        raise OpbaseError(
            f"'{path}' holds {array.dtype}, not real numbers; "
            "save bfloat16 as float32, and give the tensor `dtype: bfloat16`"
        )
    return array
