"""The tensors that exist at time zero, and their first values."""

import zlib
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, Self, cast

import numpy as np
from pydantic import Field, model_validator

from opbase.core.dtypes import Array, DType, as_dtype, as_format
from opbase.core.errors import OpbaseError, unknown
from opbase.core.forms import Fault, Form
from opbase.frontends.workload.arrays import open_array
from opbase.frontends.workload.fields import Formula, Formulas
from opbase.frontends.workload.scope import Memory, Scope
from opbase.runtime.calls.copies import initialize
from opbase.runtime.calls.memory import create_tensor
from opbase.runtime.device import current_device
from opbase.runtime.memory.buffer import Buffer, Placement
from opbase.runtime.memory.descriptions import Ranges, TensorDesc
from opbase.runtime.memory.known import MOST_ELEMENTS

MAX_AXES = 16
_INITS = ("normal", "uniform", "zeros", "ones", "arange", "eye")


class Allocation(Form):
    """The keys that a declared tensor shares with a `create_tensor` step."""

    dtype: str | None = Field(None, description="float16 if left out")
    format: str = Field("ND", description="ND, NZ, NCHW, NHWC, NC1HWC0 or FRACTAL_Z")
    memory: str = Field("device", description="device, sram, pinned or host")

    def allocate(
        self,
        scope: Scope,
        name: str,
        shape: list[int],
        dtype: DType,
        ranges: Ranges = None,
        buffer: Buffer | None = None,
    ) -> Memory:
        if len(shape) > MAX_AXES or abs(prod(shape)) >= 1 << 56:
            raise scope.error("shape", f"{shape} has over {MAX_AXES} axes or 2**56 elements")
        place = scope.choice(self.memory, "memory", as_place)
        desc = TensorDesc(shape, dtype, scope.choice(self.format, "format", as_format), ranges)
        if place in ("host", "pinned"):
            scope.host_bytes += dtype.nbytes(prod(desc.largest))
        if place == "host" and buffer is None:
            if desc.is_dynamic:
                raise scope.error("memory", f"{shape} is dynamic, so use pinned in place of host")
            if current_device().values or (not dtype.is_float and prod(shape) <= MOST_ELEMENTS):
                return np.zeros(shape, dtype.numpy)
            return stand_in(shape, dtype)
        try:
            return create_tensor(desc, memory=cast(Placement, place), buffer=buffer)
        except OpbaseError as error:
            raise OpbaseError(f"'{name}', {shape} {dtype}: {error}", error.status) from None

    def element_type(self, scope: Scope) -> DType:
        return scope.choice(self.dtype or "float16", "dtype", lambda word: as_dtype(str(word)))


class TensorSpec(Allocation):
    shape: Formulas = None
    file: str | None = Field(None, description="A .npy file, relative to the workload")
    init: Formula = Field(None, description=f"{', '.join(_INITS)} or a number; normal if left out")
    scale: Formula = Field(1, description="Multiplies the values of `init`")
    low: Formula = Field(None, description="The least value of `uniform`")
    high: Formula = Field(None, description="What values of `uniform` stay below")
    count: Formula = Field(None, description="Makes a family: NAME[0], NAME[1] and so on")
    replicated: Formula = Field(False, description="Random values are the same on every rank")
    when: Formula = Field(True, description="The tensor exists only if this holds")

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.file is None and self.shape is None:
            raise Fault((), "a tensor needs a `shape`, or a `file` to read")
        if self.file is not None and self.model_fields_set & {"init", "scale", "low", "high"}:
            raise Fault(("file",), "values come from `file` or from `init`; remove one")
        return self

    def declare(self, scope: Scope, name: str, seed: int) -> None:
        if not scope.flag(self.when, "when"):
            return
        names = [name]
        if self.count is not None:
            names = scope.family(name, self.count, "count")
        shape, dtype, values = self._from_file(scope) if self.file else self._from_init(scope)
        device = current_device()
        rank = 0 if scope.flag(self.replicated, "replicated") else device.rank
        for member in names:
            memory = scope.memories[member] = self.allocate(scope, member, shape, dtype)
            # Seeded by name, so that variants agree whatever other tensors they have.
            make = partial(_values, values, [seed, rank, zlib.crc32(member.encode())], shape, dtype)
            _fill(memory, make, self._states_values)

    @property
    def _states_values(self) -> bool:
        """Those that the file leaves to chance are placeholders, which time does not go by."""
        return any(key is not None for key in (self.file, self.init, self.low, self.high))

    def _from_file(self, scope: Scope) -> tuple[list[int], DType, Callable[[Any], Array]]:
        name = str(scope.params.get(str(self.file), self.file))
        with scope.inside("file"):
            array = open_array(scope.document.path.parent / name)
        shape = list(array.shape)
        if self.shape is not None and (wanted := scope.integers(self.shape, "shape")) != shape:
            raise scope.error("shape", f"{wanted} is not the {shape} of '{name}'; remove the key")
        if self.dtype is None and array.dtype.name not in [dtype.label for dtype in DType]:
            raise scope.error(
                "file",
                f"'{name}' holds {array.dtype.name}, which the chip lacks; "
                f"add `dtype: {'float32' if array.dtype.kind == 'f' else 'int32'}` to convert it",
            )
        dtype = self.element_type(scope) if self.dtype else as_dtype(array.dtype)
        return shape, dtype, lambda _: array

    def _from_init(self, scope: Scope) -> tuple[list[int], DType, Callable[[Any], Array]]:
        shape, dtype = scope.integers(self.shape, "shape", least=1), self.element_type(scope)
        has_range = self.low is not None or self.high is not None
        default = "normal" if dtype.is_float and not has_range else "uniform"
        init = scope.choice(default if self.init is None else self.init, "init", _as_init)
        if has_range and init != "uniform":
            raise scope.error("init", f"`low` and `high` go with uniform, not with {init!r}")
        usual_high = 1 if dtype.is_float else 2 if dtype is DType.BOOL else 8
        read = scope.number if dtype.is_float else partial(scope.integer, least=-(1 << 62))
        low = read(self.low or 0, "low")
        high = read(usual_high if self.high is None else self.high, "high")
        if low >= high:
            raise scope.error("high", f"must be above `low`, which is {low:g}, not {high:g}")
        scale = scope.number(self.scale, "scale")

        if init == "uniform" and not dtype.is_float:
            _check_fit(np.array([low, high - 1]), dtype)

        def values(rng: np.random.Generator) -> Array:
            array = _generate(rng, init, shape, dtype, low, high)
            return array if scale == 1 else array * scale

        return shape, dtype, values


def stand_in(shape: list[int], dtype: DType) -> Array:
    """A host array for a run that only times. It takes no memory, whatever its shape."""
    array: Array = np.ndarray(shape, dtype.numpy, bytearray(dtype.nbytes(1)), 0, [0] * len(shape))
    current_device().host.forget(array)
    return array


def as_place(word: Any) -> str:
    place = str(word).lower().replace("hbm", "ddr")
    if place not in ("device", "ddr", "sram", "pinned", "host"):
        raise OpbaseError(unknown("memory", word, ("device", "sram", "pinned", "host")))
    return "ddr" if place == "device" else place


def _as_init(word: Any) -> str | float:
    if isinstance(word, int | float):
        return word if abs(word) < 1 << 63 else float(word)
    if str(word).lower() not in _INITS:
        raise OpbaseError(unknown("init", word, _INITS))
    return str(word).lower()


def _generate(
    rng: np.random.Generator,
    init: str | float,
    shape: list[int],
    dtype: DType,
    low: float,
    high: float,
) -> Array:
    match init:
        case "normal":
            values = np.asarray(rng.standard_normal(shape, np.float32))
            if dtype.is_float:
                return values
            if dtype.is_packed:
                return np.asarray(np.rint(2 * values).clip(dtype.iinfo.min, dtype.iinfo.max))
            return np.rint(8 * (values if dtype.numpy.kind == "i" else np.abs(values)))
        case "uniform" if dtype.is_float:
            return np.asarray(low + (high - low) * rng.random(shape, np.float32))
        case "uniform":
            return np.asarray(rng.integers(int(low), int(high), shape))
        case "arange":
            return np.arange(prod(shape)).reshape(shape)
        case "eye":
            return np.eye(*shape[-2:], dtype=np.float32) if shape else np.ones(())
    return np.asarray({"zeros": 0, "ones": 1}.get(str(init), init))


def _values(
    generate: Callable[[np.random.Generator], Array],
    seed: list[int],
    shape: list[int],
    dtype: DType,
) -> Array:
    values = generate(np.random.default_rng(seed))
    _check_fit(values, dtype)
    with np.errstate(all="ignore"):
        return np.broadcast_to(values.astype(dtype.numpy, copy=False), shape)


def _fill(memory: Any, make: Callable[[], Array], is_stated: bool) -> None:
    device = current_device()
    if isinstance(memory, np.ndarray):
        if device.values or (is_stated and device.host.knows(memory)):
            memory[...] = make()
        else:
            device.host.forget(memory)
    elif device.values or is_stated:
        initialize(memory, make)
        if not is_stated:
            memory.buffer.note_write(memory.region)
            memory.buffer.made_up = True


def _check_fit(values: Array, dtype: DType) -> None:
    """A conversion may round floats, but must not wrap around, cut off or overflow."""
    if dtype is DType.BOOL or values.dtype == dtype.numpy:
        return
    if dtype.is_float:
        largest = np.float64(dtype.finfo.max)
        misfits = values[(np.abs(values) > largest) & np.isfinite(values)]
    else:
        with np.errstate(all="ignore"):
            misfits = values[values.astype(dtype.numpy) != values]
    if misfits.size:
        raise OpbaseError(f"the value {misfits[0]} does not fit {dtype}; choose a wider dtype")
