"""`torch.compile(backend="opbase")`, against the CPU."""

import copy

import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")
opbase_torch = pytest.importorskip("opbase.torch")
context = pytest.importorskip("opbase.frontends.torch.context")
nn, F = torch.nn, torch.nn.functional


def test_fusion_gains_and_each_call_has_its_own_inputs_and_results(npu):
    def function(x, w):
        return (F.gelu(x @ w) * 2 + 1).tanh(), x.t()

    compiled = torch.compile(function, backend="opbase")
    inputs = [(torch.randn(64, 32), torch.randn(32, 48)) for _ in range(3)]
    there = [(x.npu(), w.npu()) for x, w in inputs]
    results = [compiled(*each) for each in there]
    torch.testing.assert_close(results, [function(*each) for each in inputs], check_device=False)
    assert len(npu.trace.kernels) <= 2 * len(inputs)

    times = []
    for version in (function, function, compiled):
        start = npu.now_us
        version(*there[0])
        npu.synchronize()
        times.append(npu.now_us - start)
    assert times[2] < times[1] / 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.norm = nn.Linear(32, 96), nn.BatchNorm1d(9)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        if y.sum() > -1e9:  # breaks the graph
            y = self.norm(y + x)
        return y.tanh().square().mean()


def test_training_with_a_graph_break_and_changing_shapes(npu):
    torch.manual_seed(0)
    reference = Block()
    model = copy.deepcopy(reference).npu()
    compiled = torch.compile(model)
    for batch in (4, 4, 6):
        x = torch.randn(batch, 9, 32)
        (compiled(x.npu()) + compiled(-x.npu())).backward()
        (reference(x) + reference(-x)).backward()
    states = [(m.state_dict(), [p.grad for p in m.parameters()]) for m in (model, reference)]
    torch.testing.assert_close(*states, check_device=False, atol=1e-4, rtol=1e-4)
    assert any("flash_attention_grad" in kernel.name for kernel in npu.trace.kernels)


def test_each_call_draws_new_random_numbers(npu):
    compiled = torch.compile(lambda x: F.dropout(x + 1, 0.5), backend="opbase")
    x = torch.ones(256).npu()
    first, second = compiled(x).cpu(), compiled(x).cpu()
    assert {*first.tolist()} == {0, 4} and not torch.equal(first, second)


def test_a_graph_with_a_host_fallback_runs_eagerly(npu):
    compiled = torch.compile(lambda x: torch.linalg.cholesky_ex(x * 4)[0] + 1, backend="opbase")
    for _ in range(2):
        assert torch.equal(compiled(torch.eye(3).npu()).cpu(), 2 * torch.eye(3) + 1)


def test_changes_to_inputs_reach_the_caller(npu):
    def function(x, cache):
        cache[1:3].copy_(x[:2])
        return cache.sum() + x.mul_(2), cache[0]

    results = []
    for version, device in ((function, "cpu"), (torch.compile(function, backend="opbase"), "npu")):
        x, cache = torch.arange(4.0).to(device), torch.ones(5).to(device)
        results.append((version(x, cache), version(x, cache), x, cache))
    torch.testing.assert_close(*results, check_device=False)


def test_streams_and_events_work_inside_a_compiled_function(npu):
    side = torch.npu.Stream()

    @torch.compile
    def function(x):
        y = x + 1
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            z = y * 2
        torch.npu.synchronize()
        return z + 1, torch.npu.memory_allocated()

    for value in (1.0, 2.0):
        result, allocated = function(torch.full((8,), value).npu())
        assert result.tolist() == [2 * value + 3] * 8 and allocated > 0
    assert len({kernel.stream for kernel in npu.trace.kernels}) == 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_strides_are_those_that_pytorch_traced(npu, dynamic):
    def function(x):
        y, z = x.t() * 2, x.t() + 1
        return y[1:], y[:, 2], y.stride(), z.as_strided((3,), (1,)) * 2

    x = torch.randn(4, 6, requires_grad=True)
    results = torch.compile(function, backend="opbase", dynamic=dynamic)(x.npu())
    torch.testing.assert_close(results, function(x), check_device=False)
    assert results[0].stride() == results[2]


def test_a_stream_that_a_graph_leaves_out_gets_a_note(npu):
    def function(x, side):
        with side:
            return x * 2

    torch.compile(function, backend="opbase")(torch.ones(8).npu(), torch.npu.Stream())
    assert "ignores `with stream:`" in "".join(context.context_of(npu).notes)
