"""The mistakes that kernel authors report most, each beside its correct twin."""

from contextlib import nullcontext
from itertools import combinations, permutations, product

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk
from opbase.tile.checks.overlap import cover_the_same, spans
from opbase.tile.ir.footprints import Boxes

X = np.arange(96 * 64, dtype=np.float32).reshape(96, 64)


@pytest.fixture(params=[True, False], ids=["values", "timing"])
def fault(request, values_of):
    def run(kernel, inputs=(X,), out=X, **options):
        with pytest.raises(ob.OpbaseError) as raised:
            values_of(kernel, inputs, out, values=request.param, **options)
        return raised.value.status, str(raised.value)

    return run


def add_with_scratch(a, b, out, *, side=160):
    tiles = [each.tiles(side, side) for each in (a, b, out)]
    for i, j in tk.grid(tiles[0].rows, tiles[0].cols):
        x, y = tk.copy(tiles[0][i, j], tk.UB()), tk.copy(tiles[1][i, j], tk.UB())
        spare = tk.alloc(tk.UB(), (side, side), tk.f16)
        result = tk.alloc(tk.UB(), (side, side), tk.f16)
        tk.mul(x, y, out=spare)
        tk.add(spare, x, out=result)
        tk.sub(result, spare, out=result)
        tk.copy(result, tiles[2][i, j])


def test_an_overflow_lists_the_buffers_and_the_largest_tile(fault, values_of):
    ones = np.ones((320, 320), np.float16)
    _, message = fault(add_with_scratch, (ones, ones), ones)
    assert "needs 200 KiB of 192 KiB" in message
    assert message.count("160x160 float16: 1 slot of 50 KiB") == 4
    assert "spare 160x160" in message
    assert message.endswith("the largest tiling that fits is side=144")
    for side in (128, 144):
        assert (values_of(add_with_scratch, (ones, ones), 0 * ones, side=side) == 1).all()


@pytest.mark.parametrize(("dtype", "length"), [(np.float32, 40_000), (np.float16, 80_000)])
def test_what_fits_once_does_not_fit_twice(fault, values_of, dtype, length):
    def through(x, out, *, slots):
        for k in tk.loop(2):
            tk.copy(tk.copy(x[k], tk.UB(slots)), out[k])

    x = np.ones((2, length), dtype)
    assert (values_of(through, [x], 0 * x, slots=1) == 1).all()
    _, message = fault(through, [x], x, slots=2)
    assert "2 slots of 156.2 KiB" in message
    assert f"largest tile that fits is about {96 * 1024 // x.itemsize}" in message


@pytest.mark.parametrize("space", [tk.L0A, tk.L0B])
def test_a_cube_operand_of_128_by_512_does_not_fit(fault, space):
    x = np.ones((128, 512), np.float16)
    _, message = fault(lambda x, out: tk.copy(x, space()), [x], x)
    assert f"{space.name} overflows on ascend910b2: the kernel needs 128 KiB of 64 KiB" in message


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
def test_a_copy_on_chip_starts_on_a_block(fault, values_of, dtype):
    def shifted(offset):
        return lambda x, out: tk.copy(tk.copy(x, tk.UB())[offset : offset + 32], out)

    x, out, block = np.arange(64).astype(dtype), np.zeros(32, dtype), 32 // dtype().itemsize
    for offset in (1, block - 1):
        assert "not aligned to 32 bytes" in fault(shifted(offset), [x], out)[1]
    np.testing.assert_array_equal(values_of(shifted(block), [x], out), x[block : block + 32])


@pytest.mark.parametrize("chip", ["ascend910b2", "ascend910a"])
@pytest.mark.parametrize("width", [1, 4, 7, 12])
def test_short_rows_are_padded_and_leave_their_neighbours_alone(values_of, chip, width):
    def rows(x, out):
        tk.copy(tk.copy(x[:, :width], tk.UB()) + 1.0, out[:, :width])

    expected = np.where(np.arange(64) < width, X + 1, -1)
    np.testing.assert_array_equal(values_of(rows, [X], np.full_like(X, -1), chip), expected)


def test_the_block_count_has_a_limit(fault, values_of):
    def one_each(x, out):
        for block in tk.blocks(x.dims[0]):
            tk.copy(tk.copy(x[block], tk.UB()), out[block])

    x = np.ones((65_536, 1), np.float32)
    assert "65,536 blocks" in (message := fault(one_each, [x], x)[1])
    assert "65,535" in message
    assert values_of(one_each, [x[1:]], 0 * x[1:]).all()


@pytest.mark.parametrize(("dtype", "chip"), [("bfloat16", "ascend910b2"), ("int8", "ascend910a")])
def test_a_dtype_that_the_unit_lacks(fault, dtype, chip):
    x = X.astype(ob.DType[dtype.upper()].numpy)
    _, message = fault(lambda x, out: tk.copy(tk.copy(x, tk.UB()) * 2, out), [x], x, chip=chip)
    assert dtype in message
    assert "cast" in message


def double_buffered(dropped=None, repeated=None, rounds=12):
    """Ping-pong by hand. The flag calls are numbered, so that one can be dropped or repeated."""

    @tk.kernel(sync="manual")
    def kernel(x, out):
        def flag(number, call, *arguments):
            for _ in range((number != dropped) + (number == repeated)):
                call(*arguments)

        for n, (pipes, slot) in enumerate(product([("V", "MTE2"), ("MTE3", "V")], (0, 1))):
            flag(n, tk.set_flag, *pipes, slot)
        for k in tk.loop(rounds):
            rows = slice(8 * (k % 12), 8 * (k % 12) + 8)
            flag(4, tk.wait_flag, "V", "MTE2", k % 2)
            tile = tk.copy(x[rows], tk.UB(2))
            flag(5, tk.set_flag, "MTE2", "V", k % 2)
            flag(6, tk.wait_flag, "MTE2", "V", k % 2)
            flag(7, tk.wait_flag, "MTE3", "V", k % 2)
            result = tk.buffered(tile + 1.0, 2)
            flag(8, tk.set_flag, "V", "MTE2", k % 2)
            flag(9, tk.set_flag, "V", "MTE3", k % 2)
            flag(10, tk.wait_flag, "V", "MTE3", k % 2)
            tk.copy(result, out[rows])
            flag(11, tk.set_flag, "MTE3", "V", k % 2)
        for n, (pipes, slot) in enumerate(product([("V", "MTE2"), ("MTE3", "V")], (0, 1))):
            flag(12 + n, tk.wait_flag, *pipes, slot)

    return kernel


def test_flags_by_hand_give_the_right_values(values_of):
    np.testing.assert_array_equal(values_of(double_buffered(), [X], 0 * X), X + 1)
    values_of(double_buffered(rounds=20_000), [X], X, values=False)


@pytest.mark.parametrize("number", range(16))
def test_every_dropped_or_repeated_flag_call_is_caught(fault, number):
    for mistake in ({"dropped": number}, {"repeated": number}):
        status, message = fault(double_buffered(**mistake))
        assert status in (ob.Status.RACE, ob.Status.DEADLOCK)
        assert "flag" in message


def manual(before_add=lambda k: tk.pipe_barrier(), after_add=True, at_end=True):
    @tk.kernel(sync="manual")
    def kernel(x, out):
        for k in tk.loop(96):
            tile = tk.copy(x[k], tk.UB())
            before_add(k)
            result = tile + 1.0
            if after_add:
                tk.pipe_barrier()
            tk.copy(result, out[k])
            if at_end:
                tk.pipe_barrier()

    return kernel


@pytest.mark.parametrize("left_out", [0, 1, 57, 95])
def test_a_barrier_on_one_branch_is_a_race_on_the_other(fault, values_of, left_out):
    def on_branches(*conditions):
        def before_add(k):
            for condition in conditions:
                with tk.when(condition(k)):
                    tk.pipe_barrier()

        return manual(before_add)

    status, message = fault(on_branches(lambda k: k != left_out))
    assert status == ob.Status.RACE
    assert message.startswith("read-after-write race between pipes on 'x'")
    assert 'tk.set_flag("MTE2", "V")' in message
    both = on_branches(lambda k: k != left_out, lambda k: k == left_out)
    np.testing.assert_array_equal(values_of(both, [X], 0 * X), X + 1)


def test_each_kind_of_flag_mistake_has_its_own_message(fault):
    def paired(k, sets=1, waits=1):
        for call in [tk.set_flag] * sets + [tk.wait_flag] * waits:
            call("MTE2", "V")

    assert "set twice" in fault(manual(lambda k: paired(k, sets=2)))[1]
    status, message = fault(manual(lambda k: paired(k, waits=2)))
    assert status == ob.Status.DEADLOCK
    assert message.startswith("deadlock: V waits at")
    assert "write-after-read" in fault(manual(paired, at_end=False))[1]
    assert "never waited for" in fault(lambda x, out: tk.set_flag("V", "MTE3"))[1]


def writing(place, atomic=False):
    def kernel(x, out):
        for i, j in tk.grid(3, 4):
            target = place(out, i, j)
            tk.copy(tk.copy(x[: target.dims[0], : target.dims[1]], tk.UB()), target, atomic=atomic)

    return kernel


@pytest.mark.parametrize(
    "place",
    [
        lambda out, i, j: out[:32, :16],
        lambda out, i, j: out.tiles(32, 16)[i, j % 3],
        lambda out, i, j: out[31 * i : 31 * i + 32, 16 * j : 16 * j + 16],
        lambda out, i, j: out[32 * i : 32 * i + 32, 15 * j : 15 * j + 16],
        lambda out, i, j: out[i::2][:8, 16 * j : 16 * j + 16],
    ],
)
def test_cores_that_write_the_same_elements_need_atomics(fault, values_of, place):
    status, message = fault(writing(place))
    assert status == ob.Status.RACE
    assert "race between cores on 'out'" in message
    assert "atomic=True" in message
    values_of(writing(place, atomic=True), [X], X)


def test_interleaved_writes_are_no_race(values_of):
    values_of(writing(lambda out, i, j: out[i::3][:32, j::4][:, :16]), [X], X)


def test_reading_what_another_core_wrote_needs_a_barrier(fault, values_of):
    def reverse(x, out, *, barrier, mirrored=True):
        between = tk.scratch(x.dims, x.dtype)
        for row in tk.grid(96):
            tk.copy(tk.copy(x[row], tk.UB()), between[row])
        if barrier:
            tk.barrier()
        for row in tk.grid(96):
            tk.copy(tk.copy(between[95 - row if mirrored else row], tk.UB()), out[row])

    status, message = fault(reverse, barrier=False)
    assert status == ob.Status.RACE
    assert "writes" in message and "reads" in message and "tk.barrier()" in message
    np.testing.assert_array_equal(values_of(reverse, [X], X, barrier=True), X[::-1])
    np.testing.assert_array_equal(values_of(reverse, [X], X, barrier=False, mirrored=False), X)


def test_a_race_between_the_ends_of_a_large_grid(values_of):
    def wrapping(x, out):
        for point in tk.grid(100_001):
            tk.copy(tk.copy(x[0], tk.UB()), out[point % 100_000])

    x = np.zeros((100_000, 1), np.int32)
    with pytest.raises(ob.OpbaseError, match=r"point 0 writes.*point 100000 writes"):
        values_of(wrapping, [x], x, values=False)


@pytest.mark.parametrize("seed", range(150))
def test_boxes_overlap_exactly_when_they_share_an_element(seed):
    rng = np.random.default_rng(seed)
    sets, elements = [], {}
    for number in range(rng.integers(1, 4)):
        strides = tuple(rng.choice([1, 2, 3, 8, 10, 24], rng.integers(0, 4)).tolist())
        offsets, sizes = rng.integers(0, 90, 4), rng.integers(1, 5, (len(strides), 4))
        sets.append(Boxes(np.arange(4), offsets, list(sizes), strides))
        for point in range(4):
            indices = product(*map(range, sizes[:, point]))
            elements[number, point] = {offsets[point] + np.dot(i, strides) for i in indices}
    owned = {box: set() for box in elements}
    for start, end, number, point in zip(*spans(sets), strict=True):
        owned[number, point].update(range(start, end))
    for one, other in combinations(elements, 2):
        assert bool(owned[one] & owned[other]) == bool(elements[one] & elements[other])
    first, rest = (
        {element for (n, _), own in elements.items() if n in numbers for element in own}
        for numbers in ({0}, {1, 2})
    )
    assert cover_the_same(sets, sets[:1]) == (rest <= first)


ROUNDS = 30_000
# The row that a point writes in round k.
LONG_LOOPS = {
    "interleaved": lambda point, k: 2 * k + point,
    "in halves": lambda point, k: point * ROUNDS + k,
    "backwards": lambda point, k: 2 * (ROUNDS - 1 - k) + point,
    "scattered": lambda point, k: 2 * (k * 7 % ROUNDS) + point,
}


@pytest.mark.parametrize("place", LONG_LOOPS.values(), ids=LONG_LOOPS)
@pytest.mark.parametrize("how", ["address", "branch", "size"])
def test_a_race_in_one_round_in_the_middle_of_a_long_loop(values_of, place, how):
    def kernel(x, out, *, stray):
        tile = tk.copy(x[:2], tk.UB())
        for point in tk.grid(2):
            for k in tk.loop(ROUNDS):
                strays = (k == stray) & (point == 0)
                row = place(point + strays if how == "address" else point, k)
                rows = 1 + strays if how == "size" and place(1, 0) - place(0, 0) == 1 else 1
                tk.copy(tile[:rows], out[row : row + rows])
                with tk.when(strays if how != "address" and isinstance(rows, int) else 0):
                    tk.copy(tile[0], out[place(1 - point, k)])

    x = np.zeros((2 * ROUNDS, 8), np.float32)
    values_of(kernel, [x], x, values=False, stray=ROUNDS)
    with pytest.raises(ob.OpbaseError, match="race between cores on 'out'"):
        values_of(kernel, [x], x, values=False, stray=ROUNDS // 2)


def test_an_index_out_of_range_in_the_middle_of_a_long_loop(values_of):
    def kernel(x, out):
        for k in tk.loop(100_000):
            tk.copy(tk.copy(x[tk.select(k == 50_000, 96, 0)], tk.UB()), out[0])

    with pytest.raises(ob.OpbaseError, match="index 96 is out of range"):
        values_of(kernel, [X], X, values=False)


def test_regular_loops_are_checked_at_any_length_and_others_up_to_a_limit(monkeypatch):
    def launch(place):
        def kernel(out):
            tile = tk.full(tk.UB(), (8,), 0.0, tk.f32)
            for point in tk.grid(2):
                for k in tk.loop(ROUNDS):
                    tk.copy(tile, out[place(point, k)])

        with ob.Device(values=False):
            ob.launch_kernel(kernel, out=ob.create_tensor([2 * ROUNDS, 8], "float32"))

    monkeypatch.setattr("opbase.tile.ir.footprints.MOST_BOXES", 1000)
    launch(LONG_LOOPS["interleaved"])
    with pytest.raises(ob.OpbaseError, match="over 1,000 irregular pieces"):
        launch(LONG_LOOPS["scattered"])


@pytest.mark.parametrize("seed", range(40))
def test_races_are_those_that_visiting_every_element_finds(values_of, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr("opbase.tile.checks.core_races._FEW_RUNS", seed % 2 * 100)
    monkeypatch.setattr("opbase.tile.ir.footprints._BATCH", 5)
    apart, *steps = rng.choice([16, 40]).item(), *rng.integers(-6, 14, (2, 2)).tolist()

    def rows(which, point, k):
        start = 20 + point * (apart // 2 + steps[which][0]) + k * (steps[which][1] // 2)
        return slice(start, start + 1 + k % 3)

    def kernel(out):
        for point in tk.grid(3):
            for k in tk.loop(3 + point):
                tile = tk.copy(out[rows(0, point, k)], tk.UB())
                tk.copy(tile, out[rows(1, point, k)])

    reads, writes = (
        [{n for k in range(3 + p) for n in range(200)[rows(which, p, k)]} for p in range(3)]
        for which in range(2)
    )
    races = any(writes[p] & (reads[q] | writes[q]) for p, q in permutations(range(3), 2))
    with pytest.raises(ob.OpbaseError, match="race between cores") if races else nullcontext():
        values_of(kernel, [], np.zeros((200, 8), np.float32), values=False)


@pytest.mark.parametrize("width", [36, 40, 41, 44, 48])
def test_bounds_of_clipped_tiles_reach_just_as_far_as_the_tiles(values_of, monkeypatch, width):
    def kernel(x, out):
        for point in tk.grid(2):
            part = out[40 * point :][:width].tiles(16)
            for k in tk.loop(3):
                tk.copy(tk.copy(x[:16][: part[k].shape[0]], tk.UB()), part[k])

    monkeypatch.setattr("opbase.tile.checks.core_races._FEW_RUNS", 0)
    monkeypatch.setattr("opbase.tile.ir.footprints.MOST_BOXES", 2 if width <= 40 else 6)
    with pytest.raises(ob.OpbaseError, match="race between") if width > 40 else nullcontext():
        values_of(kernel, [X[0]], np.zeros(96, np.float32), values=False)
