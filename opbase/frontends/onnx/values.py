"""The named values of a graph: constants on the host, and tensors on the device."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError
from opbase.frontends.onnx.file import Constant
from opbase.frontends.onnx.precision import device_dtype, narrowed
from opbase.ops.decompositions.calls import cast
from opbase.runtime.calls.copies import initialize
from opbase.runtime.calls.memory import create_tensor
from opbase.runtime.device import current_device
from opbase.runtime.memory.tensor import Tensor

Value = Constant | Tensor


class Unsupported(OpbaseError):
    """The file is valid, and uses something that has no kernel here."""


class Values:
    def __init__(self, opset: int, floats: DType | None, given: Mapping[str, Array]) -> None:
        """`given` are inputs whose values a node may read at import, such as a target shape."""
        self.opset, self.floats, self.given = opset, floats, given
        self.constants: dict[str, Constant] = {}
        self.computed: dict[str, Value] = {}
        # Half-precision values that are held in float32 for a while, with their own dtype.
        self.widened: dict[str, DType] = {}
        self.accumulators: set[str] = (
            set()
        )  # results of integer matmuls, too large for half precision
        self.stood_for: dict[str, np.dtype[Any]] = {}  # the file's dtype, where the chip lacks it
        self._resident: dict[tuple[Constant, DType], Tensor] = {}

    def __getitem__(self, name: str) -> Value:
        value = self.computed.get(name, self.constants.get(name))
        if value is None:
            raise OpbaseError(f"{name!r} is not an input, a weight or an earlier node's output")
        return value

    def known(self, name: str) -> Array:
        value = self[name]
        if isinstance(value, Constant):
            return value.read()
        if name in self.given:
            return self.given[name]
        raise Unsupported(
            f"{name!r} depends on the data, and has to be known before the model runs; export "
            f"the model with it fixed or, if it is an input, add --input {name}=FILE.npy"
        )

    def dtype(self, name: str) -> DType:
        value = self[name]
        if isinstance(value, Constant):
            return device_dtype(value.dtype, self.floats)
        return self.widened.get(name, value.dtype)

    def tensor(self, name: str, dtype: DType | None = None) -> Tensor:
        value, dtype = self[name], self.dtype(name) if dtype is None else dtype
        return self.resident(value, dtype) if isinstance(value, Constant) else cast(value, dtype)

    def keep_only_weights(self) -> None:
        """Lets go of the inputs and the folded constants of an earlier inference."""
        weights = set(self.constants.values())
        self._resident = {key: each for key, each in self._resident.items() if key[0] in weights}

    def upload(self, constant: Constant, name: str) -> Tensor:
        try:
            return self.resident(constant, device_dtype(constant.dtype, self.floats))
        except OpbaseError as error:
            raise OpbaseError(f"input {name!r}: {error}") from None

    def resident(self, constant: Constant, dtype: DType) -> Tensor:
        """The constant on the device, where it has been since before time zero."""
        if (constant, dtype) not in self._resident:
            device = current_device()
            with device.setting_up():
                tensor = self._resident[constant, dtype] = create_tensor(constant.shape, dtype)
            if device.values:
                initialize(tensor, narrowed(constant.read(), dtype))
        return self._resident[constant, dtype]
