"""A model's inputs: their shapes once dynamic dimensions are bound, and their values."""

import re
from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx

from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError, unknown
from opbase.core.layout import Shape
from opbase.frontends.onnx.file import Constant, numpy_dtype
from opbase.frontends.onnx.importer import Network
from opbase.frontends.onnx.seeding import drawn_input
from opbase.runtime.memory.tensor import Tensor

_NUMBER = (int, float, np.integer)
Dimensions = list[int | str]  # a size, or the name by which `--set` gives it


class Inputs:
    """`sizes` bind dimensions by name, and `batch` and `length` those that are named like them.

    The inputs in `tensors` are already on the device. `constants` has the others.
    """

    def __init__(
        self,
        network: Network,
        arrays: Mapping[str, Array],
        sizes: Mapping[str, object],
        batch: int | None = None,
        length: int | None = None,
        seed: int = 0,
        tensors: Mapping[str, Tensor] = {},
    ) -> None:
        self._network, self.arrays = network, arrays
        shapes = {name: each.shape for given in (arrays, tensors) for name, each in given.items()}
        self._declared = {each.name: _dimensions(each, shapes) for each in network.inputs}
        self.notes: list[str] = []
        for name in shapes:
            if name not in self._declared:
                raise OpbaseError(unknown("input", name, self._declared))
        self._names = list(
            dict.fromkeys(d for dims in self._declared.values() for d in dims if isinstance(d, str))
        )
        self._sizes = {name: self._checked_size(name, size) for name, size in sizes.items()}
        if not all(dims[:1] == [batch] for dims in self._declared.values()):
            self._bind_role("--batch", batch, self._batch_names())
        lengths = [n for n in self._names if re.search("seq|len|token", n, re.I)]
        self._bind_role("--prompt", length, [n for n in lengths if not re.search(r"past|\+", n)])
        for name, shape in shapes.items():
            self._bind_shape(name, shape)
        self._bind_rest()
        self.constants = {n: each for n, each in self._constants(seed).items() if n not in tensors}

    def _constants(self, seed: int) -> dict[str, Constant]:
        """Inputs that no array was given for are drawn from the seed, if they are ever read."""
        inputs = {}
        for number, declared in enumerate(self._network.inputs):
            name, dtype = declared.name, numpy_dtype(declared.type.tensor_type.elem_type)
            if name in self.arrays:
                inputs[name] = Constant.of(self._converted(name, dtype))
            else:
                shape = tuple(
                    self._sizes[d] if isinstance(d, str) else d for d in self._declared[name]
                )
                draw = partial(drawn_input, self._network, name, shape, dtype, (seed, number))
                inputs[name] = Constant(shape, dtype, draw)
        return inputs

    def _checked_size(self, name: str, size: object) -> int:
        if name not in self._names:
            raise OpbaseError(unknown("dynamic dimension", name, self._names))
        least = 0 if "past" in name else 1
        if isinstance(size, bool) or not isinstance(size, _NUMBER) or size % 1 or size < least:
            raise OpbaseError(f"{name} must be a whole number from {least} up, not {size!r}")
        return int(size)

    def _batch_names(self) -> list[str]:
        first = [dims[0] for dims in self._declared.values() if len(dims) > 1]
        return [
            name
            for name in self._names
            if "batch" in name.lower() or (name in first and not re.search("seq|len", name, re.I))
        ]

    def _bind_role(self, option: str, size: int | None, names: list[str]) -> None:
        if size is not None and not names:
            raise OpbaseError(
                f"{option} {size} has no dimension to bind; the dynamic ones are: "
                f"{', '.join(self._names) or 'none'}"
            )
        for name in names if size is not None else ():
            self._sizes.setdefault(name, self._checked_size(name, size))

    def _bind_shape(self, name: str, shape: Shape) -> None:
        dims = self._declared[name]
        wanted = [
            self._sizes.setdefault(dim, size) if isinstance(dim, str) else dim
            for dim, size in zip(dims, shape, strict=False)
        ]
        if len(dims) != len(shape) or tuple(wanted) != shape:
            expected = [self._sizes.get(str(dim), dim) for dim in dims]
            raise OpbaseError(f"input {name!r} has shape {list(shape)}, and needs {expected}")

    def _bind_rest(self) -> None:
        for name in self._batch_names():
            if name not in self._sizes:
                self._sizes[name] = 1
                self.notes.append(f"{name} is taken as 1; --set {name}=N changes it")
        missing = [name for name in self._names if name not in self._sizes]
        if missing:
            settings = [f"--set {n}=N" if n.isidentifier() else f"--set '{n}=N'" for n in missing]
            raise OpbaseError(f"dynamic dimensions need sizes; add {' '.join(settings)}")

    def _converted(self, name: str, dtype: np.dtype[np.generic]) -> Array:
        array = self.arrays[name]
        converted = array.astype(dtype)
        if dtype.kind in "iub" and not np.array_equal(converted, array):
            raise OpbaseError(
                f"input {name!r} needs {dtype}, which its {array.dtype} values are not"
            )
        return converted


def _dimensions(declared: onnx.ValueInfoProto, shapes: Mapping[str, Shape]) -> Dimensions:
    name, tensor = declared.name, declared.type.tensor_type
    if not tensor.elem_type:
        raise OpbaseError(f"input {name!r} is not a tensor, and only tensors are supported")
    if not tensor.HasField("shape"):
        if name not in shapes:
            raise OpbaseError(f"input {name!r} has no shape; add --input {name}=FILE.npy")
        return list(shapes[name])
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param.strip("?") or f"{name}.{axis}"
        for axis, dim in enumerate(tensor.shape.dim)
    ]
