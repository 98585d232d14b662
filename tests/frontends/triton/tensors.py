"""Inputs on the device."""

import torch


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(*shape) * scale).to(dtype).npu()


def rand(*shape):
    return torch.rand(*shape).npu()


def randint(low, high, *shape, dtype=torch.int32):
    return torch.randint(low, high, shape, dtype=dtype).npu()


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(*shape, dtype=dtype).npu()


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype).npu()


def probabilities(*shape):
    return torch.randn(*shape).softmax(-1).npu()
