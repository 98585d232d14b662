# Published: 1.5×. The baseline fills pinned memory, the quickest to upload.
description: Making 1024 × 1024 float16 ones, on the host with a copy or on the device
chip: generic910
timing_only: true
params: {n: 1024, repeats: 10, on_device: true}
tensors:
  y: {shape: [n, n]}
  staged: {shape: [n, n], memory: pinned}
steps:
  - repeat: repeats
    when: on_device
    steps:
      - {op: fill, out: y, attrs: {shape: [n, n], dtype: float16, value: 1}}
      - synchronize
  - repeat: repeats
    when: not on_device
    steps:
      - {host: fill, writes: staged}
      - {memcpy: staged, to: y}
variants:
  baseline: {on_device: false}
claims:
  - {metric: speedup, baseline: baseline, min: 1.5}
