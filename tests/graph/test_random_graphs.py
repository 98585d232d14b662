"""Random programs with views and in-place writes, against NumPy and against one stream in order."""

import itertools
import random

import numpy as np
import pytest

import opbase as ob
from hwmodel.fast.l2 import L2
from hwmodel.system.machine import Clock
from opbase.graph.options import Optimizations
from opbase.runtime.device import InOrder

N = 32
SWITCHES = [name for name in Optimizations._fields if name != "fuse"]
COMBINATIONS = list(itertools.product((True, False), repeat=len(SWITCHES)))
PROGRAMS = 8


class Mirror:
    """The operators that the programs use, in float64."""

    def __getattr__(self, name):
        def call(*inputs, out=None, scalar=None, **attrs):
            result = self.functions[name](*inputs, *[scalar][: scalar is not None], **attrs)
            if out is not None:
                out[...] = result
            return np.ascontiguousarray(result) if out is None else out

        return call

    functions = {  # noqa: RUF012
        "add": np.add,
        "sub": np.subtract,
        "mul": np.multiply,
        "tanh": np.tanh,
        "copy": np.copy,
        "mean": np.mean,
        "relu": lambda x: np.maximum(x, 0),
        "matmul": lambda a, b, transpose_b=False: a @ (b.T if transpose_b else b),
        "softmax": lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
        "rms_norm": lambda x, w, eps: x * w / np.sqrt((x * x).mean(-1, keepdims=True) + eps),
    }


def program(seed, ops, inputs, weights):
    """Each step keeps values near 1 and does not magnify errors. Returns the live tensors."""
    choose, live = random.Random(seed), [*inputs]

    def pick():
        return choose.choice(live)

    def half(x):
        return choose.choice([x[: N // 2], x[N // 2 :], x[::2], x[8 : 8 + N // 2]])

    def target():
        return choose.choice([None, None, pick()])

    def chain():
        t = ops.mul(ops.add(pick(), choose.choice([pick(), pick()[3]])), scalar=0.5)
        return ops.sub(ops.tanh(t), ops.mul(t, scalar=0.25), out=target())

    def interrupted():
        x = pick()
        t = ops.relu(x)
        ops.tanh(half(pick()), out=half(x))
        return ops.tanh(t, out=choose.choice([t, None]))

    def reduction():
        means = ops.mean(ops.mul(pick(), pick()), axis=choose.choice([0, 1]), keepdims=True)
        return ops.tanh(ops.add(pick(), means))

    def layer():
        t = ops.add(ops.matmul(pick(), choose.choice(weights)), choose.choice([pick(), pick()[0]]))
        return choose.choice([ops.relu, ops.tanh])(t, out=target())

    def norm():
        total = ops.add(pick(), pick())
        normed = ops.rms_norm(total, weights[0][0], eps=1.0)
        return ops.tanh(choose.choice([normed, total]), out=target())

    def attention():
        x = ops.tanh(pick())
        q, k, v = (ops.matmul(x, w) for w in weights)
        scores = ops.mul(ops.matmul(q, k, transpose_b=True), scalar=0.125)
        return ops.matmul(ops.softmax(scores), v, out=target())

    def in_place():
        ops.mul(half(pick()), scalar=0.75, out=half(pick()))
        return ops.copy(pick())

    steps = [chain, interrupted, reduction, layer, norm, attention, in_place]
    for step in choose.sample(steps, len(steps)):
        live[choose.randrange(len(live))] = step()
    return live


def arrays_for(seed):
    rng = np.random.default_rng(seed)
    scales = [1] * 4 + [N**-0.5] * 3
    return [(rng.uniform(-1, 1, (N, N)) * scale).astype(np.float16) for scale in scales]


def expected(seed, rounds):
    arrays = [array.astype(np.float64) for array in arrays_for(seed)]
    for _ in range(rounds):
        results = program(seed, Mirror(), arrays[:4], arrays[4:])
    return results + arrays


def assert_close(tensors, wanted, context):
    for tensor, values in zip(tensors, wanted, strict=True):
        np.testing.assert_allclose(tensor.numpy(), values, atol=0.01, err_msg=context)


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_every_combination_of_optimizations_gives_the_same_values(seed):
    """The programs share out the combinations. A checking device sanitises the whole schedule."""
    once, twice = expected(seed, 1), expected(seed, 2)
    for number, combination in enumerate([COMBINATIONS[0], *COMBINATIONS[seed::PROGRAMS]]):
        switches = dict(zip(SWITCHES, combination, strict=True))
        with ob.Device(check=number > 0) as device:
            tensors = [ob.from_numpy(array) for array in arrays_for(seed)]
            with ob.Graph(**switches) as graph:
                results = program(seed, ob.ops, tensors[:4], tensors[4:])
            for _ in range(1 if number else 2):
                graph.replay()
            assert_close(results + tensors, once if number else twice, f"{switches}")
        assert not device.mismatches


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_the_scheduler_gives_the_same_values(seed):
    with ob.Device(check=True) as device:
        tensors = [ob.from_numpy(array) for array in arrays_for(seed)]
        for rounds in (1, 2):
            results = program(seed, ob.ops, tensors[:4], tensors[4:])
            assert_close(results + tensors, expected(seed, rounds), "")
    assert not device.mismatches


def timed_program(seed):
    """Kernels from a few microseconds to a few hundred, on a few cores or on all."""
    choose = random.Random(seed)
    sizes = choose.sample([64, 512, 2048], 2)
    live = {n: [ob.create_tensor((n, n), "float16") for _ in range(4)] for n in sizes}
    for _ in range(choose.randint(2, 30)):
        tensors = live[choose.choice(sizes)]
        a, b = choose.choices(tensors, k=2)
        operator = choose.choice([ob.ops.add, ob.ops.matmul])
        out = choose.choice([None, None, choose.choice(tensors)])
        tiling = choose.choice([None, None, {"cores": 4}])
        tensors[choose.randrange(4)] = operator(a, b, out=out, tiling=tiling)
    return live


@pytest.mark.parametrize("chip", ["ascend910b2", "generic910"])
def test_the_scheduler_is_never_slower_than_one_stream(chip):
    speedups = []
    for seed in range(25):
        runs = []
        for scheduler in (InOrder(), None):
            with ob.Device(chip, values=False, scheduler=scheduler, warm=seed % 2 == 1) as device:
                _live = timed_program(seed)
                ob.synchronize()
                runs.append((device.now_us, device.memory.peak_bytes))
        (in_order_us, in_order_bytes), (time_us, peak_bytes) = runs
        assert time_us <= in_order_us, seed
        assert peak_bytes <= in_order_bytes + max(in_order_bytes / 4, 64 << 20), seed
        speedups.append(in_order_us / time_us)
    assert np.median(speedups) > 1.02


@pytest.mark.parametrize("chip", ["ascend910b2", "generic910"])
def test_the_short_cuts_for_lone_kernels_and_for_hits_change_no_time(chip, monkeypatch):
    def spans(seed):
        with ob.Device(chip, values=False, scheduler=InOrder()) as device:
            for _ in range(2):
                _live = timed_program(seed)
                ob.synchronize()
        return [time for span in device.trace.kernels for time in (span.start_us, span.end_us)]

    short = [spans(seed) for seed in range(6)]
    monkeypatch.setattr(Clock, "tasks_alone", lambda *_: 0)
    monkeypatch.setattr(Clock, "is_quiet_for", lambda *_: False)
    monkeypatch.setattr(L2, "_hits_throughout", lambda *_: False)
    for seed, times in enumerate(short):
        assert times == pytest.approx(spans(seed), rel=1e-12)


def test_the_short_cut_for_kernels_that_meet_nothing_changes_no_time_on_streams(monkeypatch):
    """Small kernels end before the next is issued, and large ones overlap them and each other."""

    def spans(seed):
        choose = random.Random(seed)
        with ob.Device(values=False, warm=True) as device:
            streams = [ob.create_stream() for _ in range(3)]
            tensors = [ob.create_tensor((n, n), "float16") for n in (16, 16, 16, 512, 2048)]
            for _ in range(40):
                ob.ops.relu(choose.choice(tensors), stream=choose.choice(streams))
                if (chance := choose.random()) < 0.1:
                    ob.stream_synchronize(streams[0])
                elif chance < 0.2:
                    _so_far = device.trace  # which runs the device up to the host's time
        return [time for span in device.trace.kernels for time in (span.start_us, span.end_us)]

    short = [spans(seed) for seed in range(6)]
    monkeypatch.setattr(Clock, "is_quiet_for", lambda *_: False)
    for seed, times in enumerate(short):
        assert times == pytest.approx(spans(seed), rel=1e-12)
