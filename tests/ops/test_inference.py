"""The inference operators, against float64 and against what their time must follow."""

import numpy as np
import pytest

import opbase as ob
from opbase import ops

rng = np.random.default_rng(0)


def normal(*shape, dtype=np.float16):
    return rng.standard_normal(shape).astype(dtype)


def on_chip(*arrays):
    return [ob.from_numpy(x) for x in arrays]


def time_us(name, *tensors, **attrs):
    with ob.Device("ascend910b2", values=False) as dev:
        getattr(ops, name)(*[ob.create_tensor(*tensor) for tensor in tensors], **attrs)
    return dev.trace.device_us


def test_a_cache_is_updated_in_place_unless_another_output_is_given():
    old, new, slots = normal(3, 4, 2, 8), normal(3, 2, 8), np.array([9, -1, 2], np.int32)
    wanted = old.copy()
    wanted[2, 1], wanted[0, 2] = new[0], new[2]
    with ob.Device(check=True) as dev:
        cache, at, tokens = on_chip(old, slots, new)
        other = ops.kv_cache_write(cache, at, tokens, out=ob.create_tensor(old.shape, "float16"))
        assert (cache.numpy() == old).all()
        assert (other.numpy() == wanted).all()
        assert ops.kv_cache_write(cache, at, tokens).buffer is cache.buffer
        assert (cache.numpy() == wanted).all()
    assert not dev.mismatches


def test_a_slot_past_the_cache_is_an_error():
    with pytest.raises(ob.OpbaseError, match="slot 12 is past"), ob.Device():
        ops.kv_cache_write(*on_chip(normal(3, 4, 8), np.array([12]), normal(1, 8))).numpy()


def test_a_cache_write_costs_the_same_in_any_cache():
    small, large = (
        time_us("kv_cache_write", ((pages, 128, 8, 128), "fp16"), ((16,), "int32"),
                ((16, 8, 128), "fp16"))
        for pages in (1, 4000)
    )  # fmt: skip
    assert large == pytest.approx(small, rel=0.2)
    assert large < 5


def test_absorbed_latent_attention_equals_attention_on_the_expanded_heads():
    tokens, hidden, heads, plain, rank, depth, q_rank = 9, 48, 3, 16, 32, 8, 24
    x, w_dq, w_uq, w_uk, w_dkv = (
        normal(*shape, dtype=np.float32) / np.float32(shape[-2] ** 0.5)
        for shape in [(tokens, hidden), (hidden, q_rank), (q_rank, heads * (plain + depth)),
                      (heads, plain, rank), (hidden, rank + depth)]
    )  # fmt: skip
    angles = np.arange(tokens)[:, None] * 0.3 ** np.arange(depth // 2)
    cos, sin = (np.tile(f(angles), 2).astype(np.float32) for f in (np.cos, np.sin))
    table = np.array([[2, 0, 1]], np.int32)
    slots = (table[0, np.arange(tokens) // 4] * 4 + np.arange(tokens) % 4).astype(np.int32)
    gamma_q, gamma_kv = np.ones(q_rank, np.float32), np.ones(rank, np.float32)
    with ob.Device():
        caches = [ob.create_tensor((3, 4, 1, size), "float32") for size in (rank, depth)]
        inputs = on_chip(x, w_dq, gamma_q, w_uq, w_uk, w_dkv, gamma_kv, cos, sin, slots)
        q, q_rope, *_ = ops.mla_prolog(*inputs, *caches, interleaved=True)
        paging = on_chip(table, np.array([tokens], np.int32))
        queries = [ops.reshape(each, shape=(1, *each.shape)) for each in (q, q_rope)]
        got = ops.mla_attention(*queries, *caches, *paging, scale=0.2).numpy()

    def normed(rows):
        return rows / np.sqrt((rows**2).mean(-1, keepdims=True) + 1e-6)

    def as_complex(rows):
        return (rows[..., ::2] + 1j * rows[..., 1::2]) * np.exp(1j * angles)[:, None]

    queries = (normed(x.astype(float) @ w_dq) @ w_uq).reshape(tokens, heads, -1)
    latent, key = np.split(x.astype(float) @ w_dkv, [rank], 1)
    keys = np.einsum("sr,ncr->snc", normed(latent), w_uk)
    scores = np.einsum("tnc,snc->nts", queries[..., :plain], keys)
    turned = as_complex(queries[..., plain:]), as_complex(key[:, None])[:, 0].conj()
    scores += np.einsum("tnd,sd->nts", *turned).real
    weights = np.tril(np.exp(0.2 * scores))
    wanted = np.einsum("nts,sr->tnr", weights / weights.sum(-1, keepdims=True), normed(latent))
    np.testing.assert_allclose(got[0], wanted, atol=2e-5)


def test_the_bias_and_the_groups_steer_the_choice_but_not_the_weights():
    scores = np.array([[0.9, 0.1, 0.6, 0.5, 0.4, 0.3]], np.float32)
    bias = np.array([0, 0, 0, 0, 0.3, 0.3], np.float32)
    with ob.Device():
        weights, experts = ops.moe_route(
            *on_chip(np.log(scores / (1 - scores)), bias), top_k=3, scoring="sigmoid", groups=3,
            top_groups=2, group_score="top2", scale=2.0,
        )  # fmt: skip
        # The groups' sums are 1.0, 1.1 and 1.3, so the best single expert is out.
        assert sorted(experts.numpy()[0]) == [2, 4, 5]
        chosen = scores[0, experts.numpy()[0]]
        np.testing.assert_allclose(weights.numpy()[0], 2 * chosen / 1.3, rtol=1e-5)


def test_the_ranks_shares_of_an_expert_layer_add_up():
    x, logits = normal(19, 32, dtype=np.float32), normal(19, 6, dtype=np.float32)
    up, down = normal(6, 32, 16, dtype=np.float32), normal(6, 8, 32, dtype=np.float32)
    with ob.Device(check=True) as dev:
        x, logits, up, down = on_chip(x, logits, up, down)
        routes = ops.moe_route(logits, top_k=2)
        parts = [
            ops.moe(x, *routes, up[e : e + 2], down[e : e + 2], num_experts=6, first_expert=e)
            for e in (0, 2, 4)
        ]
        whole = ops.moe(x, *routes, up, down).numpy()
        np.testing.assert_allclose(sum(part.numpy() for part in parts), whole, atol=1e-4)
    assert not dev.mismatches


@pytest.mark.parametrize(
    ("bits", "groups", "quantize"),
    [("int8", (), True), ("int8", (2,), False), ("int4", (2,), True), ("int4", (), False)],
)
def test_quantised_experts_agree_with_their_reference(bits, groups, quantize):
    up, down = (
        rng.integers(-8, 8, shape).astype(ob.DType[bits.upper()].numpy)
        for shape in ((3, 64, 64), (3, 32, 64))
    )
    scales = [rng.uniform(0.02, 0.04, (3, *groups, 64)).astype(np.float32) for _ in range(2)]
    with ob.Device(check=True) as dev:
        x, logits, *weights = on_chip(normal(21, 64), normal(21, 5), up, down, *scales)
        attrs = {"num_experts": 5, "first_expert": 1, "quantize_activations": quantize}
        assert ops.moe(x, *ops.moe_route(logits, top_k=2), *weights, **attrs).numpy().any()
    assert not dev.mismatches


def test_a_table_wider_than_the_pool_reads_each_sequence_from_memory():
    def read(width):
        with ob.Device("ascend910b2", values=False) as dev:
            shapes = [(32, 1, 8, 128), *[(256, 128, 8, 128)] * 2]
            paging = [ob.create_tensor(shape, "int32") for shape in ((32, width), (32,))]
            tensors = [ob.create_tensor(shape, "float16") for shape in shapes]
            ops.paged_attention(*tensors, *paging, assumed_lengths=1024)
        return dev.trace.device_us

    assert read(1024) == pytest.approx(read(8), rel=0.01)
    assert read(8) > 2**27 / 1.6e6


def test_spare_rows_cost_nothing():
    ends = [4, 8, 8, 12]
    tight, padded = (
        time_us("grouped_matmul", ((rows, 2048), "fp16"), ((4, 2048, 2048), "fp16"),
                ((4,), "int32"), assumed_ends=ends, padded=True)
        for rows in (12, 8192)
    )  # fmt: skip
    assert padded == pytest.approx(tight, rel=0.02)


def test_narrower_weights_make_a_decode_step_quicker():
    x, n, k = ((4, 8192), "fp16"), 8192, 8192
    times = [time_us("matmul", x, ((k, n), "fp16"))] + [
        time_us("weight_quant_matmul", x, ((k, n), bits), ((*groups, n), "fp16"))
        for bits, groups in (("int8", ()), ("int4", (k // 128,)))
    ]
    assert times[0] > 1.3 * max(times[1:])


def test_optional_inputs_may_have_gaps():
    x, w, scale, bias = normal(3, 32), rng.integers(-9, 9, (32, 5), np.int8), normal(5), normal(5)
    with ob.Device():
        got = ops.weight_quant_matmul(*on_chip(x, w, scale), bias=ob.from_numpy(bias)).numpy()
    np.testing.assert_allclose(got, x.astype(float) @ w * scale + bias, rtol=2e-3, atol=2e-2)
