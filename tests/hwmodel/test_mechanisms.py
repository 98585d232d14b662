"""Each mechanism of the memory system, against figures worked by hand."""

import re

import pytest

import opbase as ob
from hwmodel.fast.l2 import L2
from hwmodel.fast.reuse import Use
from hwmodel.program.addresses import Range
from hwmodel.program.costs import cost_of
from hwmodel.program.instructions import Transfer
from opbase.core.chips import load_chip
from opbase.core.shipped import shipped_files

PLAIN = load_chip(
    "ascend910b2",
    {
        "routes.gm_to_l1": {"width": "128 B/cycle", "setup": "20 cycles", "burst": "2 cycles"},
        "sram": {"reformat_width": "128 B/cycle", "realign": "3 cycles", "bank_wait": "5 cycles"},
        "ddr": {"core_width": "64 B/cycle", "burst": "1 cycle", "read_efficiency": 0.8},
        "ddr.write_efficiency": 0.5,
        "ddr.turnaround": 0.75,
    },
)


def timing(operator, shapes, settings=None, **options):
    with ob.Device(load_chip("ascend910b2", settings), values=False) as device:
        getattr(ob.ops, operator)(*[ob.create_tensor(s, "float16") for s in shapes], **options)
        ob.synchronize()
    return device.trace.kernels[0].timing


@pytest.mark.parametrize(
    ("changes", "cycles"),
    [
        ({}, 20 + 100 * 4),
        ({"burst_bytes": 32}, 20 + 100 * 2),
        ({"alignment": 256}, 20 + 100 * 6),
        ({"alignment": 2}, 20 + 799 + 100 * 3),
        ({"reformat": True, "pitch": 8192}, 20 + 100 * 4),
        ({"reformat": True, "pitch": 32768}, 20 + 100 * 4 + 16 * 3 * 5),
    ],
)
def test_a_copy_pays_for_short_misaligned_and_crowded_bursts(changes, cycles):
    assert cost_of(Transfer("gm_to_l1", 100, 512)._replace(**changes), PLAIN).occupancy == cycles


def test_a_miss_runs_at_the_width_that_a_core_draws_from_ddr():
    assert cost_of(Transfer("gm_to_l1", 100, 512), PLAIN).miss_cycles == 100 * (8 + 1 - 4)


def test_writes_between_reads_turn_the_bus_around():
    assert [PLAIN.ddr.busy_bytes(*pair) for pair in ((80, 0), (0, 40), (80, 40))] == pytest.approx(
        [100, 80, 200]
    )


def test_a_stream_runs_at_the_ddr_limit_and_queues_only_near_it():
    def slowdown(cores):
        shapes, tiling = [(1 << 25,)], {"cores": cores}
        soft, hard = (
            timing("relu", shapes, {"ddr.queueing": q}, tiling=tiling).duration_us for q in (0.4, 0)
        )
        return soft / hard

    assert slowdown(1) < 1.01 and slowdown(16) > 1.1 > slowdown(48)


def test_the_last_store_cannot_overlap_the_loads():
    one_tile_each = timing("exp", [(48 * 8192,)], tiling={"tile": 8192})
    (stage,) = one_tile_each.stage_timings
    assert stage.ddr_us[-1] == 0 and stage.shared_us[-1] - stage.shared_us[-2] > 8192 / 32 / 1800


def test_launching_costs_more_with_more_cores_and_more_loops():
    few, many = (timing("relu", [(1 << 20,)], tiling={"cores": n}).launch_us for n in (1, 48))
    flat, nested = (timing("matmul", [(128, k), (k, 6144)]).launch_us for k in (64, 4096))
    assert few < many and flat < nested


def test_l2_keeps_odd_ranges_at_high_addresses_apart():
    cache, base = L2(1000), 1 << 56
    ranges = [Range(base + 7 * n, base + 7 * n + 7) for n in range(400)]
    for each in ranges:
        cache.launch([each], [Use(7, 7, 0, 7)])
    found = [cache.launch([ranges[n]], [Use(7, 0, 0, 7)]).resident for n in (399, 398, 0)]
    assert found == [(1.0,), (1.0,), (0.0,)]


@pytest.mark.parametrize("name", shipped_files("configs"))
def test_every_shipped_figure_names_its_origin(name):
    lines = shipped_files("configs")[name].read_text(encoding="utf-8").splitlines()
    figures = [line for line in lines if re.match(r"[^#]*: [\d\[{]", line)]
    unsourced = [f for f in figures if not re.search("# (documented|measured|fitted|assumed)", f)]
    assert figures and not unsourced
