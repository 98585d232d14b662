"""What the language refuses, with the kernel's line and the way out."""

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk


def python_branch(x, out):
    for i in tk.grid(4):
        if i == 0:
            tk.copy(tk.copy(x, tk.UB()), out)


def python_range(x, out):
    for i in tk.grid(4):
        list(range(i))


def early_break(x, out):
    for _ in tk.loop(4):
        break


def tile_outlives_loop(x, out):
    for _ in tk.loop(4):
        tile = tk.copy(x, tk.UB())
    tk.copy(tile, out)


def state_across_grid(x, out):
    total = tk.full(tk.UB(), (64,), 0.0, tk.f32)
    for _ in tk.grid(4):
        tk.add(total, 1.0, out=total)


def compute_in_global_memory(x, out):
    tk.copy(x + 1.0, out)


def converting_copy(x, out):
    tk.copy(x, tk.alloc(tk.UB(), (64,), tk.f16))


def mismatched_shapes(x, out):
    tk.copy(tk.copy(x[:32], tk.UB()), out)


def too_few_slots(x, out):
    for _ in tk.loop(4):
        tk.copy(x, tk.UB()).earlier()


def nested_grid(x, out):
    for _ in tk.grid(2):
        list(tk.grid(2))


def carried_by_assignment(x, out):
    total = ub(x)
    for _ in tk.loop(4):
        total = tk.exp(total + 1.0)
        tk.copy(total, out)


def assignment(x, out):
    out[:] = ub(x)


def earlier_grid_point(x, out):
    for _ in tk.grid(4):
        tk.copy(x, tk.UB(2)).earlier()


def fixed_shape_of_an_edge_tile(x, out):
    for i in tk.loop(2):
        tk.copy(x.tiles(48)[i].reshape(6, 8), out.tiles(48)[i].reshape(6, 8))


def flattened_with_gaps(x, out):
    for i in tk.loop(2):
        x.reshape(4, 16)[:, : 16 - 8 * i].reshape(-1)


def ub(view):
    return tk.copy(view, tk.UB())


@pytest.mark.parametrize(
    ("kernel", "remedy"),
    [
        (python_branch, "tk.when"),
        (python_range, "tk.loop"),
        (early_break, "cannot end early"),
        (tile_outlives_loop, "tk.alloc a tile before it"),
        (state_across_grid, "accumulate in a tk.loop"),
        (compute_in_global_memory, "tk.copy it there first"),
        (converting_copy, "tk.cast"),
        (mismatched_shapes, "do not match"),
        (too_few_slots, "needs 2 slots"),
        (nested_grid, "cannot be inside a loop"),
        (carried_by_assignment, "out=total"),
        (lambda x, out: [x[i + 1] for i in tk.loop(64)], "index 64 is out of range"),
        (assignment, "use tk.copy"),
        (earlier_grid_point, "in a tk.loop instead"),
        (fixed_shape_of_an_edge_tile, "clips at an edge"),
        (flattened_with_gaps, "gaps between its rows"),
        (lambda x, out: ub(x) + 1.0, "tk.copy it to the output"),
        (lambda x, out: tk.copy(ub(out), x), "writes its input x"),
        (lambda x, out: max(ub(x), 0.0), "tk.maximum"),
        (lambda x, out: tk.exp(ub(out), ub(x)), "takes 1 operand, not 2"),
        (lambda x, out: ub(x) + np.ones(64), "pass an array as an input"),
        (lambda x, out: tk.cast(ub(x), tk.i32) * 0.5, "0.5 is no int32"),
        (lambda x, out: tk.reduce_sum(ub(x).reshape(8, 8), out=ub(x)), "does not go into"),
        (lambda x, out: tk.fill(ub(x).broadcast_to(2, 64), 0.0), "cannot be written"),
        (lambda x, out: [*x.tiles(8)], "tk.grid"),
        (lambda x, out: [*tk.grid(64 / 8)], "tk.ceil_div"),
        (lambda x, out: [x[i / 2] for i in tk.loop(4)], "tk.ceil_div"),
        (lambda x, out: x[ub(x)], "tk.load"),
    ],
)
def test_the_message_gives_the_line_and_the_remedy(values_of, kernel, remedy):
    x = np.zeros(64, np.float32)
    with pytest.raises(ob.OpbaseError, match=remedy) as caught:
        values_of(kernel, [x], x, values=False)
    assert "test_mistakes.py:" in str(caught.value)
