"""Links and cores that several users want at once, worked out by hand."""

import pytest
import simpy

from hwmodel.system.dispatch import Dispatcher
from hwmodel.system.links import Link, Network
from opbase import load_chip


def finishing_times(transfers):
    """Each transfer is (start, bytes, links, cap)."""
    env, ends = simpy.Environment(), {}
    network = Network(env)

    def user(number, start, size, links, cap):
        yield env.timeout(start)
        yield network.transfer(size, links, cap)
        ends[number] = env.now

    for number, transfer in enumerate(transfers):
        env.process(user(number, *transfer))
    env.run()
    return [ends[number] for number in range(len(transfers))]


WIDE, NARROW, FREE = Link("wide", 100), Link("narrow", 20), float("inf")


@pytest.mark.parametrize(
    ("transfers", "expected"),
    [
        ([(0, 1000, [WIDE], FREE)] * 8, [80] * 8),
        # Both get 50 until the short one ends at 10; the other 500 bytes then go at 100.
        ([(0, 500, [WIDE], FREE), (0, 1000, [WIDE], FREE)], [10, 15]),
        # The first is alone for 500 bytes, and shares the rest.
        ([(0, 1000, [WIDE], FREE), (5, 1000, [WIDE], FREE)], [15, 20]),
        # What a capped user leaves goes to the other.
        ([(0, 100, [WIDE], 10), (0, 900, [WIDE], FREE)], [10, 10]),
        # So does what a user leaves because another link holds it back.
        ([(0, 200, [WIDE, NARROW], FREE), (0, 800, [WIDE], FREE)], [10, 10]),
        ([(0, 200, [NARROW], FREE), (0, 1000, [WIDE], FREE)], [10, 10]),
    ],
)
def test_fair_shares(transfers, expected):
    assert finishing_times(transfers) == pytest.approx(expected)


def dispatcher(chip):
    return Dispatcher(load_chip(chip), simpy.Environment())


def test_a_kernel_short_of_cores_runs_in_turns_until_they_are_free():
    cores = dispatcher("ascend910b2")
    first, second, third = cores.claim(16, 0), cores.claim(24, 0), cores.claim(1, 0)
    assert (first.speed, second.speed, third.speed) == (1, pytest.approx(1 / 3), 0)
    cores.release(first)
    assert (second.speed, third.speed, third.ready.triggered) == (1, 0, False)
    cores.release(second)
    assert (third.speed, third.ready.triggered) == (1, True)


@pytest.mark.parametrize(("chip", "vector_speed"), [("ascend910b2", 1), ("ascend910a", 0)])
def test_only_split_chips_run_cube_and_vector_kernels_side_by_side(chip, vector_speed):
    cores, whole = dispatcher(chip), load_chip(chip)
    cores.claim(whole.cores, 0)
    assert cores.claim(0, whole.vector_cores).speed == vector_speed
