"""Capturing and replaying graphs, and planning their memory."""

import itertools
import random

import numpy as np
import pytest

import opbase as ob
from opbase.frontends.workload import load_workload, run_workload
from opbase.graph.memory.packing import LiveRange, extent, most_alive, pack

MIB = 1 << 20
X = np.linspace(-1, 1, 256, dtype=np.float32)


@pytest.fixture
def device():
    with ob.Device(check=True) as device:
        yield device
    assert not device.mismatches


def test_a_replay_reads_what_its_inputs_then_hold(device):
    x = ob.from_numpy(X)
    with ob.Graph() as graph:
        y = ob.ops.mul(ob.ops.exp(x), ob.from_numpy(X))
    assert not device.trace.kernels
    for values in (X, 2 * X):
        ob.memcpy_h2d(x, values)
        graph.replay()
        np.testing.assert_allclose(y.numpy(), np.exp(values) * X, rtol=1e-6)


def test_a_replay_costs_the_host_one_launch():
    with ob.Device(values=False) as device:
        x = ob.create_tensor([256], "float16")
        with ob.Graph(fuse=False) as graph:
            for _ in range(50):
                x = ob.ops.exp(x)
        start = device.now_us
        graph.replay()
        assert device.now_us - start == pytest.approx(device.chip.host.launch)
        ob.synchronize()
        assert len(device.trace.kernels) == 50


def test_results_that_are_held_survive_unless_others_are_kept(device):
    x = ob.from_numpy(X)
    with ob.Graph() as holding:
        inner = ob.ops.exp(x)
        ob.ops.relu(inner)
    holding.replay()
    np.testing.assert_allclose(inner.numpy(), np.exp(X), rtol=1e-6)
    with ob.Graph() as keeping:
        inner = ob.ops.exp(x)
        keeping.keep(ob.ops.relu(inner))
    assert (holding.report.kernels, keeping.report.kernels) == (2, 1)
    with pytest.raises(ob.OpbaseError, match="see keep"):
        inner.numpy()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: ob.ops.exp(x).numpy(), "cannot be part of the graph"),
        (lambda x: (ob.ops.exp(x), ob.memcpy_h2d(x, X)), "cannot be part of the graph"),
        (lambda x: ob.ops.exp(x, stream=ob.create_stream()), "name no stream"),
        (lambda x: (ob.ops.exp(x), ob.free(x)), "free it after the last replay"),
        (lambda x: (ob.ops.exp(x[:9], out=x[:9]), ob.ops.exp(x), ob.free(x)), "free it after"),
        (lambda x: ob.Graph().__enter__(), "do not nest"),
        (lambda x: ob.Graph(fuze=False), "did you mean 'fuse'"),
        (lambda x: None, "has no operators"),
    ],
)
def test_mistakes_are_named_and_leave_the_device_usable(device, mistake, message):
    x = ob.from_numpy(X)
    with pytest.raises(ob.OpbaseError, match=message), ob.Graph():
        mistake(x)
    assert np.array_equal(ob.ops.relu(ob.from_numpy(X)).numpy(), np.maximum(X, 0))


def test_a_replay_races_with_unordered_work_on_its_inputs():
    with ob.Device(values=False):
        x = ob.create_tensor([256], "float16")
        with ob.Graph() as graph:
            ob.ops.exp(x)
        graph.replay()
        with pytest.raises(ob.OpbaseError, match="write-after-read race"):
            ob.ops.relu(x, out=x, stream=ob.create_stream())


def test_collectives_are_barriers_in_a_graph():
    graphs, results = [], []
    with ob.Cluster(ranks=2) as cluster:
        for rank in cluster:
            x = ob.from_numpy(X * (rank + 1))
            with ob.Graph() as graph:
                total = ob.ops.all_reduce(ob.ops.relu(ob.ops.add(x, x)))
                results.append(ob.ops.mul(ob.ops.exp(total), x))
            graphs.append(graph)
        for graph in graphs * 2:
            graph.replay()
        for rank in cluster:
            wanted = np.exp(np.maximum(6 * X, 0)) * X * (rank + 1)
            np.testing.assert_allclose(results[rank].numpy(), wanted, rtol=1e-5)
    assert graphs[0].report.kernels == 3


@pytest.mark.parametrize(("plan_memory", "planned"), [(True, 3), (False, 10)])
def test_a_chain_needs_two_intermediates_and_its_output(plan_memory, planned):
    with ob.Device(values=False) as device:
        steps = [ob.create_tensor([MIB // 2], "float16")]
        with ob.Graph(fuse=False, plan_memory=plan_memory) as graph:
            for _ in range(10):
                steps.append(ob.ops.exp(steps[-1]))
            graph.keep(steps[-1])
        graph.replay()
    assert graph.report.memory == (10 * MIB, planned * MIB, 3 * MIB)
    assert device.memory.peak_bytes == (1 + planned) * MIB


@pytest.mark.parametrize("seed", range(10))
def test_packed_blocks_never_share_bytes_while_alive(seed):
    choose = random.Random(seed)
    blocks = [LiveRange(choose.randint(1, 99), n, n + choose.randint(1, 12)) for n in range(100)]
    offsets = pack(blocks)
    for step in range(100):
        alive = sorted(
            (o, o + b.size) for o, b in zip(offsets, blocks, strict=True) if b.start <= step < b.end
        )
        assert all(first[1] <= second[0] for first, second in itertools.pairwise(alive))
    assert most_alive(blocks) <= extent(blocks, offsets) <= 1.2 * most_alive(blocks)


WORKLOAD = """
params: {captured: true, fuse: true}
tensors:
  x: {shape: [64, 64], init: ones}
  twos: {shape: [64, 64], init: 2, memory: host}
steps:
  - graph: captured
    name: step
    optimize: {fuse: fuse}
    steps:
      - {op: add, in: [x, x], out: double}
      - {op: mul, in: [double, x], out: square}
      - {op: relu, in: square, out: inner}
  - synchronize
  - {memcpy: twos, to: x}
  - replay: step
  - {op: add, in: [inner, x], out: y}
outputs: [y]
variants:
  eager: {captured: false}
  unfused: {fuse: false}
"""


def test_a_workload_captures_and_replays(tmp_path):
    (tmp_path / "graph.yaml").write_text(WORKLOAD)
    variants = run_workload(load_workload(tmp_path / "graph.yaml")).variants
    assert all(v.verified and (v.outputs["y"] == 10).all() for v in variants.values())
    assert [len(variant.trace.kernels) for variant in variants.values()] == [3, 7, 7]
    assert "add, mul, relu -> fused_add_mul_relu" in "\n".join(variants["default"].notes)
