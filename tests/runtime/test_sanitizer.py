"""Mistakes across streams and the host."""

import re
from contextlib import contextmanager

import numpy as np
import pytest

import opbase as ob

ONES = np.ones((8, 64), np.float32)


@pytest.fixture(params=[True, False], ids=["values", "timing"])
def device(request):
    with ob.Device(values=request.param) as device:
        yield device


@contextmanager
def caught(pattern, places=2, status=ob.Status.RACE):
    with pytest.raises(ob.OpbaseError, match=pattern) as raised:
        yield
    assert raised.value.status == status
    assert len(set(re.findall(r"test_sanitizer.py:\d+", str(raised.value)))) >= places


def read(tensor, stream):
    ob.ops.relu(tensor, stream=stream)


def write(tensor, stream):
    ob.ops.copy(ob.from_numpy(np.ones(tensor.shape, np.float32)), out=tensor, stream=stream)


@pytest.mark.parametrize(("first", "second"), [(write, read), (read, write), (write, write)])
def test_two_streams_need_an_event(device, first, second):
    x, one, other = ob.from_numpy(ONES), ob.create_stream("one"), ob.create_stream("other")
    event = ob.create_event()
    ob.record_event(event, one)
    first(x, one)
    ob.stream_wait_event(other, event)
    kind = f"{second.__name__}-after-{first.__name__}"
    with caught(f"{kind} race .* 'other' .* 'one' .*stream_wait_event"):
        second(x[3:4, 9:10], other)
    ob.record_event(event, one)
    ob.stream_wait_event(other, event)
    second(x, other)


def test_order_passes_through_other_streams_and_the_host(device):
    x, streams = ob.from_numpy(ONES), [ob.create_stream() for _ in range(4)]
    write(x, streams[0])
    for before, after in (streams[:2], streams[1:3]):
        ob.record_event(event := ob.create_event(), before)
        ob.stream_wait_event(after, event)
    ob.stream_synchronize(streams[2])
    write(x, streams[3])


@pytest.mark.parametrize(
    "parts",
    [
        lambda x: [x[row] for row in range(8)],
        lambda x: [x[:, column] for column in range(64)],
        lambda x: [x[i::2, j::8] for i in range(2) for j in range(8)],
        lambda x: [x[i : i + 2, j : j + 16] for i in range(0, 8, 2) for j in range(0, 64, 16)],
    ],
)
def test_disjoint_views_are_no_race_until_one_overlaps(device, parts):
    x, streams = ob.from_numpy(ONES), [ob.create_stream() for _ in range(3)]
    for number, part in enumerate(parts(x)):
        write(part, streams[number % 2])
    for overlapping in (x[7, 63:], x[5:7, 20], x[::7, ::63]):
        with caught("read-after-write"):
            read(overlapping, streams[2])


def test_the_host_waits_before_it_reads_or_reuses_pinned_memory(device):
    x, pinned = ob.ops.relu(ob.from_numpy(ONES)), ob.malloc_host(ONES.nbytes)
    with caught("read-after-write .* on the host .*synchronize"):
        ob.memcpy_d2h(np.empty_like(ONES), x)
    ob.memcpy_d2h_async(pinned, x)
    with caught("read-after-write"):
        ob.host_work(reads=[pinned])
    ob.synchronize()
    ob.memcpy_h2d_async(x, pinned)
    with caught("write-after-read"):
        ob.host_write(pinned, ONES)


def test_time_alone_orders_nothing(device):
    x = ob.ops.relu(ob.from_numpy(ONES))
    ob.host_work(duration_us=1e6)
    assert device.trace.kernels
    with caught("read-after-write"):
        read(x, ob.create_stream())


def test_frees(device):
    x, stream = ob.from_numpy(ONES), ob.create_stream()
    view = x[1]
    read(x, stream)
    with caught("write-after-read .* free"):
        ob.free(x)
    ob.free(x, stream)
    with caught("use after free"):
        read(view, None)
    with caught("use after free"):
        ob.memcpy_h2d(x, ONES)
    with caught("double free"):
        ob.free(x)


def test_a_copy_stays_in_bounds(device):
    small = ob.malloc(100)
    for call in (ob.memcpy_h2d, ob.memcpy_h2d_async):
        with caught("out of bounds: 101 bytes .* 100", status=ob.Status.INVALID_PARAM):
            call(small, ONES, 101)


def test_memory_that_was_never_written():
    def refused(byte):
        return caught(f"never written, from byte {byte} ", status=ob.Status.INVALID_TENSOR)

    with ob.Device():
        x = ob.create_tensor([4, 8], "float32")
        with refused(0):
            x.numpy()
        ob.memcpy_h2d(x[:, :7], ONES[:4, :7])
        assert ob.ops.relu(x[:, :7]).numpy().all()
        with refused(28):
            read(x, ob.create_stream())
        with refused(60):
            ob.memcpy_d2h(np.empty(3, np.float32), x[1, 5:])
        write(x[:, 7], None)
        assert x.numpy().all()


def test_a_kernel_may_leave_the_unwritten_part_of_an_input_alone():
    with ob.Device():
        q = ob.from_numpy(np.ones((1, 1, 2, 64), np.float16))
        cache = ob.create_tensor([1, 512, 2, 64], "float16")
        ob.memcpy_h2d(cache[:, :100], np.ones((1, 100, 2, 64), np.float16))
        assert (ob.ops.flash_attention(q, cache, cache, kv_lengths=[100]).numpy() == 1).all()
        with caught("never written", status=ob.Status.INVALID_TENSOR):
            ob.ops.flash_attention(q, cache, cache, kv_lengths=[101]).numpy()


def test_the_sanitiser_can_be_turned_off():
    with ob.Device(sanitize=False) as device:
        x = ob.create_tensor([8], "float32")
        for _ in range(2):
            ob.ops.relu(x, out=x, stream=ob.create_stream())
    assert len(device.trace.kernels) == 2
