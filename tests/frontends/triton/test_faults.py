"""What hardware would hide or punish is reported, with the kernel's own lines."""

import re

import pytest
import torch
import triton
import triton.language as tl

import opbase as ob


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr, MASKED: tl.constexpr = True):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n if MASKED else None)
    tl.store(out + at, values * 2, at < n)


def ones(n, dtype=torch.float32):
    return torch.ones(n, dtype=dtype).npu()


def test_an_overflow_names_each_buffer_and_a_block_that_fits(npu):
    x, out = ones(1 << 17), ones(1 << 17)
    with pytest.raises(ob.OpbaseError, match=r"(?s)UB.*\| values = tl.load") as raised:
        double[(1,)](x, out, 1 << 17, 1 << 17)
    block = int(re.search(r"fit are BLOCK=(\d+)", str(raised.value))[1])
    double[(triton.cdiv(1 << 17, block),)](x, out, 1 << 17, block)
    assert (out.cpu() == 2).all()
    with pytest.raises(ob.OpbaseError, match="UB"):
        double[(1,)](x, out, 1 << 17, block + 16)


@pytest.mark.parametrize("values", [True, False])
def test_a_missing_mask(npu, values):
    with ob.Device(values=values), pytest.raises(ob.OpbaseError) as raised:
        double[(4,)](ones(100), ones(100), 100, 32, MASKED=False)
    assert "reaches element 127 of x, which has 100" in str(raised.value)
    assert "| values = tl.load(x + at" in str(raised.value)


@triton.jit
def pick(table, ids, out, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), tl.load(table + tl.load(ids + tl.arange(0, N))))


def test_a_loaded_index_out_of_bounds(npu):
    with pytest.raises(
        ob.OpbaseError, match=r"(?s)index 10 is out of range for table.*\| tl.store"
    ):
        pick[(1,)](ones(10), torch.arange(3, 11).npu(), ones(8), 8)
        torch.npu.synchronize()


@triton.jit
def all_write(out, differ):
    tl.store(out + tl.arange(0, 8), tl.arange(0, 8) + differ * tl.program_id(0))


def test_programs_may_store_to_one_place_only_what_agrees(npu):
    out = ones(8, torch.int32)
    all_write[(3,)](out, 0)
    assert out.tolist() == list(range(8))
    with pytest.raises(ob.OpbaseError, match=r"race between cores on 'out': program 0 writes"):
        all_write[(3,)](out, 2)
        torch.npu.synchronize()


def test_without_values_such_stores_get_a_warning(npu):
    with ob.Device(values=False), pytest.warns(RuntimeWarning, match="a run with values checks"):
        all_write[(5,)](ones(8, torch.int32), 2)


@triton.jit
def shift(source, target):
    at = tl.program_id(0) * 8 + tl.arange(0, 8)
    tl.store(target + at, tl.load(source + at))


def test_a_race_through_two_views_of_one_tensor(npu):
    x = ones(40)
    with pytest.raises(ob.OpbaseError, match="programs run in no order"):
        shift[(4,)](x[:32], x[8:])


@triton.jit
def count(total):
    tl.atomic_add(total, 1)


def test_the_grid_limit_holds_only_where_programs_cannot_be_folded(npu):
    with pytest.raises(ob.OpbaseError, match="at most 65,535"):
        count[256, 256](ones(1, torch.int32))
    out = ones(70_000)
    double[(70_000,)](ones(70_000), out, 70_000, 1)
    assert (out.cpu() == 2).all()


@triton.jit
def exotic(x):
    first = tl.inline_asm_elementwise("nop", "=r,r", [tl.load(x)], tl.float32, True, 1)
    bits = tl.inline_asm_elementwise("nop", "=r,r", [first], tl.float32, True, 1)
    tl.store(x, bits)


def test_all_that_has_no_translation_is_listed_at_once(npu):
    with pytest.raises(ob.OpbaseError, match=r"(?s)inline_asm at .*\| first = .*\| bits = "):
        exotic[(1,)](ones(8))


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        (4, {}, "a tuple of one to three sizes"),
        ((2.5,), {}, "whole numbers"),
        ((1,), {"num_stage": 2}, "num_stage is neither an argument nor an option"),
    ],
)
def test_bad_launches(npu, grid, options, message):
    with pytest.raises(ob.OpbaseError, match=message):
        double[grid](ones(8), ones(8), 8, 8, **options)


def test_a_tensor_on_the_host(npu):
    with pytest.raises(ob.OpbaseError, match="out is on the cpu"):
        double[(1,)](ones(8), torch.ones(8), 8, 8)


@triton.jit
def repeat(counts, x):
    for step in range(tl.load(counts)):
        tl.store(x + step, 1.0)


def test_timing_never_guesses_a_loaded_trip_count(npu):
    with ob.Device(values=False), pytest.raises(ob.OpbaseError, match="depends on 'counts'"):
        repeat[(1,)](torch.empty(1, dtype=torch.int32, device="npu"), ones(8))


@triton.jit
def locked_sum(total, locks, LOCKS: tl.constexpr, EARLY: tl.constexpr = False):
    lock, at = locks + tl.program_id(0) % LOCKS, tl.arange(0, 8)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    grown = tl.load(total + at) + 1
    if EARLY:
        tl.atomic_xchg(lock, 0)
    tl.store(total + at, grown)
    if not EARLY:
        tl.store(lock, 0)


@triton.jit
def one_sums(parts, total, counter, chosen, LATE: tl.constexpr = False):
    if not LATE:
        tl.store(parts + tl.program_id(0), 2.0)
    ticket = tl.atomic_add(counter, 1)
    if LATE:
        tl.store(parts + tl.program_id(0), 2.0)
    if ticket == chosen:
        tl.store(total, tl.sum(tl.load(parts + tl.arange(0, 4))))


def zeros(n):
    return torch.zeros(n, dtype=torch.int32).npu()


@pytest.mark.parametrize(
    ("launch", "right", "wrong"),
    [
        (lambda total, *how: locked_sum[(7,)](total, zeros(2), *how), (1,), (2,)),
        (lambda total, *how: locked_sum[(7,)](total, zeros(2), *how), (1,), (1, True)),
        (lambda total, *how: one_sums[(4,)](ones(4), total, zeros(1), *how), (3,), (2,)),
        (lambda total, *how: one_sums[(4,)](ones(4), total, zeros(1), *how), (3,), (3, True)),
    ],
    ids=["another lock", "after the release", "not the last one in", "after the count"],
)
def test_atomics_order_only_what_comes_between_them(npu, launch, right, wrong):
    launch(total := ones(8), *right)
    assert total[0].item() == 8
    with pytest.raises(ob.OpbaseError, match=r"race between cores.*no atomic orders them"):
        launch(total, *wrong)
        torch.npu.synchronize()


@triton.jit
def races_then_counts(x, counter):
    tl.store(x + tl.program_id(0), tl.load(x) + 1)
    if tl.atomic_add(counter, 1) == 0:
        tl.store(x, 0.0)


def test_a_race_before_any_lock_is_found_without_values(npu):
    with ob.Device(values=False), pytest.raises(ob.OpbaseError, match="race between cores on 'x'"):
        races_then_counts[(4,)](ones(4), zeros(1))


@triton.jit
def shares(counts, out, parts, n):
    at = tl.arange(0, 8)
    each = 12 // tl.load(counts + at, at < n, 0) + tl.where(n > 1, 12 % parts, 0)
    tl.store(out + at, each, at < n)


@pytest.mark.parametrize(
    ("counts", "parts", "expected"),
    [([3, 4], 5, [6, 5]), ([3], 0, [4]), ([3, 4], 0, "a scalar"), ([3, 0], 5, "an integer")],
)
def test_division_by_zero_counts_only_where_it_is_stored(npu, counts, parts, expected):
    def launch():
        out = zeros(len(counts))
        shares[(1,)](torch.tensor(counts, dtype=torch.int32).npu(), out, parts, len(counts))
        return out.tolist()

    if isinstance(expected, list):
        assert launch() == expected
        return
    with pytest.raises(ob.OpbaseError, match=rf"(?s){expected} is divided by zero.*\| each = "):
        launch()


@triton.jit
def means(totals, counts, out, least, SCALAR: tl.constexpr):
    row, at = tl.program_id(0), 0 if SCALAR else tl.arange(0, 2)
    count = tl.load(counts + row)
    tl.store(out + 2 * row + at, tl.load(totals + row) // count + at, at + least < count)


@pytest.mark.parametrize("is_scalar", [True, False])
def test_a_scalar_may_divide_by_zero_under_a_mask(npu, is_scalar):
    totals, counts, out = *torch.tensor([[8, 0], [2, 0]], dtype=torch.int32).npu(), zeros(4)
    means[(2,)](totals, counts, out, 0, is_scalar)
    assert out.tolist() == [4, 0 if is_scalar else 5, 0, 0]
    with pytest.raises(ob.OpbaseError, match="a scalar is divided by zero"):
        means[(2,)](totals, counts, out, -1, is_scalar)
        torch.npu.synchronize()
