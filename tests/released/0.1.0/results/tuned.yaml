version: 1
chip: {extends: ascend910b3, cores: 16}
name: block
params: {rows: 192, hidden: 256, wide: 4 * hidden, buffers: 2}
tensors:
  x:
    shape: [rows, hidden]
    dtype: float16
    init: normal
  up:
    shape: [hidden, wide]
    dtype: float16
    init: normal
  down:
    shape: [hidden, wide]
    dtype: float16
    init: normal
steps:
- op: rms_norm
  in: x
  out: normed
  tiling: {tile: 16384, rows: 8, buffers: 2}
- op: matmul
  in: [normed, up]
  out: h
  tiling:
    l1: [192, 128, 128]
    buffers: 2
    cores: 8
    swizzle: 3
    split_k: 1
- op: softmax
  in: h
  out: p
  tiling: {tile: 16384, rows: 8, buffers: 2}
- op: matmul
  in: [p, down]
  out: y
  attrs: {transpose_b: true}
- op: add
  in: [x, y]
  out: z
  tiling: {tile: 8192, buffers: 1}
outputs: [z]
claims:
- {metric: time, max: 5 ms}
