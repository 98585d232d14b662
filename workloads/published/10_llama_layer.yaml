# Published: 2× to 3×. The whole layer is timed, its feed-forward half included.
description: One layer of Llama 2 7B on 4096 tokens, in basic or in fused operators
chip: generic910
timing_only: width > 256
params: {length: 4096, heads: 32, width: 4096, inner: 11008, repeats: 4, fused: true}
tensors:
  x: {shape: [1, length, width]}
  cos: {shape: [length, width // heads], init: uniform}
  sin: {shape: [length, width // heads], init: uniform}
  gain: {shape: [2, width], init: uniform}
  w_qkv: {shape: [3, width, width], scale: width ** -0.5}
  w_out: {shape: [width, width], scale: width ** -0.5}
  w_gate_up: {shape: [2 * inner, width], scale: width ** -0.5}
  w_down: {shape: [width, inner], scale: inner ** -0.5}
steps:
  - graph: fused
    name: once
    replays: 0
    steps:
      - {op: rms_norm, in: [x, "gain[0]"], out: normed}
      - repeat: 3
        steps:
          - {op: linear, in: [normed, "w_qkv[i]"], out: flat}
          - {create_view: "qkv[i]", of: flat, shape: [1, length, heads, width // heads]}
      - {op: rope, in: ["qkv[0]", cos, sin], out: q}
      - {op: rope, in: ["qkv[1]", cos, sin], out: k}
      - {op: attention, in: [q, k, "qkv[2]"], out: by_head, attrs: {causal: true}}
      - {create_view: attended, of: by_head, shape: [1, length, width]}
      - {op: linear, in: [attended, w_out], out: mixed}
      - {op: add, in: [x, mixed], out: residual}
      - {op: rms_norm, in: [residual, "gain[1]"], out: normed}
      - {op: linear, in: [normed, w_gate_up], out: gate_up}
      - {op: swiglu, in: gate_up, out: gated}
      - {op: linear, in: [gated, w_down], out: down}
      - {op: add, in: [residual, down], out: y}
  - repeat: repeats
    steps:
      - replay: once
      - synchronize             # or else the scheduler would overlap the eager repeats
outputs: [y]
variants:
  baseline: {fused: false}
claims:
  - name: regression floor, not the published 2×
    metric: speedup
    baseline: baseline
    min: 1.2
