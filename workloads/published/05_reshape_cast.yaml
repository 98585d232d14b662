# Published: 1.8×. The baseline has the best that a host can offer: pinned memory, and one pass.
description: Reshaping 1024 × 1024 float32 and casting it to float16, on the host or on the device
chip: generic910
timing_only: true
params: {n: 1024, repeats: 10, on_device: true}
tensors:
  x: {shape: [n, n], dtype: float32}
  y: {shape: [2 * n, n // 2]}
  wide: {shape: [n, n], dtype: float32, memory: pinned}
  narrow: {shape: [2 * n, n // 2], memory: pinned}
steps:
  - repeat: repeats
    when: on_device
    steps:
      - {create_view: reshaped, of: x, shape: [2 * n, n // 2]}
      - {op: cast, in: reshaped, out: y, attrs: {dtype: float16}}
      - synchronize
  - repeat: repeats
    when: not on_device
    steps:
      - {memcpy: x, to: wide}
      - {host: reshape and cast, reads: wide, writes: narrow}
      - {memcpy: narrow, to: y}
variants:
  baseline: {on_device: false}
claims:
  - {metric: speedup, baseline: baseline, min: 1.8}
