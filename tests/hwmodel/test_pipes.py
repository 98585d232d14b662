"""One core's pipes, with cycle counts worked out by hand."""

import random

import numpy as np
import pytest

from hwmodel.fast.core import Core, FastCore
from hwmodel.fast.pricing import Pricer
from hwmodel.program.instructions import (
    FIRST_FLAG,
    Body,
    Instruction,
    MatrixProduct,
    Pipe,
    Repeat,
    Rotation,
    Stage,
    Transfer,
)
from hwmodel.program.timing import WORKING
from opbase import load_chip

FILLED, RELEASED = FIRST_FLAG, FIRST_FLAG + 1


def round_chip(issue=0, latency=0):
    route = {"width": "100 B/cycle", "setup": "0 cycles", "latency": f"{latency} cycles"}
    settings = {
        "scalar.issue": f"{issue} cycles",
        "cube.startup": "0 cycles",
        "cube.latency": "0 cycles",
        "routes.l1_to_l0a": route,
    }
    return load_chip("ascend910b2", settings)


def load(cycles, waits=(RELEASED,), signals=(FILLED,)):
    work = Transfer("l1_to_l0a", 1, 100 * cycles)
    return Instruction(Pipe.MTE1, work, tuple((flag, Pipe.CUBE) for flag in waits), signals)


def multiply(cycles, waits=(FILLED,), signals=(RELEASED,)):
    work = MatrixProduct(16, 16, 16 * cycles, "float16")
    return Instruction(Pipe.CUBE, work, tuple((flag, Pipe.MTE1) for flag in waits), signals)


def run(core_type, body, chip, tasks=1):
    pricer = Pricer(Stage("mixed", [body], np.zeros((1, 1), int), [], FIRST_FLAG + 16), chip, [])
    core = core_type(pricer)
    done = core.run([pricer.price(body)], [0] * tasks)
    return sum(done.durations), np.array(core.tally())


def stream(slots, load_cycles, multiply_cycles):
    return Body((Rotation(FILLED, slots), load(load_cycles), multiply(multiply_cycles)))


@pytest.mark.parametrize("core_type", [Core, FastCore])
@pytest.mark.parametrize(
    ("slots", "load_cycles", "multiply_cycles", "latency", "expected"),
    [
        (1, 30, 50, 0, 100 * (30 + 50)),  # nothing overlaps
        (2, 30, 50, 0, 30 + 100 * 50),  # only the first load shows
        (2, 50, 30, 0, 100 * 50 + 30),  # only the last product shows
        (1, 30, 50, 20, 100 * (30 + 20 + 50)),
        (2, 30, 50, 20, 30 + 20 + 100 * 50),  # a load and its latency fit under a product
        (2, 10, 10, 100, 50 * (10 + 100 + 10) + 10),  # two tiles for each round trip
        (4, 10, 10, 100, 25 * (10 + 100 + 10) + 30),  # and now four
    ],
)
def test_a_hundred_tiles(core_type, slots, load_cycles, multiply_cycles, latency, expected):
    body, chip = stream(slots, load_cycles, multiply_cycles), round_chip(latency=latency)
    assert run(core_type, Body((Repeat(body, 100),)), chip)[0] == expected
    assert run(core_type, body, chip, tasks=100)[0] == expected


@pytest.mark.parametrize("core_type", [Core, FastCore])
def test_slow_issue_sets_the_pace(core_type):
    # The last product is issued after 200 instructions of 40 cycles, and takes 10.
    assert run(core_type, Body((Repeat(stream(2, 10, 10), 100),)), round_chip(issue=40))[0] == 8010


@pytest.mark.parametrize("core_type", [Core, FastCore])
def test_busy_and_stall_cycles_survive_skipping(core_type):
    _, tally = run(core_type, Body((Repeat(stream(1, 30, 50), 1000),)), round_chip())
    stalls = tally.reshape(len(Pipe), -1)
    assert (stalls[Pipe.MTE1, WORKING], stalls[Pipe.CUBE, WORKING]) == (30_000, 50_000)
    assert stalls[Pipe.CUBE, Pipe.MTE1] == 30_000
    assert stalls[Pipe.MTE1, Pipe.CUBE] == 999 * 50


def random_body(rng, depth):
    first = FILLED + 8 * (depth % 2)
    items = [Rotation(first, rng.randint(1, 4))]
    items.append(load(rng.randint(1, 300), (first + 1,), (first,)))
    if depth:
        items += [
            Repeat(random_body(rng, depth - 1), rng.randint(1, 25))
            for _ in range(rng.randint(1, 2))
        ]
    items.append(multiply(rng.randint(1, 250), (first,), (first + 1,)))
    return Body(tuple(items))


@pytest.mark.parametrize("seed", range(40))
def test_shortcuts_agree_with_walking(seed):
    rng = random.Random(seed)
    chip = round_chip(rng.choice([0, 20, 150]), rng.choice([0, 30, 700]))
    body, tasks = random_body(rng, rng.randint(0, 2)), rng.randint(1, 12)
    assert run(FastCore, body, chip, tasks)[0] == pytest.approx(
        run(Core, body, chip, tasks)[0], rel=0.005
    )
