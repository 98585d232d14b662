"""The dtype that a model runs in, and its errors."""

from contextlib import suppress

from hwmodel.spec.chip import Chip
from opbase.core.dtypes import DType, as_dtype
from opbase.core.errors import OpbaseError
from opbase.tile.ir.errors import KernelError


def model_error(place: object, error: OpbaseError) -> OpbaseError:
    """Without a kernel's own line or tiling advice, on which a model's user cannot act."""
    kind = OpbaseError if isinstance(error, KernelError) else type(error)
    return kind(f"{place}: {error.args[0]}", error.status)


def float_dtype(name: str, chip: Chip, also: str | None = None) -> DType:
    """The dtype that a model is asked to run in. `also` is another choice, for the message."""
    choices = [d for d in DType if d.is_float and d.bits >= 16 and d.label in chip.cube.depth]
    with suppress(OpbaseError):
        if as_dtype(name) in choices:
            return as_dtype(name)
    listed = ", ".join(map(str, [*choices, also] if also else choices))
    raise OpbaseError(f"the model cannot run in {name!r} on {chip.name}; choose from {listed}")
