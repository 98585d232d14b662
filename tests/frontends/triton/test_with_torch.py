"""Launches inside PyTorch's autograd, streams, graphs and compiler."""

import pytest
import torch
import triton
import triton.language as tl

import opbase as ob

X = torch.arange(1000.0) / 8


@triton.jit
def triple(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) * 3, at < n)


def tripled(x):
    out = torch.empty_like(x)
    triple[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x), BLOCK=256)
    return out


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return tripled(x)

    @staticmethod
    def backward(ctx, grad):
        return tripled(grad.contiguous())


@pytest.mark.filterwarnings("error:Dynamo")  # as it warns when it traces the simulator
@pytest.mark.parametrize("is_compiled", [False, True])
def test_in_an_autograd_function(npu, is_compiled):
    def loss(x):
        return Tripled.apply(x * 2).square().sum()

    function = torch.compile(loss) if is_compiled else loss
    for values in (X, X + 1):
        x = values.npu().requires_grad_()
        function(x).backward()
        assert torch.equal(x.grad.cpu(), 72 * values)
    assert sum(kernel.name == "triple" for kernel in npu.trace.kernels) == 4


def test_on_a_side_stream(npu):
    x, side = X.npu() + 1, torch.npu.Stream()
    with torch.npu.stream(side):
        with pytest.raises(ob.OpbaseError, match="race"):
            tripled(x)
        side.wait_stream(torch.npu.default_stream())
        assert torch.equal(tripled(x).cpu(), 3 * (X + 1))


def test_in_a_captured_graph(npu):
    x, graph = X.npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = tripled(x + 1) + 1
    for values in (2 * X, 3 * X):
        x.copy_(values)
        graph.replay()
        assert torch.equal(y.cpu(), 3 * values + 4)
