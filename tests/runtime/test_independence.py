"""A result depends only on its inputs: not on earlier runs, nor on when Python collects garbage."""

import gc
import math
import os
import random
import sys
import types
from argparse import Namespace
from array import array
from contextvars import ContextVar
from functools import partial

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk
from opbase.core.chips import load_chip
from opbase.runtime.launch.compiler import forget_compiled


def settings(part, path=""):
    """Each number of a chip, doubled or else halved."""
    for key, value in part.items() if isinstance(part, dict) else part:
        if type(value) is int:
            yield f"{path}{key}", [value * 2, value // 2]
        elif type(value) is float:
            yield f"{path}{key}", []
        elif isinstance(value, dict) or hasattr(value, "model_dump"):
            yield from settings(value, f"{path}{key}.")


def chips():
    stock = load_chip("ascend910b2")
    written = stock.model_dump()
    for path, tries in settings(stock):
        if path.startswith("cluster"):
            continue
        value = written
        for key in path.split("."):
            value = value[key]
        number, _, unit = str(value).partition(" ")
        half = f"{float(number) / 2} {unit}" if unit else float(number) / 2
        for changed in tries or [half]:
            try:
                yield path, load_chip(stock, {path: changed})
                break
            except ob.OpbaseError:
                continue
    yield "stock", stock


def time_on(chip):
    try:
        with ob.Device(chip, values=False, sanitize=False) as device:
            a, b = (ob.create_tensor(shape, "float16") for shape in ([200, 515], [515, 515]))
            ob.ops.exp(ob.ops.matmul(a, b))
    except ob.OpbaseError as error:
        return str(error)
    return device.now_us, device.trace.device_us


def test_runs_on_every_chip_setting_give_the_same_times_in_any_order():
    cases, alone = dict(chips()), {}
    for path, chip in cases.items():
        forget_compiled()
        alone[path] = time_on(chip)
    assert len(cases) > 80 and alone["sram.line"] != alone["stock"]
    forget_compiled()
    shuffled = random.Random(0).sample([*cases], len(cases))
    assert {path: time_on(cases[path]) for path in shuffled} == alone


def scale_by(number, x, out):
    for _ in tk.grid(1):
        tk.copy(tk.copy(x, tk.UB()) * float(number), out)


def result_of(launch, chip="ascend910b2"):
    with ob.Device(chip):
        launch(x := ob.from_numpy(np.ones(8, "f4")), out=x)
        return x.numpy()[0]


def test_a_kernel_that_asks_for_a_speed_gets_that_of_its_own_chip():
    launch = partial(ob.launch_kernel, lambda x, out: scale_by(tk.chip().clock, x, out))
    for clock in (1000, 2000):
        assert result_of(launch, load_chip("ascend910b2", {"clock": f"{clock} MHz"})) == clock


SCALE = 2
TABLE = {"scales": [2]}
ARRAY = np.array([2.0])
config = types.ModuleType("config")
config.scale = 2


class Settings:
    shared = 2

    def __init__(self):
        self.own = 2

    def kernel(self, x, out):
        scale_by(self.own, x, out)


OPTIONS = Settings()


def helper():
    return SCALE


def closure():
    number = 2

    def change(value):
        nonlocal number
        number = value

    return lambda x, out: scale_by(number, x, out), change


set_global = partial(setattr, sys.modules[__name__], "SCALE")
READERS = {
    "global": (lambda x, out: scale_by(SCALE, x, out), set_global),
    "helper": (tk.kernel(lambda x, out: scale_by(helper(), x, out)), set_global),
    "closure": closure(),
    "item": (
        lambda x, out: scale_by(TABLE["scales"][0], x, out),
        partial(TABLE["scales"].__setitem__, 0),
    ),
    "array": (lambda x, out: scale_by(ARRAY[0], x, out), ARRAY.fill),
    "module": (lambda x, out: scale_by(config.scale, x, out), partial(setattr, config, "scale")),
    "class": (
        lambda x, out: scale_by(OPTIONS.shared, x, out),
        partial(setattr, Settings, "shared"),
    ),
    "instance": (OPTIONS.kernel, partial(setattr, OPTIONS, "own")),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_kernel_sees_the_python_state_of_its_launch(reader):
    kernel, change = READERS[reader]
    for number in (2, 3, 2):
        change(number)
        assert result_of(partial(ob.launch_kernel, kernel)) == number


@pytest.fixture
def scaled(monkeypatch):
    ob.ops.add  # noqa: B018 - loads the library, so that the copy below has it
    registry = sys.modules["opbase.runtime.operators.registry"]
    monkeypatch.setattr(registry, "_operators", dict(registry._operators))

    @ob.register_kernel("scaled_by_global")
    class Scaled(ob.Operator):
        def infer(self, x):
            self.length = x.shape[0]
            return x

        def compute(self, x, out):
            scale_by(SCALE * self.length, x, out)

        def reference(self, x):
            return x * SCALE * len(x)

    yield ob.ops.scaled_by_global
    set_global(2)


def test_queued_launches_keep_the_state_of_their_own_calls(scaled):
    """Merging would trace them again, and the reference would read the new value."""
    with ob.Device(check=True) as device:
        x, results = ob.from_numpy(np.ones(8, "f4")), []
        for number in (2, 2, 2, 3, 3):
            set_global(number)
            results.append(scaled(x))
        results.append(scaled(x[:4]))
        assert [y.numpy()[0] for y in results] == [16, 16, 16, 24, 24, 12]
    assert device.mismatches == [] and device.verified is None


def test_an_unchanged_kernel_is_traced_once():
    with ob.Device(values=False) as device:
        x, out = (ob.create_tensor([8], "float32") for _ in range(2))
        for _ in range(3):
            ob.launch_kernel(READERS["helper"][0], x, out=out, stream=device.default_stream)
    assert len({span.detail.compiled for span in device.trace.kernels}) == 1


def test_watching_a_kernel_keeps_no_tensor_alive_and_minds_no_namesake(monkeypatch):
    def kernel(x, out):
        scale_by(TABLE["like"].size, x, out)

    with ob.Device(values=False) as device:
        x, out, TABLE["like"] = (ob.create_tensor([n], "float32") for n in (8, 8, 1 << 20))
        for number in range(2):
            monkeypatch.setitem(globals(), "size", number)
            ob.launch_kernel(kernel, x, out=out, stream=device.default_stream)
        del TABLE["like"]
        assert device.memory_stats().live == 2 * 512
    assert len({span.detail.compiled for span in device.trace.kernels}) == 1


def peak_with_cycles(threshold, steps, size):
    usual = gc.get_threshold()
    try:
        with ob.Device(values=False) as device:
            gc.set_threshold(threshold)
            for _ in range(steps):
                cycle = [ob.ops.relu(ob.create_tensor([size], "float16"))]
                cycle.append(cycle)
                ob.synchronize()
            del cycle
            peak = device.memory_stats().peak
            gc.collect()
            assert device.memory_stats().live == 0
    finally:
        gc.set_threshold(*usual)
    return peak, device.now_us


def test_memory_does_not_depend_on_when_python_collects_garbage():
    assert peak_with_cycles(50, 30, 1 << 20) == peak_with_cycles(1_000_000, 30, 1 << 20)


def test_garbage_does_not_pile_up_without_bound():
    assert peak_with_cycles(1_000_000, 8, 1 << 29)[0] <= 4 << 30


def test_a_kernel_sees_state_that_libraries_keep_for_the_program(monkeypatch):
    numbers, setting, options = array("f", [1]), ContextVar("setting"), Namespace(factor=1)

    @tk.kernel
    def scaled(x, out):
        factor = numbers[0] * setting.get(1) * float(os.getenv("FACTOR", "1"))
        factor *= math.prod(vars(options).values()) * globals().get("DEFINED_LATER", 1)
        tk.copy(tk.copy(x, tk.UB()) * factor, out)

    changes = [
        lambda: None,
        lambda: numbers.insert(0, 2),
        lambda: setting.set(2),
        lambda: monkeypatch.setenv("FACTOR", "2"),
        lambda: setattr(options, "another", 2),
        lambda: monkeypatch.setitem(globals(), "DEFINED_LATER", 2),
    ]
    with ob.Device():
        x, out = ob.from_numpy(np.ones(1, "f4")), ob.create_tensor([1], "float32")
        for count, change in enumerate(changes):
            change()
            ob.launch_kernel(scaled, x, out=out)
            assert out.item() == 2**count
