# Published: 100 ms → 30 ms. The sizes are those of async_pipeline, which also moves real values.
# They make four stages equally long, so 15 chunks take 60 stage lengths in turn and 18 overlapped.
description: 15 chunks of 3.5 MB, each prepared, uploaded, multiplied on one core and downloaded
chip: generic910
timing_only: true
params: {chunks: 15, m: ceil(58_000 / chunks), width: 448, preparation: 25 ms, overlap: true}
tensors:
  staged: {shape: [2, m, width], memory: pinned}
  x: {shape: [2, m, width]}
  w: {shape: [width, width]}
  y: {shape: [2, m, width]}
  result: {shape: [chunks, m, width], memory: pinned}
steps:
  - chunks: chunks
    depth: 2
    serial: not overlap
    pipeline:
      - name: prepare
        on_host: true
        steps: [{host: prepare, time: preparation / chunks, writes: "staged[slot]"}]
      - name: upload
        steps: [{memcpy: "staged[slot]", to: "x[slot]"}]
      - name: compute
        steps:
          - op: matmul
            in: ["x[slot]", w]
            out: y[slot]
            tiling: {cores: 1, l1: [64, 64, 64], l0: [64, 64, 64], buffers: 1}
      - name: download
        steps: [{memcpy: "y[slot]", to: "result[chunk]"}]
variants:
  baseline: {overlap: false}
claims:
  - {metric: time, variant: baseline, equals: 100 ms, tolerance: 5%}
  - {metric: time, equals: 30 ms, tolerance: 5%}
