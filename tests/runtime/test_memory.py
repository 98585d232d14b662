import gc
import logging

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk
from opbase.runtime.calls.operators import call_operator

MIB = 1 << 20


def host_spans(device, name):
    return [span for span in device.trace.spans if span.name == name]


def test_alignment_and_reuse():
    with ob.Device(values=False) as device:
        assert all(ob.malloc(size).address % 128 == 0 for size in (1, 100, 129, 1000))
        assert all(ob.alloc_aligned(7, 1 << bits).address % (1 << bits) == 0 for bits in range(22))
        calls = len(host_spans(device, "driver alloc"))
        for _ in range(100):
            ob.free(ob.malloc(30 * MIB))
        assert len(host_spans(device, "driver alloc")) == calls + 1


def test_live_peak_and_fragmentation():
    with ob.Device(values=False) as device:
        buffers = [ob.malloc(MIB // 4) for _ in range(8)]
        for buffer in buffers[::2]:
            ob.free(buffer)
        stats = device.memory_stats()
        assert (stats.live, stats.peak, stats.reserved) == (MIB, 2 * MIB, 2 * MIB)
        assert stats.fragmentation == 0.75
        for buffer in buffers[1::2]:
            ob.free(buffer)
        assert device.memory_stats() == (0, 2 * MIB, 2 * MIB, 2 * MIB)
        assert max(sample.live_bytes for sample in device.trace.memory) == 2 * MIB


def test_the_leak_report_names_each_place(caplog):
    with caplog.at_level(logging.WARNING, "opbase"), ob.Device(values=False) as device:
        for _ in range(3):
            ob.malloc(MIB)
        ob.free(ob.malloc_host(8))
        ob.create_tensor([8], "int8")
    (line,) = device.leak_report().splitlines()
    assert "test_memory.py" in line
    assert line.endswith("3 MiB of ddr memory in 3 buffers, never freed")
    assert line in caplog.text


def test_a_dropped_tensor_keeps_its_memory_until_its_stream_is_done():
    with ob.Device() as device:
        stream, values = ob.create_stream(), np.arange(1024, dtype=np.float32)
        x = ob.from_numpy(values)
        address, y = x.address, ob.ops.relu(x, stream=stream)
        del x
        gc.collect()
        assert device.memory_stats().live == 4096
        other = ob.from_numpy(-values)
        assert other.address != address
        np.testing.assert_array_equal(y.numpy(), values)
        assert ob.create_tensor([1024], "float32").address == address


def small_chip():
    return ob.load_chip("ascend910b2", {"ddr.size": "64 MiB"})


def test_memory_that_queued_launches_hold_is_found_before_giving_up():
    with ob.Device(small_chip(), values=False):
        ob.ops.relu(ob.create_tensor([7 * MIB], "float32"))
        ob.malloc(60 * MIB)
        with pytest.raises(ob.OpbaseError, match=r"20 MiB wanted .* 60 MiB of 64 MiB") as raised:
            ob.malloc(20 * MIB)
    assert raised.value.status == ob.Status.OUT_OF_MEMORY


def test_a_failed_launch_takes_only_its_dependents_with_it():
    with ob.Device(small_chip()):
        column, row = (ob.from_numpy(np.ones(s, np.float32)) for s in ((8192, 1), (1, 8192)))
        lost = ob.ops.relu(ob.ops.add(column, row))
        spared = ob.ops.add(row, row)
        with pytest.raises(ob.OpbaseError, match="out of memory"):
            ob.synchronize()
        assert (spared.numpy() == 2).all()
        with pytest.raises(ob.OpbaseError, match="the launch that should have made it failed"):
            lost.numpy()


def test_sram_placement_is_faster_and_shrinks_the_cache():
    def relu_us(memory, pinned=0):
        with ob.Device(values=False) as device:
            x = ob.create_tensor([16 * MIB], "float16", memory=memory)
            if pinned:
                ob.malloc(pinned, memory="sram")
            for _ in range(2):
                ob.ops.relu(x, out=x)
        return [span.duration_us for span in device.trace.kernels]

    cold, cached = relu_us("ddr")
    assert cached < 0.8 * cold
    assert relu_us("sram") == pytest.approx([cached] * 2, rel=0.05)
    assert relu_us("ddr", pinned=192 * MIB)[1] >= 0.95 * cold
    with pytest.raises(ob.OpbaseError, match="out of memory in SRAM"):
        relu_us("sram", pinned=190 * MIB)


def test_scratch_is_freed_with_its_operator():
    class Staged(ob.Operator):
        def compute(self, x, out):
            between = ob.alloc_buffer(MIB, x.dtype)[:8]
            tk.copy(tk.copy(x, tk.UB()), between)
            tk.copy(tk.copy(between, tk.UB()), out)

    with ob.Device() as device:
        x = ob.from_numpy(np.arange(8, dtype=np.float32))
        (y,) = call_operator(Staged(), [x])
        assert y.numpy().tolist() == list(range(8))
        assert device.memory_stats()[:2] == (1024, MIB + 1024)
        scratch = ob.alloc_buffer(2 * MIB)
        ob.ops.relu(x, out=y)
        assert device.memory_stats()[:2] == (1024, 2 * MIB + 1024)
        with pytest.raises(ob.OpbaseError, match="use after free"):
            ob.memcpy_d2d(scratch, x)


def test_a_view_cannot_be_freed_even_at_the_start_of_its_buffer():
    with ob.Device(values=False), pytest.raises(ob.OpbaseError, match="free the whole"):
        ob.free(ob.create_tensor([64], "float32")[:8])


def test_devices_leave_the_collector_as_they_found_it():
    usual = gc.get_threshold()
    with pytest.raises(ob.OpbaseError), ob.Device(values=False), ob.Device(values=False):
        assert gc.get_threshold()[0] > usual[0]
        ob.malloc(0)
    assert gc.get_threshold() == usual
