version: 1
name: block
chip: ascend910b3
params: {rows: 192, hidden: 256, wide: 4 * hidden, buffers: 2}
tensors:
  x: {shape: [rows, hidden], dtype: float16, init: normal}
  up: {shape: [hidden, wide], dtype: float16, init: normal}
  down: {shape: [hidden, wide], dtype: float16, init: normal}
steps:
  - {op: rms_norm, in: x, out: normed}
  - {op: matmul, in: [normed, up], out: h, tiling: {buffers: buffers}}
  - {op: softmax, in: h, out: p}
  - {op: matmul, in: [p, down], out: y, attrs: {transpose_b: true}}
  - {op: add, in: [x, y], out: z}
outputs: [z]
variants:
  single: {buffers: 1}
  small: {chip: ascend910b4, rows: 48}
claims:
  - {metric: time, max: 5 ms}
  - {metric: output_difference, baseline: single, max: 0.01}
