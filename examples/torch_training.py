"""Trains a small transformer in plain PyTorch, as it would be written for a real card.

opbase exec examples/torch_training.py
opbase exec --timing-only --assume-zeros examples/torch_training.py --width 4096 --tokens 2048
"""

import argparse

import torch
import torch_npu
from torch import nn
from torch.nn import functional as F

HEAD, VOCABULARY = 64, 256


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gains = nn.Parameter(torch.ones(2, width))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.gate_up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        normed, _ = torch_npu.npu_rms_norm(x, self.gains[0])
        q, k, v = self.qkv(normed).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed, _ = torch_npu.npu_rms_norm(x, self.gains[1])
        return x + self.down(torch_npu.npu_swiglu(self.gate_up(normed)))


parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--tokens", type=int, default=64)
options = parser.parse_args()

torch.manual_seed(0)
blocks = [Block(options.width) for _ in range(2)]
model = nn.Sequential(
    nn.Embedding(VOCABULARY, options.width), *blocks, nn.Linear(options.width, VOCABULARY)
).npu()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
text = torch.randint(VOCABULARY, (2, options.tokens + 1)).npu()

for step in range(3):
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    start.record()
    with torch.autocast("npu", torch.bfloat16):
        loss = F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    end.record()
    print(f"step {step}: loss {loss.item():.3f}, {start.elapsed_time(end):.2f} ms")
print(f"peak memory {torch.npu.max_memory_allocated() / 2**20:.1f} MiB")
