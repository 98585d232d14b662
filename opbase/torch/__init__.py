"""`import opbase.torch` makes the current `ob.Device` PyTorch's `npu`."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("PyTorch is missing: pip install 'opbase[torch]'", name="torch")

from opbase.frontends.torch.backend import install
from opbase.frontends.torch.context import host_fallbacks
from opbase.frontends.torch.tensors import from_torch, to_torch

__all__ = ["from_torch", "host_fallbacks", "to_torch"]

install()
