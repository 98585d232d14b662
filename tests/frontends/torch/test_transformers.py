"""Small random models from `transformers`, against the CPU in outputs and gradients."""

import copy

import pytest

import opbase as ob

torch = pytest.importorskip("torch", reason="needs the torch extra")
transformers = pytest.importorskip("transformers", reason="needs the transformers package")
opbase_torch = pytest.importorskip("opbase.torch")

LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER = LAYERS | {"vocab_size": 97, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}


def text():
    """The second sequence is padded."""
    ids, mask = torch.randint(3, 97, (2, 11)), torch.arange(11) < torch.tensor([[11], [8]])
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def images():
    return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.tensor([0, 1, 1, 0])}


def speech():
    return {"input_features": torch.randn(2, 8, 24), "labels": torch.randint(3, 97, (2, 5))}


MODELS = {
    "LlamaForCausalLM": (DECODER, text),
    "Qwen3MoeForCausalLM": (DECODER | EXPERTS | {"num_experts": 4}, text),
    "DeepseekV3ForCausalLM": (
        LAYERS
        | EXPERTS
        | LATENT
        | {"vocab_size": 97, "num_key_value_heads": 4, "v_head_dim": 8, "first_k_dense_replace": 1}
        | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1},
        text,
    ),
    "Gemma3ForCausalLM": (
        DECODER | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
        text,
    ),
    "GPT2LMHeadModel": ({"vocab_size": 97, "n_embd": 32, "n_layer": 2, "n_head": 4}, text),
    "BertForMaskedLM": (LAYERS | {"vocab_size": 97}, text),
    "T5ForConditionalGeneration": (
        {"vocab_size": 97, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
        | {"decoder_start_token_id": 0},
        text,
    ),
    "ViTForImageClassification": (LAYERS | {"image_size": 32, "patch_size": 8}, images),
    "WhisperForConditionalGeneration": (
        {"vocab_size": 97, "num_mel_bins": 8, "d_model": 32, "max_source_positions": 12}
        | {
            f"{side}_{key}": value
            for side in ("encoder", "decoder")
            for key, value in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
        }
        | {f"{token}_token_id": 1 for token in ("pad", "bos", "eos", "decoder_start")},
        speech,
    ),
    "ResNetForImageClassification": (
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
        images,
    ),
}


def build(name, options):
    """It trains, as batch norm shows, but without dropout, whose draws differ between devices."""
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    config = model_class.config_class(**options)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    return model_class(config).train()


def step(model, inputs, device):
    output = model.to(device)(**{name: value.to(device) for name, value in inputs.items()})
    output.loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": output.loss, "logits": output.logits, **grads, **dict(model.named_buffers())}


def compare(model, inputs):
    expected, ours = step(copy.deepcopy(model), inputs, "cpu"), step(model, inputs, "npu")
    assert ours.keys() == expected.keys()
    for name, value in expected.items():
        # Relative to the tensor's own size, since many gradients are far below 1e-3.
        tolerance = 1e-3 * float(value.detach().abs().max()) + 1e-7
        torch.testing.assert_close(ours[name].cpu(), value, atol=tolerance, rtol=0, msg=name)


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients(npu, name):
    options, inputs = MODELS[name]
    compare(build(name, options), inputs())
    assert opbase_torch.host_fallbacks() == []


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Qwen3MoeForCausalLM"])
def test_a_step_needs_no_values(name):
    with ob.Device(values=False):
        results = step(build(name, MODELS[name][0]), text(), "npu")
        assert results["logits"].shape == (2, 11, 97) and opbase_torch.host_fallbacks() == []


def test_generating_without_values_ends():
    with ob.Device(values=False):
        opbase_torch.configure(assume_zeros=True)
        model = build("LlamaForCausalLM", DECODER).eval().npu()
        tokens = model.generate(torch.tensor([[5, 6, 7]]).npu(), max_new_tokens=3)
        assert tokens.tolist() == [[5, 6, 7, 0, 0, 0]]


def test_distilgpt2_generates_the_tokens_that_the_cpu_does(npu):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("needs distilgpt2 from the Hugging Face hub")
    prompt = torch.tensor([[464, 3139, 286, 4881, 318]])  # The capital of France is
    options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 50256}
    expected = model.generate(prompt, **options)
    assert model.npu().generate(prompt.npu(), **options).tolist() == expected.tolist()
    assert opbase_torch.host_fallbacks() == []
