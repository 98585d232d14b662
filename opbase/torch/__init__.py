"""`import opbase.torch` makes the current `ob.Device` PyTorch's `npu`."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}: pip install 'opbase[torch]'", name="torch") from None

from opbase.frontends.torch.backend import install
from opbase.frontends.torch.context import configure
from opbase.frontends.torch.results import host_fallbacks, module_costs
from opbase.frontends.torch.tensors import from_torch, to_torch

__all__ = ["configure", "from_torch", "host_fallbacks", "module_costs", "to_torch"]

install()
