# Where the 3.3x comes from. Each chunk passes four stages of about equal length, on four resources
# that can work at once: the host, the upload engine, one AI core and the download engine.
# On one stream, 15 chunks take 4 x 15 = 60 stage lengths. Overlapped, they take 15 + 3 = 18.
# Three stages could never pass 3x: the host's preparation is the fourth.
description: Prepare, upload, compute and download in chunks, on one stream and overlapped
chip: generic910
params:
  overlap: true
  chunks: 15
  rows: 58_000                # in all: 52 MB, which is 25 ms of the host link each way
  width: 448
  preparation: 25 ms          # in all: the host decodes its input
  depth: 2
  m: ceil(rows / chunks)
tensors:
  raw: {shape: [chunks, m, width], memory: host, init: uniform, low: -2, high: 2}
  staged: {shape: [depth, m, width], memory: pinned, init: zeros}
  x: {shape: [depth, m, width], init: zeros}
  w: {shape: [width, width], init: normal, scale: 1 / sqrt(width)}
  y: {shape: [depth, m, width], init: zeros}
  result: {shape: [chunks, m, width], memory: pinned, init: zeros}
steps:
  - when: overlap
    chunks: chunks
    depth: depth
    pipeline:
      - name: prepare
        on_host: true
        steps:
          - host: prepare
            time: preparation / chunks
            reads: raw[chunk]
            writes: staged[slot]
            copies: true
      - name: upload
        steps:
          - {memcpy: "staged[slot]", to: "x[slot]"}
      - name: compute
        steps:
          # Kept to one core and small tiles, so that it is as long as the other stages.
          - op: matmul
            in: ["x[slot]", w]
            out: y[slot]
            tiling: &narrow {cores: 1, l1: [64, 64, 64], l0: [64, 64, 64], buffers: 1}
      - name: download
        steps:
          - {memcpy: "y[slot]", to: "result[chunk]"}

  - when: not overlap
    repeat: chunks
    index: chunk
    steps:
      - host: prepare
        time: preparation / chunks
        reads: raw[chunk]
        writes: staged[0]
        copies: true
      - {memcpy: "staged[0]", to: "x[0]", stream: default}
      - {op: matmul, in: ["x[0]", w], out: "y[0]", tiling: *narrow, stream: default}
      - {memcpy: "y[0]", to: "result[chunk]", stream: default}
      - synchronize: default
outputs: [result]
variants:
  serial: {overlap: false}
claims:
  - {metric: time, variant: serial, equals: 100 ms, tolerance: 5%}
  - {metric: time, equals: 30 ms, tolerance: 5%}
  - {metric: speedup, baseline: serial, equals: 3.33, tolerance: 5%}
  - {metric: output_difference, baseline: serial, max: 0}
