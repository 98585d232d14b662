"""The 3.3× comes out of the schedule: take a resource away, and it shrinks as the sums say."""

import numpy as np
import pytest

from opbase.frontends.workload import load_workload, run_workload


def run(values=False, **settings):
    variants = run_workload(load_workload("async_pipeline", None, settings), values=values).variants
    return variants["serial"], variants["default"]


def test_100_ms_become_30():
    serial, overlapped = run()
    assert serial.time_us == pytest.approx(100_000, rel=0.05)
    assert overlapped.time_us == pytest.approx(30_000, rel=0.05)
    assert {span.stream for span in serial.trace.spans} == {"host", "default"}


@pytest.mark.parametrize(
    ("settings", "serial_stages", "overlapped_stages"),
    [
        # Both copies take two stage lengths, and the upload sets the pace.
        ({"chip.host_link.bandwidth": "1.04 GB/s"}, 15 * 6, 14 * 2 + 6),
        # One engine makes all 30 copies, after the first chunk is prepared.
        ({"chip.host_link.shared_engines": True}, 15 * 4, 1 + 30),
        ({"chunks": 3}, 3 * 4, 2 + 4),
        ({"chunks": 1}, 4, 4),
    ],
)
def test_the_speed_up_shrinks(settings, serial_stages, overlapped_stages):
    serial, overlapped = run(**settings)
    speedup = serial.time_us / overlapped.time_us
    assert speedup == pytest.approx(serial_stages / overlapped_stages, rel=0.07)


def test_both_variants_compute_the_same_values():
    serial, overlapped = run(values=True, rows=300)
    assert serial.verified and overlapped.verified and serial.outputs["result"].std(dtype=float) > 1
    np.testing.assert_array_equal(serial.outputs["result"], overlapped.outputs["result"])
