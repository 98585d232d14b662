"""A replay does what running its block again would do, or is an error."""

import gc
import random
from collections import deque
from dataclasses import dataclass
from weakref import proxy

import numpy as np
import pytest
import yaml

import opbase as ob

RESULTS, DECLARED = ["h", "g", "t"], ["x", "y"]


def random_workload(seed):
    """Names are carried, given to other tensors and viewed, in the graph and between replays."""
    choose = random.Random(seed)

    def name():
        return choose.choice([*RESULTS, *RESULTS, *DECLARED, "v"])

    def operator():
        out = choose.choice([*RESULTS, *RESULTS, "y"])
        return choose.choice([
            {"op": "add", "in": [name(), name()], "out": out},
            {"op": "sub", "in": [name(), name()], "out": out},
            {"op": "add", "in": name(), "out": out, "attrs": {"scalar": choose.choice([1, "k"])}},
            {"op": "matmul", "in": [name(), "shift"], "out": out},
            {"op": "dropout", "in": name(), "out": out},
            {"op": "neg", "in": f"{name()}[2]", "out": f"{name()}[1]"},
            {"op": "reshape", "in": name(), "out": out, "attrs": {"shape": [16, 16]}},
            {"create_view": "v", "of": name(), "shape": [16, 16]},
        ])  # fmt: skip

    def between():
        upload = ["synchronize", {"memcpy": "host", "to": name()}]
        replay = [{"replay": "step"}]
        return choose.choice([[operator()], [operator()], upload, replay, replay])

    def some(count):
        return [step for _ in range(choose.randint(1, count)) for step in between()]

    body = [operator() for _ in range(choose.randint(0, 4))]
    body.append({"op": "add", "in": [name(), name()], "out": choose.choice(RESULTS)})
    tensor = {"shape": [16, 16], "dtype": "float32", "init": "arange"}
    return {
        "params": {"captured": True, "i": 0, "k": "i + 2"},
        "tensors": {
            **dict.fromkeys([*DECLARED, "v"], tensor),
            "shift": tensor | {"init": "eye", "scale": -1},
            "host": tensor | {"memory": "host", "scale": 3},
        },
        "steps": [
            *({"op": "add", "in": "x", "out": r, "attrs": {"scalar": ord(r)}} for r in RESULTS),
            {"graph": "captured", "name": "step", "replays": choose.randint(0, 3), "steps": body},
            *some(3),
            {"repeat": 2, "steps": some(4)},
        ],
        "outputs": choose.sample([*RESULTS, *DECLARED, "v"], choose.randint(1, 6)),
        "variants": {"eager": {"captured": False}},
    }


def run(folder, workload, **options):
    text = workload if isinstance(workload, str) else yaml.dump(workload, Dumper=Plain)
    (folder / "workload.yaml").write_text(text)
    return ob.run_workload(ob.load_workload(folder / "workload.yaml"), **options).variants


class Plain(yaml.SafeDumper):
    def ignore_aliases(self, data):
        return True


@pytest.mark.parametrize("seed", [*range(10), 40, 50, 131, 223])
def test_random_workloads_give_what_they_give_eagerly(tmp_path, seed):
    variants = run(tmp_path, random_workload(seed), check=seed % 2 == 0)
    for name, eager in variants["eager"].outputs.items():
        np.testing.assert_array_equal(variants["default"].outputs[name], eager, name)
    assert not variants["default"].mismatches


DOUBLING = """
tensors: {x: {shape: [4], init: ones, dtype: float32}}
steps:
  - {op: copy, in: x, out: h}
  - {graph: true, replays: 5, steps: [{op: mul, in: h, out: h, attrs: {scalar: 2}}]}
outputs: [h]
"""


def test_a_name_is_carried_from_replay_to_replay(tmp_path):
    result = run(tmp_path, DOUBLING)["default"]
    assert result.outputs["h"].tolist() == [32] * 4
    assert [span.name for span in result.trace.spans].count("launch graph") == 5


def test_host_work_is_refused_in_a_graph(tmp_path):
    with pytest.raises(ob.OpbaseError, match=r"host work 'prepare'.* cannot be part of the graph"):
        run(tmp_path, DOUBLING.replace("steps: [{op", "steps: [{host: prepare, time: 1 ms}, {op"))


def ones(*shape):
    return ob.from_numpy(np.ones(shape, "f4"))


def test_a_variable_is_carried_unless_the_program_can_still_feed_it():
    with ob.Device():
        h, state = ones(4), {"sum": ones(4)}
        fed = x = ones(4)
        with ob.Graph() as graph:
            h = ob.ops.mul(h, 2)
            fed = ob.ops.mul(fed, 2)
            state["sum"] = ob.ops.add(state["sum"], h)
        for _ in range(5):
            graph.replay()
        assert [t.numpy()[0] for t in (h, state["sum"], fed)] == [32, 63, 2]
        for tensor in (h, x):
            ob.memcpy_h2d(tensor, np.full(4, 7, "f4"))
        graph.replay()
        assert [t.numpy()[0] for t in (h, state["sum"], fed)] == [14, 77, 14]


def test_variables_that_take_each_others_places_are_carried():
    with ob.Device(check=True) as device:
        a, b, m = ones(1), ones(1), ones(16, 16)
        with ob.Graph() as graph:
            a, b = ob.ops.copy(b), ob.ops.add(a, b)
            m = ob.ops.matmul(m, m)
        for _ in range(3):
            graph.replay()
        assert [t.numpy().flat[0] for t in (a, b, m)] == [3, 5, 16**7]
    assert device.verified


def test_a_tensor_that_only_changes_its_name_is_refused():
    with ob.Device():
        a, b = ones(1), ones(1)
        with pytest.raises(ob.OpbaseError, match="from one name to another"), ob.Graph():
            a, b = b, ob.ops.add(a, b)


@dataclass(slots=True)
class Layer:
    state: object


def test_state_is_carried_deep_inside_a_model():
    with ob.Device():
        model = {"blocks": [Layer({"cells": deque([Layer(ones(1))])})], "gone": proxy(set())}

        def step():
            cell = model["blocks"][0].state["cells"][0]
            cell.state = ob.ops.mul(cell.state, 2)

        with ob.Graph() as graph:
            step()
        for _ in range(5):
            graph.replay()
        assert model["blocks"][0].state["cells"][0].state.item() == 32


def test_each_replay_draws_what_an_eager_launch_would():
    def twice(x):
        return ob.ops.dropout(x), ob.ops.uniform(shape=[64])

    with ob.Device():
        eager = [[t.numpy() for t in twice(ones(64))] for _ in range(3)]
    with ob.Device(check=True) as device:
        x = ones(64)
        with ob.Graph() as graph:
            results = twice(x)
        for wanted in eager:
            graph.replay()
            np.testing.assert_array_equal([t.numpy() for t in results], wanted)
    assert device.verified and not np.array_equal(eager[0][0], eager[1][0])


def test_a_replay_needs_the_shapes_that_it_was_captured_for():
    with ob.Device():
        desc = ob.TensorDesc([-1, 2], "float32", ranges=[ob.ShapeRange(1, 8)])
        x, out = ob.create_tensor(desc), ob.create_tensor(desc)
        ob.memcpy_h2d(x, np.ones((4, 2), "f4"))
        with ob.Graph() as graph:
            ob.ops.neg(x, out=out)
        ob.memcpy_h2d(x, np.ones((1, 2), "f4"))
        with pytest.raises(ob.OpbaseError, match=r"no longer \[4, 2\].*a graph for each shape"):
            graph.replay()
        ob.memcpy_h2d(x, np.full((4, 2), 3, "f4"))
        out.bind([1, 2])
        graph.replay()
        assert out.numpy().tolist() == [[-3, -3]] * 4


@pytest.mark.parametrize(
    "once_only",
    [
        lambda x: ob.memcpy_h2d(x, np.zeros(4, "f4")),
        lambda x: x.numpy(),
        lambda x: ob.ops.add(total := ones(4), x, out=total),
    ],
)
def test_what_a_replay_would_leave_out_is_refused(once_only):
    with ob.Device():
        x = ones(4)
        with pytest.raises(ob.OpbaseError, match="before"), ob.Graph():
            once_only(x)
            ob.ops.relu(x)


def test_preloading_never_stacks_weights_that_are_still_being_written():
    with ob.Device():
        x, *weights = (ob.from_numpy(np.ones((n, 64), "f2")) for n in (128, 64, 64, 64))
        with ob.Graph() as graph:
            q, _k, _v = (ob.ops.matmul(x, weight) for weight in weights)
        assert "qkv_matmul" in str(graph.report)
        ob.ops.mul(weights[0], 2, out=weights[0])
        ob.record_event(ob.create_event())
        graph.preload()
        graph.replay()
        assert q.numpy()[0, 0] == 128


def test_garbage_that_refers_to_a_result_does_not_keep_it_from_fusing():
    def step(x):
        cycle = [ob.ops.relu(x)]
        cycle.append(cycle)
        return ob.ops.exp(cycle[0])

    gc.disable()
    try:
        with ob.Device():
            x = ones(64)
            with ob.Graph() as graph:
                _y = step(x)
    finally:
        gc.enable()
    assert graph.report.kernels == 1


def test_a_result_whose_name_is_no_plain_word_outlives_the_graph(tmp_path):
    steps = [
        {"op": "relu", "in": "x", "out": "layer0.y"},
        {"graph": True, "steps": [{"op": "add", "in": ["x", "x"], "out": "layer0.y"}]},
    ]
    data = {"tensors": {"x": {"shape": [16], "init": 1}}, "steps": steps, "outputs": ["layer0.y"]}
    (tmp_path / "dotted.yaml").write_text(yaml.safe_dump(data))
    result = ob.run_workload(ob.load_workload(tmp_path / "dotted.yaml"))
    assert (result.variants["default"].outputs["layer0.y"] == 2).all()


@pytest.mark.parametrize(("count", "captures", "total"), [(2, 1, 3 * 1), ("i + 1", 3, 0 + 1 + 3)])
def test_only_an_outer_index_that_the_steps_see_makes_a_new_capture(
    tmp_path, monkeypatch, count, captures, total
):
    inner = {"op": "add", "in": "x", "out": "x", "attrs": {"scalar": "i"}}
    graph = {
        "graph": True,
        "name": "g",
        "replays": 0,
        "steps": [{"repeat": count, "steps": [inner]}],
    }
    steps = [{"repeat": 1, "steps": [graph]}, {"repeat": 3, "steps": [{"replay": "g"}]}]
    data = {"tensors": {"x": {"shape": [16], "init": 0}}, "steps": steps, "outputs": ["x"]}
    (tmp_path / "loops.yaml").write_text(yaml.safe_dump(data))
    made, enter = set(), ob.Graph.__enter__
    monkeypatch.setattr(ob.Graph, "__enter__", lambda self: made.add(self) or enter(self))
    workload = ob.load_workload(tmp_path / "loops.yaml")
    ob.run_workload(workload, values=False)
    assert len(made) == captures
    assert (ob.run_workload(workload).variants["default"].outputs["x"] == total).all()


def test_long_lists_of_numbers_hide_no_carried_tensor():
    with ob.Device():
        _tokens = [[*range(15_000)] for _ in range(3)]
        state = {"layers": [{"h": ob.from_numpy(np.ones(16, np.float32))}]}
        with ob.Graph() as graph:
            state["layers"][0]["h"] = ob.ops.mul(state["layers"][0]["h"], 2.0)
        for _ in range(3):
            graph.replay()
        assert (state["layers"][0]["h"].numpy() == 8).all()
