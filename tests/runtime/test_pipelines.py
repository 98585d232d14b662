from itertools import pairwise

import numpy as np
import pytest

import opbase as ob


def double_through_the_device(chunks, depth, serial=False):
    """Prepare, upload, add, download and collect. Returns the results and the time."""
    results = []
    with ob.Device() as device:
        staged, uploaded, doubled, downloaded = (
            [ob.create_tensor([4096], "float32", memory=memory) for _ in range(depth)]
            for memory in ("pinned", "ddr", "ddr", "pinned")
        )
        pipeline = ob.create_pipeline(chunks, depth)
        works = {
            "prepare": lambda c, s: ob.host_write(staged[s], np.full(4096, c, np.float32)),
            "upload": lambda c, s: ob.memcpy_h2d_async(uploaded[s], staged[s]),
            "add": lambda c, s: ob.ops.add(uploaded[s], uploaded[s], out=doubled[s]),
            "download": lambda c, s: ob.memcpy_d2h_async(downloaded[s], doubled[s]),
            "collect": lambda c, s: results.append(downloaded[s].numpy()),
        }
        chain(pipeline, works, on_host={"prepare", "collect"})
        ob.pipeline_run(pipeline, serial=serial)
        return results, device.now_us


def chain(pipeline, works, on_host=()):
    stages = [ob.add_stage(pipeline, n, work, host=n in on_host) for n, work in works.items()]
    for before, after in pairwise(stages):
        ob.add_dependency(before, after)
    return stages


@pytest.mark.parametrize("depth", [1, 2, 3, 9])
@pytest.mark.parametrize("serial", [False, True])
def test_every_chunk_arrives_in_order(depth, serial):
    results, _ = double_through_the_device(7, depth, serial)
    assert [set(result) for result in results] == [{2 * chunk} for chunk in range(7)]


def four_equal_stages(depth, serial=False):
    """The time of 15 chunks, in units of one stage."""
    size = 256 << 20
    with ob.Device(values=False) as device:
        chip = device.chip
        stage_us = size / chip.host_link.bandwidth
        moved = round(stage_us * chip.ddr.bandwidth / 40)
        host, on_chip = ob.malloc_host(size), ob.malloc(size)
        back, result = ob.malloc_host(size), ob.malloc(size)
        source, target = ob.malloc(moved), ob.malloc(moved)
        start = device.now_us
        ob.memcpy_d2d(target, source)
        copies = round(stage_us / (device.now_us - start))
        pipeline = ob.create_pipeline(15, depth)
        works = {
            "prepare": lambda c, s: ob.host_work("prepare", stage_us),
            "upload": lambda c, s: ob.memcpy_h2d_async(on_chip, host),
            "move": lambda c, s: [ob.memcpy_d2d_async(target, source) for _ in range(copies)],
            "download": lambda c, s: ob.memcpy_d2h_async(back, result),
        }
        chain(pipeline, works, on_host={"prepare"})
        start = device.now_us
        ob.pipeline_run(pipeline, serial=serial)
        return (device.now_us - start) / stage_us


def test_four_equal_stages_overlap_fully_with_two_buffers():
    assert four_equal_stages(2, serial=True) == pytest.approx(4 * 15, rel=0.03)
    assert four_equal_stages(2) == pytest.approx(15 + 3, rel=0.05)


def test_with_one_buffer_a_stage_alternates_with_its_neighbours():
    assert four_equal_stages(1) == pytest.approx(2 * 15 + 2, rel=0.05)


def diamond(join_waits_for_right):
    values = np.arange(64, dtype=np.float32)
    with ob.Device():
        x = ob.ops.relu(ob.from_numpy(values))
        top, left, right = ([ob.create_tensor([16], "float32") for _ in "ab"] for _ in range(3))
        out = ob.create_tensor([4, 16], "float32")
        pipeline = ob.create_pipeline(chunks=4)
        works = {
            "top": lambda c, s: ob.ops.copy(x[16 * c : 16 * c + 16], out=top[s]),
            "left": lambda c, s: ob.ops.add(top[s], top[s], out=left[s]),
            "join": lambda c, s: ob.ops.add(left[s], right[s], out=out[c]),
        }
        side = ob.add_stage(pipeline, "right", lambda c, s: ob.ops.relu(top[s], out=right[s]))
        first, _, join = chain(pipeline, works)
        ob.add_dependency(first, side)
        if join_waits_for_right:
            ob.add_dependency(side, join)
        ob.pipeline_run(pipeline)
        np.testing.assert_array_equal(out.numpy().ravel(), 3 * values)


def test_a_diamond_follows_the_default_stream_and_joins_its_branches():
    diamond(join_waits_for_right=True)


def test_a_missing_dependency_is_a_race():
    with pytest.raises(ob.OpbaseError, match=r"stream 'join'.*stream 'right'") as raised:
        diamond(join_waits_for_right=False)
    assert raised.value.status == ob.Status.RACE


def test_a_cycle_is_refused_and_leaves_the_pipeline_usable():
    ran = []
    with ob.Device():
        pipeline = ob.create_pipeline()
        a, _, c = chain(pipeline, {name: lambda c, s, n=name: ran.append(n) for name in "abc"})
        with pytest.raises(ob.OpbaseError, match="a → b → c → a") as raised:
            ob.add_dependency(c, a)
        ob.pipeline_run(pipeline)
    assert raised.value.status == ob.Status.DEADLOCK
    assert ran == ["a", "b", "c"]


def test_an_operator_is_a_stage():
    with ob.Device() as device:
        total, op = ob.from_numpy(np.ones(8, np.float32)), ob.create_op("add")
        for index in (0, 1):
            ob.set_input(op, index, total)
        ob.set_output(op, 0, total)
        pipeline = ob.create_pipeline(chunks=5)
        ob.add_stage(pipeline, "double", op)
        ob.pipeline_run(pipeline)
        assert set(total.numpy()) == {32}
        assert {span.stream for span in device.trace.kernels} == {"double"}
