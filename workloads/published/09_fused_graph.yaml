# Published: 1.8×. The model is written in basic operators, as a framework would launch them.
description: The 12 layers of BERT-base on 8 × 128 tokens, launched eagerly or as a fused graph
chip: generic910
timing_only: width > 128
params: {layers: 12, batch: 8, length: 128, heads: 12, width: 768, repeats: 10, fused: true}
tensors:
  tokens: {shape: [batch, length, width]}
  w_qkv: {shape: [3, width, width], scale: width ** -0.5, count: layers}
  w_out: {shape: [width, width], scale: width ** -0.5, count: layers}
  w_up: {shape: [4 * width, width], scale: width ** -0.5, count: layers}
  w_down: {shape: [width, 4 * width], scale: 0.5 * width ** -0.5, count: layers}
  b_up: {shape: [4 * width], count: layers}
  bias: {shape: [5, width], scale: 0.1, count: layers}
  norm: {shape: [4, width], count: layers}
steps:
  - graph: fused
    name: once
    replays: 0
    steps:
      - {op: copy, in: tokens, out: x}
      - repeat: layers
        steps:
          - repeat: 3
            index: part
            steps:
              - {op: linear, in: [x, "w_qkv[i][part]", "bias[i][part]"], out: flat}
              - {create_view: "qkv[part]", of: flat, shape: [batch, length, heads, width // heads]}
          - {op: attention, in: ["qkv[0]", "qkv[1]", "qkv[2]"], out: by_head}
          - {create_view: attended, of: by_head, shape: [batch, length, width]}
          - {op: linear, in: [attended, "w_out[i]", "bias[i][3]"], out: h}
          - {op: add, in: [x, h], out: h}
          - {op: layer_norm, in: [h, "norm[i][0]", "norm[i][1]"], out: x}
          - {op: linear, in: [x, "w_up[i]", "b_up[i]"], out: h}
          - {op: gelu, in: h, out: h}
          - {op: linear, in: [h, "w_down[i]", "bias[i][4]"], out: h}
          - {op: add, in: [x, h], out: h}
          - {op: layer_norm, in: [h, "norm[i][2]", "norm[i][3]"], out: x}
  - repeat: repeats
    steps:
      - replay: once
      - synchronize             # or else the scheduler would overlap the eager repeats
outputs: [x]
variants:
  baseline: {fused: false}
claims:
  - name: regression floor, not the published 1.8×
    metric: speedup
    baseline: baseline
    min: 1.05
