"""What attention promises beyond matching its reference."""

import numpy as np
import pytest

import opbase as ob


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def apply(name, *arrays, **attrs):
    with ob.Device():
        results = getattr(ob.ops, name)(*map(ob.from_numpy, arrays), **attrs)
        return [r.numpy() for r in results] if isinstance(results, tuple) else results.numpy()


def timed(name, *shapes, **attrs):
    with ob.Device(values=False) as device:
        getattr(ob.ops, name)(*[ob.create_tensor(shape, "float16") for shape in shapes], **attrs)
    return device.trace.device_us, device.memory.peak_bytes


def one_query_at_a_time(q, k, v, window=None):
    out = np.zeros(q.shape)
    for b, s, n in np.ndindex(q.shape[:3]):
        end, head = k.shape[1] - q.shape[1] + s + 1, n * k.shape[2] // q.shape[2]
        seen = slice(max(end - (window or end), 0), end)
        weights = np.exp(k[b, seen, head].astype(float) @ q[b, s, n] / np.sqrt(q.shape[3]))
        out[b, s, n] = weights @ v[b, seen, head] / weights.sum()
    return out


@pytest.mark.parametrize("seed", range(12))
def test_any_legal_tiling_gives_the_same_values(seed):
    rng = np.random.default_rng(seed)
    length, group = int(rng.choice([1, 3, 50, 140])), int(rng.choice([1, 3]))
    keys, window = length + int(rng.integers(0, 500)), [None, 77][seed % 2]
    q = normal(1, length, 2 * group, 24, seed=seed)
    k, v = normal(2, 1, keys, 2, 24, seed=seed + 1)
    choices = {
        "rows": [16, 48, 128],
        "cols": [128, 384],
        "chunk": [8, 24],
        "heads": [1, 2],
        "split": [1, 3],
    }
    tiling = {key: int(rng.choice(values)) for key, values in choices.items()}
    got = apply("flash_attention", q, k, v, causal=True, window=window, tiling=tiling)
    np.testing.assert_allclose(got, one_query_at_a_time(q, k, v, window), atol=2e-5)


def test_causal_costs_about_half_on_long_sequences():
    shapes = [(1, 16384, 24, 128)] * 3
    causal, full = (timed("flash_attention", *shapes, causal=flag)[0] for flag in (True, False))
    assert 0.5 < causal / full < 0.6


def test_flash_memory_is_linear_and_standard_memory_quadratic():
    def growth(name):
        short, long = (timed(name, *[(1, n, 8, 64)] * 3, causal=True)[1] for n in (4096, 16384))
        return long / short

    assert growth("flash_attention") == pytest.approx(4)
    assert growth("attention") > 15


def test_pages_in_any_order_with_mixed_lengths():
    q, (k, v), lengths = normal(2, 2, 4, 16), normal(2, 2, 96, 2, 16, seed=1), [96, 41]
    table = np.random.default_rng(0).permutation(12).astype(np.int32)
    pages = [x.reshape(12, 16, 2, 16)[np.argsort(table)] for x in (k, v)]
    got = apply("paged_attention", q, *pages, table.reshape(2, 6), np.array(lengths, np.int32))
    for b, length in enumerate(lengths):
        expected = one_query_at_a_time(q[b : b + 1], k[b : b + 1, :length], v[b : b + 1, :length])
        np.testing.assert_allclose(got[b], expected[0], atol=1e-5)


def test_the_gradient_matches_finite_differences():
    inputs, upstream = (
        [normal(1, 9, n, 8, seed=s) for s, n in enumerate((4, 2, 2))],
        normal(1, 9, 4, 8, seed=9),
    )
    out, lse = apply("flash_attention", *inputs, causal=True, return_lse=True)
    for number, grad in enumerate(
        apply("flash_attention_grad", *inputs, upstream, out, lse, causal=True)
    ):
        step, losses = 1e-5 * normal(*grad.shape, seed=5).astype(float), []
        for sign in (1, -1):
            moved = [
                x + sign * step if n == number else x.astype(float) for n, x in enumerate(inputs)
            ]
            losses.append((one_query_at_a_time(*moved) * upstream).sum())
        assert (grad * step).sum() == pytest.approx((losses[0] - losses[1]) / 2, rel=1e-3)


def test_rope_multiplies_by_a_complex_phase():
    x, angles = normal(1, 5, 3, 8), normal(5, 4, seed=1)
    got = apply("rope", x, *[np.tile(f(angles), 2) for f in (np.cos, np.sin)])
    turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles)[:, None]
    np.testing.assert_allclose(got, np.concatenate([turned.real, turned.imag], -1), atol=1e-6)


def test_int8_experts_stay_close_to_float_ones():
    x, matrices = normal(33, 64).astype(np.float16), [normal(4, 64, 96) / 8, normal(4, 48, 64) / 7]
    routing = apply("moe_route", normal(33, 4, seed=2), top_k=2)
    scales = [np.abs(w).max(1) / 127 for w in matrices]
    narrow = [
        np.rint(w / s[:, None]).astype(np.int8) for w, s in zip(matrices, scales, strict=True)
    ]
    expected = apply("moe", x, *routing, *[w.astype(np.float16) for w in matrices])
    with ob.Device(check=True) as device:
        got = ob.ops.moe(*map(ob.from_numpy, (x, *routing, *narrow, *scales))).numpy()
    assert device.mismatches == []
    assert np.linalg.norm(got - expected) < 0.04 * np.linalg.norm(expected)


def test_one_token_reads_only_its_own_experts():
    with ob.Device(values=False) as device:
        shapes = [(1, 2048), (1, 2), (1, 2), (64, 2048, 2048), (64, 1024, 2048)]
        dtypes = ["float16", "float32", "int32", "float16", "float16"]
        ob.ops.moe(*map(ob.create_tensor, shapes, dtypes))
    two_experts = 2 * 2 * (2048 * 2048 + 1024 * 2048)
    assert device.trace.kernels[0].timing.ddr_read_bytes == pytest.approx(two_experts, rel=0.05)


@pytest.mark.parametrize("name", ["flash_attention", "attention"])
def test_a_sink_takes_its_share_of_the_softmax_after_the_cap(name):
    """Three keys score 32, which the cap makes 2 tanh(16) = 2, and a sink of 2 makes a fourth."""
    with ob.Device():
        q, k, v = (ob.from_numpy(np.ones((1, n, 1, 32), np.float16)) for n in (1, 3, 3))
        sinks = ob.from_numpy(np.array([2], np.float32))
        out = getattr(ob.ops, name)(q, k, v, sinks, scale=1, softcap=2, sinks=True)
        np.testing.assert_allclose(out.numpy(), 0.75, rtol=1e-3)
