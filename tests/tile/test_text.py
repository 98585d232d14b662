"""The text form of the IR."""

import re

import numpy as np

import opbase as ob
import opbase.tile as tk


def kernel(x, lengths, out):
    for i in tk.grid(2):
        total = tk.var(0.0)
        for k in tk.loop(tk.load(lengths[i], most=4)):
            with tk.when(k > 0):
                total.value += tk.load(x[i, k])
        tk.copy(tk.full(tk.UB(), (4,), total.value, tk.f32), out[i])


def test_the_text_shows_every_statement():
    with ob.Device() as device:
        x, lengths = ob.from_numpy(np.ones((2, 4), "f4")), ob.from_numpy(np.int32([1, 3]))
        ob.launch_kernel(kernel, x, lengths, out=ob.create_tensor([2, 4], "float32"))
    text = device.trace.kernels[0].detail.compiled.ir
    assert "# MTE3, test_text.py:17" in text
    assert re.sub("  # .*", "", text) == EXPECTED


EXPECTED = """\
kernel kernel on ascend910b2
  input g0: float32[2, 4] ND
  input g1: int32[2] ND
  output g2: float32[2, 4] ND
  stage:
    for i1 in grid(2):
      buffer t0: UB(1) float32[4]
      v0 = assign(0.0)
      s0 = load(g1(at i1, shape [], strides []))
      require 0 <= ((s0 <= 4) == 0) < 1
      for i2 in loop(min(s0, 4)):
        when (0 < i2):
          s1 = v0
          s2 = load(g0(at ((i1 * 4) + i2), shape [], strides []))
          v0 = assign(float32((s1 + s2)))
      s3 = v0
      t0 = fill(s3)
      g2(at (i1 * 4), shape [4], strides [1]) = UB→GM(t0(at 0, shape [4], strides [1]))"""
