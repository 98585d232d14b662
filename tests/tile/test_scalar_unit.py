"""Variables, loops that end on data, gathers and barriers, each against plain Python."""

from bisect import bisect_left

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk


def ints(*values):
    return np.array(values, np.int32)


def rejection_sampling(draft, target, out):
    for row in tk.grid(draft.shape[0]):
        for i in tk.loop(draft.shape[1]):
            token = tk.load(target[row, i], assume=0)
            tk.store(out[row, i], token)
            with tk.when(tk.load(draft[row, i], assume=0) != token):
                tk.break_()


def test_a_loop_breaks_on_data(values_of):
    draft, target = ints([1, 2, 3], [4, 5, 6], [7, 8, 9]), ints([1, 9, 3], [4, 5, 6], [0, 8, 9])
    got = values_of(rejection_sampling, [draft, target], np.full((3, 3), -1, np.int32))
    assert got.tolist() == [[1, 9, -1], [4, 5, 6], [0, -1, -1]]


def binary_search(table, keys, out):
    for i in tk.grid(keys.shape[0]):
        key, low, high = tk.load(keys[i]), tk.var(0), tk.var(table.shape[0])
        for _ in tk.while_(lambda: low.value < high.value, assume=6):  # noqa: B023
            middle = (low.value + high.value) // 2
            is_above = tk.load(table[middle]) < key
            with tk.when(is_above):
                low.value = middle + 1
            with tk.when(~is_above):
                high.value = middle
        tk.store(out[i], low.value)


def test_a_while_loop_carries_variables(values_of, normal):
    table, keys = np.sort(normal(100)), normal(60)
    got = values_of(binary_search, [table, keys], np.zeros(60, np.int32))
    assert got.tolist() == [bisect_left(table, key) for key in keys]


def collatz(starts, out):
    for i in tk.grid(1):
        n, steps = tk.var(tk.load(starts[i])), tk.var(0)
        for _ in tk.while_(lambda: n.value != 1):  # noqa: B023
            n.value = tk.select(n.value % 2, 3 * n.value + 1, n.value // 2)
            steps.value += 1
        tk.store(out[i], steps.value)


@pytest.mark.parametrize("exact", [False, True])
def test_time_follows_the_trips_that_a_loop_makes(values_of, timing_of, exact):
    assert values_of(collatz, [ints(27)], ints(0)).tolist() == [111]
    none, some, many = (
        timing_of(collatz, [ints(start)], ints(0), exact=exact).instructions for start in (1, 6, 27)
    )
    assert (many - none) * 8 == (some - none) * 111


def test_an_endless_while_is_an_error(values_of, monkeypatch):
    monkeypatch.setattr("opbase.tile.language.control.MAX_WHILE_ITERATIONS", 500)
    with pytest.raises(ob.OpbaseError, match="still running after 500") as caught:
        values_of(lambda *views: collatz(*views), [ints(0)], ints(0))
    assert caught.value.status == ob.Status.DEADLOCK


def test_continue_and_break_in_nested_loops(values_of):
    def kernel(out):
        for row in tk.grid(6):
            with tk.when(row == 4):
                tk.continue_()
            total = tk.var(0)
            for i in tk.loop(5):
                with tk.when(i % 2 == 0):
                    with tk.when(row > 1):
                        tk.continue_()
                    total.value += 100
                for j in tk.loop(9):
                    with tk.when(total.value > 300 + row):
                        tk.break_()
                    total.value += j
                total.value += 1
            tk.store(out[row], total.value)

    def plain(row):
        total = 0
        for i in range(5):
            if i % 2 == 0:
                if row > 1:
                    continue
                total += 100
            for j in range(9):
                if total > 300 + row:
                    break
                total += j
            total += 1
        return -1 if row == 4 else total

    assert values_of(kernel, [], np.full(6, -1, np.int32)).tolist() == [*map(plain, range(6))]


@pytest.mark.parametrize("chip", ["ascend910b2", "ascend910a"])
def test_floats_go_between_ub_and_the_scalar_unit(values_of, normal, chip):
    def decayed_scan(x, out):
        for row in tk.grid(x.shape[0]):
            tile, state = tk.copy(x[row], tk.UB()), tk.var(0.0)
            for i in tk.loop(x.shape[1]):
                state.value = state.value * 0.9 + tk.load(tile[i])
                tk.store(tile[i], state.value)
            tk.copy(tile / tk.load(tk.reduce_max(abs(tile))[0]), out[row])

    x, expected = normal(70, 12), np.zeros((70, 13), np.float32)
    for i in range(12):
        expected[:, i + 1] = expected[:, i] * 0.9 + x[:, i]
    expected = expected[:, 1:] / np.abs(expected).max(1, keepdims=True)
    np.testing.assert_allclose(values_of(decayed_scan, [x], x, chip), expected, atol=1e-6)


def test_a_vector_result_steers_the_time(values_of, timing_of):
    def leading_rows(keep, x, out):
        for _ in tk.grid(1):
            count = tk.load(tk.reduce_sum(tk.copy(keep, tk.UB()))[0], assume=1)
            for row in tk.loop(count):
                tk.copy(tk.copy(x[row], tk.UB()), out[row])

    x = np.ones((8, 64), np.float32)
    few, many = ints(1, 1, 0, 0), ints(1, 1, 3, 3)
    assert values_of(leading_rows, [few, x], 0 * x).sum() == 2 * 64
    short, long = (timing_of(leading_rows, [keep, x], x) for keep in (few, many))
    assert long.instructions - short.instructions == 6 * 2


def test_the_scalar_unit_waits_for_the_vector_unit_and_holds_up_the_rest(timing_of):
    def kernel(x, out, *, reads):
        for row in tk.loop(20):
            tile = tk.copy(x[row], tk.UB(2))
            top = tk.reduce_max(tile)
            tk.copy(tk.buffered(tile - (tk.load(top[0]) if reads else top), 2), out[row])

    x = np.ones((20, 4096), np.float32)
    with_reads, without = (timing_of(kernel, [x], x, reads=n).duration_us for n in (1, 0))
    assert with_reads > 1.1 * without


@pytest.mark.parametrize("row", [(), (5,), (2, 16)])
def test_gather_and_scatter_agree_with_numpy(values_of, normal, row):
    def permute(table, sources, targets, out):
        for i in tk.grid(sources.tiles(16).count):
            at, to = (tk.copy(each.tiles(16)[i], tk.UB()) for each in (sources, targets))
            tk.scatter(out, to, tk.gather(table, at, mask=at >= 0, other=7.0), mask=to < 90)

    rng = np.random.default_rng(1)
    table, sources, targets = normal(30, *row), rng.integers(-5, 30, 100), rng.permutation(100)
    rows = np.where((sources >= 0).reshape(-1, *[1] * len(row)), table[sources], 7)
    got = values_of(permute, [table, ints(*sources), ints(*targets)], np.zeros((90, *row), "f4"))
    np.testing.assert_array_equal(got, rows[targets.argsort()][:90])


def histogram(bins, out, *, atomic):
    for i in tk.grid(4):
        at = tk.copy(bins.tiles(8)[i], tk.UB())
        tk.scatter(out, at, tk.full(tk.UB(), (8,), 1, tk.i32), atomic=atomic)


def test_scatters_to_one_element_need_atomics(values_of):
    bins = ints(*range(32)) % 5
    got = values_of(histogram, [bins], np.zeros(5, np.int32), atomic=True)
    assert got.tolist() == np.bincount(bins).tolist()
    with pytest.raises(ob.OpbaseError, match="race between cores on 'out'"):
        values_of(histogram, [bins], got, atomic=False)
    with pytest.raises(ob.OpbaseError, match="index 4 is out of range for out"):
        values_of(histogram, [bins], got[:4], atomic=True)


def test_elements_cost_more_than_rows_and_rows_more_than_a_copy(timing_of):
    def kernel(x, out, *, run):
        rows, at = x.reshape(-1, run), tk.arange(x.size // run, tk.i32)
        tile = tk.copy(rows, tk.UB()) if run == x.size else tk.gather(rows, at)
        tk.copy(tile, out.reshape(-1, run))

    x = np.ones(4096, np.float32)
    times = [timing_of(kernel, [x], x, run=run).duration_us for run in (1, 64, 4096)]
    assert times[0] > 10 * times[1] and times[1] > times[2]


def test_a_tile_can_be_required_to_hold(values_of):
    def kernel(x, out):
        for i in tk.grid(4):
            tk.require(tk.copy(x[i], tk.UB()) >= 0.0, "row {} is negative", i)

    x = np.ones((4, 8), np.float32)
    values_of(kernel, [x], x)
    x[2, 5] = -1
    with pytest.raises(ob.OpbaseError, match="row 2 is negative"):
        values_of(kernel, [x], x)


def test_a_loop_around_grids_and_barriers(values_of, timing_of, normal):
    def shifts(x, out, *, steps):
        source, target = x, tk.scratch(x.dims, x.dtype)
        spare = tk.scratch(x.dims, x.dtype)
        for step in tk.loop(steps):
            for row in tk.grid(100):
                tk.copy(tk.copy(source[(row + 1) % 100], tk.UB()) + step, target[row])
            tk.barrier()
            source, target, spare = target, spare, target
        tk.copy(source, out)

    x = normal(100, 8)
    np.testing.assert_allclose(values_of(shifts, [x], x, steps=5), np.roll(x, -5, 0) + 10, 1e-6)
    two, five = (timing_of(shifts, [x], x, steps=steps).duration_us for steps in (2, 5))
    assert five - two > 3 * ob.load_chip("ascend910b2").launch.barrier


def ring_sum(x, out, *, second_barrier=True):
    """Each core keeps a running sum in UB, and passes what it got on to the next."""
    cores = x.shape[0]
    mail = tk.scratch(x.dims, x.dtype)
    for core in tk.blocks(cores):
        passing, hops = tk.copy(x[core], tk.UB()), tk.var(0)
        total = passing * 1.0
        for _ in tk.loop(cores - 1):
            tk.copy(passing, mail[(core + 1) % cores])
            tk.barrier()
            total += tk.copy(mail[core], passing)
            hops.value += 1
            if second_barrier:
                tk.barrier()
        tk.copy(total + hops.value, out[core])


def test_tiles_and_variables_outlive_a_barrier_inside_a_grid(values_of, normal):
    x = normal(6, 16)
    np.testing.assert_allclose(values_of(ring_sum, [x], x), np.tile(x.sum(0) + 5, (6, 1)), 1e-5)
    with pytest.raises(ob.OpbaseError, match="race between cores on 'scratch'"):
        values_of(ring_sum, [x], x, second_barrier=False)
    with pytest.raises(ob.OpbaseError, match="a core for each of its 49 points"):
        values_of(ring_sum, [normal(49, 16)], normal(49, 16), values=False)


def test_a_tile_takes_room_while_it_waits_at_barriers(values_of):
    def kernel(x, out):
        for _ in tk.grid(1):
            kept = tk.copy(x, tk.UB())
            tk.barrier()
            tk.copy(tk.copy(x, tk.UB()), out)
            tk.barrier()
            tk.copy(kept, out)

    x = np.ones(25 * 1024, np.float32)
    with pytest.raises(ob.OpbaseError, match="needs 200 KiB"):
        values_of(kernel, [x], x, values=False)


def test_a_barrier_that_only_some_reach_is_a_deadlock(values_of):
    def kernel(out):
        for core in tk.grid(4):
            for _ in tk.loop(core):
                tk.barrier()

    with pytest.raises(ob.OpbaseError, match="never come") as caught:
        values_of(kernel, [], ints(0))
    assert caught.value.status == ob.Status.DEADLOCK
