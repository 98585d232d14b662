"""Scalar units that wait, and vector cores one by one, in both engines, worked out by hand."""

import numpy as np
import pytest

from hwmodel.program.costs import cost_of
from hwmodel.program.instructions import (
    FIRST_FLAG,
    Body,
    CrossCoreFlag,
    Instruction,
    MatrixProduct,
    Pipe,
    Program,
    Repeat,
    ScalarWork,
    Stage,
    Transfer,
    VectorWork,
)
from hwmodel.program.lanes import Stall
from hwmodel.program.timing import CacheState
from hwmodel.system.kernel import TimedProgram
from opbase import load_chip

A, B = FIRST_FLAG, FIRST_FLAG + 1
FREE = ("scalar.issue", "vector.startup", "cube.startup", "cube.latency")
CHIP = load_chip(
    "ascend910b2",
    {"clock": "1 MHz", "launch.handover": "7 cycles", **dict.fromkeys(FREE, "0 cycles")},
)
pytestmark = pytest.mark.parametrize("exact", [False, True])


def vector(cycles, waits=(), signals=(), core=None):
    work = VectorWork((("basic", cycles),), 4)
    return Instruction(Pipe.VECTOR, work, waits, signals, vector_core=core)


def cube(cycles, waits=(), signals=()):
    return Instruction(Pipe.CUBE, MatrixProduct(16, 16, 16 * cycles, "float16"), waits, signals)


def run(exact, *items, kind="mixed", shared=()):
    stage = Stage(kind, [Body(), Body(items)], np.ones((1, 1), int), [], B + 1, frozenset(shared))
    timing = TimedProgram(Program([stage]), CHIP, exact).timing(CacheState((), 0, CHIP.sram.size))
    return round(timing.duration_us - timing.launch_us), timing.stalls_us


def test_a_waiting_scalar_unit_holds_up_issue(exact):
    read = Instruction(Pipe.VECTOR_SCALAR, ScalarWork(0, 0, 1, 3), ((A, Pipe.VECTOR),))
    loop = Repeat(Body((vector(50, signals=(A,)), read)), 100)
    cycles, stalls = run(exact, loop, kind="vector")
    assert cycles == 100 * (50 + 10 + 3 * 2)
    assert stalls[Pipe.VECTOR_SCALAR, Pipe.VECTOR] == pytest.approx(100 * 50)


def test_named_vector_cores_work_side_by_side(exact):
    assert run(exact, vector(30, core=0), vector(50, core=1), vector(5))[0] == 55


def test_a_flag_is_a_vector_cores_own_unless_it_is_shared(exact):
    handover = Instruction(Pipe.VECTOR, CrossCoreFlag(), (), (A,), vector_core=0)
    items = vector(30, core=0), handover, vector(50, ((A, Pipe.VECTOR),), core=1)
    assert run(exact, *items)[0] == 50
    assert run(exact, *items, shared=[A])[0] == 30 + 7 + 50


def test_the_cube_waits_for_both_vector_cores_and_releases_both(exact):
    after_cube = ((A, Pipe.CUBE),)
    cycles, stalls = run(
        exact,
        cube(10, signals=(A,)),
        vector(30, after_cube, (B,), core=0),
        vector(50, after_cube, (B,), core=1),
        cube(10, ((B, Pipe.VECTOR),)),
    )
    assert cycles == 10 + 50 + 10
    assert stalls[Pipe.CUBE, Stall.HANDOVER] == pytest.approx(50)
    assert stalls[Pipe.VECTOR, Stall.HANDOVER] == pytest.approx(2 * 10)


def test_each_scattered_element_is_a_copy_of_its_own(exact):
    one = Transfer("gm_to_ub", 1, 32, 32)
    each = Instruction(Pipe.VECTOR_MTE2, one._replace(bursts=100, scattered=True))
    cost = cost_of(one, CHIP)
    assert run(exact, each, kind="vector")[0] == 10 + 100 * cost.occupancy + cost.latency
