"""A value that does not exist is an error where it reaches a result, and harmless elsewhere."""

import operator
import sys

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk

X = np.arange(32, dtype=np.float32).reshape(4, 8)
COUNTS = np.array([3, 0, 2, 1], np.int32)
PARTIAL = [operator.floordiv, operator.mod]


def ub(view):
    return tk.copy(view, tk.UB())


def loaded(counts, i):
    return tk.load(counts[i], assume=1)


DIVISORS = {
    "loaded": loaded,
    "index": lambda counts, i: i,
    "zero or one": lambda counts, i: i % 2,
    "variable": lambda counts, i: tk.var(loaded(counts, i)).value,
    "from a tile": lambda counts, i: tk.load(ub(counts)[i], assume=1),
    "plain": lambda counts, i: 0,
}
USES = {
    "stored": lambda n, out, i: tk.store(out[i], n),
    "address": lambda n, out, i: tk.store(out[tk.select(n == 5, 0, i)], 1),
    "condition": lambda n, out, i: stored_where(n == 0, out[i]),
    "operand": lambda n, out, i: tk.copy(tk.full(tk.UB(), (1,), n, tk.i32), out[i : i + 1]),
    "assigned": lambda n, out, i: tk.store(out[i], tk.var(n).value),
}


def stored_where(condition, element):
    with tk.when(condition):
        tk.store(element, 1)


@pytest.mark.parametrize("loop", [tk.grid, tk.loop])
@pytest.mark.parametrize("divide", PARTIAL)
@pytest.mark.parametrize("divisor", DIVISORS.values(), ids=DIVISORS)
def test_a_scalar_divided_by_zero_is_an_error_at_its_line(values_of, loop, divide, divisor):
    def kernel(counts, out):
        for i in loop(4):
            quotient, line[:] = divide(i + 7, divisor(counts, i)), [sys._getframe().f_lineno]
            tk.store(out[i], quotient)

    line = []
    with pytest.raises(ob.OpbaseError, match="a scalar is divided by zero") as caught:
        values_of(kernel, [COUNTS], COUNTS)
    assert f"(at {__file__}:{line[0]})" in str(caught.value)


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_any_use_of_the_quotient_counts(values_of, use):
    def kernel(counts, out):
        for i in tk.grid(4):
            use(600 // loaded(counts, i), out, i)

    values_of(kernel, [COUNTS + 1], COUNTS)
    with pytest.raises(ob.OpbaseError, match="divided by zero"):
        values_of(kernel, [COUNTS], COUNTS)


def test_a_loop_count_divided_by_zero_is_found_when_timing_only(values_of):
    def kernel(counts, out):
        for i in tk.grid(4):
            for _ in tk.loop(6 // loaded(counts, i)):
                tk.store(out[i], 1)

    with pytest.raises(ob.OpbaseError, match="divided by zero"):
        values_of(kernel, [COUNTS], COUNTS, values=False)


def test_a_launch_scalar_of_zero_in_each_compilation():
    def kernel(out, *, parts):
        tk.store(out[0], 12 // parts)

    with ob.Device():
        for size in (1, 2):
            out = ob.create_tensor([size], "int32")
            ob.launch_kernel(kernel, out=out, scalars={"parts": 4})
            assert out.numpy()[0] == 3
            with pytest.raises(ob.OpbaseError, match="divided by zero"):
                ob.launch_kernel(kernel, out=out, scalars={"parts": 0})
                out.numpy()


def test_a_quotient_that_is_not_used_is_harmless(values_of):
    def kernel(counts, out):
        for i in tk.grid(4):
            count = loaded(counts, i)
            share = 6 // count
            tk.store(out[i, 0], tk.select(count > 0, share, -1))
            tk.store(out[i, 1], (count != 0) & (share > 2))
            tk.store(out[i, 2], (count == 0) | (share > 2))
            tk.store(out[i, 3], share * count)
            with tk.when(count != 0):
                tk.store(out[i, 4], share)

    result = values_of(kernel, [COUNTS], np.zeros((4, 5), np.int32))
    assert result.tolist() == [[2, 0, 0, 6, 2], [-1, 0, 1, 0, 0], [3, 1, 1, 6, 3], [6, 1, 1, 6, 6]]


@pytest.mark.parametrize("shift", [operator.lshift, operator.rshift])
@pytest.mark.parametrize("bits", [-1, 64])
def test_a_shift_past_the_register(values_of, shift, bits):
    def kernel(counts, out):
        tk.store(out[0], shift(1, loaded(counts, 0)) & 1)

    with pytest.raises(ob.OpbaseError, match=f"shifted by {bits} bits"):
        values_of(kernel, [np.int32([bits])], COUNTS)


@pytest.mark.parametrize("loop", [tk.grid, tk.loop])
def test_scalars_wrap_at_64_bits_however_they_are_run(values_of, loop):
    factor = 6364136223846793005

    def kernel(out):
        for i in loop(4):
            state = tk.var(i + 1)
            for _ in tk.loop(3):
                state.value = state.value * factor + 1
            tk.store(out[i, 0], (state.value * factor) >> 40)
            tk.store(out[i, 1], (i + 5) * factor % 1000)
            tk.store(out[i, 2], (i + 5) * factor)

    start = np.arange(4)
    state = (((start + 1) * factor + 1) * factor + 1) * factor + 1
    expected = [(state * factor) >> 40, (start + 5) * factor % 1000, (start + 5) * factor]
    np.testing.assert_array_equal(values_of(kernel, [], np.zeros((4, 3), np.int64)).T, expected)


@pytest.mark.parametrize("divide", PARTIAL)
def test_a_tile_divided_by_zero_must_not_reach_a_result(values_of, divide):
    def kernel(counts, out, *, selects):
        tile = ub(counts)
        shares = divide(7, tile)
        tk.copy(tk.where(tile == 0, -1, shares) if selects else shares, out)

    expected = [divide(7, n) if n else -1 for n in COUNTS.tolist()]
    assert values_of(kernel, [COUNTS], COUNTS, selects=True).tolist() == expected
    with pytest.raises(ob.OpbaseError, match="an integer is divided by zero"):
        values_of(kernel, [COUNTS], COUNTS, selects=False)


def test_an_integer_factor_of_zero_leaves_a_quotient_out(values_of):
    def kernel(counts, out, *, dtype, least):
        tile = ub(counts)
        kept = tk.cast(7 // tile, dtype) * tk.cast(tile >= least, dtype)
        tk.copy(tk.cast(kept, tk.i32), out)

    assert values_of(kernel, [COUNTS], COUNTS, dtype=tk.i32, least=1).tolist() == [2, 0, 3, 7]
    for dtype, least in ((tk.i32, 0), (tk.f32, 1)):  # an undefined float may be NaN
        with pytest.raises(ob.OpbaseError, match="an integer is divided by zero"):
            values_of(kernel, [COUNTS], COUNTS, dtype=dtype, least=least)


SPREADS = {
    "added": lambda share, lanes: lanes * 0 + share,
    "filled": lambda share, lanes: tk.full(tk.UB(), (4,), share, tk.i32),
    "selected": lambda share, lanes: tk.where(lanes >= 0, share, lanes),
}


@pytest.mark.parametrize("spread", SPREADS.values(), ids=SPREADS)
@pytest.mark.parametrize("loop", [tk.grid, tk.loop, lambda n: tk.loop(n, stages=2)])
def test_a_scalar_quotient_in_a_tile_counts_only_where_it_is_stored(values_of, loop, spread):
    def kernel(counts, out, *, extra):
        for i in loop(4):
            count, lanes = loaded(counts, i), tk.arange(4, tk.i32)
            tk.copy(tk.where(lanes < count + extra, spread(6 // count, lanes), -1), out[i])

    out = np.zeros((4, 4), np.int32)
    expected = [[2, 2, 2, -1], [-1] * 4, [3, 3, -1, -1], [6, -1, -1, -1]]
    assert values_of(kernel, [COUNTS], out, extra=0).tolist() == expected
    with pytest.raises(ob.OpbaseError, match="a scalar is divided by zero"):
        values_of(kernel, [COUNTS], out, extra=1)


def test_a_scalar_shifted_too_far_into_a_tile(values_of):
    def kernel(counts, out):
        tk.copy(ub(counts) + (1 >> loaded(counts, 0)), out)

    with pytest.raises(ob.OpbaseError, match="shifted by 64 bits"):
        values_of(kernel, [np.int32([64] * 4)], COUNTS)


def rows(*numbers):
    tile = tk.full(tk.UB(), (len(numbers),), 0, tk.i32)
    for at, number in enumerate(numbers):
        tk.store(tile[at], number)
    return tile


def stored_singly(x, scratch, row):
    for column in tk.loop(8):
        tk.store(scratch[row, column], tk.load(x[row, column]))


WRITERS = {
    "copy": lambda x, scratch, row: tk.copy(ub(x[row]), scratch[row]),
    "scatter": lambda x, scratch, row: tk.scatter(scratch, rows(row), ub(x[row : row + 1])),
    "store": stored_singly,
}
READERS = {
    "copy": lambda scratch: ub(scratch[2]),
    "gather": lambda scratch: tk.gather(scratch, rows(0, 2))[1],
    "load": lambda scratch: tk.arange(8, tk.f32) + tk.load(scratch[2, 0]),
    "bitcast": lambda scratch: tk.bitcast(tk.bitcast(ub(scratch[2]), tk.i16), tk.f32),
    "strided": lambda scratch: ub(scratch[2:].T)[:, 0] + 0.0,
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_scratch_is_read_only_where_it_was_written(values_of, write, read):
    def kernel(x, out, *, written):
        scratch = tk.scratch((4, 8), tk.f32)
        for row in tk.grid(written):
            write(x, scratch, row)
        tk.barrier()
        tk.copy(read(scratch), out)

    np.testing.assert_array_equal(values_of(kernel, [X], X[0], written=3), X[2])
    with pytest.raises(ob.OpbaseError, match="reads a part of 'scratch' that nothing has written"):
        values_of(kernel, [X], X[0], written=2)


def test_atomic_adds_need_scratch_that_was_cleared(values_of):
    def kernel(x, out, *, clears):
        total = tk.scratch((8,), tk.f32)
        if clears:
            tk.copy(tk.full(tk.UB(), (8,), 0.0, tk.f32), total)
        tk.barrier()
        for row in tk.grid(4):
            tk.copy(ub(x[row]), total, atomic=True)
        tk.barrier()
        tk.copy(ub(total), out)

    np.testing.assert_array_equal(values_of(kernel, [X], X[0], clears=True), X.sum(0))
    with pytest.raises(ob.OpbaseError, match="fill it first"):
        values_of(kernel, [X], X[0], clears=False)


def test_garbage_is_followed_through_scratch(values_of):
    def kernel(x, out, *, width):
        scratch = tk.scratch((16,), tk.f32)
        padded = tk.alloc(tk.UB(), (16,), tk.f32)
        tk.copy(x[0], padded)
        tk.copy(padded, scratch)
        tk.barrier()
        tk.copy(tk.reduce_sum(ub(scratch[:width])), out)

    assert values_of(kernel, [X], X[0, :1], width=8) == X[0].sum()
    with pytest.raises(ob.OpbaseError, match="a part of 'padded'"):
        values_of(kernel, [X], X[0, :1], width=9)


def test_scratch_that_nothing_writes_is_found_when_timing_only(values_of):
    def kernel(x, out):
        tk.copy(ub(tk.scratch((8,), tk.f32)) + ub(x[0]), out)

    with pytest.raises(ob.OpbaseError, match="a part of 'scratch'"):
        values_of(kernel, [X], X[0], values=False)
