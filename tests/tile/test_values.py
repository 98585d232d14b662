"""Kernels compute what they say, mistakes included."""

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk

CHIPS = ["ascend910b2", "generic910"]


@tk.kernel
def matmul_relu(a, b, out, *, bm=128, bn=256, bk=256, slots=2, restart=False):
    A, B, C = a.tiles(bm, bk), b.tiles(bk, bn), out.tiles(bm, bn)
    for i, j in tk.grid(C.rows, C.cols):
        acc = tk.alloc(tk.L0C(), (bm, bn), tk.f32)
        for k in tk.loop(A.cols):
            a1 = tk.copy(A[i, k], tk.L1(slots)).tiles(bm, 64)
            b1 = tk.copy(B[k, j], tk.L1(slots)).tiles(64, bn)
            for s in tk.loop(a1.cols):
                a0 = tk.copy(a1[0, s], tk.L0A(slots))
                b0 = tk.copy(b1[s, 0], tk.L0B(slots))
                tk.mmad(acc, a0, b0, init=(s == 0) if restart else (k == 0) & (s == 0))
        tk.copy(acc, C[i, j], relu=True)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (300, 531, 700), (129, 17, 257), (5, 600, 64)])
def test_edge_tiles_clip(values_of, normal, chip, shape):
    m, n, k = shape
    a, b = normal(m, k, dtype=np.float16), normal(k, n, dtype=np.float16)
    got = values_of(matmul_relu, [a, b], np.zeros((m, n), np.float32), chip)
    np.testing.assert_allclose(got, np.maximum(a.astype(float) @ b.astype(float), 0), atol=1e-3)


def test_a_wrong_init_gives_only_the_last_block(values_of, normal):
    a, b = normal(20, 300, dtype=np.float16), normal(300, 20, dtype=np.float16)
    got = values_of(matmul_relu, [a, b], np.zeros((20, 20), np.float32), restart=True)
    last = a[:, 256:].astype(float) @ b[256:].astype(float)
    np.testing.assert_allclose(got, np.maximum(last, 0), atol=1e-3)


def test_without_the_sanitiser_an_unwritten_tile_spoils_the_result(normal):
    def kernel(x, out):
        total = tk.alloc(tk.UB(), (64,), tk.f32)
        tk.copy(total + tk.copy(x, tk.UB()), out)

    with ob.Device(sanitize=False):
        out = ob.from_numpy(np.zeros(64, np.float32))
        ob.launch_kernel(kernel, ob.from_numpy(normal(64)), out=out)
        assert np.isnan(out.numpy()).all()


def test_float16_rounds_after_every_instruction(values_of):
    def kernel(x, out):
        tk.copy((tk.copy(x, tk.UB()) + 2048.0) - 2048.0, out)

    x = np.array([0.5, 1.5, 3.0], np.float16)
    assert values_of(kernel, [x], x).tolist() == [0, 2, 4]


def test_a_copy_is_a_snapshot(values_of, normal):
    def kernel(x, out):
        tile = tk.copy(x, tk.UB())
        tk.fill(tile[:8], 1.0)
        kept = tk.copy(tile, tk.UB())
        tk.fill(tile[8:16], 2.0)
        tk.copy(kept, out)

    x = normal(32)
    assert values_of(kernel, [x], x * 0).tolist() == [1.0] * 8 + x[8:].tolist()


def test_loop_bounds_follow_outer_indices(values_of, normal):
    def kernel(x, out):
        for i in tk.grid(out.shape[0]):
            total = tk.full(tk.UB(), (8,), 0.0, tk.f32)
            for j in tk.loop(i + 1):
                tk.add(total, tk.copy(x[j], tk.UB(2)), out=total)
            tk.copy(total, out[i])

    x = normal(101, 8)
    np.testing.assert_allclose(values_of(kernel, [x], x * 0), x.cumsum(0), atol=1e-4)


def test_earlier_gives_the_previous_iteration_with_its_edge(values_of, normal):
    def kernel(x, out):
        X, Y = x.tiles(16), out.tiles(16)
        for k in tk.loop(X.count + 1):
            with tk.when(k < X.count):
                tile = tk.copy(X[k], tk.UB(2))
            with tk.when(k > 0):
                tk.copy(tile.earlier() * 2.0, Y[k - 1])

    x = normal(75)
    np.testing.assert_array_equal(values_of(kernel, [x], x * 0), 2 * x)


def test_atomic_adds_from_all_cores_and_a_barrier(values_of):
    def kernel(x, out):
        total = tk.scratch((8,), tk.i32)
        tk.copy(tk.full(tk.UB(), (8,), 0, tk.i32), total)
        tk.barrier()
        for i in tk.grid(x.shape[0]):
            tk.copy(tk.copy(x[i], tk.UB()), total, atomic=True)
        tk.barrier()
        tk.copy(tk.copy(total, tk.UB()) * 2, out)

    x = np.arange(1600, dtype=np.int32).reshape(200, 8)
    assert values_of(kernel, [x], x[0] * 0).tolist() == (2 * x.sum(0)).tolist()


def ragged_sums(x, counts, out, *, assume=1):
    for i in tk.grid(counts.shape[0]):
        total = tk.full(tk.UB(), (8,), 0.0, tk.f32)
        for j in tk.loop(tk.load(counts[i], assume=assume, most=x.shape[0])):
            tk.add(total, tk.copy(x[j], tk.UB()), out=total)
        tk.copy(total, out[i])


def test_data_sets_loop_bounds(values_of, normal):
    x, counts = normal(50, 8), np.array([3, 0, 50, 3, 17], np.int32)
    got = values_of(ragged_sums, [x, counts], np.zeros((5, 8), np.float32))
    np.testing.assert_allclose(got, [x[:n].sum(0) for n in counts], atol=1e-4)


def test_time_follows_the_data_or_else_the_assumption(timing_of, normal):
    x, out = normal(50, 8), np.zeros((5, 8), np.float32)
    real = timing_of(ragged_sums, [x, np.full(5, 40, np.int32)], out)
    known = timing_of(ragged_sums, [x, np.full(5, 40, np.int32)], out, values=False)
    with ob.Device(values=False) as device:
        operands = ob.from_numpy(x), ob.create_tensor([5], "int32")
        ob.launch_kernel(ragged_sums, *operands, out=ob.from_numpy(out), tiling={"assume": 40})
    assumed = device.trace.kernels[0].timing
    assert real.instructions == known.instructions == assumed.instructions == 5 * (3 + 2 * 40)


def test_an_index_from_data_is_checked(values_of, normal):
    def kernel(x, ids, out):
        for i in tk.grid(ids.shape[0]):
            tk.copy(tk.copy(x[tk.load(ids[i])], tk.UB()), out[i])

    with pytest.raises(ob.OpbaseError, match=r"index 4 is out of range.*test_values.py"):
        values_of(kernel, [normal(4, 8), np.array([1, 4], np.int32)], np.zeros((2, 8), np.float32))


def test_a_clipped_row_still_broadcasts(values_of, normal):
    def kernel(x, out):
        X, Y = x.tiles(4, 8), out.tiles(4, 8)
        for i in tk.loop(X.rows + 1):
            tk.copy(tk.copy(X[i, 0], tk.UB()) - tk.copy(X[i, 0][:1], tk.UB()), Y[i, 0])

    x = normal(10, 8)
    np.testing.assert_array_equal(values_of(kernel, [x], x * 0), x - x[np.arange(10) // 4 * 4])
