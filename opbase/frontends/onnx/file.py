"""Reading an ONNX file. A tensor's data is read only when something asks for it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import external_data_helper, helper, numpy_helper

from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError
from opbase.core.inputs import note_input
from opbase.core.layout import Shape

OLDEST_OPSET = 7  # from which operators broadcast as NumPy does
# Constants up to this size may steer the graph, as scales and exponents do. Others are weights.
STEERING_ELEMENTS = 8
_LARGEST_FILE = 2 << 30  # protobuf's own limit; larger models keep their weights beside the file


@dataclass(frozen=True, eq=False)
class Constant:
    """A tensor that is known before the model runs."""

    shape: Shape
    dtype: np.dtype[Any]
    read: Callable[[], Array]

    @classmethod
    def of(cls, values: Any) -> Constant:
        array = np.asarray(values)
        return cls(array.shape, array.dtype, lambda: array)

    @property
    def size(self) -> int:
        return prod(self.shape)


def read_model(path: Path) -> onnx.ModelProto:
    """The model without its external data, and with its local functions inlined."""
    model = onnx.ModelProto()
    try:
        if (size := path.stat().st_size) > _LARGEST_FILE:
            raise OpbaseError(f"{path} is over 2 GiB, which no ONNX file can be")
        # Mapped and not read, so that the weights are copied once instead of twice.
        model.ParseFromString(np.memmap(note_input(path), mode="r").data if size else b"")
    except OSError as error:
        raise OpbaseError(f"cannot read {path}: {error.strerror}") from None
    except DecodeError:
        model.Clear()
    # The opsets come last in the file, so a cut that happens to parse still loses them.
    if not (model.graph.output and model.opset_import and _names_are_text(model.graph)):
        raise OpbaseError(
            f"{path} is truncated or is not an ONNX model; export or download it again "
            "(in a Git LFS checkout, run `git lfs pull`)"
        )
    if opset_of(model) < OLDEST_OPSET:
        raise OpbaseError(
            f"{path} uses opset {opset_of(model)}; export it with opset {OLDEST_OPSET} or later"
        )
    if model.functions:
        from onnx.inliner import inline_local_functions

        return inline_local_functions(model)
    return model


def _names_are_text(graph: onnx.GraphProto) -> bool:
    """protobuf gives bytes for a name that damage has left invalid."""
    ends = [*graph.input, *graph.output]
    names: list[object] = [*(node.op_type for node in graph.node), *(end.name for end in ends)]
    names += [dim.dim_param for end in ends for dim in end.type.tensor_type.shape.dim]
    return all(isinstance(name, str) for name in names)


def opset_of(model: onnx.ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    return max(versions, default=onnx.defs.onnx_opset_version())


def numpy_dtype(element_type: int) -> np.dtype[Any]:
    try:
        return helper.tensor_dtype_to_np_dtype(element_type)
    except KeyError:
        raise OpbaseError(f"{element_type} is not an ONNX element type") from None


def stored_constant(tensor: onnx.TensorProto, path: Path) -> Constant:
    """`path` is that of the model, beside which its external data lies."""
    if min(tensor.dims, default=0) < 0:
        raise OpbaseError(f"tensor {tensor.name!r} has the shape {list(tensor.dims)}")
    if external_data_helper.uses_external_data(tensor):
        read = partial(_read_external, tensor, _data_file(tensor, path))
    else:
        read = partial(_decode, tensor)
    return Constant(tuple(tensor.dims), numpy_dtype(tensor.data_type), read)


def _decode(tensor: onnx.TensorProto) -> Array:
    try:
        return numpy_helper.to_array(tensor)
    except ValueError:
        raise OpbaseError(
            f"the data of tensor {tensor.name!r} does not fill its shape {list(tensor.dims)}; "
            "export the model again"
        ) from None


def _external_entry(tensor: onnx.TensorProto, key: str) -> str:
    return next((entry.value for entry in tensor.external_data if entry.key == key), "")


def _data_file(tensor: onnx.TensorProto, model: Path) -> Path:
    location = _external_entry(tensor, "location")
    file = (model.parent / location.replace("\0", "")).resolve()
    # Download caches link a model and its data into one folder, which then counts as its own.
    if not any(map(file.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
        raise OpbaseError(
            f"tensor {tensor.name!r} keeps its data in {location!r}, outside the model's folder; "
            "save the model with its data beside it"
        )
    return note_input(model.parent / location.replace("\0", ""))


def _read_external(tensor: onnx.TensorProto, file: Path) -> Array:
    dtype, count = numpy_dtype(tensor.data_type), prod(tensor.dims)
    offset = _external_entry(tensor, "offset") or "0"
    if not file.is_file():
        remedy = (
            ", or use --timing-only"
            if count > STEERING_ELEMENTS
            else f" (even timing may depend on a constant as small as {tensor.name!r})"
        )
        raise OpbaseError(f"the weights file {file} is missing; put it beside the model{remedy}")
    if not offset.isdecimal() or int(offset) + count * dtype.itemsize > file.stat().st_size:
        raise OpbaseError(
            f"{file} is truncated: tensor {tensor.name!r} at offset {offset} reaches past its end; "
            "export or download it again"
        )
    return np.fromfile(file, dtype, count, offset=int(offset)).reshape(tuple(tensor.dims))
