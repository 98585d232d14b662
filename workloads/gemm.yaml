# With one slot in each buffer, a core loads a tile and then multiplies it. With two, the next
# tile loads while the cube works on this one.
description: A float16 matrix product, with single and double buffering
chip: ascend910b2
params: {n: 4096, m: n, k: n, dtype: float16, buffers: 2}
tensors:
  a: {shape: [m, k], dtype: dtype, init: normal}
  b: {shape: [k, n], dtype: dtype, init: normal}
steps:
  - op: matmul
    in: [a, b]
    out: c
    tiling: {buffers: buffers}
outputs: [c]
variants:
  single: {buffers: 1}
claims:
  - {metric: time, max: 600 us}
  - {metric: speedup, baseline: single, min: 1.5}
  - {metric: utilization, resource: cube, min: 60%}
