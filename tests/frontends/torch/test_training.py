"""Autograd, optimisers and mixed precision, against the CPU."""

import copy

import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")
opbase_torch = pytest.importorskip("opbase.torch")
nn, F = torch.nn, torch.nn.functional


def twins():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 40), nn.Tanh(), nn.Linear(40, 40), nn.Linear(40, 8))
    return {"cpu": model, "npu": copy.deepcopy(model).npu()}, torch.randn(16, 24)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"foreach": False}),
        ("AdamW", {"foreach": True}),
        ("AdamW", {"fused": True}),
        ("Adam", {"fused": True, "amsgrad": True, "maximize": True, "weight_decay": 0.1}),
        ("SGD", {"foreach": True, "momentum": 0.9}),
        ("SGD", {"fused": True}),
        ("SGD", {"fused": True, "momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
        ("SGD", {"fused": True, "momentum": 0.9, "nesterov": True}),
    ],
)
def test_optimizers(npu, name, options):
    models, x = twins()
    for device, model in models.items():
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, **options)
        for _ in range(3):
            optimizer.zero_grad()
            model(x.to(device)).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.5
    states = (model.state_dict() for model in models.values())
    torch.testing.assert_close(*states, check_device=False)
    assert opbase_torch.host_fallbacks() == []


def test_foreach_launches_small_tensors_together(npu):
    tensors = [torch.full((64,), float(n)).npu() for n in range(8)]
    torch._foreach_add_([*tensors, tensors[0]], 1)
    assert [tensor[0].item() for tensor in tensors] == [2, 2, 3, 4, 5, 6, 7, 8]
    assert len(npu.trace.kernels) == 2  # the repeated tensor must wait for its first addition


def test_autocast_chooses_dtypes_and_converts_a_weight_once(npu):
    models, x = twins()
    model, x = models["npu"], x.npu()
    with torch.autocast("npu", torch.bfloat16):
        y, again = model(x), model(x)
        assert (y.dtype, y.softmax(-1).dtype, y.sum().dtype) == (
            torch.bfloat16,
            *[torch.float32] * 2,
        )
        loss = F.mse_loss(y, again.float() + 1)
    npu.synchronize()
    shapes = [k.detail.compiled.inputs[0].shape for k in npu.trace.kernels if k.name == "cast"]
    assert shapes.count((40, 24)) == 1
    loss.backward()
    assert loss.dtype is model[0].weight.grad.dtype is torch.float32
    torch.testing.assert_close(y.float().cpu(), models["cpu"](x.cpu()), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_a_step_that_overflowed(npu, fused):
    models, x = twins()
    scales = {}
    for device, model in models.items():
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=fused)
        scaler = torch.amp.GradScaler(device, init_scale=1024, growth_interval=2)
        scales[device] = []
        for factor in (1, torch.inf, 1, 1, torch.nan):
            optimizer.zero_grad()
            scaler.scale(model(x.to(device)).square().mean() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            scales[device].append(scaler.get_scale())
    assert scales["npu"] == scales["cpu"] == [1024, 512, 512, 1024, 512]
    torch.testing.assert_close(*(m.state_dict() for m in models.values()), check_device=False)
    assert opbase_torch.host_fallbacks() == []


def test_checkpointing_recomputes_the_same_dropout(npu):
    from torch.utils.checkpoint import checkpoint

    x = torch.ones(512, device="npu", requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x, 0.5) * x, x, use_reentrant=False)
    y.sum().backward()
    assert 150 < (y == 0).sum().item() < 350
    assert torch.equal(x.grad.cpu(), 2 * y.cpu())


def test_costs_by_module(npu):
    torch.manual_seed(0)
    wide, narrow = nn.Linear(1024, 2048, bias=False), nn.Linear(2048, 16, bias=False)
    model = nn.Sequential(wide, nn.Sequential(nn.ReLU(), narrow)).npu()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, fused=True)
    y = model(torch.randn(256, 1024).npu())
    y.backward(torch.ones_like(y))
    optimizer.step()
    npu.synchronize()
    costs = {cost.path: cost for cost in opbase_torch.module_costs()}
    whole, first, last = (costs[f"Sequential{path}"] for path in ("", ".0", ".1.1"))
    matmuls = [kernel.duration_us for kernel in npu.trace.kernels if kernel.name == "matmul"]
    assert (first.forward_us, last.forward_us) == (matmuls[0], matmuls[1])
    assert last.backward_us == pytest.approx(matmuls[2] + matmuls[3])
    assert first.backward_us == pytest.approx(matmuls[4])
    *_, wide_fill, wide_step, narrow_fill, narrow_step = npu.trace.kernels
    assert first.optimizer_us >= wide_fill.duration_us + wide_step.duration_us
    assert last.optimizer_us == pytest.approx(narrow_fill.duration_us + narrow_step.duration_us)
    assert whole.total_us + costs["(outside modules)"].total_us == pytest.approx(
        npu.trace.device_us
    )
    assert (first.parameter_bytes, whole.parameter_bytes) == (8 << 20, (8 << 20) + (128 << 10))
    assert first.kept_bytes == 256 * 2048 * 4
    assert whole.peak_bytes == npu.memory.peak_bytes


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers(npu, layer):
    torch.manual_seed(0)
    reference, x = layer(4, 8, bidirectional=True), torch.randn(3, 2, 4)
    results = []
    for model, device in ((copy.deepcopy(reference).npu(), "npu"), (reference, "cpu")):
        y, _ = model(x.to(device))
        results.append((y, torch.autograd.grad(y.square().sum(), [*model.parameters()])))
    torch.testing.assert_close(*results, check_device=False)
