# Published: communication was 40% of the time. `compute_only` shows what is left without it.
description: The down projection of Llama 2 70B on 8192 tokens over 8 chips, and its all-reduce
chip: generic910
timing_only: true
params: {chips: 8, tokens: 8192, width: 8192, inner: 28672, overlap: true, reduce: true}
ranks: chips
tensors:
  x: {shape: [tokens, inner // chips]}
  w: {shape: [inner // chips, width]}
steps:
  - {when: overlap, op: matmul_all_reduce, in: [x, w], out: y}
  - {when: not overlap, op: matmul, in: [x, w], out: y}
  - {when: reduce and not overlap, op: all_reduce, in: y, out: y}
outputs: [y]
variants:
  baseline: {overlap: false}
  compute_only: {overlap: false, reduce: false}
claims:
  - name: regression floor, not a published figure
    metric: speedup
    baseline: baseline
    min: 1.1
