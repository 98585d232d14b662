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
    ],
)
def test_the_message_gives_the_line_and_the_remedy(values_of, kernel, remedy):
    x = np.zeros(64, np.float32)
    with pytest.raises(ob.OpbaseError, match=remedy) as caught:
        values_of(kernel, [x], x)
    assert "test_mistakes.py:" in str(caught.value)
