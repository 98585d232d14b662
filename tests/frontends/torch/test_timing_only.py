"""Without values, weights take no memory on the host, and no unknown value is ever made up."""

import copy
import io

import psutil
import pytest

import opbase as ob

torch = pytest.importorskip("torch", reason="needs the torch extra")
opbase_torch = pytest.importorskip("opbase.torch")
nn = torch.nn


@pytest.fixture
def timing():
    with ob.Device(values=False) as device:
        yield device


def test_a_model_built_on_the_cpu_holds_no_weights(timing):
    before = psutil.Process().memory_info().rss
    layer = nn.Linear(16384, 16384)
    nn.init.trunc_normal_(layer.weight)
    layer.weight.data.normal_().mul_(0.02)
    model = nn.Sequential(layer, copy.deepcopy(layer)).to(torch.bfloat16)
    assert layer.weight.device.type == "cpu"
    assert model(torch.ones(2, 16384, dtype=torch.bfloat16)).shape == (2, 16384)
    model.npu()(torch.ones(8, 16384, dtype=torch.bfloat16).npu()).sum().backward()
    assert torch.npu.memory_allocated() > 2 << 30
    assert psutil.Process().memory_info().rss - before < 200 << 20


@pytest.mark.parametrize(
    "read",
    [
        lambda y: y.sum().item(),
        lambda y: y.tolist(),
        lambda y: y.cpu().numpy(),
        lambda y: (y.cpu() * 2)[0].tolist(),
        lambda y: bool(y.cpu().max() > 0),
        lambda y: repr(y),
        lambda y: y.nonzero(),
        lambda y: torch.zeros(4).add_(y.cpu()).tolist(),
        lambda y: torch.zeros(8).chunk(2)[0].copy_(y).tolist(),
        lambda y: torch.zeros(4).copy_(y).tolist(),
        lambda y: nn.Linear(512, 512).weight.sum().item(),
    ],
)
def test_reading_an_unknown_value_names_the_line_and_the_way_past(timing, read):
    y = torch.randn(4).npu() + 1
    with pytest.raises(ob.OpbaseError, match="assume-zeros") as caught:
        read(y)
    assert f"{__file__}:{read.__code__.co_firstlineno} " in str(caught.value)
    opbase_torch.configure(assume_zeros=True)
    read(y)


def test_unknown_values_are_never_saved(timing):
    opbase_torch.configure(assume_zeros=True)
    for tensor in (torch.randn(4).npu(), torch.randn(4).npu().cpu()):
        with pytest.raises(ob.OpbaseError, match="saves tensors"):
            torch.save(tensor, io.BytesIO())


def test_small_integers_keep_their_values(timing):
    mask = torch.tensor([[1, 1, 0], [1, 0, 0]]).npu()
    assert (mask * 2 + 1).tolist() == [[3, 3, 1], [3, 1, 1]]


def test_a_host_fallback_is_still_timed(timing):
    x = torch.randn(64, 64).npu()
    assert torch.linalg.cholesky_ex(x)[0].shape == (64, 64)
    assert opbase_torch.host_fallbacks() == ["aten::linalg_cholesky_ex"]


def test_time_and_memory_are_those_of_a_run_with_values():
    figures = []
    for values in (True, False):
        with ob.Device(values=values) as device:
            model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 64)).npu()
            optimizer = torch.optim.AdamW(model.parameters())
            model(torch.randn(32, 256).npu()).square().mean().backward()
            optimizer.step()
        figures.append((device.now_us, device.memory.peak_bytes))
    assert figures[0] == figures[1]
