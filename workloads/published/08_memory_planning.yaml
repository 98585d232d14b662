# Published: 16 GB → 12 GB. Eagerly, a result lives until the next layer takes its name, as a
# framework's local variables do. Fusion is off, so that the saving is that of planning alone.
description: Peak memory of the 32 layers of Llama 2 7B on 8 × 2048 tokens, weights included
chip: generic910
timing_only: true
params: {layers: 32, batch: 8, length: 2048, heads: 32, width: 4096, inner: 11008, planned: true}
tensors:
  tokens: {shape: [batch, length, width]}
  cos: {shape: [length, width // heads]}
  sin: {shape: [length, width // heads]}
  gain: {shape: [2, width], count: layers}
  w_qkv: {shape: [3 * width, width], count: layers}
  w_out: {shape: [width, width], count: layers}
  w_gate_up: {shape: [2 * inner, width], count: layers}
  w_down: {shape: [width, inner], count: layers}
steps:
  - graph: planned
    optimize: {fuse: false}
    steps:
      - {op: copy, in: tokens, out: x}
      - repeat: layers
        steps:
          - {op: rms_norm, in: [x, "gain[i][0]"], out: normed}
          - {op: qkv_matmul, in: [normed, "w_qkv[i]", cos, sin], out: [q, k, v], attrs: {heads: heads}}
          - {op: flash_attention, in: [q, k, v], out: by_head, attrs: {causal: true}}
          - {create_view: attended, of: by_head, shape: [batch, length, width]}
          - {op: linear, in: [attended, "w_out[i]"], out: mixed}
          - {op: add, in: [x, mixed], out: x}
          - {op: rms_norm, in: [x, "gain[i][1]"], out: normed}
          - {op: linear, in: [normed, "w_gate_up[i]"], out: gate_up}
          - {op: swiglu, in: gate_up, out: gated}
          - {op: linear, in: [gated, "w_down[i]"], out: down}
          - {op: add, in: [x, down], out: x}
outputs: [x]
variants:
  baseline: {planned: false}
claims:
  - name: regression floor of the saving, not the published 75%
    metric: memory_ratio
    baseline: baseline
    max: 0.95
