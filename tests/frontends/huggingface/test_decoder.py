"""The layer builder's values, against a forward pass that shares no code with it."""

import numpy as np
import pytest

from opbase.frontends.huggingface.config.reading import parse_config

PROMPT, STEPS, BATCH, HEADS, DEPTH = 7, 2, 2, 4, 16
TINY = {
    "vocab_size": 51,
    "hidden_size": HEADS * DEPTH,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 2,
    "head_dim": DEPTH,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100.0,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def swiglu(x):
    gate, up = np.split(x, 2, -1)
    return gate / (1 + np.exp(-gate)) * up


def forward(config, w, ids):
    """The logits at every position, in float64, with no cache."""
    is_gpt2, length = config["model_type"] == "gpt2", ids.shape[1]
    kv_heads = HEADS if is_gpt2 else config["num_key_value_heads"]
    behind = np.arange(length)[:, None] - np.arange(length)
    visible = (behind >= 0) & (behind < config.get("sliding_window", length))

    def norm(x, name):
        x = x - x.mean(-1, keepdims=True) if is_gpt2 else x
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * w[name] + w.get(
            f"{name}_bias", 0
        )

    def dense(x, name):
        return x @ w[name].T + w.get(f"{name}_bias", 0)

    def rotate(x):
        angles = np.arange(length)[:, None, None] / 100.0 ** (np.arange(DEPTH // 2) * 2 / DEPTH)
        turned = (x[..., : DEPTH // 2] + 1j * x[..., DEPTH // 2 :]) * np.exp(1j * angles)
        return x if is_gpt2 else np.concatenate([turned.real, turned.imag], -1)

    def attention(x, n):
        heads = dense(x, f"{n}.qkv").reshape(*ids.shape, -1, DEPTH)
        q, k, v = np.split(heads, [HEADS, HEADS + kv_heads], 2)
        if config["model_type"].startswith("qwen3"):
            q, k = norm(q, f"{n}.q_norm"), norm(k, f"{n}.k_norm")
        k, v = (each.repeat(HEADS // kv_heads, 2) for each in (rotate(k), v))
        scores = np.einsum("bshd,bthd->bhst", rotate(q), k) / DEPTH**0.5
        mixed = np.einsum("bhst,bthd->bshd", softmax(np.where(visible, scores, -np.inf)), v)
        return dense(mixed.reshape(x.shape), f"{n}.output")

    def mlp(x, n):
        if "num_experts" in config:
            shares = softmax(dense(x, f"{n}.router"))
            shares *= shares >= np.sort(shares)[..., -2:-1]
            if config["model_type"] == "mixtral":
                shares /= shares.sum(-1, keepdims=True)
            inner = swiglu(np.einsum("bsh,ehi->bsei", x, w[f"{n}.experts_up"]))
            return np.einsum("bse,bsei,eih->bsh", shares, inner, w[f"{n}.experts_down"])
        y = dense(x, f"{n}.mlp_up")
        gelu = y / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3)))
        return dense(gelu if is_gpt2 else swiglu(y), f"{n}.mlp_down")

    x = w["embedding"][ids] + (w["positions"][:length] if is_gpt2 else 0)
    for n in range(config["num_hidden_layers"]):
        x = x + attention(norm(x, f"{n}.attention_norm"), n)
        x = x + mlp(norm(x, f"{n}.mlp_norm"), n)
    return norm(x, "final_norm") @ w.get("lm_head", w["embedding"]).T


def case(**changes):
    config = TINY | changes
    rng, model = np.random.default_rng(0), parse_config(config)
    weights = {
        name: rng.normal(name.endswith("norm"), 0.15, weight.shape)
        for name, weight in model.all_weights()
    }
    ids = rng.integers(model.vocabulary, size=(BATCH, PROMPT + STEPS))
    return model, weights, ids, forward(config, weights, ids), [PROMPT] + [1] * STEPS


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"model_type": "llama", "attention_bias": True, "mlp_bias": True}, {"fused": False}),
        ({"model_type": "qwen2", "intermediate_size": 45}, {"tp": 4}),
        ({"model_type": "mistral", "sliding_window": 4}, {"pp": 2}),
        ({"model_type": "qwen3_moe", **EXPERTS}, {"ep": 2}),
    ],
    ids=str,
)
def test_logits_match_numpy_through_prefill_and_decode(changes, options, worst_error):
    assert worst_error(*case(**changes), **options) < 1e-5


@pytest.mark.parametrize(("dtype", "bits"), [("w8a8", 8), ("w8a16", 8), ("w4a8", 4), ("w4a16", 4)])
def test_quantised_weights_keep_the_logits_that_they_can_hold(dtype, bits, worst_error):
    """The weights are whole multiples of a scale, so only the activations are rounded."""
    config = TINY | EXPERTS | {"model_type": "qwen3_moe", "num_hidden_layers": 1}
    model, weights, ids, _, chunks = case(**config, attention_bias=True, torch_dtype="float16")
    for name, weight in model.all_weights():
        if weight.modules and name != "lm_head":
            scale = np.abs(weights[name]).max(1, keepdims=True) / (2 ** (bits - 1) - 1)
            weights[name] = np.rint(weights[name] / scale) * scale
    error = worst_error(model, weights, ids, forward(config, weights, ids), chunks[:2], dtype=dtype)
    assert (2e-3 < error < 0.06) if dtype.endswith("a8") else error < 4e-3


@pytest.mark.parametrize(
    ("changes", "options", "most"),
    [
        ({"model_type": "qwen3_moe", **EXPERTS}, {"dtype": "mxfp8"}, 0.15),
        ({"model_type": "qwen2"}, {"dtype": "mxfp8", "fused": False}, 0.15),
        ({"model_type": "qwen2"}, {"dtype": "mxfp4"}, 0.6),
    ],
    ids=str,
)
def test_mx_formats_lose_only_their_precision(changes, options, most, worst_error):
    """Elements have 3 bits of fraction or 1, and both operands of four matmuls are rounded."""
    *inputs, chunks = case(**changes, num_hidden_layers=1)
    error = worst_error(*inputs, chunks[:2], chip="ascend950pr", **options)
    assert most / 10 < error < most


@pytest.mark.parametrize("fused", [True, False])
def test_an_int8_cache_loses_only_its_precision(fused, worst_error):
    model, weights, *others = case(model_type="mistral", sliding_window=4, num_hidden_layers=1)
    weights |= {"0.keys_scale": 5 / 127, "0.values_scale": 4 / 127}
    assert 1e-4 < worst_error(model, weights, *others, kv_dtype="int8", fused=fused) < 0.03
