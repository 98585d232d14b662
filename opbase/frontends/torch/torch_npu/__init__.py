"""What `import torch_npu` gives."""

from typing import Any

import torch

from opbase.frontends.torch.torch_npu import calls, npu

__all__ = ["npu", *calls.NAMES]
__version__ = torch.__version__.partition("+")[0]

globals().update({name: getattr(torch.ops.npu, name) for name in calls.NAMES})


def __getattr__(name: str) -> Any:
    raise AttributeError(f"opbase's torch_npu has no {name}; it has {', '.join(__all__)}")
