"""The layer builder's values, against a forward pass that shares no code with it."""

import numpy as np
import pytest

import opbase as ob
from opbase.frontends.huggingface.config import parse_config
from opbase.frontends.huggingface.decoder import Decoder
from opbase.frontends.huggingface.deployment import Deployment
from opbase.frontends.huggingface.weights import all_weights

PROMPT, STEPS, BATCH, HEADS, DEPTH = 7, 2, 2, 4, 16
TINY = {
    "vocab_size": 51,
    "hidden_size": HEADS * DEPTH,
    "intermediate_size": 45,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 2,
    "head_dim": DEPTH,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100.0,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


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
        y = dense(x, f"{n}.up")
        gelu = y / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3)))
        return dense(gelu if is_gpt2 else swiglu(y), f"{n}.down")

    x = w["embedding"][ids] + (w["positions"][:length] if is_gpt2 else 0)
    for n in range(config["num_hidden_layers"]):
        x = x + attention(norm(x, f"{n}.attention_norm"), n)
        x = x + mlp(norm(x, f"{n}.mlp_norm"), n)
    return norm(x, "final_norm") @ w.get("lm_head", w["embedding"]).T


def relative_error(config, **options):
    """The worst over the prefill and each decode step, on every rank."""
    rng, model = np.random.default_rng(0), parse_config(config)
    weights = {
        name: rng.normal(name.endswith("norm"), 0.15, weight.shape)
        for name, weight in all_weights(model)
    }
    ids = rng.integers(model.vocabulary, size=(BATCH, PROMPT + STEPS))
    expected = forward(config, weights, ids)
    plan = Deployment(BATCH, PROMPT, STEPS, **{"dtype": ob.DType.FLOAT32, **options})
    errors = []
    with ob.Cluster("ascend910b2", ranks=plan.tp) as cluster:
        decoders = [Decoder(model, plan, rank, weights) for rank in cluster]
        for start, end in [(0, PROMPT), *[(n, n + 1) for n in range(PROMPT, PROMPT + STEPS)]]:
            tokens = [decoders[rank].upload(ids[:, start:end], start) for rank in cluster]
            logits = [decoders[rank].logits(tokens[rank]) for rank in cluster]
            wanted = expected[:, end - 1]
            errors += [
                np.linalg.norm(each.numpy().astype(float) - wanted) / np.linalg.norm(wanted)
                for each in logits
            ]
    return np.max(errors)


@pytest.mark.parametrize(("tp", "fused"), [(1, True), (2, True), (2, False), (4, True)])
def test_llama_matches_numpy_through_prefill_and_decode(tp, fused):
    assert relative_error({**TINY, "model_type": "llama"}, tp=tp, fused=fused) < 1e-5


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
        {"model_type": "qwen2", "tie_word_embeddings": True},
        {"model_type": "mistral", "sliding_window": 4},
        {"model_type": "mixtral", **EXPERTS},
        {"model_type": "qwen3_moe", **EXPERTS},
        {"model_type": "gpt2"},
    ],
    ids=lambda changes: changes["model_type"],
)
def test_each_family_matches_numpy_over_two_ranks(changes):
    assert relative_error({**TINY, **changes}, tp=2) < 1e-5


def test_w8a8_is_close_and_is_not_exact():
    config = {**TINY, "model_type": "qwen2"}
    assert 2e-3 < relative_error(config, tp=2, dtype=ob.DType.FLOAT16, quantized=True) < 0.06
