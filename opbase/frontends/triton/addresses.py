"""The tensors that a kernel reaches through addresses, which it loads or is given as integers."""

from collections.abc import Iterable
from functools import cache, wraps
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from opbase.core.dtypes import DType
from opbase.core.layout import Layout
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.tensor import Tensor

_taken: WeakKeyDictionary[Buffer, int] = WeakKeyDictionary()  # where the script thinks they start


@cache
def watch_data_ptr(tensor_class: Any) -> None:
    """A kernel can reach only those of PyTorch's tensors whose address the script has taken."""
    data_ptr = tensor_class.data_ptr

    @wraps(data_ptr)
    def noting(tensor: Any) -> Any:
        address = data_ptr(tensor)
        if tensor.is_npu and hasattr(storage := tensor.untyped_storage(), "buffer"):
            _taken[storage.buffer] = storage.data_ptr()
        return address

    tensor_class.data_ptr = noting


def address_of(tensor: Tensor) -> int:
    if tensor.buffer not in _taken:
        _taken[tensor.buffer] = tensor.buffer.address
    return _taken[tensor.buffer] + tensor.offset


def reachable(sources: Iterable[Tensor | int], owner: object) -> list[Tensor]:
    """The buffers that the integers point into; all that may be, if some are unknown."""
    numbers = [each if isinstance(each, int) else _values(each) for each in sources]
    return [
        Tensor(buffer, Layout.dense((buffer.size,), DType.UINT8), 0)
        for buffer, start in [*_taken.items()]
        if buffer.device is owner and buffer.freed_at is None
        if any(x is None or np.any((x >= start) & (x < start + buffer.size)) for x in numbers)
    ]


def _values(table: Tensor) -> Any:
    if not table.is_known:
        return None
    table.device.flush()
    known = table.buffer.known_values(table.region)
    return known.get() if known else table.numpy()
