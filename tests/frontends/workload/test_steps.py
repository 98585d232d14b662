"""Each step does what its Python call does, in values and in time."""

import numpy as np
import pytest

import opbase as ob
from opbase.frontends.workload import load_workload, run_variant, run_workload


def test_steps_take_the_time_of_the_same_python_calls(simulate):
    result = simulate(
        """
        steps:
          - {create_tensor: host, shape: [64, 64], memory: pinned}
          - {malloc: raw, size: 8 KiB, align: 128}
          - {create_tensor: x, shape: [64, 64], buffer: raw}
          - create_stream: s
          - {memcpy: host, to: x, stream: s}
          - {record_event: up, stream: s}
          - wait_event: up
          - {alloc_buffer: scratch, size: 1 KiB}
          - {op: matmul, in: [x, x], out: y, stream: default}
          - {host: think, time: 0.1 ms}
          - synchronize
          - {memcpy: y, to: host, size: 4096}
          - free: raw
          - destroy_stream: s
        """,
        values=False,
    )
    with ob.Device(values=False, warm=True) as device:
        host = ob.create_tensor([64, 64], "float16", memory="pinned")
        raw = ob.alloc_aligned(8192, 128)
        x = ob.create_tensor([64, 64], "float16", buffer=raw)
        stream, up = ob.create_stream(), ob.create_event()
        ob.memcpy_h2d_async(x, host, 8192, stream)
        ob.record_event(up, stream)
        ob.stream_wait_event(None, up)
        ob.alloc_buffer(1024)
        y = ob.ops.matmul(x, x, stream=device.default_stream)
        ob.host_work("think", 100)
        ob.synchronize()
        ob.memcpy_d2h(host, y, 4096)
        ob.free(raw)
        ob.destroy_stream(stream)
    assert result.time_us == pytest.approx(device.now_us)


def test_declared_tensors_and_outputs_cost_no_time(simulate):
    result = simulate("""
        tensors: {x: {shape: [1024, 1024]}}
        streams: [unused]
        steps: [{host: think, time: 7 us}]
        outputs: [x]
    """)
    assert (result.time_us, result.peak_memory_bytes) == (7, 2 << 20)
    assert result.outputs["x"].astype(float).std() == pytest.approx(1, rel=0.01)


def test_the_time_between_events_is_noted(simulate):
    notes = simulate("""
        steps:
          - record_event: start
          - {host: think, time: 2 ms}
          - record_event: end
          - synchronize: end
          - {event_elapsed: start, to: end}
          - destroy_event: start
    """).notes
    assert len(notes) == 1 and notes[0].startswith("from start to end: 2.0")


def test_an_output_that_nothing_wrote_is_an_error(simulate):
    with pytest.raises(ob.OpbaseError, match=r"w\.yaml:2: .*'y'.*never written"):
        simulate("steps: [{create_tensor: y, shape: [4]}]\noutputs: [y]")


def test_only_a_cold_start_pays_for_loading_kernels_and_growing_the_pool(simulate):
    text = """
        cold: %s
        tensors: {x: {shape: [2**24]}}
        steps: [{malloc: m, size: 1, pooled: false}, {op: relu, in: x, out: y}]
    """
    warm, cold = (simulate(text % word, values=False) for word in ("false", "true"))
    host = warm.trace.chip.host
    assert cold.time_us - warm.time_us == pytest.approx(host.kernel_load + host.driver_alloc)
    assert host.driver_alloc < warm.time_us - warm.trace.device_us < host.driver_alloc + 15


def test_time_ends_with_the_last_kernel(simulate):
    result = simulate("{tensors: {x: {shape: [99]}}, steps: [{op: relu, in: x, out: y}]}")
    assert result.time_us == result.trace.kernels[-1].end_us


def test_views_slices_and_indices_pick_the_elements_that_numpy_picks(simulate):
    outputs = simulate("""
        tensors:
          x: {shape: [4, 6], dtype: fp32, init: arange}
          y: {shape: [4, 6], dtype: fp32, init: zeros}
        steps:
          - {create_view: v, of: x, offset: 3, shape: [2, 2]}
          - {slice: s, of: x, start: [1, 2], end: [3, 4]}
          - {op: add, in: [v, s], out: total}
          - repeat: 4
            index: row
            steps:
              - {memcpy: "x[row]", to: "y[3 - row]", when: row != 2}
        outputs: [total, y, "x[1:, ::2]"]
    """).outputs
    x = np.arange(24).reshape(4, 6)
    total, y, strided = outputs.values()
    np.testing.assert_array_equal(total, x.flat[3:7].reshape(2, 2) + x[1:3, 2:4])
    np.testing.assert_array_equal(y, x[::-1] * [[1], [0], [1], [1]])
    np.testing.assert_array_equal(strided, x[1:, ::2])


def test_results_may_be_renamed_and_numbered(simulate):
    outputs = simulate("""
        tensors: {x: {shape: [8], init: 1.5}}
        steps:
          - {op: relu, in: x, out: y}
          - repeat: 3
            steps:
              - {op: add, in: [y, y], out: y}
              - {op: relu, in: y, out: "kept[i]"}
        outputs: [y, "kept[0]"]
    """).outputs
    assert (outputs["y"][0], outputs["kept[0]"][0]) == (12, 3)


PAGEABLE = """
    tensors:
      a: {shape: [4, 100], memory: host, init: arange}
      b: {shape: [4, 100], memory: host, init: zeros}
      x: {shape: [400], init: zeros}
    steps:
      - {memcpy: "a[1]", to: x}
      - {memcpy: x, to: b, size: 20}
    outputs: b
"""


def test_pageable_copies_move_bytes_and_time_alike_without_values(simulate):
    result = simulate(PAGEABLE)
    np.testing.assert_array_equal(result.outputs["b"].flat[:11], [*range(100, 110), 0])
    assert simulate(PAGEABLE, values=False).time_us == result.time_us


@pytest.mark.parametrize("serial", [False, True])
def test_a_pipeline_carries_every_chunk_through(simulate, serial):
    result = simulate(f"""
        tensors:
          source: {{shape: [5, 64], memory: pinned}}
          x: {{shape: [64], count: 2}}
          sink: {{shape: [5, 64], memory: pinned}}
        steps:
          - range: all
            steps:
              - chunks: 5
                serial: {serial}
                pipeline:
                  - {{name: up, steps: [{{memcpy: "source[chunk]", to: "x[slot]"}}]}}
                  - {{name: down, steps: [{{memcpy: "x[slot]", to: "sink[chunk]"}}]}}
        outputs: [source, sink]
    """)
    np.testing.assert_array_equal(*result.outputs.values())
    (whole,) = [span for span in result.trace.spans if span.kind == "range"]
    assert whole.duration_us == result.time_us


RANKS = """
    ranks: 3
    tensors: {x: {shape: [256], dtype: float32, init: %s}}
    steps:
      - repeat: 2
        steps:
          - {op: all_reduce, in: x, out: x}
          - synchronize
    outputs: [x]
"""


def test_ranks_meet_in_collectives_inside_loops(simulate):
    assert set(simulate(RANKS % "rank + 1").outputs["x"]) == {(1 + 2 + 3) * 3}


def test_one_rank_stands_for_all_when_nothing_tells_them_apart(simulate):
    alone, each = (simulate(RANKS % init, values=False) for init in ("1", "rank"))
    assert alone.time_us == pytest.approx(each.time_us, rel=0.01)


def test_random_values_depend_on_the_seed_and_the_name_alone(simulate):
    text = "{seed: %d, tensors: {%sx: {shape: [9]}}, steps: [synchronize], outputs: x}"
    first, beside_another, reseeded = (
        simulate(text % case).outputs["x"] for case in [(1, ""), (1, "a: {shape: [5]}, "), (2, "")]
    )
    assert (first == beside_another).all() and (first != reseeded).any()


DERIVED = """
    chip: chips/slow.yaml
    params: {n: 2 * half, half: 32, buffers: 2}
    tensors:
      a: {shape: [n, 96]}
      b: {file: data/b.npy, dtype: float16}
    steps:
      - {op: matmul, in: [a, b], out: c, tiling: {buffers: buffers}}
    outputs: [c]
    variants:
      small: {half: 8}
      fast: {chip.clock: 2 GHz}
      other: {chip: ascend910b4}
"""


@pytest.fixture
def derived(save, tmp_path):
    save("{extends: ascend910b2, clock: 500 MHz}", "chips/slow.yaml")
    (tmp_path / "data").mkdir()
    np.save("data/b.npy", np.asfortranarray(np.ones((96, 16), ">f8")))
    return load_workload(save(DERIVED), settings={"half": 24, "chip.cores": 4})


def test_a_variant_goes_over_settings_and_settings_over_the_file(derived):
    variants = run_workload(derived).variants
    assert [len(v.outputs["c"]) for v in variants.values()] == [48, 16, 48, 48]
    chips = [(v.trace.chip.clock, v.trace.chip.cores) for v in variants.values()]
    assert chips == [(500, 4), (500, 4), (2000, 4), (1500, 4)]


def test_a_written_workload_runs_alike_from_another_folder(derived, tmp_path):
    step = run_variant(derived, values=False).trace.kernels[0].detail.source
    tuned = derived.with_tiling(step, {"l1": (16, 16, 32), "l0": (16, 16, 32)})
    tuned.write(tmp_path / "out" / "tuned.yaml")
    again = run_workload(load_workload("out/tuned.yaml"))
    assert again.to_json() == run_workload(tuned).to_json() != run_workload(derived).to_json()


def test_names_need_not_be_words(simulate):
    result = simulate(
        """
        tensors:
          in: {shape: [2, 4], init: arange}
          layer.0.q-proj: {shape: [4], count: 2, init: 10}
        steps:
          - {op: add, in: ["in[1]", "layer.0.q-proj[1]"], out: 输出 1}
        outputs: [输出 1]
        """
    )
    assert result.outputs["输出 1"].tolist() == [14, 15, 16, 17]


DYNAMIC = """
    tensors: {rows: {shape: [4, 8], init: arange, memory: host}}
    steps:
      - {create_tensor: x, shape: [-1, 8], ranges: [[1, 4]]}
      - {create_tensor: y, shape: [-1, 8]}
      - {bind: x, shape: [%d, 8]}
      - {memcpy: "rows[0:3]", to: x}
      - {op: neg, in: x, out: y}
    outputs: [y]
"""


def test_dynamic_dimensions_take_sizes_within_their_ranges(simulate):
    assert np.array_equal(simulate(DYNAMIC % 3).outputs["y"], -np.arange(24).reshape(3, 8))
    with pytest.raises(ob.OpbaseError, match=r"w.yaml:5: shape \[5, 8\] does not fit"):
        simulate(DYNAMIC % 5)


@pytest.mark.parametrize(
    ("op", "typed", "plain"),
    [
        ("matmul", "l1: [256 / 4, 1.28e2, 64], cores: 2.0", "l1: [64, 128, 64], cores: 2"),
        ("add", "tile: 4e3, buffers: 2 / 2", "tile: 4000, buffers: 1"),
    ],
)
def test_a_tiling_takes_arithmetic_that_comes_out_whole(simulate, op, typed, plain):
    text = "tensors: {x: {shape: [512, 512]}}\nsteps: [{op: %s, in: [x, x], out: y, tiling: {%s}}]"
    times = [simulate(text % (op, tiling), values=False).time_us for tiling in (typed, plain, "")]
    assert times[0] == times[1] != times[2]
