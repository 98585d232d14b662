"""Each kernel's values, on ragged inputs, against Triton's interpreter."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cann import extension

from tests.frontends.triton.tensors import ints, randint, randn, zeros

pytestmark = pytest.mark.usefixtures("judged")


@triton.jit
def scaled_sum(x, y, out, n, alpha, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + alpha * tl.load(y + at, at < n), at < n)


@pytest.mark.parametrize("n", [1, 1000, 70001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_masked_blocks(n, dtype):
    x, y = randn(n, dtype=dtype), randn(n, dtype=dtype)
    scaled_sum[(triton.cdiv(n, 1024),)](x, y, torch.zeros_like(x), n, 0.3, 1024)
    scaled_sum[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, x, n, -2.0, BLOCK=768)


@triton.jit
def softmax(x, out, rows, columns, stride, BLOCK: tl.constexpr):
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0)):
        at = tl.arange(0, BLOCK)
        values = tl.load(x + row * stride + at, at < columns, -float("inf"))
        powers = tl.exp(values - tl.max(values))
        tl.store(out + row * columns + at, powers / tl.sum(powers), at < columns)


def test_rows_in_a_loop():
    softmax[(48,)](randn(101, 300)[:, 5:], zeros(101, 295), 101, 295, 300, 512)


@triton.jit
def matmul(a, b, c, M, N, K, am, ak, bk, bn, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    n = tl.program_id(1) * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)
    a += m[:, None] * am + k[None, :] * ak
    b += k[:, None] * bk + n[None, :] * bn
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(K, BK)):
        left = tl.load(a, (m[:, None] < M) & (k[None, :] < K - step * BK), 0.0)
        right = tl.load(b, (k[:, None] < K - step * BK) & (n[None, :] < N), 0.0)
        total = tl.dot(left, right, total)
        a += BK * ak
        b += BK * bk
    inside = (m[:, None] < M) & (n[None, :] < N)
    tl.store(c + m[:, None] * N + n[None, :], total.to(c.dtype.element_ty), inside)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("turned", [False, True])
def test_matmul(dtype, turned):
    a = randn(70, 130, dtype=dtype)
    b = randn(45, 130, dtype=dtype).T if turned else randn(130, 45, dtype=dtype)
    c = zeros(70, 45, dtype=dtype)
    matmul[3, 2](a, b, c, 70, 45, 130, *a.stride(), *b.stride(), 32, 32, 64)


@triton.jit
def grouped_matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    program, columns = tl.program_id(0), tl.cdiv(N, BN)
    first = program // (2 * columns) * 2
    size = min(tl.cdiv(M, BM) - first, 2)
    row, column = first + program % (2 * columns) % size, program % (2 * columns) // size
    m, n = row * BM + tl.arange(0, BM), column * BN + tl.arange(0, BN)
    k, total = tl.arange(0, BK), tl.zeros((BM, BN), tl.float32)
    left, right = a + (m % M)[:, None] * K + k[None, :], b + k[:, None] * N + (n % N)[None, :]
    for step in range(0, K, BK):
        total += tl.dot(
            tl.load(left, k[None, :] < K - step, 0.0), tl.load(right, k[:, None] < K - step, 0.0)
        )
        left, right = left + BK, right + BK * N
    total = tl.where(total >= 0, total, 0.01 * total)
    tl.store(c + m[:, None] * N + n[None, :], total, (m[:, None] < M) & (n[None, :] < N))


@pytest.mark.parametrize(("m", "n"), [(96, 64), (70, 45)])
def test_rows_that_wrap_around(m, n):
    a, b = randn(m, 50, dtype=torch.float16), randn(50, n, dtype=torch.float16)
    grouped_matmul[(6,)](a, b, zeros(m, n), m, n, 50, 32, 32, 32)


@triton.jit
def attention(q, k, v, out, length, scale, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    first, head = tl.program_id(0) * BM, tl.program_id(1).to(tl.int64) * length * D
    queries = tl.make_block_ptr(q + head, (length, D), (D, 1), (first, 0), (BM, D), (1, 0))
    keys = tl.make_block_ptr(k + head, (D, length), (1, D), (0, 0), (D, BN), (0, 1))
    values = tl.make_block_ptr(v + head, (length, D), (D, 1), (0, 0), (BN, D), (1, 0))
    query = tl.load(queries, boundary_check=(0,), padding_option="zero")
    top, total = tl.full((BM,), -1e30, tl.float32), tl.zeros((BM,), tl.float32)
    result = tl.zeros((BM, D), tl.float32)
    for start in range(0, tl.minimum(first + BM, length), BN):
        scores = tl.dot(query, tl.load(keys, boundary_check=(1,), padding_option="zero")) * scale
        is_seen = first + tl.arange(0, BM)[:, None] >= start + tl.arange(0, BN)[None, :]
        scores = tl.where(is_seen, scores, -1e30)
        higher = tl.maximum(top, tl.max(scores, 1))
        powers, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        total, top = total * shrink + tl.sum(powers, 1), higher
        value = tl.load(values, boundary_check=(0,), padding_option="zero")
        result = tl.dot(powers.to(tl.float16), value, result * shrink[:, None])
        keys, values = tl.advance(keys, (0, BN)), tl.advance(values, (BN, 0))
    target = tl.make_block_ptr(out + head, (length, D), (D, 1), (first, 0), (BM, D), (1, 0))
    tl.store(target, (result / total[:, None]).to(tl.float16), boundary_check=(0,))


def test_block_pointers():
    q, k, v, out = (randn(3, 75, 32, dtype=torch.float16) for _ in range(4))
    attention[3, 3](q, k, v, out, 75, 0.2, 32, 32, 16)


@triton.jit
def segment_sums(x, starts, out, limit, BLOCK: tl.constexpr):
    segment = tl.program_id(0)
    start, end = tl.load(starts + segment), tl.load(starts + segment + 1)
    if start == end:
        return
    total, at = tl.zeros((BLOCK,), tl.float32), start
    while at < end:
        part = tl.load(x + at + tl.arange(0, BLOCK), at + tl.arange(0, BLOCK) < end, 0.0)
        if end - start > limit:
            total += part * part
        else:
            total -= part
        at += BLOCK
    tl.store(out + segment, tl.sum(total))


def test_control_flow_on_loaded_data():
    starts = torch.tensor([0, 5, 5, 140, 141, 300], dtype=torch.int32).npu()
    segment_sums[(5,)](randn(300), starts, randn(5), 100, 32)


@triton.jit
def first_above(x, out, n, threshold):
    row, at, found = tl.program_id(0), 0, False
    while (at < n) and not found:
        found = tl.load(x + row * n + at) > threshold
        at += 1
    tl.store(out + row, at if found else -1)


def test_a_search_that_ends_early():
    first_above[(9,)](randn(9, 13), zeros(9, dtype=torch.int32), 13, 1.2)


@triton.jit
def embed(table, ids, out, n, width, BM: tl.constexpr, BN: tl.constexpr):
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BN)
    chosen = tl.load(ids + rows, rows < n, -1)
    live = (chosen >= 0)[:, None] & (columns < width)[None, :]
    values = tl.load(table + chosen[:, None] * width + columns[None, :], live, 7.0)
    inside = (rows < n)[:, None] & (columns < width)[None, :]
    tl.store(out + rows[:, None] * width + columns[None, :], values, inside)


@pytest.mark.parametrize(("width", "block"), [(24, 32), (3, 4)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_loaded_addresses(width, block, dtype):
    ids = randint(-2, 50, 37, dtype=dtype)
    embed[(5,)](randn(50, width), ids, zeros(37, width), 37, width, 8, block)


@triton.jit
def scatter_where_positive(x, places, out, dense, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n, -1.0)
    tl.store(out + tl.load(places + at, at < n), values, values > 0)
    tl.store(dense + at, values, (values > 0) | (at == 3))


def test_masks_that_are_no_ranges():
    scatter_where_positive[(4,)](randn(99), torch.randperm(99).npu(), randn(99), randn(99), 99, 32)


@triton.jit
def atomics(x, bins, counts, sums, extremes, tickets, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n, 0.0)
    tl.atomic_add(counts + tl.load(bins + at, at < n), 1, at < n)
    tl.atomic_add(sums + tl.arange(0, BLOCK), values)
    tl.atomic_max(extremes, tl.max(values))
    tl.atomic_min(extremes + 1, tl.min(values))
    tl.atomic_add(tickets + 1, tl.atomic_add(tickets, 1))
    tl.atomic_or(tickets + 2, 1 << tl.program_id(0))


def test_atomics():
    counts, tickets = zeros(10, dtype=torch.int32), zeros(3, dtype=torch.int32)
    atomics[(7,)](randn(200), randint(0, 10, 200), counts, zeros(32), zeros(2), tickets, 200, 32)


@triton.jit
def product(a, b):
    return a * b


@triton.jit
def compose(scale_a, shift_a, scale_b, shift_b):
    return scale_a * scale_b, shift_a * scale_b + shift_b


@triton.jit
def reductions(x, out, places, AXIS: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :]
    values, left = tl.load(x + at), tl.arange(0, N if AXIS == 0 else M)
    tl.store(out + at, tl.cumsum(values, AXIS))
    tl.store(out + M * N + at, tl.cumsum(values, AXIS, reverse=True))
    tl.store(out + 2 * M * N + at, tl.associative_scan((values, values + 1), AXIS, compose)[1])
    tl.store(out + 3 * M * N + left, tl.reduce(values, AXIS, product))
    tl.store(out + 4 * M * N + left, tl.min(values, AXIS))
    tl.store(places + left, tl.argmax(values, AXIS))
    tl.store(places + M * N + left, tl.argmin(tl.floor(values), AXIS))


@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_and_scans(axis):
    reductions[(1,)](randn(6, 20), zeros(5, 120), zeros(2, 120, dtype=torch.int32), axis, 6, 20)


@triton.jit
def integers(x, y, out, N: tl.constexpr):
    at = tl.arange(0, N)
    a, b = tl.load(x + at), tl.load(y + at)
    b = tl.where(b == 0, 3, b).to(a.dtype)
    results = (
        a + b, a - b, a * b, a // b, a % b, a & b, a | b, a ^ b, a ^ 5, a << 3, a >> 2, a < b,
        a >= b, tl.maximum(a, b), tl.abs(a), a.to(tl.int8), a.to(tl.uint8),
        a.to(tl.float32) * 0.5,
    )  # fmt: skip
    for n in tl.static_range(len(results)):
        tl.store(out + n * N + at, results[n].to(tl.int64))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64])
def test_integers(dtype):
    low, high = max(torch.iinfo(dtype).min + 1, -(2**40)), min(torch.iinfo(dtype).max, 2**40)
    x, y = randint(low, high, 64, dtype=dtype), randint(low, high, 64, dtype=dtype)
    integers[(1,)](x, y, zeros(18, 64, dtype=torch.int64), 64)


@triton.jit
def scalar_integers(x, out):
    row = tl.program_id(0)
    a, b = tl.load(x + 2 * row), tl.load(x + 2 * row + 1)
    results = (a + b, a - b, a * b, a // b, a % b, a >> 3, a << 9, a * b // 7, a + b > 0, a ^ b)
    for n in tl.static_range(len(results)):
        tl.store(out + row * 10 + n, results[n].to(tl.int64))


def test_scalars_wrap_and_truncate():
    scalar_integers[(20,)](randint(-(2**31), 2**31, 40), zeros(20, 10, dtype=torch.int64))


@triton.jit
def floats(x, out, N: tl.constexpr):
    at = tl.arange(0, N)
    a = tl.load(x + at)
    results = (
        tl.sigmoid(a), tl.log(a), tl.log2(a), tl.sqrt(a), tl.rsqrt(a), tl.sin(a), tl.cos(a),
        tl.erf(a), tl.ceil(a), tl.clamp(a, -0.5, 1.0), tl.fma(a, a, a), a % 0.75, 1 / a,
        tl.where(a != a, 5.0, a), tl.maximum(a, 0.0, tl.PropagateNan.ALL),
        (a.to(tl.int32, bitcast=True) & 0xFFFF).to(tl.float32), a.to(tl.float16).to(tl.float32),
    )  # fmt: skip
    for n in tl.static_range(len(results)):
        tl.store(out + n * N + at, results[n])


def test_floats():
    x = torch.cat([torch.randn(37) * 3, torch.tensor([0.0, float("nan"), 1e-30])])
    floats[(1,)](x.npu(), zeros(17, 40), 40)


@triton.jit
def noise(out, seed, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.rand(seed, at), at < n)


def test_random_numbers():
    noise[(3,)](zeros(150), 1234567, 150, 64)


@triton.jit
def shapes(x, out, M: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :]
    values = tl.load(x + at)
    even, odd = tl.split(values.reshape(M, N // 2, 2))
    tl.store(out + at, tl.join(odd, -even).reshape(M, N))
    tl.store(out + M * N + at, tl.trans(values).reshape(M, N))
    tl.store(out + 2 * M * N + at, tl.gather(values, at * 7 % N, 1))
    tl.store(out + 3 * M * N + at, tl.load(x + (M * N - 1 - at)))
    tl.store(out + 4 * M * N + at, tl.load(x + tl.arange(0, M)[:, None] + 0 * at))
    flat = tl.arange(0, M * N)
    tl.store(out + 5 * M * N + flat, tl.load(x + flat % M * N + flat // M))
    tl.store(out + 6 * M * N + 2 * flat, tl.load(x + flat // 2))


def test_shapes():
    shapes[(1,)](randn(4, 16), zeros(8, 64), 4, 16)


@triton.jit
def slices(x, lengths, out, M: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :]
    values, counts = tl.load(x + at), tl.load(lengths + tl.arange(0, M))
    result = tl.zeros((M, N), tl.float32)
    for row in range(M):
        part = extension.extract_slice(values, (M - 1 - row, 0), (1, N // 2), (1, 1))
        part *= extension.get_element(counts, (row,))
        result = extension.insert_slice(result, part, (row, N // 2), (1, N // 2), (1, 1))
    tl.store(out + at, result + values)


def test_slices():
    slices[(1,)](randn(5, 16), randint(0, 9, 5), zeros(5, 16), 5, 16)


@triton.jit
def recurrence(x, out, steps, N: tl.constexpr):
    at = tl.arange(0, N)
    older, old, moving = tl.load(x + at), tl.load(x + N + at), at
    first = old
    for step in range(steps, 0, -1):
        older, old = old, older * 0.5 + old
        moving = moving * 3 % N + step % 2
    tl.store(out + at, older - old + first + tl.load(x + moving))


@pytest.mark.parametrize("steps", [0, 2, 5])
def test_values_that_a_loop_swaps(steps):
    recurrence[(1,)](randn(2, 16), zeros(16), steps, 16)


@triton.heuristics({"HAS_BIAS": lambda named: named["bias"] is not None})
@triton.jit
def either(a, b, flags, bias, out, HAS_BIAS: tl.constexpr, N: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, N)
    source = a if tl.load(flags + row) else b
    values = tl.load(source + row * N + at)
    if HAS_BIAS:
        values += tl.load(bias + at)
    tl.store(out + row * N + at, values > 0)


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_pointer_that_data_chooses(has_bias):
    flags, bias = randint(0, 2, 6).bool(), randn(16) if has_bias else None
    either[(6,)](randn(6, 16), randn(6, 16), flags, bias, zeros(6, 16, dtype=torch.bool), N=16)


@triton.jit
def swap_halves(halves, stride, N: tl.constexpr):
    at = tl.program_id(0) * stride + tl.arange(0, N)
    first, second = tl.load(halves[0] + at), tl.load(halves[1] + at)
    tl.store(halves[0] + at, second)
    tl.store(halves[1] + at, first)


def test_views_of_one_tensor_in_a_tuple():
    x = randn(7, 20)
    swap_halves[(7,)]((x[:, :10], x[:, 10:]), 20, 10)


@triton.jit
def differences(ends, out, first, n, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    at = row * BLOCK + tl.arange(0, BLOCK)
    before = tl.where(at == 0, 0, tl.load(ends + at - 1, at < n))
    tl.store(out + at, tl.load(ends + at, at < n) - before, at < n)
    tl.store(first + row, tl.where(row > 0, tl.load(ends + row - 1), -1))


def test_a_read_before_the_start_that_is_dropped():
    differences[(3,)](randint(0, 99, 21), zeros(21), zeros(3), 21, 8)


@triton.jit
def copy_words(x, out, n, KIND: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, 16)
    words = tl.load((x + row * 16).to(tl.pointer_type(KIND)) + at, at < n)
    tl.store((out + row * 32 + 2 * at).to(tl.pointer_type(KIND)), words, at < n)


@pytest.mark.parametrize("kind", [tl.uint8, tl.int32])
def test_pointers_cast_to_another_size(kind):
    x = randn(5 * 16, dtype=torch.float16)
    copy_words[(4,)](x[2:], zeros(4, 32, dtype=torch.float16), 7, kind)


@triton.jit
def scale_each(table, lengths, factor, BLOCK: tl.constexpr):
    n, at = tl.program_id(0), tl.arange(0, BLOCK)
    x, live = tl.load(table + n).to(tl.pointer_type(tl.float32)), at < tl.load(lengths + n)
    tl.store(x + at, tl.load(x + at, live) * tl.load(factor.to(tl.pointer_type(tl.float32))), live)


def test_pointers_made_from_integers():
    a, b, factors = randn(20), randn(2, 9), randn(2)
    table = ints(b[1].data_ptr(), a.data_ptr(), b.data_ptr(), 0, dtype=torch.int64)
    expected = b.cpu() * factors[1].cpu()
    scale_each[(4,)](table, ints(9, 17, 9, 0), factors[1].data_ptr(), 32)
    torch.testing.assert_close(b.cpu(), expected)


@triton.jit
def ordered(x, keys, out, counts, M: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :]
    values, key = tl.load(x + at), tl.load(keys + tl.arange(0, N))
    tl.store(out + at, extension.sort(values, 1))
    tl.store(out + M * N + at, extension.sort(values, 1, descending=True))
    tl.store(out + 2 * M * N + at, extension.flip(values, 0))
    tl.store(out + 3 * M * N + at, tl.sort(values) + tl.flip(values, 1))
    tl.store(counts + tl.arange(0, 8), tl.histogram(key, 8) + 16 * tl.histogram(key, 8, key > 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_sorting_and_counting(dtype):
    x, counts = randn(4, 8, scale=99, dtype=dtype), zeros(8, dtype=torch.int32)
    ordered[(1,)](x, randint(0, 8, 8), zeros(4, 32, dtype=dtype), counts, 4, 8)


@triton.jit
def chosen_rows(x, ids, out, rows):
    chosen = tl.load(ids + tl.arange(0, 4))
    tile = extension.index_select_simd(x, 0, chosen, (rows, 40), (-1, 8), (-1, 16))
    extension.compile_hint(tile, "mayDiscretememaccess")
    for half in extension.parallel(0, 2, bind_sub_block=True):
        with extension.scope(core_mode="vector"):
            part = extension.extract_slice(tile, (2 * half, 0), (2, 16), (1, 1)) + 1
        tl.store(out + (2 * half + tl.arange(0, 2))[:, None] * 16 + tl.arange(0, 16), part)


def test_selected_rows_and_hints():
    chosen_rows[(1,)](randn(9, 40), randint(0, 9, 4), zeros(4, 16), 9)


@triton.jit
def narrow_arithmetic(x, y, out, alpha, N: tl.constexpr):
    at = tl.arange(0, N)
    a, b, first = tl.load(x + at), tl.load(y + at), tl.load(x)
    results = (
        a + b,
        a * b - a,
        a * first,
        first * first + b,
        a * alpha,
        tl.maximum(a, b),
        -a,
        a < b,
    )
    for n in tl.static_range(len(results)):
        tl.store(out + n * N + at, results[n].to(tl.float32))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_round_at_each_step(dtype):
    narrow_arithmetic[(1,)](randn(40, dtype=dtype), randn(40, dtype=dtype), zeros(8, 40), 0.3, 40)


@triton.jit
def hashed(a, b, out, step):
    mixed = (a ^ (a >> 31)) * 0x5851F42D4C957F2D + b
    results = (
        mixed, mixed >> 29, mixed % 1000003, mixed // b, a % b, mixed < b, tl.maximum(mixed, a),
        (mixed.to(tl.float32) * 2.0**-50).to(tl.int64), (a << 40) >> 45,
    )  # fmt: skip
    for n in tl.static_range(len(results)):
        tl.store(out + n * step, results[n].to(tl.int64))


@triton.jit
def hashes(x, out, KIND: tl.constexpr, N: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, N)
    a, b = tl.load(x + at).to(KIND), tl.load(x + N + at).to(KIND)
    hashed(a, b, out + row * 18 * N + at, N)
    hashed(tl.load(x + row).to(KIND), tl.load(x + N + row).to(KIND), out + (row * 18 + 9) * N, 1)


@pytest.mark.parametrize("kind", [tl.int64, tl.uint64])
@pytest.mark.parametrize("programs", [1, 8])
def test_hashes_wrap_at_64_bits(kind, programs):
    x = randint(-(2**63), 2**63 - 1, 16, dtype=torch.int64)
    hashes[(programs,)](x, zeros(8, 18, 8, dtype=torch.int64), kind, 8)


@triton.jit
def smaller(a, i, b, j):
    return tl.where(b > a, a, b), tl.where(b > a, i, j)


@triton.jit
def places(x, out, N: tl.constexpr):
    values = tl.load(x + tl.arange(0, N))
    tl.store(out, tl.argmax(values, 0))
    tl.store(out + 1, tl.reduce((values, tl.arange(0, N)), 0, smaller)[1])


def test_reductions_that_only_look_like_argmax():
    places[(1,)](ints(5, 200, 3, 90, dtype=torch.uint8), zeros(2), 4)


@triton.jit
def sum_under_lock(x, total, lock, N: tl.constexpr):
    at = tl.arange(0, N)
    part = tl.load(x + tl.program_id(0) * N + at)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    if tl.load(lock + 1) == 0:
        tl.atomic_xchg(lock + 1, 1)
    else:
        part += tl.load(total + at)
    tl.store(total + at, part)
    tl.atomic_xchg(lock, 0)


@triton.jit
def last_one_sums(x, parts, total, counter, N: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, N)
    tl.store(parts + row, tl.sum(tl.load(x + row * N + at)))
    if tl.atomic_add(counter, 1) == tl.num_programs(0) - 1:
        tl.store(total, tl.sum(tl.load(parts + at, at < tl.num_programs(0), 0.0)))


def test_programs_that_take_turns_through_atomics():
    sum_under_lock[(5,)](randn(5, 16), torch.empty(16).npu(), ints(0, 0), 16)
    last_one_sums[(5,)](randn(5, 16), torch.empty(5, device="npu"), zeros(1), ints(0), 16)


@triton.jit
def earlier_values(x, places, out, steps):
    at = tl.arange(0, 16)
    place, total, grown = tl.load(places + at), tl.zeros((16,), tl.float32), tl.load(x + at)
    walking = x + place
    for step in range(steps):
        walking += (place > step).to(tl.int64)
        pointers, kept = x + place + at, grown if steps > 2 else total
        place, grown = (place * 3 + 1) % 40, grown * 2
        total += tl.load(pointers) + kept + tl.load(walking)
    tl.store(out + at, total)


def test_values_from_before_a_loop_updates_their_source():
    earlier_values[(1,)](randn(60), randint(0, 40, 16), zeros(16), 4)


@triton.jit
def back_and_forth(source, target, steps):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    for step in range(steps):
        tl.store(target + at, tl.load(source + at) * 2 + step)
        source, target = target, source


def test_pointers_that_a_loop_swaps():
    back_and_forth[(3,)](randn(48), zeros(48), 3)
