"""`copy_`, within the device and to and from the host. `.to` and `clone` end here."""

from typing import Any

import torch

from opbase import ops
from opbase.frontends.torch.aten.table import Entry
from opbase.frontends.torch.dispatch import Kernel, check_no_repeats
from opbase.frontends.torch.fallback import run_on_host
from opbase.frontends.torch.tensors import DTYPES, NPU, stored_bits, to_torch
from opbase.frontends.torch.transfers import download, upload
from opbase.runtime.memory.tensor import Tensor

_COPY = torch.ops.aten.copy_.default


def _converted(target: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    if source.dtype is target.dtype:
        return ops.copy(source, out=target)
    return ops.cast(source, dtype=target.dtype, out=target)


_on_device = Kernel(_COPY, Entry(_converted))


def copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    check_no_repeats(target)
    if target.device != NPU:
        return target.copy_(download(source))
    if source.device != NPU:
        upload(target, source)
        return target
    source = source if source.shape == target.shape else source.expand(target.shape)
    if (source.is_conj(), source.is_neg()) != (target.is_conj(), target.is_neg()):
        run_on_host(_COPY, (target, source), {}, "the chip has no complex numbers")
    elif source.dtype is target.dtype and source.dtype not in DTYPES:
        _on_device(to_torch(stored_bits(target)), to_torch(stored_bits(source)))
    else:
        _on_device(target, source)
    return target
