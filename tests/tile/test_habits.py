"""What an author brings from Python and NumPy either means the same here, or is refused."""

import numpy as np
import pytest

import opbase.tile as tk

X = np.arange(1, 33, dtype=np.float32).reshape(4, 8)


def ub(view):
    return tk.copy(view, tk.UB())


def factors(dtype):
    ones = tk.constant((16, 32), dtype, lambda: np.full((16, 32), 4))
    acc = tk.alloc(tk.L0C(), (16, 16), tk.accumulator_dtype(dtype))
    return acc, tk.copy(ones, tk.L0A()), tk.copy(ones.T, tk.L0B())


def inverted_variable(x, out):
    done = tk.var(False)
    with tk.when(~done.value | (tk.load(x[0, 0]) < 0)):  # here
        tk.copy(ub(x), out)


def when_in_an_if(x, out):
    if tk.when(tk.load(x[0, 0]) > 9):  # here
        tk.copy(ub(x), out)


def when_by_itself(x, out):
    tk.when(tk.load(x[0, 0]) > 9)  # here
    tk.copy(ub(x), out)


def else_after_a_break(x, out):
    for i in tk.loop(4):  # here
        with tk.when(i == 2):
            tk.break_()
    else:
        tk.copy(ub(x), out)


def output_assigned(x, out):
    out = ub(x) * 2.0  # here  # noqa: F841


def generator(x, out):  # here
    yield tk.copy(ub(x), out)


def index_after_its_loop(x, out):
    for i in tk.loop(4):
        tk.copy(ub(x[i]), out[i])
    tk.copy(ub(x[0]), out[i])  # here


def scalar_of_an_earlier_loop(x, out):
    count = tk.var(0.0)
    for _ in tk.loop(4):
        last = count.value
        count.value += 1
    for j in tk.loop(4):
        tk.store(out[j, 0], last)  # here


def slice_end_of_both_signs(x, out):
    for i in tk.loop(3):
        tk.copy(ub(x[: i - 1]), out[: i - 1])  # here


def range_that_does_not_hold(x, out):
    for i in tk.loop(4):
        tk.store(out[i, 0], tk.bounded(i, 0, 2) > 2)  # here


def nested_list(x, out):
    for i in tk.loop(2):
        tk.store(out[i, 0], tk.lookup([[1, 2], [3, 4]], i))  # here


def element_past_the_end(x, out):
    for i in tk.loop(3):
        tk.store(out[i, 0], tk.load(x[0, 4 * i : 4 * i + 1]))  # here


def copy_to_narrower_tiles(x, out):
    for i in tk.grid(2):
        tk.copy(ub(x.tiles(3, 8)[i, 0]), out.tiles(2, 8)[i, 0])  # here


def operand_of_another_tiling(x, out):
    for i in tk.grid(2):
        ub(x.tiles(3, 8)[i, 0]) + ub(x[:2])  # here


def dtype_that_the_target_lacks(x, out):
    tk.copy(ub(x), out, dtype=tk.f16)  # here


def range_past_its_dtype(x, out):
    tk.arange(8, tk.i16, 32765)  # here


def table_of_another_shape(x, out):
    tk.copy(ub(tk.constant((4, 8), tk.f32, lambda: X.T)), out)  # here


def table_of_fractions(x, out):
    tk.copy(tk.cast(ub(tk.constant((4, 8), tk.i32, lambda: X / 2)), tk.f32), out)  # here


def bias_that_nothing_starts_from(x, out):
    tk.mmad(*factors(tk.f16), bias=tk.copy(x.reshape(-1)[:16], tk.L1()))  # here


def short_bias(x, out):
    tk.mmad(*factors(tk.f16), init=True, bias=tk.copy(x[0], tk.L1()))  # here


def float_bias_of_integers(x, out):
    tk.mmad(*factors(tk.i8), init=True, bias=tk.copy(x.reshape(-1)[:16], tk.L1()))  # here


@pytest.mark.parametrize(
    ("kernel", "remedy"),
    [
        (inverted_variable, "== 0"),
        (when_in_an_if, "with tk.when"),
        (when_by_itself, "with tk.when"),
        (else_after_a_break, "`else` would always run"),
        (output_assigned, r"tk.copy\(tile, out\)"),
        (generator, "yield"),
        (index_after_its_loop, "with tk.var"),
        (scalar_of_an_earlier_loop, "with tk.var"),
        (slice_end_of_both_signs, "ends at -1"),
        (range_that_does_not_hold, "3 is out of range"),
        (nested_list, "flat list"),
        (element_past_the_end, "slice is empty"),
        (copy_to_narrower_tiles, "same tile sizes"),
        (operand_of_another_tiling, "same tile sizes"),
        (dtype_that_the_target_lacks, "not float16"),
        (range_past_its_dtype, "cannot hold 32772"),
        (table_of_another_shape, "has the shape"),
        (table_of_fractions, "int32 cannot hold"),
        (bias_that_nothing_starts_from, "init="),
        (short_bias, "no bias for 16 columns"),
        (float_bias_of_integers, "columns of int32"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_would_mean_something_else_is_refused_at_its_line(refused_here, kernel, remedy):
    refused_here(kernel, X, remedy)


def test_a_loaded_bool_is_a_condition(values_of):
    def kernel(mask, out):
        for i in tk.grid(4):
            with tk.when(~tk.load(mask[i], assume=0)):
                tk.store(out[i], 1)

    mask = np.array([True, False, False, True])
    assert values_of(kernel, [mask], np.zeros(4, np.int32)).tolist() == [0, 1, 1, 0]


def test_a_negative_symbol_ends_a_slice_from_the_end(values_of):
    def kernel(x, out):
        for i in tk.loop(4):
            tk.copy(ub(x[:-i]), out[i, :-i])

    expected = np.zeros((4, 4, 8), np.float32)
    for i in range(4):
        expected[i, :-i] = X[:-i]
    np.testing.assert_array_equal(values_of(kernel, [X], 0 * expected), expected)


def test_each_table_of_a_python_loop_is_its_own(values_of):
    def kernel(out):
        for row in range(4):
            tk.copy(ub(tk.constant((8,), tk.f32, lambda: X[row])), out[row])  # noqa: B023

    np.testing.assert_array_equal(values_of(kernel, [], 0 * X), X)


@pytest.mark.parametrize(("dtype", "most"), [("int8", 127), ("uint8", 255), ("int16", 32767)])
def test_narrow_integers_saturate_on_the_way_out_of_l0c(values_of, dtype, most):
    def kernel(out):
        acc, a, b = factors(tk.f16)
        tk.mmad(acc, a, b, init=True)
        tk.copy(acc, out, scale=100.0)

    assert (values_of(kernel, [], np.zeros((16, 16), dtype)) == most).all()
