"""The scheduler behind `launch_op`, and the dependencies that it works from."""

import random

import numpy as np
import pytest

import opbase as ob
from opbase.graph.scheduler import Automatic
from opbase.graph.scheduling.dependencies import dependencies
from opbase.graph.scheduling.dry_run import dry_run
from opbase.graph.scheduling.schedule import Schedule
from opbase.runtime.device import InOrder
from opbase.runtime.launch.launch import Launch

NARROW = {"cores": 4}


def tensor(*shape):
    return ob.create_tensor(shape, "float16")


def run(program, scheduler=None):
    with ob.Device(values=False, scheduler=scheduler) as device:
        _results = program()
        ob.synchronize()
        return device.now_us, device.trace.kernels


def narrow_products():
    a = tensor(2048, 2048)
    return [ob.ops.matmul(a, a, tiling=NARROW) for _ in range(6)]


def test_kernels_on_few_cores_run_side_by_side():
    time_us, kernels = run(narrow_products)
    assert len({kernel.stream for kernel in kernels}) == 6
    assert time_us < run(narrow_products, InOrder())[0] / 3
    assert run(narrow_products, Automatic(streams=False))[0] == run(narrow_products, InOrder())[0]


def test_a_queue_behind_running_work_is_spread_too():
    def program():
        earlier = narrow_products()
        ob.record_event(ob.create_event())
        return earlier, narrow_products()

    time_us, kernels = run(program)
    assert len({kernel.stream for kernel in kernels[6:]}) == 6
    assert time_us < run(program, InOrder())[0] / 3


def test_events_do_not_hold_up_a_host_that_has_work_of_its_own():
    def program():
        a = tensor(1024, 1024)
        for _ in range(3):
            _products = [ob.ops.matmul(a, a, tiling=NARROW) for _ in range(4)]
            ob.host_work("prepare", 300)
            ob.synchronize()

    assert run(program)[0] <= 1.01 * run(program, InOrder())[0]


def test_a_merged_kernel_loads_the_code_of_its_operator():
    with ob.Device(values=False) as device:
        for count in (4, 1):
            _results = [ob.ops.relu(tensor(64)) for _ in range(count)]
            ob.synchronize()
    assert [kernel.name for kernel in device.trace.kernels] == ["merged_relu", "relu"]
    assert [span.name for span in device.trace.spans if "load" in span.name] == ["load relu"]


def test_vector_work_moves_under_cube_work():
    def program():
        a, x = tensor(4096, 4096), tensor(4096, 4096)
        for _ in range(4):
            a = ob.ops.matmul(a, a)
        for _ in range(16):
            x = ob.ops.exp(x)

    _, kernels = run(program)
    last_product = max(kernel.end_us for kernel in kernels if kernel.name == "matmul")
    assert all(kernel.end_us < last_product for kernel in kernels if kernel.name == "exp")


def test_small_independent_launches_merge():
    arrays = [np.linspace(-1, 1, 100 + n, dtype=np.float16) for n in range(8)]
    with ob.Device(check=True) as device:
        results = [ob.ops.relu(x) for x in [ob.from_numpy(array) for array in arrays]]
        for result, array in zip(results, arrays, strict=True):
            assert np.array_equal(result.numpy(), np.maximum(array, 0))
        assert [kernel.name for kernel in device.trace.kernels] == ["merged_relu"]
    assert not device.mismatches


def test_to_other_calls_the_launches_are_on_the_default_stream():
    with ob.Device(values=False) as device:
        first, *_, last = narrow_products()
        done, other = ob.create_event(), ob.create_stream()
        ob.record_event(done)
        with pytest.raises(ob.OpbaseError) as race:
            ob.ops.relu(last, stream=other)
        assert race.value.status is ob.Status.RACE
        ob.stream_wait_event(other, done)
        ob.ops.add(first, last, stream=other)
        ob.synchronize()
        *products, add = device.trace.kernels
        assert add.start_us >= max(product.end_us for product in products)


def test_waiting_for_a_result_waits_for_the_launches_before_it_and_no_others():
    with ob.Device() as device:
        a = ob.from_numpy(np.eye(512, dtype=np.float16))
        big = ob.from_numpy(np.ones((8192, 512), np.float16))
        one_core = {"cores": 1}
        first, second, _third = (ob.ops.matmul(x, a, tiling=one_core) for x in (a, a[:16], big))
        second.numpy()
        assert (
            len({kernel.stream for kernel in device.trace.kernels})
            == len(device.trace.kernels)
            == 2
        )
        ob.memcpy_d2h(np.empty((512, 512), np.float16), first)


def test_a_dry_run_takes_exactly_as_long_as_the_real_run():
    with ob.Device(values=False, scheduler=InOrder()) as device:
        x = ob.ops.exp(ob.ops.exp(tensor(2048, 2048)))
        ob.synchronize()
        _held = [ob.ops.relu(x), ob.ops.matmul(x, x), ob.ops.exp(x[:100])]
        outcome = dry_run(device, [*device.launches.pending], Schedule.in_order(3))
        start = device.machine.host.now_us
        device.flush()
        device.drain()
        assert device.now_us - start == pytest.approx(outcome.end_us)


@pytest.mark.parametrize("seed", range(5))
def test_dependencies_order_every_pair_that_shares_a_written_byte(seed):
    choose, count = random.Random(seed), 200
    with ob.Device(values=False):
        whole = tensor(100, 100)
    cells = np.arange(100 * 100).reshape(100, 100)

    def box():
        row, col = choose.randrange(100), choose.randrange(100)
        return choose.choice([np.s_[row], np.s_[:, col], np.s_[row, col:], np.s_[row : row + 9]])

    boxes = [(box(), box()) for _ in range(count)]
    after = dependencies([Launch(None, [whole[r]], [whole[w]], None) for r, w in boxes])
    touched = [[set(cells[each].flat) for each in pair] for pair in boxes]
    ancestors = []
    for number, (reads, writes) in enumerate(touched):
        ancestors.append(after[number].union(*[ancestors[n] for n in after[number]]))
        for earlier, (read, written) in enumerate(touched[:number]):
            if written & (reads | writes) or read & writes:
                assert earlier in ancestors[number]


def test_interleaved_views_are_independent():
    with ob.Device(values=False):
        x = tensor(8, 64)
    left, right = x[:, :32], x[:, 32:]
    launches = [Launch(None, [view], [view], None) for view in (left, right, x[0], left[1:])]
    assert dependencies(launches) == [set(), set(), {0, 1}, {0}]


@pytest.mark.parametrize("chip", ["ascend910b2", "generic910"])
def test_a_long_queue_merges_without_a_dry_run_and_still_gains(chip, monkeypatch):
    monkeypatch.setattr("opbase.graph.scheduler.dry_run", None)
    times = []
    for scheduler in (InOrder(), None):
        with ob.Device(chip, values=False, scheduler=scheduler) as device:
            x = tensor(1024)
            for _ in range(600):
                ob.ops.add(x, x)
        times.append(device.now_us)
        assert device.memory.peak_bytes <= 9 * x.nbytes
    assert times[1] < 0.6 * times[0]


def test_streams_are_not_chosen_where_allocating_makes_the_host_the_limit():
    def program():
        choose, live = random.Random(0), [tensor(256, 256) for _ in range(32)]
        for _ in range(1000):
            operator = choose.choice([ob.ops.add, ob.ops.mul, ob.ops.matmul])
            live[choose.randrange(32)] = operator(choose.choice(live), choose.choice(live))

    assert run(program)[0] <= run(program, Automatic(streams=False))[0]
