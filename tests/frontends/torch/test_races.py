"""The host's races with copies of pinned memory, and those of a missing `record_stream`."""

import copy
import ctypes
import io
from contextlib import contextmanager

import pytest

import opbase as ob

torch = pytest.importorskip("torch", reason="needs the torch extra")
pytest.importorskip("opbase.torch")
MIB = 1 << 20


@contextmanager
def race(*words):
    with pytest.raises(ob.OpbaseError, match="race") as caught:
        yield
    assert caught.value.status == ob.Status.RACE
    assert all(word in str(caught.value) for word in (__file__, *words))


@pytest.fixture(params=[True, False], ids=["values", "timing only"])
def device(request):
    with ob.Device(values=request.param) as device:
        yield device


def test_pinned_copies_overlap_the_host_both_ways(device):
    def host_us(call, *args):
        device.synchronize()
        start = device.now_us
        call(*args, non_blocking=True)
        return device.now_us - start

    pageable, pinned = torch.ones(4 * MIB), torch.ones(4 * MIB, pin_memory=True)
    assert pinned.is_pinned() and pageable.pin_memory().is_pinned() and not pageable.is_pinned()
    there, copy_us = pinned.npu(), 16 * MIB / device.chip.host_link.bandwidth
    assert host_us(there.copy_, pinned) < copy_us / 5 < copy_us < host_us(there.copy_, pageable)
    assert host_us(there.to, "cpu") < copy_us / 5 < copy_us < host_us(pageable.copy_, there)


WRITES = [
    lambda x: x.zero_(),
    lambda x: x[1].add_(1),
    lambda x: x.view(-1).__setitem__(3, 7),
    lambda x: torch.add(torch.ones(2, 4, dtype=torch.int64), 1, out=x),
    lambda x: x.data.copy_(torch.arange(4)),
]
READS = [
    lambda x: x.tolist(),
    lambda x: x.numpy(),
    lambda x: x[0, 0].item(),
    lambda x: x.float(),
    lambda x: torch.cat([x, x]),
    lambda x: x.T.contiguous(),
    lambda x: x.T.npu(),
    lambda x: torch.save(x, io.BytesIO()),
    copy.deepcopy,
    repr,
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_host_may_not_write_what_is_being_uploaded(device, mode):
    for write in WRITES:
        with mode():
            x = torch.arange(8).view(2, 4).pin_memory()
            there = x.to("npu", non_blocking=True)
            assert x.sum() == 28  # reading is no race
            with race("write-after-read", "non_blocking"):
                write(x)
            torch.npu.current_stream().synchronize()
            write(x)
            assert there.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_host_may_not_touch_what_is_being_downloaded(device, mode):
    for access in READS + WRITES:
        with mode():
            x = torch.arange(8).view(2, 4).npu().to("cpu", non_blocking=True)
            done = torch.npu.current_stream().record_event()
            assert x.shape == x.view(2, 4)[:].shape == torch.empty_like(x).shape
            with race("after-write"):
                access(x)
            done.synchronize()
            assert x.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
            access(x)


def test_the_halves_of_a_double_buffer_do_not_race(npu):
    halves, total = torch.empty(2, 4, pin_memory=True), torch.zeros(4).npu()
    free = [torch.npu.Event(), torch.npu.Event()]
    for step in range(5):
        free[step % 2].synchronize()
        total += halves[step % 2].fill_(step).to("npu", non_blocking=True)
        free[step % 2].record()
    assert total.tolist() == [10] * 4


def test_offloading_and_reloading_need_order_only_between_streams(npu):
    offloaded = (torch.arange(4).npu() * 2).to("cpu", non_blocking=True)
    with race("wait_stream"), torch.npu.stream(torch.npu.Stream()):
        offloaded.to("npu", non_blocking=True)
    assert offloaded.to("npu", non_blocking=True).tolist() == [0, 2, 4, 6]


def test_a_module_that_is_on_its_way_to_the_host(npu):
    model = torch.nn.Linear(3, 2)
    expected, x = copy.deepcopy(model.state_dict()), torch.ones(3)
    model.npu().to("cpu", non_blocking=True)
    with race():
        model(x)
    torch.npu.synchronize()
    torch.save(model.state_dict(), file := io.BytesIO())
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), expected)
    model.npu()(x.npu()).sum().backward()
    assert type(model.weight) is torch.nn.Parameter and model.weight.grad.eq(1).all()


def test_an_array_on_pinned_memory_never_shows_stale_values_and_its_writes_are_found(npu):
    x = torch.zeros(4, pin_memory=True)
    array = x.numpy()
    x.copy_(torch.ones(4).npu(), non_blocking=True)
    assert array.tolist() == [1] * 4
    torch.npu.synchronize()
    with race("changed pinned memory"):
        x.to("npu", non_blocking=True)
        array[0] = 2
        torch.npu.synchronize()


def test_a_library_that_takes_the_address_finds_no_stale_values(npu):
    x = torch.arange(4, dtype=torch.uint8).npu().to("cpu", non_blocking=True)
    assert ctypes.string_at(x.data_ptr(), 4) == bytes(range(4))


def prefetch(protect):
    """Each batch is made on a side stream, used on the default one, and then freed."""
    side, current = torch.npu.Stream(), torch.npu.current_stream()
    total = torch.zeros(64).npu()
    for step in range(3):
        with torch.npu.stream(side):
            batch = torch.full((64,), step).npu()
        current.wait_stream(side)
        total += batch
        protect(batch, side, current)
        del batch


def test_a_missing_record_stream_is_a_race(device):
    with race("record_stream", "stream 'default'"):
        prefetch(lambda batch, side, current: None)
    torch.npu.synchronize()
    with race("record_stream"):
        prefetch(lambda batch, side, current: batch.record_stream(side))


@pytest.mark.parametrize(
    "protect",
    [
        lambda batch, side, current: batch.record_stream(current),
        lambda batch, side, current: side.wait_stream(current),
        lambda batch, side, current: current.synchronize(),
    ],
)
def test_record_stream_or_a_wait_makes_reuse_safe(device, protect):
    prefetch(protect)


def test_an_operators_result_may_get_memory_that_a_side_stream_reads(device):
    side, x, y = torch.npu.Stream(), torch.ones(64).npu(), torch.ones(64).npu()
    with torch.npu.stream(side):
        x.exp()
    y + 1
    del x
    large = torch.zeros(MIB, device="npu")  # from the other pool
    with race("record_stream", "stream 'stream 1'"):
        large[:64] + y
