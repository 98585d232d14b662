"""`torch.npu`: streams, events, memory, seeds and graphs."""

import pytest

import opbase as ob

torch = pytest.importorskip("torch", reason="needs the torch extra")
opbase_torch = pytest.importorskip("opbase.torch")
MIB = 1 << 20


def test_events_give_the_simulated_time(npu):
    x = torch.ones(1024, 1024, dtype=torch.float16).npu()
    x @ x  # loads the kernel
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    start.record()
    for _ in range(4):
        x @ x
    end.record()
    elapsed_us = start.elapsed_time(end) * 1000
    kernels_us = sum(kernel.duration_us for kernel in npu.trace.kernels[1:])
    assert kernels_us <= elapsed_us <= kernels_us + 4 * 13
    assert end.query()


def test_forgetting_wait_stream_is_a_race_at_the_scripts_lines(npu):
    side = torch.npu.Stream()
    x = torch.ones(64).npu()
    y = x + 1
    with pytest.raises(ob.OpbaseError, match="wait_stream") as caught, torch.npu.stream(side):
        y * 2
    line = caught.tb.tb_lineno
    assert caught.value.status == ob.Status.RACE
    assert f"{__file__}:{line} " in str(caught.value) and f"{__file__}:{line - 2};" in str(
        caught.value
    )

    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        assert torch.npu.current_stream() == side != torch.npu.default_stream()
        z = y * 2
    with pytest.raises(ob.OpbaseError, match="race"):
        z.cpu()
    while not side.query():
        pass
    assert z.tolist() == [4] * 64


def test_backward_follows_the_stream_of_its_forward(npu):
    x = torch.full((64,), 3.0).npu().requires_grad_()
    with torch.npu.stream(torch.npu.Stream()):
        y = (x * x).exp()
    y.backward(torch.ones(64).npu())
    torch.testing.assert_close(x.grad.cpu(), torch.full((64,), 9.0).exp() * 6)


def test_memory_statistics(npu):
    kept = torch.empty(MIB, device="npu")
    view = torch.empty(4 * MIB, device="npu")[:1]
    assert torch.npu.memory_allocated() == 20 * MIB
    del view
    assert (torch.npu.memory_allocated(), torch.npu.max_memory_allocated()) == (4 * MIB, 20 * MIB)
    torch.npu.reset_peak_memory_stats()
    assert torch.npu.max_memory_allocated() == 4 * MIB and npu.memory.peak_bytes == 20 * MIB
    del kept
    torch.npu.empty_cache()
    assert torch.npu.memory_reserved() == 0
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        torch.empty(1 << 40, device="npu")


def test_seeds(npu):
    def draw():
        return torch.cat([torch.rand(8, device="npu"), torch.randn(8, device="npu")]).tolist()

    torch.manual_seed(1)
    first, state, second, on_host = draw(), torch.npu.get_rng_state(), draw(), torch.rand(2)
    assert first != second
    torch.npu.set_rng_state(state)
    assert draw() == second
    torch.manual_seed(1)
    assert torch.equal(torch.rand(2), on_host) and draw() == first

    generator = torch.Generator("npu")
    own = [torch.rand(4, device="npu", generator=generator.manual_seed(5)).tolist() for _ in "ab"]
    assert own[0] == own[1] and draw() == second
    assert generator.device.type == "npu" and isinstance(torch.default_generator, torch.Generator)


def test_a_captured_graph_replays_on_new_values_for_one_launch(npu):
    x, graph = torch.ones(64).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = (x + 1) * 2 - x
    x.fill_(5)
    start = npu.now_us
    graph.replay()
    assert npu.now_us - start == pytest.approx(npu.chip.host.launch)
    assert y.tolist() == [7] * 64


def test_each_replay_draws_afresh_from_the_scripts_seed(npu):
    x, graph = torch.ones(1001).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph, pool=torch.npu.graph_pool_handle()):
        y, z = (torch.nn.functional.dropout(x, 0.5) for _ in "yz")

    def replayed():
        graph.replay()
        return y.tolist(), z.tolist()

    torch.manual_seed(3)
    first, second = replayed(), replayed()
    assert len({*map(tuple, first + second)}) == 4 and {*first[0]} == {0, 2}
    torch.manual_seed(3)
    assert replayed() == first


def test_a_graph_refuses_what_it_cannot_replay(npu):
    x = torch.ones(4).npu()
    with pytest.raises(ob.OpbaseError, match="the host"), torch.npu.graph(torch.npu.NPUGraph()):
        x + torch.ones(4).npu()
    with pytest.raises(RuntimeError, match="generator"), torch.npu.graph(torch.npu.NPUGraph()):
        torch.rand(4, device="npu", generator=torch.Generator("npu"))
    assert (x + torch.ones(4).npu()).tolist() == [2] * 4


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5])
def test_dropout_drops_its_share_independently(npu, p):
    dropped = torch.nn.functional.dropout(torch.ones(4, 10_000).npu(), p).cpu() == 0
    deviation = (p * (1 - p) / dropped.numel()) ** 0.5
    assert dropped.float().mean().item() == pytest.approx(p, abs=4 * deviation)
    assert torch.corrcoef(dropped.float()).triu(1).abs().max() < 0.1


def test_the_hosts_cost_for_a_call_is_a_parameter(npu, tmp_path):
    (tmp_path / "slow.yaml").write_text("call: 40 us\n")
    x = torch.ones(8).npu().add_(1)
    for engine, call_us in ((None, 12.1), (tmp_path / "slow.yaml", 40)):
        opbase_torch.configure(engine)
        start = npu.now_us
        x.add_(1)
        assert npu.now_us - start == pytest.approx(call_us)


def test_pytorchs_own_stream_and_event_classes_are_the_npus(npu):
    stream, event = torch.Stream("npu"), torch.Event()
    with stream:
        x = torch.ones(4, device="npu")
        event.record()
    torch.accelerator.current_stream().wait_event(event)
    assert (x + 1).tolist() == [2] * 4 and isinstance(stream, torch.Stream)
    assert {kernel.stream for kernel in npu.trace.kernels} == {"stream 1", "default"}


def test_several_chips_are_refused_with_what_to_use(npu):
    with pytest.raises(ob.OpbaseError, match="one simulated chip"):
        torch.distributed.init_process_group("hccl")


@pytest.mark.parametrize("kind", ["matmul", "conv"])
def test_allow_hf32_rounds_one_kind_of_operator_to_11_bits_both_ways(npu, kind):
    fine = 1 + 2**-12
    operators = {"matmul": torch.matmul, "conv": torch.nn.functional.conv2d}

    def results(name):
        x, w = (torch.full((1, 1, 1, 1), fine).npu().requires_grad_() for _ in "xw")
        y = operators[name](x, w)
        return [each.item() for each in (y, *torch.autograd.grad(y, (x, w), torch.ones_like(y)))]

    full = pytest.approx([fine**2, fine, fine], rel=1e-6)
    assert results(kind) == full
    getattr(torch.npu, kind).allow_hf32 = True
    for name in operators:
        assert results(name) == ([1, 1, 1] if name == kind else full)
    getattr(torch.npu, kind).allow_hf32 = False
    assert results(kind) == full


def test_a_note_says_that_a_cards_convolutions_default_to_hf32(npu):
    from opbase.frontends.torch.context import context_of

    x = torch.ones(1, 1, 2, 2).npu()
    torch.nn.functional.conv2d(x.half(), x.half())
    assert not context_of(npu).notes
    torch.nn.functional.conv2d(x, x)
    assert "allow_hf32" in "".join(context_of(npu).notes)


@pytest.mark.parametrize("shape", [(3, 5), (7, 1001)])
def test_dropouts_gradient_has_its_mask_whatever_the_strides(npu, shape):
    x = torch.rand(shape).add(1).npu().requires_grad_()
    y = torch.nn.functional.dropout(x.T, 0.25)
    assert y.stride() == x.T.stride()
    upstream = torch.rand(y.shape)
    y.backward(upstream.npu())
    factors = (y.cpu() != 0) / 0.75
    torch.testing.assert_close(y.cpu(), x.T.cpu() * factors)
    torch.testing.assert_close(x.grad.T.cpu(), upstream * factors)


def test_dropout_keeps_a_bit_for_each_element_and_attention_none():
    def kept_bytes(function, *args, **options):
        before = torch.npu.memory_allocated()
        result = function(*args, **options)
        return torch.npu.memory_allocated() - before - result.nbytes

    attention = torch.nn.functional.scaled_dot_product_attention
    with ob.Device(values=False):
        x = torch.ones(1, 16, 1024, 64, dtype=torch.float16).npu().requires_grad_()
        assert kept_bytes(torch.nn.functional.dropout, x, 0.1) == x.numel() // 8
        without, peak = kept_bytes(attention, x, x, x), torch.npu.max_memory_allocated()
        assert kept_bytes(attention, x, x, x, dropout_p=0.1) == without
        assert torch.npu.max_memory_allocated() - peak == pytest.approx(16 * MIB // 8, rel=0.1)


def test_dropout_that_drops_nothing_launches_nothing(npu):
    x = torch.ones(4).npu()
    assert torch.nn.functional.dropout(x, 0) is torch.nn.Dropout().eval()(x) is x
