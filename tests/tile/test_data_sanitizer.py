"""The checks that follow the data: loaded addresses, unwritten tiles, and hardware's flags."""

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk

X = np.arange(1, 5, dtype=np.float32).repeat(8).reshape(4, 8)


def ints(*values):
    return np.array(values, np.int32)


def ub(view):
    return tk.copy(view, tk.UB())


def test_cores_that_data_sends_to_one_row_race(values_of):
    def unpermute(x, rows, out):
        for i in tk.grid(4):
            row = tk.load(rows[i])
            tk.copy(ub(x[i]) + ub(out[row]), out[row])

    np.testing.assert_array_equal(values_of(unpermute, [X, ints(3, 2, 1, 0)], 0 * X), X[::-1])
    with pytest.raises(ob.OpbaseError, match="race between cores on 'out'") as caught:
        values_of(unpermute, [X, ints(3, 2, 1, 2)], 0 * X)
    assert caught.value.status == ob.Status.RACE


def test_a_race_on_a_branch_that_only_data_takes(values_of):
    def kernel(x, wanted, out):
        for i in tk.grid(4):
            with tk.when(tk.load(ub(wanted[i : i + 1])[0], assume=0)):
                tk.copy(ub(x[i]), out[0])

    assert values_of(kernel, [X, ints(0, 0, 1, 0)], X)[0, 0] == 3
    with pytest.raises(ob.OpbaseError, match=r"point 1 writes.*point 2 writes"):
        values_of(kernel, [X, ints(0, 1, 1, 0)], X)


@pytest.mark.parametrize(
    "place",
    [
        lambda out, slot: out[slot],
        lambda out, slot: out.reshape(-1)[slot * 8 : slot * 8 + 8],
        lambda out, slot: out.reshape(-1).tiles(8)[slot],
    ],
)
@pytest.mark.parametrize("slot", [4, 900, -1])
def test_data_cannot_send_a_copy_outside_its_tensor(values_of, place, slot):
    def write_cache(x, slots, out):
        for i in tk.grid(4):
            tk.copy(ub(x[i]), place(out, tk.load(slots[i])))

    np.testing.assert_array_equal(values_of(write_cache, [X, ints(3, 2, 1, 0)], X), X[::-1])
    with pytest.raises(ob.OpbaseError, match=r"out of range for out.*test_data_sanitizer"):
        values_of(write_cache, [X, ints(0, 1, 2, slot)], X)


def test_a_loop_may_walk_past_the_end_from_a_loaded_start(values_of):
    def rest(x, start, out):
        first = tk.load(start[0], assume=0)
        for j in tk.loop(4):
            rows = slice(first + 2 * j, first + 2 * j + 2)
            tk.copy(ub(x[rows]), out[rows])

    assert values_of(rest, [X, ints(1)], 0 * X)[:, 0].tolist() == [0, 2, 3, 4]


@pytest.mark.parametrize(
    "rows",
    [
        lambda n: tk.load(n[0], assume=1, most=4),
        lambda n: tk.bounded(tk.load(n[0], assume=1), 0, 4),
        lambda n: tk.load(n[0], assume=1),
        lambda n: tk.lookup([0, 1, 2, 3, 4], tk.load(n[0], assume=1)),
    ],
)
def test_a_loaded_size_beyond_its_bound_is_not_clipped(values_of, rows):
    def kernel(x, n, out):
        tk.copy(ub(x[: (count := rows(n))]), out[:count])

    assert values_of(kernel, [X, ints(3)], 0 * X)[:, 0].tolist() == [1, 2, 3, 0]
    with pytest.raises(ob.OpbaseError, match="out of range"):
        values_of(kernel, [X, ints(5)], X)


@pytest.mark.parametrize("position", [8, -1])
def test_take_stays_in_its_row(values_of, position):
    def kernel(x, at, out):
        tk.copy(tk.take(ub(x), ub(at)), out)

    with pytest.raises(ob.OpbaseError, match=f"index {position} is out of range"):
        values_of(kernel, [X, ints(0, position)], X[:, :2])


def running_max_of_garbage(x, out):
    top = tk.alloc(tk.UB(), (8,), tk.f32)
    for i in tk.loop(4):
        row = ub(x[i])
        tk.where(top > row, top, row, out=top)
    tk.copy(top, out[0])


def matmul_without_init(x, out):
    acc = tk.alloc(tk.L0C(), (4, 4), tk.f32)
    tk.mmad(acc, tk.copy(x, tk.L0A()), tk.copy(x.T, tk.L0B()))
    tk.copy(acc, out[:, :4], relu=True)


def init_in_the_wrong_iteration(x, out):
    acc = tk.alloc(tk.L0C(), (4, 4), tk.f32)
    for k in tk.loop(2):
        tk.mmad(acc, tk.copy(x, tk.L0A()), tk.copy(x.T, tk.L0B()), init=k == 2 + k % 2)
    tk.copy(acc, out[:, :4])


def padding_in_a_sum(x, out):
    tile = tk.alloc(tk.UB(), (16,), tk.f32)
    tk.copy(x[0], tile)
    tk.copy(tk.cast(tk.argmax(tile), tk.f32), out[0, :1])


def made_on_another_branch(x, out):
    for i in tk.grid(4):
        with tk.when(i > 0):
            tile = ub(x[i])
        tk.copy(tk.where(tile > 0.0, ub(x[i]), 0.0), out[i])


def before_the_first_iteration(x, out):
    for i in tk.loop(4):
        tk.copy(tk.copy(x[i], tk.UB(2)).earlier(), out[i])


def read_as_a_scalar(x, out):
    tile = tk.alloc(tk.UB(), (16,), tk.f32)
    tk.copy(x[0], tile)
    tk.copy(ub(x) * tk.load(tile[9]), out)


@pytest.mark.parametrize(
    ("kernel", "values"),
    [
        (running_max_of_garbage, False),
        (matmul_without_init, False),
        (init_in_the_wrong_iteration, True),
        (padding_in_a_sum, True),
        (made_on_another_branch, True),
        (before_the_first_iteration, True),
        (read_as_a_scalar, True),
    ],
)
def test_what_nothing_wrote_may_not_reach_a_result(values_of, kernel, values):
    with pytest.raises(ob.OpbaseError, match=r"uninitialised read: .*test_data_sanitizer.py:\d+"):
        values_of(kernel, [X], X, values=values)


def test_padding_that_is_masked_or_left_behind_is_harmless(values_of):
    def kernel(x, out):
        for i in tk.grid(4):
            tile = tk.alloc(tk.UB(), (16,), tk.f32)
            tk.copy(x[i], tile)
            valid = (tk.arange(16, tk.f32) < 8.0) & (tile > 0.0)
            tk.copy(tile / tk.reduce_sum(tk.where(valid, tk.exp(tile * 0.0), 0.0)), out[i])

    np.testing.assert_array_equal(values_of(kernel, [X], X), X / 8)


def test_the_stale_end_of_a_buffer_is_as_on_hardware_and_warns(values_of):
    def ragged_sum(x, out):
        total = tk.full(tk.UB(), (1,), 0.0, tk.f32)
        tile = tk.alloc(tk.UB(), (64,), tk.f32)
        for j in tk.loop(2):
            tk.copy(x.tiles(64)[j], tile)
            total += tk.reduce_sum(tile)
        tk.copy(total, out)

    with pytest.warns(tk.StaleDataWarning, match="'tile' clipped at an edge"):
        assert values_of(ragged_sum, [np.ones(100, np.float32)], X[0, :1]) == 128


def pair(setter, waiter, flag=0):
    tk.set_flag(setter, waiter, flag)
    tk.wait_flag(setter, waiter, flag)


def by_hand(before_multiply=lambda x, tile: None, before_store=lambda x, tile: None):
    @tk.kernel(sync="manual")
    def kernel(x, out):
        tile = ub(x)
        before_multiply(x, tile)
        pair("MTE2", "V")
        tile *= tile
        tile *= 1.0
        before_store(x, tile)
        pair("V", "MTE3")
        tk.copy(tile, out)

    return kernel


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pair("MTE2", "V", 6), "reserved"),
        (lambda: pair("M", "V"), "different cores"),
        (lambda: pair("V", "MTE1"), "different cores"),
        (lambda: pair("MTE2", "MTE2"), "tk.pipe_barrier"),
        (lambda: tk.set_core_flag("cube.FIX", "vector", 11), "ids 0 to 10"),
        (lambda: tk.set_core_flag("cube.V", "vector"), "cannot go from"),
    ],
)
def test_flags_that_a_910b_lacks(values_of, call, message):
    with pytest.raises(ob.OpbaseError, match=message):
        values_of(by_hand(lambda x, tile: call()), [X], X, values=False)


def test_a_coupled_core_has_flags_between_cube_and_vector(values_of):
    kernel = by_hand(lambda x, tile: pair("M", "V"))
    np.testing.assert_array_equal(values_of(kernel, [X], X, "ascend910a"), X * X)


def test_two_loads_to_one_tile_need_a_barrier(values_of):
    with pytest.raises(ob.OpbaseError, match=r'write-after-write.*tk.pipe_barrier\("MTE2"\)'):
        values_of(by_hand(tk.copy), [X], X, values=False)
    ordered = by_hand(lambda x, tile: (tk.pipe_barrier("MTE2"), tk.copy(x, tile)))
    np.testing.assert_array_equal(values_of(ordered, [X], X), X * X)


@pytest.mark.parametrize("chip", ["ascend910b2", "ascend910a"])
def test_the_scalar_unit_needs_flags_too(values_of, chip):
    def patch(*flags):
        def before_store(x, tile):
            for ends in flags[:1]:
                pair(*ends)
            tk.store(tile[0, 0], tk.load(tile[3, 0]))
            for ends in flags[1:]:
                pair(*ends)

        return by_hand(before_store=before_store)

    for flags, missing in [((), '"V", "S"'), ((("V", "S"),), '"S", "MTE3"')]:
        with pytest.raises(ob.OpbaseError, match=missing) as caught:
            values_of(patch(*flags), [X], X, chip, values=False)
        assert caught.value.status == ob.Status.RACE
    assert values_of(patch(("V", "S"), ("S", "MTE3")), [X], X, chip)[0, 0] == 16


def relay(sync, dropped=None):
    """The cube's matmul goes to vector core 0, which doubles it and passes it to core 1."""

    def signal(setter, waiter):
        if sync == "manual" and waiter != dropped:
            tk.set_core_flag(setter, waiter)
            tk.wait_core_flag(setter, waiter)

    @tk.kernel(sync=sync)
    def kernel(x, out):
        for _ in tk.grid(1):
            first, second = (tk.alloc(tk.Workspace(), (4, 4), tk.f32) for _ in range(2))
            acc = tk.alloc(tk.L0C(), (4, 4), tk.f32)
            a, b = tk.copy(x, tk.L0A()), tk.copy(x.T, tk.L0B())
            pair("MTE1", "M")
            tk.mmad(acc, a, b, init=True)
            pair("M", "FIX")
            tk.copy(acc, first)
            signal("cube.FIX", "vector0")
            for core in tk.vector_cores():
                tile = ub((first, second)[core])
                pair("MTE2", "V")
                tile *= 2.0
                pair("V", "MTE3")
                tk.copy(tile, (second, out)[core])
                if core == 0:
                    signal("vector0.MTE3", "vector1")

    return kernel


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("sync", ["auto", "manual"])
def test_vector_cores_one_by_one(values_of, timing_of, sync, exact):
    out = np.zeros((4, 4), np.float32)
    np.testing.assert_array_equal(values_of(relay(sync), [X], out, exact=exact), 4 * X @ X.T)
    chip, timing = ob.load_chip("ascend910b2"), timing_of(relay(sync), [X], out, exact=exact)
    hops = 2 * chip.launch.handover + 2 * chip.routes["gm_to_ub"].latency
    assert (timing.duration_us - timing.launch_us) * chip.clock > hops + chip.routes[
        "gm_to_l1"
    ].latency


@pytest.mark.parametrize(
    ("dropped", "setter"), [("vector0", "cube.FIX"), ("vector1", "vector0.MTE3")]
)
def test_cores_need_a_flag_between_them(values_of, dropped, setter):
    with pytest.raises(ob.OpbaseError, match=rf'set_core_flag\("{setter}", "{dropped}"\)'):
        values_of(relay("manual", dropped), [X], X[:, :4], values=False)


def test_each_vector_core_has_a_ub_of_its_own(values_of):
    def kernel(x, out, *, mixes):
        tiles = [ub(x[core]) for core in tk.vector_cores()]
        for core in tk.vector_cores():
            tk.copy(tiles[0 if mixes else core], out[core])

    x = np.ones((2, 40_000), np.float32)
    assert values_of(kernel, [x], 0 * x, mixes=0).all()
    with pytest.raises(ob.OpbaseError, match="vector core 0 alone, so vector core 1 alone"):
        values_of(kernel, [x], x, mixes=1)
