"""A Triton kernel with a slow line and a poor block size, for the tutorial in docs/triton.md."""

import torch
import torch_npu  # noqa: F401
import triton
import triton.language as tl


@triton.jit
def causal_gate(x, out, rows, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr):
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    values = tl.load(x + row * WIDTH + column, mask=row < rows)
    is_seen = column <= row
    gated = tl.where(is_seen, values * tl.sigmoid(values), 0.0)
    tl.store(out + row * WIDTH + column, gated, mask=row < rows)


rows, width = 10_000, 256
x = torch.randn(rows, width)
out = torch.empty(rows, width, device="npu")
causal_gate[lambda meta: (triton.cdiv(rows, meta["BLOCK_ROWS"]),)](x.npu(), out, rows, width, 2)
torch.testing.assert_close(out.cpu(), torch.nn.functional.silu(x).tril())
