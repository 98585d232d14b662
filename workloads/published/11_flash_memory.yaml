# Published: memory linear in length, beyond 2K tokens.
description: Peak memory of causal attention with 32 heads of 128, at 2048 and at 8192 tokens
chip: generic910
timing_only: true
params: {length: 8192, heads: 32, size: 128, operator: flash_attention}
tensors:
  qkv: {shape: [1, length, heads, size], count: 3}
steps:
  - {op: operator, in: ["qkv[0]", "qkv[1]", "qkv[2]"], out: y, attrs: {causal: true}}
outputs: [y]
variants:
  short: {length: 2048}
  baseline: {operator: attention}
  baseline_short: {operator: attention, length: 2048}
claims:
  - {name: flash attention is linear, metric: memory_ratio, baseline: short, equals: 4, tolerance: 5%}
  - name: standard attention is quadratic
    metric: memory_ratio
    variant: baseline
    baseline: baseline_short
    min: 14
