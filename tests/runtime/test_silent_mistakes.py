"""Calls that could pass for right: each gives the right value, says "not checked", or raises."""

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk
from opbase.ops.elementwise import Elementwise
from opbase.runtime.calls.operators import call_operator


def run(folder, text, **options):
    (folder / "workload.yaml").write_text(text)
    return ob.run_workload(ob.load_workload(folder / "workload.yaml"), **options)


class Unreferenced(Elementwise):
    name = "unreferenced"

    def apply(self, x):
        return tk.exp(x)


@pytest.mark.parametrize("fused", [False, True])
def test_an_operator_with_no_reference_is_not_checked(fused):
    with ob.Device(check=True) as device:
        x = ob.ops.relu(ob.from_numpy(np.ones(64, "f4")))
        ob.synchronize()
        assert device.verified is True
        with ob.Graph(fuse=fused) as graph:
            graph.keep(ob.ops.relu(*call_operator(Unreferenced(), [x])))
        graph.replay()
    assert graph.report.kernels == (1 if fused else 2)
    assert device.verified is None
    assert "is not checked: it has no reference" in next(iter(device.checks.unchecked))


@pytest.mark.parametrize("values", [True, False])
def test_a_copy_never_takes_bytes_for_another_dtype(values):
    with ob.Device(values=values):
        halves, brains = (ob.create_tensor([4], dtype) for dtype in ("float16", "bfloat16"))
        ob.memcpy_h2d(halves, np.ones(4, "f2"))
        for copy, target, source in (
            (ob.memcpy_d2d, brains, halves),
            (ob.memcpy_h2d_async, brains, np.ones(4, "f2")),
            (ob.memcpy_h2d, halves, np.ones(4, "u1")),
            (ob.memcpy_d2h, np.empty(2, "f4"), halves),
        ):
            with pytest.raises(ob.OpbaseError, match="give both sides one dtype"):
                copy(target, source)
        ob.memcpy_d2d(brains.buffer, halves)
        ob.memcpy_d2h(raw := np.zeros(8, "u1"), brains)
    assert raw.view("f2").tolist() == [float(values)] * 4


@pytest.mark.parametrize(
    "step", ["{memcpy: h, to: y}", "{host: a, reads: h, writes: p, copies: on}"]
)
def test_nor_does_a_copy_in_a_workload(tmp_path, step):
    text = f"""
    tensors:
      h: {{shape: [4], memory: host}}
      p: {{shape: [4], memory: pinned, dtype: bfloat16}}
      y: {{shape: [4], dtype: bfloat16}}
    steps: [{step}]
    """
    with pytest.raises(ob.OpbaseError, match="bytes of float16 values for bfloat16"):
        run(tmp_path, text)


def test_random_operators_with_no_seed_differ_and_repeat_from_run_to_run():
    def draws():
        with ob.Device(check=True) as device:
            x = ob.from_numpy(np.ones(256, "f4"))
            results = [ob.ops.dropout(x), ob.ops.dropout(x), ob.ops.dropout(x, seed=5)]
            results += [ob.ops.dropout(x, seed=5), ob.ops.bernoulli(shape=[256])]
            masks = [(result.numpy() == 0).tobytes() for result in results]
        assert device.verified
        return masks

    masks = draws()
    assert masks == draws() and masks[2] == masks[3] and len(set(masks)) == 4


def test_derived_params_follow_loop_indices_and_the_rank(tmp_path):
    text = """
    ranks: 2
    params: {i: 0, j: 0, rank: 0, k: i + 1, both: 10 * k + j, mine: 100 * rank}
    tensors: {x: {shape: [1], init: zeros, dtype: int32}}
    steps:
      - repeat: 3
        steps: [{repeat: 2, index: j, steps: [{op: add, in: x, out: x, attrs: {scalar: both}}]}]
      - {op: add, in: x, out: x, attrs: {scalar: k + mine}}
      - {op: all_reduce, in: x, out: total}
    outputs: [x, total]
    """
    outputs = run(tmp_path, text).variants["default"].outputs
    own = (10 + 11 + 20 + 21 + 30 + 31) + 1
    assert (outputs["x"][0], outputs["total"][0]) == (own, 2 * own + 100)


def test_output_difference_sees_one_in_a_large_integer(tmp_path):
    from opbase.studies.gates.metrics import compare

    text = """
    params: {n: 9007199254740992}
    tensors: {x: {shape: [1], init: n, dtype: int64}}
    steps: [{op: copy, in: x, out: y}]
    outputs: [y]
    variants: {next: {n: 9007199254740993}}
    """
    assert compare("output_difference", *run(tmp_path, text).variants.values()) == 1


def test_a_tensor_as_a_python_value_is_its_value_or_an_error():
    with ob.Device():
        one, rows = ob.from_numpy(np.ones(1, "f4")), ob.from_numpy(np.arange(6).reshape(3, 2))
        assert ob.ops.equal(one, 1) and not ob.ops.equal(one, 2)
        assert (float(ob.ops.div(one, 4)), int(rows[2, 1]), len(rows)) == (0.25, 5, 3)
        assert [row.numpy().tolist() for row in rows] == [[0, 1], [2, 3], [4, 5]]
        assert one in {one: 1} and one != None  # noqa: E711
        for mistake in (bool, float, lambda x: x == 0, lambda x: x != one, lambda x: 3 in x):
            with pytest.raises(ob.OpbaseError, match=r"\.numpy\(\)"):
                mistake(rows)
