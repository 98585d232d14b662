"""Whole kernels on a chip of round numbers, with their cycles worked out by hand."""

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk


def route(width, latency):
    return {
        "width": f"{width} B/cycle",
        "latency": f"{latency} cycles",
        "setup": "0 cycles",
        "burst": "0 cycles",
    }


FREE_CYCLES = (
    "scalar.issue",
    "vector.startup",
    "cube.startup",
    "cube.latency",
    "ddr.latency",
    "ddr.burst",
    "ddr.bank_wait",
    "sram.reformat_latency",
)
FREE_TIMES = ("cube", "vector", "per_cube_core", "per_vector_core")
# One cycle is one microsecond, and memory is never the limit.
CHIP = ob.load_chip(
    "ascend910b2",
    {
        "clock": "1 MHz",
        "cores": 1,
        "vector_cores_per_core": 1,
        "scalar.fetch": "0 us",
        "ddr.core_width": "1024 B/cycle",
        "sram.reformat_width": "1024 B/cycle",
        "routes.gm_to_ub": route(64, 100),
        "routes.ub_to_gm": route(128, 50),
        "routes.gm_to_l1": route(64, 100),
        "routes.l1_to_l0a": route(256, 0),
        "routes.l1_to_l0b": route(128, 0),
        "routes.l0c_to_gm": route(128, 50),
        **dict.fromkeys(FREE_CYCLES, "0 cycles"),
        **{f"launch.{key}": "0 us" for key in FREE_TIMES},
    },
)


def doubled(x, out, *, slots):
    for i in tk.grid(10):
        tile = tk.copy(x.tiles(2048)[i], tk.UB(slots))
        tk.copy(tk.mul(tile, 2.0, out=tk.UB(slots)), out.tiles(2048)[i])


# A tile of 8 KiB loads in 128 + 100 cycles, takes 32 repeats, and is stored in 64 + 50.
@pytest.mark.parametrize(
    ("slots", "cycles"),
    [
        (1, 10 * (128 + 100 + 32) + 64 + 50),  # a store hides under the next load
        (3, 10 * 128 + 100 + 32 + 64 + 50),  # the loads follow each other without a gap
    ],
)
@pytest.mark.parametrize("exact", [False, True])
def test_ten_tiles_through_ub(timing_of, slots, cycles, exact):
    x = np.zeros(20480, np.float32)
    timing = timing_of(doubled, [x], x, CHIP, exact=exact, slots=slots)
    assert timing.duration_us == pytest.approx(cycles, abs=0.01)


def test_one_matmul(timing_of):
    def matmul(a, b, out):
        acc = tk.alloc(tk.L0C(), out.shape, tk.f32)
        left, right = tk.copy(a, tk.L1()), tk.copy(b, tk.L1())
        tk.mmad(acc, tk.copy(left, tk.L0A()), tk.copy(right, tk.L0B()), init=True)
        tk.copy(acc, out)

    a = np.zeros((64, 64), np.float16)
    timing = timing_of(matmul, [a, a], a.astype(np.float32), CHIP)
    # Two loads of 8 KiB and the second's latency, B to L0B, 4×4×4 blocks, and 16 KiB stored.
    assert timing.duration_us == pytest.approx(2 * 128 + 100 + 64 + 64 + 128 + 50, abs=0.01)
