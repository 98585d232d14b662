# Published: 2 ms → 0.5 ms. generic910's host link and host memory are set from these two figures.
description: A blocking upload of 1 MB, from pageable or from pinned memory
chip: generic910
params: {size: 1000000, source_memory: pinned}
tensors:
  source: {shape: [size], dtype: uint8, memory: source_memory}
  target: {shape: [size], dtype: uint8, init: zeros}
steps:
  - {memcpy: source, to: target}
outputs: [target]
variants:
  baseline: {source_memory: host}
claims:
  - {metric: time, variant: baseline, equals: 2 ms, tolerance: 5%}
  - {metric: time, equals: 0.5 ms, tolerance: 5%}
  - {metric: output_difference, baseline: baseline, max: 0}
