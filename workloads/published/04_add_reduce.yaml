# Published: 2.3×. The repeats give the steady state, with as much in L2 as it can hold.
description: The row sums of a + b, 4096 × 4096 in float16, as two kernels or as one
chip: generic910
timing_only: n > 1024
params: {n: 4096, repeats: 50, fused: true}
tensors:
  a: {shape: [n, n]}
  b: {shape: [n, n]}
steps:
  - graph: fused
    name: once
    replays: 0
    steps:
      - {op: add, in: [a, b], out: total}
      - {op: sum, in: total, out: rows, attrs: {axis: 1}}
  - repeat: repeats
    steps:
      - replay: once
      - synchronize             # or else the scheduler would overlap the eager repeats
outputs: [rows]
variants:
  baseline: {fused: false}
claims:
  - name: regression floor, not the published 2.3×
    metric: speedup
    baseline: baseline
    min: 1.5
