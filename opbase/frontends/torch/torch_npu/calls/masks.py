"""What the vendor's `sparse_mode` and `atten_mask` let a query see."""

from typing import Any, NamedTuple

import numpy as np
import torch

from opbase.frontends.torch.eager.assertions import assert_values
from opbase.frontends.torch.torch_npu.calls.vendor import Refused

_UNLIMITED = 2147483647
_COMPRESSED_MASK = (2048, 2048)  # stands for a triangle of any size


def _check_triangle(mask: torch.Tensor) -> None:
    """Our kernel never reads it, so the values of any other mask must be an error."""
    version = 0 if mask.is_inference() else mask._version
    if type(mask) is torch.Tensor and getattr(mask, "checked_version", None) != version:
        mask.checked_version = version
        assert_values(
            mask,
            lambda values: ((values != 0) != np.tri(*_COMPRESSED_MASK, dtype=bool)).all(),
            "the atten_mask must be true just above its diagonal, as "
            "torch.ones(2048, 2048).triu(1) is, for that sparse_mode",
        )


class Masking(NamedTuple):
    """`sparse_mode` with its mask, in which true hides a key."""

    mode: int
    hidden: torch.Tensor | None
    before: int  # how many keys a query sees on each side of its own
    after: int

    def options(self, queries: int, keys: int) -> dict[str, Any]:
        """As our flash attention takes them."""
        mode, hidden, before, after = self
        if mode not in range(5):
            raise Refused(f"sparse_mode={mode}, only 0 to 4")
        if hidden is None:
            if mode:
                raise Refused(f"sparse_mode={mode} without atten_mask")
            return {}
        if mode >= 2 and hidden.shape[-2:] != _COMPRESSED_MASK:
            raise Refused(f"sparse_mode={mode} with other than the 2048 × 2048 triangle as mask")
        if mode >= 2:
            _check_triangle(hidden)
        visible = None if mode >= 2 else hidden[..., :queries, :keys].logical_not()
        before = before if mode in (0, 4) else _UNLIMITED
        after = after if mode in (0, 4) else _UNLIMITED if mode == 1 else 0
        # Query i sees the keys from i + first to i + last.
        own = keys - queries if mode in (3, 4) else 0
        first, last = own - before, own + after
        if first <= 1 - queries and last >= keys - 1:
            return {"mask": visible}
        if last == keys - queries and first <= last:
            window = None if first <= 1 - queries else last - first + 1
            return {"mask": visible, "causal": True, "window": window}
        band = torch.ones(queries, keys, dtype=torch.bool, device=hidden.device)
        band = band.tril_(min(last, keys)).triu_(max(first, -queries))
        return {"mask": band if visible is None else band & visible}
