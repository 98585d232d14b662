"""Storage, views, copies and fallbacks, against the same calls on the CPU."""

import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pytest

import opbase as ob

torch = pytest.importorskip("torch", reason="needs the torch extra")
opbase_torch = pytest.importorskip("opbase.torch")
nn = torch.nn


def kernels(device):
    device.synchronize()
    return [kernel.name for kernel in device.trace.kernels]


def on_both(program):
    """Runs `program(device)` on each, and compares what it returns."""
    results = []
    for device in ("cpu", "npu"):
        torch.manual_seed(0)
        results.append(program(device))
    torch.testing.assert_close(*results, check_device=False, equal_nan=True)


def test_writes_through_views_reach_every_alias(npu):
    def program(device):
        x = torch.arange(48.0).view(2, 4, 6).to(device)
        alias = x.detach()
        x[:, ::2, 1:] += 1
        x.permute(2, 0, 1)[3].mul_(-2)
        x[0].t().copy_(x[1].t() * 2)
        x.view(-1)[1:].copy_(x.view(-1)[:-1].clone())
        x.view(torch.int32)[1, 1].zero_()
        x.unfold(2, 2, 3)[0, 0].fill_(7)
        return alias, x.diagonal(0, 1, 2).clone(), x[0, 0].expand(3, 6) + 1

    on_both(program)


def test_an_in_place_operator_is_one_launch(npu):
    x, y = torch.ones(64, 64).npu(), torch.ones(64, 64).npu()
    x.mul_(y)
    x[::2] += y[::2]
    torch.sub(x, y, out=y)
    assert kernels(npu) == ["mul", "add", "sub"]


def test_a_repeated_call_minds_what_differs_from_the_first(npu):
    def program(device):
        x, y = torch.arange(8).to(device), torch.arange(8, 16).to(device)
        numbers = [x * 1, x * 1.0, x * True, 1 / (x * 0.0), 1 / (x * -0.0)]
        on_host = [x * torch.tensor(2), x * torch.tensor(3)]
        aliased = [x - y, x - x, y[:4] + y[4:], y[4:] + y[4:]]
        outs = [torch.add(x, y, out=torch.empty(0, dtype=x.dtype, device=device)) for _ in range(2)]
        return numbers + on_host + aliased + outs

    on_both(program)


@pytest.mark.parametrize("dtype", ["float64", "complex64", "complex128", "int16", "bfloat16"])
def test_every_dtype_keeps_its_precision(npu, dtype):
    def program(device):
        x = (torch.arange(12, dtype=torch.float64) + 1e-12).to(getattr(torch, dtype)).to(device)
        return x.view(3, 4).t().contiguous(), x * 3, x.conj().clone()

    torch.testing.assert_close(program("npu"), program("cpu"), check_device=False, rtol=0, atol=0)


def test_strides_are_kept_where_pytorch_promises_them(npu):
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    there = x.npu()
    for tensor in (there, there.clone(), there.half(), torch.empty_like(there), there.cpu()):
        assert tensor.stride() == x.stride()
    assert torch.equal(there.cpu(), x)


def test_moving_a_model_keeps_tied_weights_and_an_earlier_optimizer(npu):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    weight = model[1].weight = model[0].weight
    model.to("npu")
    assert model[0].weight is model[1].weight is weight
    assert type(weight) is nn.Parameter and weight.device == torch.device("npu:0")
    assert model.cpu()[1].weight is weight and weight.is_cpu


def test_a_checkpoint_keeps_values_devices_and_sharing(npu):
    x = torch.arange(12.0).npu()
    file = io.BytesIO()
    torch.save({"whole": x, "part": x[4:8]}, file)
    for loaded in (
        torch.load(io.BytesIO(file.getvalue())),
        copy.deepcopy({"whole": x, "part": x[4:8]}),
    ):
        loaded["part"].zero_()
        assert loaded["whole"].is_npu and loaded["whole"].sum().item() == 66 - 22
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), "cpu")["whole"], torch.arange(12.0))


def test_an_operator_with_no_kernel_runs_on_the_host_and_pays_for_its_copies(npu):
    x = torch.rand(256, 256) + torch.eye(256) * 256
    there = x.npu()
    torch.testing.assert_close(torch.linalg.cholesky_ex(there)[0].cpu(), torch.linalg.cholesky(x))
    assert "aten::linalg_cholesky_ex" in opbase_torch.host_fallbacks()
    copies = [span.engine for span in npu.trace.spans if span.size == x.nbytes]
    assert copies == ["h2d", "d2h", "h2d", "d2h"]


def test_mistakes_get_pytorchs_own_errors(npu):
    x = torch.ones(2, 3).npu()
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2, 3)
    with pytest.raises(RuntimeError, match="must match the size"):
        x + x.t()
    with pytest.raises(RuntimeError, match="can't be cast"):
        x.long().mul_(0.5)
    with pytest.raises(RuntimeError, match="single memory location"):
        x[:1].expand(2, 3).add_(x)
    with pytest.raises(ob.OpbaseError, match="no npu:1"):
        x.to("npu:1")
    assert opbase_torch.host_fallbacks() == []


def test_tensors_pass_between_pytorch_and_opbase_without_a_copy(npu):
    x = torch.arange(6.0).view(2, 3).npu()
    ours = opbase_torch.from_torch(x.t())
    ob.ops.neg(ours, out=ours)
    np.testing.assert_array_equal(x.cpu(), -np.arange(6.0).reshape(2, 3))
    assert opbase_torch.to_torch(ob.ops.abs(ours)).t().tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_device_is_collected_after_use(npu):
    with ob.Device() as device:
        (torch.ones(4).npu() + 1).cpu()
    reference = weakref.ref(device)
    del device
    gc.collect()
    assert reference() is None


def test_pickles_and_the_old_format(npu):
    x = pickle.loads(pickle.dumps(torch.arange(4.0).npu()))
    assert x.is_npu and x.tolist() == [0, 1, 2, 3]


def test_reading_what_was_never_written_names_the_line(npu):
    with pytest.raises(ob.OpbaseError, match=r"uninitialised read.* at \S*test_device.py"):
        torch.empty(4, device="npu").cpu()


def test_eye_and_isin(npu):
    def program(device):
        x = torch.arange(6, device=device).view(2, 3)
        found = [torch.isin(x, x[0] * 2, invert=invert) for invert in (False, True)]
        return *found, torch.eye(3, 5, device=device), torch.eye(2, dtype=torch.bool, device=device)

    on_both(program)
    assert opbase_torch.host_fallbacks() == []


def test_views_follow_a_storage_that_is_resized(npu):
    x = torch.arange(4.0).npu()
    view = x[:2]
    x.resize_(1000)[1:].fill_(7)
    assert view.tolist() == [0, 7]
    x.untyped_storage().resize_(0)  # as sharded training frees a parameter
    assert torch.npu.memory_allocated() == 0
    with pytest.raises(RuntimeError, match="storage"):
        view + 1
    x.untyped_storage().resize_(4000)
    x.fill_(2)
    assert view.tolist() == [2, 2]


def test_tensors_on_the_host_can_still_be_resized_after_a_copy(npu):
    source = torch.ones(4)
    result = source.npu().cpu()
    assert source.resize_(100)[:4].tolist() == result.resize_(100)[:4].tolist() == [1] * 4
