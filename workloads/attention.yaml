# Standard attention writes the scores of every head to memory. Flash attention keeps them on chip.
description: Causal attention with grouped heads, flash against standard
chip: ascend910b2
params:
  kernel: flash_attention
  dtype: float16
  batch: 1
  length: 1024
  heads: 8
  kv_heads: 2
  head_size: 128
tensors:
  q: {shape: [batch, length, heads, head_size], dtype: dtype}
  k: {shape: [batch, length, kv_heads, head_size], dtype: dtype}
  v: {shape: [batch, length, kv_heads, head_size], dtype: dtype}
steps:
  - {op: kernel, in: [q, k, v], out: context, attrs: {causal: true}}
outputs: [context]
variants:
  standard: {kernel: attention}
claims:
  - {metric: speedup, baseline: standard, min: 1.5}
  - {metric: output_difference, baseline: standard, max: 0.05}
