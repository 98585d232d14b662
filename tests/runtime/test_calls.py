"""Streams, events, threads, extension, and what each misuse of a call says."""

import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk
from opbase.runtime.calls.operators import call_operator

ONES = np.ones(8, np.float32)


def test_events_time_the_work_between_them():
    with ob.Device(values=False) as device:
        x, stream = ob.create_tensor([1 << 26], "float16"), ob.create_stream()
        start, end = ob.create_event(), ob.create_event()
        ob.stream_wait_event(stream, end)
        ob.ops.relu(x, out=x, stream=stream)
        ob.record_event(start, stream)
        with ob.profile_range("second"):
            ob.ops.relu(x, out=x, stream=stream)
            ob.record_event(end, stream)
            with pytest.raises(ob.OpbaseError, match="synchronize first"):
                ob.event_elapsed_ms(start, end)
            ob.stream_synchronize(stream)
        kernel = device.trace.kernels[1]
        expected_us = kernel.duration_us + device.chip.launch.gap
        assert ob.event_elapsed_ms(start, end) == pytest.approx(expected_us / 1000)
        (named,) = [span for span in device.trace.spans if span.kind == "range"]
        assert named.start_us < kernel.start_us < kernel.end_us <= named.end_us


@pytest.mark.parametrize("kind", ["stream", "event"])
def test_limits_count_what_is_not_destroyed(kind):
    create, destroy = getattr(ob, f"create_{kind}"), getattr(ob, f"destroy_{kind}")
    with ob.Device(ob.load_chip("ascend910b2", {f"limits.{kind}s": 3})):
        made = [create() for _ in range(3)]
        with pytest.raises(ob.OpbaseError, match=f"no {kind}s left.*limit of 3"):
            create()
        destroy(made[0])
        create()
        with pytest.raises(ob.OpbaseError, match="destroyed"):
            destroy(made[0])


def test_a_stream_that_replaces_a_destroyed_one_still_races():
    with ob.Device():
        x = ob.from_numpy(ONES)
        for _ in range(3):
            ob.ops.add(x, x, out=x, stream=(stream := ob.create_stream()))
            with pytest.raises(ob.OpbaseError, match="read-after-write"):
                ob.memcpy_d2h(ONES.copy(), x)
            ob.destroy_stream(stream)
        assert set(x.numpy()) == {8}


def count_up(device, start):
    with device:
        x, one = ob.from_numpy(start * ONES), ob.from_numpy(ONES)
        with ob.on_stream(ob.create_stream()):
            for _ in range(50):
                x = ob.ops.add(x, one)
        return x.numpy()[0], device.now_us


@pytest.fixture
def threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        yield pool
    sys.setswitchinterval(interval)


def test_threads_share_a_device(threads):
    results = threads.map(count_up, [ob.Device()] * 4, range(4))
    assert [value for value, _ in results] == [50, 51, 52, 53]


def test_devices_in_threads_do_not_affect_each_other(threads):
    results = list(threads.map(count_up, [ob.Device() for _ in range(4)], [0] * 4))
    assert results == [count_up(ob.Device(), 0)] * 4


def test_a_kernel_is_loaded_once_on_each_device(caplog):
    with caplog.at_level(logging.INFO, "opbase"):
        for _ in range(2):
            count_up(device := ob.Device(), 0)
            assert [span.name for span in device.trace.spans].count("load add") == 1
    assert caplog.text.count("the device finished at") == 2


def test_installed_packages_add_operators(tmp_path):
    (tmp_path / "extra.py").write_text(
        "from opbase.runtime.operators.registry import operator_class\n"
        "class Ramp(operator_class('relu')): pass\n"
    )
    (info := tmp_path / "extra-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: extra\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[opbase.operators]\nramp = extra:Ramp\nbad = absent\n")
    program = (
        "import numpy, opbase as ob\n"
        "with ob.Device(): print(ob.ops.ramp(ob.from_numpy(numpy.float32([-1, 2]))).numpy())\n"
        "ob.create_op('bad')"
    )
    setup = f"import sys; sys.path.append({str(tmp_path)!r})\n"
    done = subprocess.run([sys.executable, "-c", setup + program], capture_output=True, text=True)
    assert done.stdout == "[0. 2.]\n"
    assert "'absent' failed to load" in done.stderr


def elsewhere(make):
    with ob.Device():
        return make()


def destroyed_op():
    ob.destroy_op(op := ob.create_op("relu"))
    return op


def launch_with(x, **methods):
    return call_operator(type("Mine", (ob.Operator,), methods)(), [x])


MISUSES = {
    "give it a compute method": launch_with,
    "its compute takes a, b, out": lambda x: launch_with(x, compute=lambda self, a, b, out: None),
    "must give ob.Layout.dense": lambda x: launch_with(x, infer=lambda self, a: a.shape),
    "takes 4 arguments": lambda x: ob.add_stage(ob.create_pipeline(), "a", lambda a, b, c, d: 0),
    "at least 1, not 0": lambda x: ob.malloc(0),
    "whole number, not 1.5": lambda x: ob.malloc(1.5),
    "unknown memory 'hbm'": lambda x: ob.malloc(8, memory="hbm"),
    "power of two": lambda x: ob.alloc_aligned(8, 96),
    "to free, not None": lambda x: ob.free(None),
    "free the whole": lambda x: ob.free(x[1:]),
    "negative size": lambda x: ob.create_tensor([-2], "float16"),
    "whole numbers": lambda x: ob.create_tensor([2.0], "float16"),
    "unknown dtype": lambda x: ob.create_tensor([2], "float64"),
    "needs four axes": lambda x: ob.create_tensor([2], "int8", "NCHW"),
    "out of memory": lambda x: ob.create_tensor([1 << 40] * 3, "int8"),
    "at least 5, not 2": lambda x: ob.ShapeRange(5, 2),
    "0 dynamic dimensions": lambda x: ob.TensorDesc([2], "int8", ranges=ob.ShapeRange(1, 2)),
    "reaches outside": lambda x: ob.create_view(x, 4, [5]),
    "does not fit Tensor": lambda x: ob.slice(x, [0], [9]),
    "a tensor or a buffer": lambda x: ob.slice(ONES, [0], [1]),
    "no float64": lambda x: ob.from_numpy(np.ones(2)),
    "takes a NumPy array": lambda x: ob.from_numpy(x),
    "not an array": lambda x: ob.from_numpy([[1], [1, 2]]),
    "read-only": lambda x: ob.memcpy_d2h(np.broadcast_to(ONES, 8), x),
    "needs memcpy_d2h": lambda x: ob.memcpy_h2d(ONES.copy(), x),
    "needs host_write": lambda x: ob.memcpy_h2d(ONES.copy(), ONES),
    "only be copied whole": lambda x: ob.memcpy_h2d(x[::2], ONES, 4),
    "array of >f4": lambda x: ob.memcpy_h2d(x, ONES.astype(">f4")),
    "a tensor or an array, not [1]": lambda x: ob.memcpy_h2d(x, [1]),
    "the size of memcpy_h2d": lambda x: ob.memcpy_h2d(x, ONES, -1),
    "a stream from create_stream": lambda x: ob.ops.relu(x, stream="main"),
    "cannot be destroyed": lambda x: ob.destroy_stream(None),
    "an event from create_event": lambda x: ob.record_event(ob.create_stream(), ob.create_event()),
    "not event 'swapped'": lambda x: ob.stream_wait_event(
        ob.create_event("swapped"), ob.create_event()
    ),
    "never recorded": lambda x: ob.event_elapsed_ms(ob.create_event(), ob.create_event()),
    "different devices": lambda x: ob.record_event(elsewhere(ob.create_event), ob.create_stream()),
    "another device": lambda x: ob.ops.add(x, elsewhere(lambda: ob.from_numpy(ONES))),
    "did you mean 'matmul'": lambda x: ob.create_op("matmull"),
    "name is text": lambda x: ob.create_op(["add"]),
    "cannot be an attribute": lambda x: ob.create_op("relu", axis={1}),
    "a tiling maps": lambda x: ob.ops.relu(x, tiling=128),
    "tile must be at least 1": lambda x: ob.ops.relu(x, tiling={"tile": 0}),
    "number, not 'big'": lambda x: ob.ops.relu(x, tiling={"tile": "big"}),
    "a chip is a name": lambda x: ob.Device(0),
    "unknown tiling key": lambda x: ob.ops.relu(x, tiling={"tlie": 128}),
    "use from_numpy": lambda x: ob.ops.relu(ONES),
    "takes tensors, not Buffer": lambda x: ob.set_input(ob.create_op("relu"), 0, x.buffer),
    "not the position": lambda x: ob.set_input(ob.create_op("relu"), -1, x),
    "was destroyed": lambda x: ob.launch_op(destroyed_op()),
    "does not go into": lambda x: ob.ops.relu(x, out=x[:4]),
    "outputs, not 2": lambda x: ob.ops.relu(x, out=[x, x]),
    "in host memory": lambda x: ob.ops.relu(ob.from_numpy(ONES, memory="pinned")),
    "cannot reach": lambda x: ob.host_work(reads=[x]),
    "microseconds": lambda x: ob.host_work("idle", float("nan")),
    "cannot put an array": lambda x: ob.host_write(ob.malloc_host(4), ONES),
    "function of (chunk, slot)": lambda x: ob.add_stage(ob.create_pipeline(), "a", None),
    "a stage from add_stage": lambda x: ob.add_dependency("a", "b"),
    "depth must be at least 1": lambda x: ob.create_pipeline(4, 0),
    "takes a name": lambda x: ob.register_kernel(ob.Operator),
    "subclass of Operator": lambda x: ob.register_kernel("mine")(dict),
    "not a status code": lambda x: ob.get_error_msg(99),
    "needs the devices of an ob.Cluster": lambda x: ob.ops.all_reduce(x, group=[0, 1]),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_explained_and_changes_nothing(message):
    with ob.Device():
        x = ob.from_numpy(ONES)
        with pytest.raises(ob.OpbaseError) as raised:
            MISUSES[message](x)
        assert message in str(raised.value)
        assert ob.ops.relu(x).numpy().tolist() == ONES.tolist()


def test_outputs_may_not_overlap_each_other():
    class Twice(ob.Operator):
        def infer(self, x):
            return [ob.Layout.dense(x.shape, x.dtype)] * 2

        def compute(self, x, first, second):
            for out in (first, second):
                tk.copy(tk.copy(x, tk.UB()), out)

    with ob.Device():
        x, both = ob.from_numpy(ONES), ob.create_tensor([16], "float32")
        with pytest.raises(ob.OpbaseError, match="two outputs of operator overlap"):
            call_operator(Twice(), [x], [both[:8], both[7:15]])
        call_operator(Twice(), [x], [both[::2], both[1::2]])
        assert both.numpy().all()


def test_an_output_that_overlaps_an_input_gets_the_values_from_before():
    with ob.Device():
        x = ob.from_numpy(np.arange(1_000_000, dtype=np.int32))
        ob.ops.copy(x[:-1], out=x[1:])
        np.testing.assert_array_equal(x.numpy()[1:], np.arange(999_999))


def test_a_call_needs_a_device():
    with pytest.raises(ob.OpbaseError, match=r"with ob\.Device"):
        ob.malloc(8)
