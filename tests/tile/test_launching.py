"""A user's own kernel, from the launch to what it leaves in memory."""

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk


def accumulate(x, out):
    tk.copy(tk.copy(x.reshape(-1), tk.UB()), out.reshape(-1), atomic=True)


def test_what_a_kernel_leaves_unwritten_is_not_zero():
    with ob.Device():
        x, out = ob.from_numpy(np.ones(64, np.float32)), ob.create_tensor([64], "float32")
        ob.launch_kernel(lambda x, out: tk.copy(x[:48], out[:48]), x, out=out)
        np.testing.assert_array_equal(out, [1] * 48 + [np.nan] * 16)


def test_adding_to_an_output_needs_values_in_it():
    with pytest.raises(ob.OpbaseError, match="never written"), ob.Device():
        x = ob.from_numpy(np.ones(64, np.float32))
        ob.launch_kernel(accumulate, x, out=ob.create_tensor([64], "float32"))


def test_an_output_keeps_its_values_on_the_way_through_a_temporary(normal):
    x = normal(8, 16)
    with ob.Device():
        both = ob.from_numpy(x)
        ob.launch_kernel(accumulate, both[:, 8:], out=both[:, :8])
        np.testing.assert_array_equal(both[:, :8], x[:, :8] + x[:, 8:])


def test_a_load_sees_what_the_kernel_has_just_written(values_of, normal):
    def reverse_pairs(x, out):
        positions = tk.scratch((4, 8), tk.i32)
        for i in tk.grid(4):
            for k in tk.loop(2):
                tk.copy(tk.full(tk.UB(), (1,), 2 * i + 1 - k, tk.i32), positions[i, :1])
                tk.copy(x[tk.load(positions[i, 0], most=7)], out[2 * i + k])

    x = normal(8, 16)
    np.testing.assert_array_equal(values_of(reverse_pairs, [x], x), x[np.arange(8) ^ 1])


def test_a_tile_updated_in_place_carries_through_a_loop(values_of):
    def running_sum(x, out):
        total = tk.full(tk.UB(), (8,), 0.0, tk.f32)
        for k in tk.loop(4):
            total += tk.copy(x[k], tk.UB())
            tk.copy(total, out[k])

    x = np.arange(32, dtype=np.float32).reshape(4, 8)
    np.testing.assert_array_equal(values_of(running_sum, [x], x), x.cumsum(0))


def test_an_edge_tile_reshapes_by_its_own_sizes(values_of, normal):
    def through_rows(x, out):
        for i in tk.grid(2):
            tile = tk.copy(x.tiles(4, 2, 8)[i, 0, 0], tk.UB())
            tk.add(tile.reshape(tile.shape[0], -1), 1.0, out=tile.reshape(-1, 16))
            tk.copy(tile, out.tiles(4, 2, 8)[i, 0, 0])

    x = normal(7, 2, 8)
    np.testing.assert_array_equal(values_of(through_rows, [x], x), x + 1)


def test_attributes_that_python_holds_equal_are_told_apart():
    with ob.Device():
        one = ob.from_numpy(np.ones(1, np.float32))
        assert [ob.ops.div(one, scalar=zero).numpy()[0] for zero in (0.0, -0.0)] == [
            np.inf,
            -np.inf,
        ]
        ob.ops.sum(one, axis=0)
        with pytest.raises(ob.OpbaseError, match="axis"):
            ob.ops.sum(one, axis=0.0)


def test_a_users_kernel_is_not_fused_for_its_name(normal):
    def relu(x, out):
        tk.copy(-tk.copy(x, tk.UB()), out)

    x = normal(32, 32)
    with ob.Device():
        a, out = ob.from_numpy(x), ob.create_tensor([32, 32], "float32")
        with ob.Graph() as graph:
            ob.launch_kernel(relu, ob.ops.matmul(a, a), out=out)
        graph.replay()
        np.testing.assert_allclose(out, -(x @ x), atol=1e-4)


def test_a_bad_index_in_the_data_names_the_launch():
    with pytest.raises(ob.OpbaseError, match=r"launched at .*test_launching.py"), ob.Device():
        ids = ob.from_numpy(np.array([9], np.int32))
        ob.ops.gather(ob.from_numpy(np.ones((4, 8), np.float32)), ids, axis=0)


def test_a_layout_may_be_given_as_a_list_and_the_name_of_a_dtype():
    assert ob.Layout.dense([np.int64(3), 1], "float32") == (
        (3, 1),
        tk.f32,
        (1, 1),
        ob.Format.ND,
        512,
    )


def test_calling_a_kernel_says_how_to_launch_it():
    with ob.Device(), pytest.raises(ob.OpbaseError, match=r"ob.launch_kernel\(accumulate, "):
        tk.kernel(accumulate)(*[ob.create_tensor([8], "float32")] * 2)
