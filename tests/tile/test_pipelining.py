"""`stages=` changes when things happen, and never what is computed."""

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk

DIRECT = {"width": "128 B/cycle", "setup": "20 cycles", "latency": "20 cycles", "burst": "0 cycles"}
ROUTES = {"routes.l0c_to_ub": DIRECT, "routes.ub_to_l1": DIRECT}
SIDE = 32


def matmul(a, b):
    acc = tk.alloc(tk.L0C(), (a.shape[0], b.shape[1]), tk.f32)
    tk.mmad(acc, tk.copy(a, tk.L0A()), tk.copy(b, tk.L0B()), init=True)
    return tk.copy(acc, tk.UB())


def half(tile):
    return tk.cast(tk.tanh(tile), tk.f16)


@tk.kernel
def chain(x, w, out, *, stages=1):
    """Three matmuls with vector work between them, on tiles of which the last is short."""
    xs, outs = x.tiles(SIDE, SIDE), out.tiles(SIDE, SIDE)
    for j in tk.loop(xs.rows, stages=stages):
        first = matmul(xs[j, 0], w)
        tk.copy(matmul(half(matmul(half(first), w)), w) + first, outs[j, 0])


def random_kernel(seed):
    """Steps that use earlier results, carried tiles, scalars and the output, under conditions."""

    steps = np.random.default_rng(seed).integers(7, size=(7, 4)).tolist()

    @tk.kernel
    def kernel(x, w, counts, out, *, stages=1):
        xs, outs = x.tiles(SIDE, SIDE), out.tiles(SIDE, SIDE)
        for point in tk.grid(1):
            carried = [tk.full(tk.UB(), (SIDE, SIDE), 0.5, tk.f32) for _ in range(2)]
            for j in tk.loop(tk.load(counts[point], assume=5, most=xs.rows), stages=stages):
                tiles = [matmul(xs[j, 0], w)]
                for kind, m, n, choice in steps:
                    a, b, state = tiles[m % len(tiles)], tiles[n % len(tiles)], carried[choice % 2]
                    if kind < 2:
                        tiles.append(matmul(half(a), w))
                    elif kind == 2:
                        tiles.append(a * 0.5 + state)
                    elif kind == 3:
                        with tk.when(j % 2 == n % 2):
                            tk.add(state * 0.5, a, out=state)
                    elif kind == 4:
                        tk.sub(a, b * 0.25, out=a)
                    elif kind == 5:
                        tiles.append(a + tk.to_float(tk.load(counts[j])))
                    else:
                        before = tk.copy(outs[tk.maximum(j - 1, 0), 0], tk.UB())
                        tiles.append(a + before)
                tk.copy(tiles[-1] + carried[0], outs[j, 0])

    return kernel


@pytest.mark.parametrize("seed", range(12))
def test_random_loops_compute_the_same_at_any_depth(seed, values_of, normal):
    chip = ["ascend910b2", "ascend910a", ob.load_chip("ascend910b2", ROUTES)][seed % 3]
    x, w = normal(6 * SIDE, SIDE, dtype="f2"), normal(SIDE, SIDE, dtype="f2") / 4
    inputs = [x, w, np.array([seed % 6 + 1, 1, 2, 3, 4, 5], np.int32)]
    kernel, out = random_kernel(seed), np.zeros(x.shape, np.float32)
    plain, skewed = (values_of(kernel, inputs, out, chip, stages=n) for n in (1, 2 + seed % 2))
    assert np.isfinite(plain).all()
    np.testing.assert_array_equal(skewed, plain)


def test_each_stage_hides_more_of_the_hand_overs(values_of, timing_of, normal):
    x, w = normal(20 * SIDE + 5, SIDE, dtype="f2"), normal(SIDE, SIDE, dtype="f2") / 4
    out, wide = np.zeros(x.shape, np.float32), w.astype(np.float32)
    first = x.astype(np.float32) @ wide
    expected = np.tanh(np.tanh(first) @ wide) @ wide + first
    np.testing.assert_allclose(values_of(chain, [x, w], out, stages=3), expected, atol=0.01)
    one, two, three = (
        timing_of(chain, [x, w], out, values=False, stages=n).duration_us for n in (1, 2, 3)
    )
    assert three < two < 0.6 * one


def test_a_loop_with_no_hand_over_is_double_buffered(timing_of):
    @tk.kernel
    def double(x, out, *, stages=1, slots=1):
        for j in tk.loop(x.shape[0], stages=stages):
            tk.copy(tk.mul(tk.copy(x[j], tk.UB(slots)), 2.0, out=tk.UB(slots)), out[j])

    x = np.zeros((50, 4096), np.float32)
    plain, staged, by_hand = (
        timing_of(double, [x], x, values=False, **tiling).duration_us
        for tiling in ({}, {"stages": 2}, {"slots": 2})
    )
    assert staged == by_hand < plain


def test_routes_between_the_cores_speed_up_attention_with_no_change_to_the_kernel():
    def time(chip):
        with ob.Device(chip, values=False) as dev:
            ob.ops.flash_attention(*[ob.create_tensor((1, 2048, 12, 128), "f16") for _ in range(3)])
        return dev.trace.device_us

    assert time(ob.load_chip("ascend910b2", ROUTES)) < 0.9 * time("ascend910b2")
