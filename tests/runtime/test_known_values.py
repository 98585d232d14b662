"""Time uses the data that is known: with and without values it is the same, or says why not."""

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk
from opbase.runtime.device import InOrder
from opbase.runtime.memory.known import UnknownValue


def ragged(x, counts, out, *, assume=None):
    for i in tk.grid(counts.dims[0]):
        tile = tk.copy(x[0], tk.UB(1))
        for j in tk.loop(tk.load(counts[i], assume=assume, most=x.dims[0])):
            tk.copy(x[j], tile)
        tk.copy(tile, out[i])


def launch_ragged(counts, **tiling):
    x, out = (
        ob.from_numpy(np.ones((512, 2048), "f4")),
        ob.create_tensor([counts.size, 2048], "float32"),
    )
    ob.launch_kernel(ragged, x, counts, out=out, tiling=tiling)


def ints(*numbers):
    return ob.from_numpy(np.array(numbers, "i4"))


def through_pinned_memory(count):
    pinned, counts = ob.create_tensor([2], "int32", memory="pinned"), ints(0, 0)
    ob.host_write(pinned, np.array([count, 1], "i4"))
    ob.memcpy_h2d_async(counts, pinned)
    return counts


def in_parts(count):
    counts = ob.create_tensor([2], "int32")
    ob.memcpy_d2d(counts[:1], ints(count))
    ob.ops.add(ints(0), 1, out=counts[1:])
    return counts


def there_and_back(count):
    array = np.zeros(2, "i4")
    ob.memcpy_d2h(array, ints(count, 1))
    return ob.from_numpy(array)


WAYS = [
    lambda count: ints(count, 1),
    lambda count: ob.ops.add(ints(count - 1, 0), 1),
    lambda count: ob.ops.cast(ob.ops.cast(ints(count, 1), dtype="float32"), dtype="int32"),
    lambda count: ints(7, count, 7, 1)[1::2],
    through_pinned_memory,
    in_parts,
    there_and_back,
]


@pytest.mark.parametrize("way", WAYS)
def test_known_counts_time_a_kernel_as_values_do(way):
    times = {}
    for count in (5, 400):
        for values in (True, False):
            with ob.Device(values=values) as device:
                launch_ragged(counts := way(count))
                assert counts.numpy().tolist() == [count, 1]
            times[count, values] = device.now_us, device.trace.kernels[-1].duration_us
            assert device.assumptions == []
    assert times[5, True] == times[5, False] and times[400, True] == times[400, False]
    assert times[400, False][1] > 5 * times[5, False][1]


def from_floats():
    return ob.ops.cast(ob.from_numpy(np.ones(2, "f4")), dtype="int32")


def half_overwritten():
    counts = ints(1, 1)
    ob.ops.copy(from_floats()[:1], out=counts[:1])
    assert counts[1:].numpy().tolist() == [1]
    return counts


def by_a_host_function():
    pinned, counts = ob.from_numpy(np.ones(2, "i4"), memory="pinned"), ints(1, 1)
    ob.host_work(writes=[pinned], function=lambda array: array.fill(9))
    ob.memcpy_h2d(counts, pinned)
    return counts


def by_a_download():
    array, unknown = np.ones(2, "i4"), from_floats()
    ob.synchronize()
    ob.memcpy_d2h(array, unknown)
    return ob.from_numpy(array)


@pytest.mark.parametrize("way", [from_floats, half_overwritten, by_a_host_function, by_a_download])
def test_unknown_counts_are_never_guessed_in_silence(way):
    with ob.Device(values=False) as device:
        counts = way()
        assert not counts.is_known
        with pytest.raises(UnknownValue, match=r"test_known_values.py:\d+ reads Tensor"):
            counts.numpy()
        with pytest.raises(UnknownValue, match=r"depends on 'counts'.*an assume="):
            launch_ragged(counts)
            ob.synchronize()
        launch_ragged(counts, assume=3)
    (assumption,) = device.assumptions
    assert "'counts', which is not known" in assumption and "test_known_values.py" in assumption


def test_an_upload_keeps_the_values_that_the_array_had_then():
    with ob.Device(values=False):
        tensor = ob.from_numpy(array := np.arange(3))
        array[:] = 9
        assert tensor.numpy().tolist() == [0, 1, 2]


def test_nothing_is_computed_until_it_is_read_and_then_at_any_depth(monkeypatch):
    with ob.Device(values=False):
        with monkeypatch.context() as patched:
            patched.setattr("opbase.runtime.launch.steering.execute", None)
            counter = ints(0)
            for _ in range(1500):
                ob.ops.add(counter, 1, out=counter)
            ob.synchronize()
        assert counter.numpy().tolist() == [1500]


def test_a_replay_is_timed_with_what_its_inputs_then_hold():
    durations = {}
    for values in (True, False):
        with ob.Device(values=values) as device:
            counts = ints(0, 0)
            with ob.Graph() as graph:
                ob.ops.add(counts, 100, out=counts)
                launch_ragged(ob.ops.sub(counts, 50))
            for _ in range(3):
                graph.replay()
            assert counts.numpy().tolist() == [300, 300]
        durations[values] = [k.duration_us for k in device.trace.kernels if k.name == "ragged"]
    assert durations[True] == durations[False]
    first, second, third = durations[False]  # of 50, 150 and 250 rows
    assert third > 1.3 * second > 1.3**2 * first


@pytest.mark.parametrize("values", [True, False])
def test_the_scheduler_overlaps_kernels_whose_data_it_knows(values):
    times = []
    for scheduler in (InOrder(), None):
        with ob.Device(values=values, scheduler=scheduler, warm=True) as device:
            x, counts = ob.from_numpy(np.ones((512, 2048), "f4")), ints(500, 500)
            outs = [ob.create_tensor([2, 2048], "float32") for _ in range(4)]
            start = device.now_us
            for out in outs:
                ob.launch_kernel(ragged, x, counts, out=out)
        times.append(device.now_us - start)
    assert times[1] < times[0] / 2


PAGED = """
params: {n: 128}
tensors:
  q: {shape: [8, 1, 8, 128]}
  k: {shape: [64, 128, 2, 128]}
  table: {shape: [8, 32], dtype: int32, init: 1}
  lengths: {shape: [8], dtype: int32, init: n}
  staged: {shape: [8], dtype: int32, init: n, memory: host}
  pinned: {shape: [8], dtype: int32, memory: pinned}
  saved: {file: lengths.npy}
  floats: {shape: [8], dtype: float32, init: n}
  empty: {shape: [8], dtype: int32}
steps:
  - {host: stage, reads: staged, writes: pinned, copies: true}
  - {memcpy: pinned, to: empty}
  - {op: cast, in: floats, out: rounded, attrs: {dtype: int32}}
  - {op: paged_attention, in: [q, k, k, table, LENGTHS], out: o}
"""


def paged(folder, lengths):
    np.save(folder / "lengths.npy", np.full(8, 128, "i4"))
    (folder / "paged.yaml").write_text(PAGED.replace("LENGTHS", lengths))
    return ob.load_workload(folder / "paged.yaml")


@pytest.mark.parametrize("lengths", ["lengths", "saved", "empty", "rounded"])
def test_a_workload_takes_as_long_without_values_or_names_what_it_assumed(tmp_path, lengths):
    real, timed = (
        ob.run_workload(paged(tmp_path, lengths), values=values).variants["default"]
        for values in (True, False)
    )
    assert real.to_json()["assumptions"] == []
    if lengths == "rounded":
        assert "timed with the default of assumed_lengths" in timed.to_json()["assumptions"][0]
    else:
        assert (timed.time_us, timed.assumptions) == (real.time_us, [])


@pytest.mark.parametrize("lengths", ["lengths", "rounded"])
def test_tuning_is_for_the_real_lengths(tmp_path, lengths):
    workload = paged(tmp_path, lengths)
    tuned = ob.tune(workload, budget=6).workload
    before, after = (ob.run_workload(w).variants["default"].time_us for w in (workload, tuned))
    assert after <= before


def test_indices_left_to_chance_are_timed_alike_with_and_without_values(tmp_path):
    def times(stated):
        path = tmp_path / "lookup.yaml"
        path.write_text(
            f"tensors: {{x: {{shape: [512, 4096]}}, i: {{shape: [512], dtype: int32{stated}}}}}\n"
            "steps: [{op: embedding, in: [x, i], out: y}]"
        )
        runs = (ob.run_workload(ob.load_workload(path), values=each) for each in (True, False))
        return {run.variants["default"].time_us for run in runs}

    (spread,), (one_row,) = times(""), times(", init: 0")
    assert one_row < spread
