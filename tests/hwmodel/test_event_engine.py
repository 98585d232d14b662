"""Cores, L2 and DDR on a chip of round numbers, with every cycle worked out by hand."""

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk
from hwmodel.event.l2 import SectorCache
from hwmodel.event.sectors import _pattern
from hwmodel.program.instructions import Pipe
from hwmodel.program.lanes import Stall

TILE = 8192  # bytes
FREE_CYCLES = ("scalar.issue", "vector.startup", "ddr.latency", "ddr.burst", "ddr.bank_wait")
FREE_TIMES = (
    "launch.vector", "launch.per_vector_core", "launch.gap", "scalar.fetch", "host.launch",
    "host.call", "host.kernel_load", "host.pool_alloc", "host.driver_alloc", "host_link.latency",
)  # fmt: skip


def route(latency):
    free = dict.fromkeys(("setup", "burst"), "0 cycles")
    return {"width": "128 B/cycle", "latency": f"{latency} cycles", **free}


# One cycle is one microsecond. A tile holds a pipe for 64 cycles if it hits and for 128 if it
# misses, and it takes 128 cycles of DDR. A load lands 100 cycles later, and a store 50.
CHIP = ob.load_chip(
    "ascend910b2",
    {
        "clock": "1 MHz",
        "routes.gm_to_ub": route(100),
        "routes.ub_to_gm": route(50),
        "ddr": {"bandwidth": "64 MB/s", "core_width": "64 B/cycle", "turnaround": 0, "queueing": 0},
        "ddr.read_efficiency": 1,
        "ddr.write_efficiency": 1,
        "host_link.bandwidth": "64 MB/s",
        **dict.fromkeys(FREE_CYCLES, "0 cycles"),
        **dict.fromkeys(FREE_TIMES, "0 us"),
    },
)


def copy_rows(x, out, *, shared=False):
    for i in tk.grid(out.shape[0]):
        tile = tk.copy(x[0 if shared else i], tk.UB())
        tk.copy(tile, out[i])


def tiles(count):
    return ob.create_tensor((count, TILE // 2), "float16")


def traffic(span):
    return span.timing.ddr_read_bytes, span.timing.ddr_write_bytes


def timeline(timing, core):
    return [
        (
            span.instruction.pipe,
            round(span.start_us),
            round(span.end_us),
            *[(cause, round(time)) for cause, time in span.waits],
        )
        for span in timing.expand(core)
    ]


def test_two_cores_take_turns_at_ddr():
    with ob.Device(CHIP, values=False, exact=True) as device:
        ob.launch_kernel(copy_rows, tiles(2), out=tiles(2))
    timing = device.trace.kernels[0].timing
    assert timing.duration_us == pytest.approx(2 * 128 + 100 + 64 + 50)
    assert timeline(timing, 0) == [
        (Pipe.VECTOR_MTE2, 64, 228, (Stall.MISS, 64)),
        (Pipe.MTE3, 228, 342, (Pipe.VECTOR_MTE2, 228)),
    ]
    assert timeline(timing, 1) == [
        (Pipe.VECTOR_MTE2, 192, 356, (Stall.DDR, 128), (Stall.MISS, 64)),
        (Pipe.MTE3, 356, 470, (Pipe.VECTOR_MTE2, 356)),
    ]


def test_two_kernels_take_turns_at_ddr():
    with ob.Device(CHIP, values=False, exact=True) as device:
        operands = [(tiles(1), tiles(1), ob.create_stream()) for _ in range(2)]
        for x, out, stream in operands:
            ob.launch_kernel(copy_rows, x, out=out, stream=stream)
    assert [span.duration_us for span in device.trace.kernels] == pytest.approx([342, 470])


def test_a_kernel_and_a_dma_engine_share_ddr():
    with ob.Device(CHIP, values=False, exact=True) as device:
        host, far = ob.malloc_host(4 * TILE), ob.malloc(4 * TILE)
        x, out, streams = tiles(1), tiles(1), [ob.create_stream() for _ in range(2)]
        ob.memcpy_h2d_async(far, host, stream=streams[0])
        ob.launch_kernel(copy_rows, x, out=out, stream=streams[1])
    durations = {span.kind: span.duration_us for span in device.trace.spans}
    # The load has half of DDR, and the DMA engine loses the 128 cycles that the load took of it.
    assert durations["kernel"] == pytest.approx(2 * 128 + 100 + 64 + 50)
    assert durations["copy"] == pytest.approx(4 * 128 + 128)


@pytest.mark.parametrize("exact", [False, True])
def test_cores_that_share_a_tile_wait_for_one_fetch(exact):
    with ob.Device(CHIP, values=False, exact=exact) as device:
        ob.launch_kernel(copy_rows, tiles(1), out=tiles(4), tiling={"shared": True})
    (span,) = device.trace.kernels
    assert traffic(span) == (TILE, 0)
    assert span.timing.stages[0].core_us == pytest.approx([128 + 100 + 64 + 50] * 4, abs=0.01)


@pytest.mark.parametrize("exact", [False, True])
def test_a_miss_a_hit_and_a_write_back(exact):
    with ob.Device(
        ob.load_chip(CHIP, {"sram.size": 2 * TILE}), values=False, exact=exact
    ) as device:
        x, y, u, v = (tiles(1) for _ in range(4))
        for source, target in ((x, y), (x, y), (u, v)):
            ob.launch_kernel(copy_rows, source, out=target)
            ob.synchronize()
    miss, hit, write_back = device.trace.kernels
    assert [traffic(span) for span in (miss, hit, write_back)] == [(TILE, 0), (0, 0), (TILE, TILE)]
    assert (miss.duration_us, hit.duration_us) == pytest.approx((342, 342 - 64), abs=0.01)
    if exact:
        # The load evicts x, which is clean. The store evicts y, and waits until DDR has taken it.
        assert write_back.duration_us == pytest.approx(128 + 100 + 128 + 50)


@pytest.mark.parametrize("exact", [False, True])
def test_an_upload_takes_its_tensor_out_of_l2(exact):
    with ob.Device(CHIP, exact=exact) as device:
        values = np.ones((1, TILE // 2), np.float16)
        x, y = ob.from_numpy(values), tiles(1)
        ob.launch_kernel(copy_rows, x, out=y)
        ob.synchronize()
        ob.memcpy_h2d(x, values)
        ob.launch_kernel(copy_rows, x, out=y)
    assert [traffic(span) for span in device.trace.kernels] == [(TILE, 0)] * 2


@pytest.mark.parametrize("exact", [False, True])
def test_one_tensor_given_twice_is_fetched_once(exact):
    with ob.Device(values=False, exact=exact) as device:
        x = tiles(64)
        ob.ops.mul(x, x)
    assert traffic(device.trace.kernels[0]) == pytest.approx((64 * TILE, 0))


@pytest.mark.parametrize("exact", [False, True])
def test_each_line_has_its_cycles_and_stalls(exact):
    with ob.Device(CHIP, values=False, exact=exact) as device:
        ob.launch_kernel(copy_rows, tiles(1), out=tiles(1))
    load, store = device.trace.kernels[0].timing.lines
    first = copy_rows.__code__.co_firstlineno
    assert (load.file, load.line, store.line) == (__file__, first + 2, first + 3)
    assert (load.busy, store.busy) == ({Pipe.VECTOR_MTE2: 64 + 100}, {Pipe.MTE3: 64 + 50})
    assert (load.stalls, store.stalls) == ({Stall.MISS: 64}, {Pipe.VECTOR_MTE2: 228})


def load_rows(x, out, *, width, alone):
    """One core takes 16 short rows, in one task or in each of two that lie side by side."""
    for i in tk.grid(1 if alone else 2, cores=1):
        tile = tk.copy(x.tiles(16, width)[0, i], tk.UB())
        tk.copy(tile, out.tiles(16, width)[0, i])


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(("alone", "waits"), [(True, 16), (False, 1)])
def test_runs_wait_for_banks_unless_other_tasks_take_the_bytes_beside(exact, alone, waits):
    def duration(bank_wait):
        chip = ob.load_chip(CHIP, {"ddr.bank_wait": f"{bank_wait} cycles"})
        with ob.Device(chip, values=False, exact=exact) as device:
            x, out = (ob.create_tensor((16, 1024), "float16") for _ in range(2))
            ob.launch_kernel(load_rows, x, out=out, tiling={"width": 256, "alone": alone})
        return device.trace.kernels[0].duration_us / (1 if alone else 2)

    # Each run waits 2 cycles times DDR's load, which the fast engine averages over the store too.
    assert 2 * waits / 3 < duration(2) - duration(0) <= 2 * waits + 0.01


@pytest.mark.parametrize("exact", [False, True])
def test_an_operator_that_left_the_instruction_cache_fetches_its_code(exact):
    chip = ob.load_chip(CHIP, {"scalar.cached_operators": 2, "scalar.cold_fetch": "5 us"})
    names = ["relu", "abs", "relu", "neg", "relu", "abs"]
    with ob.Device(chip, values=False, exact=exact) as device:
        x = ob.create_tensor((16,), "float16")
        for name in names:
            getattr(ob.ops, name)(x)
            ob.synchronize()
    assert [span.timing.launch_us for span in device.trace.kernels] == [0, 0, 0, 5, 0, 5]


@pytest.mark.parametrize("exact", [False, True])
def test_a_copy_to_fractals_lands_later_by_its_rows(exact):
    def duration(latency):
        chip = ob.load_chip(CHIP, {"sram.reformat_latency": f"{latency} cycles"})
        with ob.Device(chip, values=False, exact=exact) as device:
            a, b = ob.create_tensor((48, 64), "float16"), ob.create_tensor((64, 16), "float16")
            ob.ops.matmul(a, b, tiling={"l1": (48, 16, 64)})
        return device.trace.kernels[0].duration_us

    # B is loaded last, and has 64 rows.
    assert duration(3) - duration(0) == pytest.approx(3 * 64, abs=0.01)


def test_a_box_touches_the_sectors_of_its_bytes():
    rng = np.random.default_rng(0)
    for _ in range(100):
        shape, strides = rng.integers(1, 7, 3), rng.integers(-50, 400, 3)
        start, run = int(rng.integers(128)), int(rng.integers(1, 300))
        rows = start + np.indices(shape).reshape(3, -1).T @ strides
        expected = np.unique(np.add.outer(rows, np.arange(run)) // 128)
        first, end, offsets = _pattern(start, (*shape.tolist(), run), (*strides.tolist(), 1), 128)
        assert (first + offsets).tolist() == expected.tolist() and end == expected[-1] + 1


def test_the_cache_is_a_least_recently_used_list():
    rng = np.random.default_rng(0)
    cache, dirty_by_age = SectorCache(40), {}
    for _ in range(500):
        first, write = int(rng.integers(80)), bool(rng.integers(2))
        offsets = np.arange(rng.integers(1, 12)) * rng.integers(1, 4)
        numbers = (first + offsets).tolist()
        absent = sum(number not in dirty_by_age for number in numbers)
        for number in numbers:
            dirty_by_age[number] = dirty_by_age.pop(number, False) or write
        evicted = sum(dirty_by_age.pop(number) for number in list(dirty_by_age)[:-40])
        assert cache.touch((first, numbers[-1] + 1, offsets, False), write)[:2] == (absent, evicted)


def test_a_kernel_too_long_for_the_event_engine_is_refused_at_once():
    with (
        ob.Device(values=False, exact=True),
        pytest.raises(ob.OpbaseError, match="exact mode holds"),
    ):
        x = ob.create_tensor((32768, 32768), "float16")
        ob.ops.matmul(x, x, tiling={"l1": (128, 256, 64), "l0": (128, 256, 64)})
