# Each rank holds a slice of K, multiplies it, and the partial products are summed over the ranks.
description: A matrix product split over ranks, with its all-reduce after it or overlapped with it
chip: ascend910b2
timing_only: true
params: {tp: 8, m: 8192, n: 8192, k: 16384, overlap: true}
ranks: tp
tensors:
  x: {shape: [m, k // tp], dtype: bfloat16}
  w: {shape: [k // tp, n], dtype: bfloat16}
steps:
  - {when: overlap, op: matmul_all_reduce, in: [x, w], out: y}
  - when: not overlap
    steps:
      - {op: matmul, in: [x, w], out: partial}
      - {op: all_reduce, in: partial, out: y}
outputs: [y]
variants:
  separate: {overlap: false}
claims:
  - {metric: speedup, baseline: separate, min: 1.1}
