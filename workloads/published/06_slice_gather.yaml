# Published: 1.6×. The baseline downloads only the slice, into pinned memory.
description: Gathering 512 rows from half of a 4096 × 1024 table, on the host or on the device
chip: generic910
timing_only: true
params: {rows: 4096, width: 1024, picked: 512, repeats: 10, on_device: true}
tensors:
  table: {shape: [rows, width]}
  indices: {shape: [picked], dtype: int32, high: rows // 2}
  y: {shape: [picked, width]}
  host_half: {shape: [rows // 2, width], memory: pinned}
  host_rows: {shape: [picked, width], memory: pinned}
steps:
  - {slice: half, of: table, start: [0, 0], end: [rows // 2, width]}
  - repeat: repeats
    when: on_device
    steps:
      - {op: gather, in: [half, indices], out: y, attrs: {axis: 0}}
      - synchronize
  - repeat: repeats
    when: not on_device
    steps:
      - {memcpy: half, to: host_half}
      - {host: gather, reads: "host_half[0:picked]", writes: host_rows}
      - {memcpy: host_rows, to: y}
variants:
  baseline: {on_device: false}
claims:
  - {metric: speedup, baseline: baseline, min: 1.6}
