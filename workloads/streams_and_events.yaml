# Double buffering by hand. Take out either `wait_event`, and the run stops with the race it allows.
description: Uploads on one stream feed matrix products on another, ordered by events
chip: ascend910b2
params: {chunks: 8, rows: 2048, n: 512, slots: 2}
tensors:
  source: {shape: [chunks, rows, n], memory: pinned}
  x: {shape: [rows, n], init: zeros, count: slots}
  w: {shape: [n, n], scale: 1 / sqrt(n)}
  y: {shape: [chunks, rows, n], init: zeros}
streams: [upload, compute]
steps:
  - repeat: chunks
    index: i
    steps:
      - {wait_event: "used[i % slots]", stream: upload, when: i >= slots}
      - {memcpy: "source[i]", to: "x[i % slots]", stream: upload}
      - {record_event: "filled[i % slots]", stream: upload}
      - {wait_event: "filled[i % slots]", stream: compute}
      - {op: matmul, in: ["x[i % slots]", w], out: "y[i]", stream: compute}
      - {record_event: "used[i % slots]", stream: compute}
  - synchronize: compute
outputs: [y]
variants:
  one_slot: {slots: 1}
claims:
  - {metric: speedup, baseline: one_slot, min: 1.05}
  - {metric: bandwidth, resource: h2d, min: 20 GB/s}
  - {metric: output_difference, baseline: one_slot, max: 0}
