import json

import pytest

from opbase import OpbaseError
from opbase.frontends.huggingface.config.reading import parse_config, read_config
from opbase.frontends.model_files import model_file, shipped_models

# The totals that Hugging Face shows for each checkpoint.
PUBLISHED = {
    "gpt2": 124_439_808,
    "llama-3.1-8b": 8_030_261_248,
    "llama-3.1-70b": 70_553_706_496,
    "mistral-7b-v0.1": 7_241_732_096,
    "mixtral-8x7b": 46_702_792_704,
    "qwen2.5-7b": 7_615_616_512,
    "qwen3-4b": 4_022_468_096,
    "qwen3-8b": 8_190_735_360,
    "qwen3-14b": 14_768_307_200,
    "qwen3-32b": 32_762_123_264,
    "deepseek-v3": 671_026_404_352,  # as transformers counts it, without the draft layer
    "qwen3-30b-a3b": 30_532_122_624,
}


def config(name, *without, **changes):
    data = json.loads(model_file(name).read_text()) | changes
    return {key: value for key, value in data.items() if key not in without}


def test_parameter_counts_are_the_published_ones():
    counts = {name: read_config(path).parameters for name, path in shipped_models().items()}
    assert counts == PUBLISHED


def test_tied_embeddings_count_once_and_heads_need_not_fill_the_hidden_size():
    small = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
    qwen3_06b = config("qwen3-8b", **small, num_hidden_layers=28, tie_word_embeddings=True)
    assert parse_config(qwen3_06b).parameters == 596_049_920


def test_a_config_from_before_grouped_heads():
    changes = {"intermediate_size": 11008, "vocab_size": 32000, "rope_scaling": None}
    llama_7b = config("llama-3.1-8b", "num_key_value_heads", "model_type", head_dim=None, **changes)
    assert parse_config(llama_7b).parameters == 6_738_415_616


def test_a_size_that_is_left_out_takes_its_default_and_says_so():
    model = parse_config(config("qwen3-32b", "hidden_size", "num_key_value_heads"))
    assert (model.hidden, model.blocks[0].mixer.kv_heads) == (4096, 32)
    assert "hidden_size = 4096" in model.notes[0]


def test_a_null_dtype_does_not_hide_the_older_key():
    assert (
        parse_config(config("qwen3-8b", dtype=None, torch_dtype="float16")).saved_dtype == "float16"
    )


def test_the_language_model_of_a_model_with_other_towers():
    text = config("mistral-7b-v0.1", "architectures", "torch_dtype", "tie_word_embeddings")
    whole = {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava"}
    model = parse_config(whole | {"text_config": text, "dtype": "float16"})
    assert (model.parameters, model.saved_dtype) == (PUBLISHED["mistral-7b-v0.1"], "float16")


def test_kimi_k2_is_deepseek_with_other_sizes():
    sizes = {"num_attention_heads": 64, "n_routed_experts": 384, "vocab_size": 163840}
    kimi = config("deepseek-v3", model_type="kimi_k2", first_k_dense_replace=1, **sizes)
    assert parse_config(kimi).parameters == pytest.approx(1.026e12, rel=1e-3)


def test_yarn_extends_the_positions():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert parse_config(config("qwen3-8b", rope_scaling=yarn)).positions == 131072


def test_newer_names_of_keys():
    newer = config(
        "qwen3-30b-a3b",
        *("torch_dtype", "rope_theta", "num_experts"),
        dtype="bfloat16",
        rope_parameters={"rope_theta": 1e6},
        num_local_experts=128,
    )
    assert parse_config(newer) == parse_config(config("qwen3-30b-a3b"))


@pytest.mark.parametrize(
    ("name", "changes", "windows"),
    [
        ("mistral-7b-v0.1", {}, [4096, 4096]),
        ("mistral-7b-v0.1", {"sliding_window": None}, [None, None]),
        ("qwen2.5-7b", {"max_window_layers": 1}, [None, None]),
        ("qwen2.5-7b", {"max_window_layers": 1, "use_sliding_window": True}, [None, 131072]),
        ("mistral-7b-v0.1", {"layer_types": ["sliding_attention", "full_attention"]}, [4096, None]),
    ],
)
def test_sliding_windows(name, changes, windows):
    model = parse_config(config(name, num_hidden_layers=2, **changes))
    assert [block.mixer.window for block in model.blocks] == windows


def test_a_setting_wins_under_either_name_and_one_with_no_effect_is_refused():
    assert len(parse_config(config("gpt2"), {"num_hidden_layers": 3}).blocks) == 3
    with pytest.raises(OpbaseError, match="unknown key 'sliding_window'"):
        parse_config(config("llama-3.1-8b"), {"sliding_window": 8})


def test_dense_layers_among_experts():
    changes = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
    blocks = parse_config(config("qwen3-30b-a3b", **changes)).blocks
    assert [block.feed_forward.width for block in blocks] == [6144, 768, 6144, 6144]
    assert [bool(block.experts) for block in blocks] == [False, True, False, False]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    text = json.dumps(config("gpt2", _name_or_path="模型"), indent="\t", ensure_ascii=False)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    assert read_config(model_file(tmp_path)) == parse_config(config("gpt2"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"architectures": ["MambaForCausalLM"]}), "unknown architecture 'MambaFor"),
        (json.dumps(config("qwen3-8b", model_type="gemma")), "of type 'gemma'"),
        (json.dumps({"model_type": "mamba"}), "with `opbase exec`"),
        (json.dumps({"model_type": "gemma4_text"}), "hidden_size_per_layer_input is not 0"),
        (json.dumps(config("qwen3-8b", hidden_act="relu2")), "hidden_act is 'relu2'"),
        (json.dumps(config("qwen3-8b", rope_scaling={"factor": "x"})), "factor is 'x'"),
        (json.dumps(config("deepseek-v3", n_group=7)), "n_group = 7"),
        (json.dumps(config("qwen3-8b", num_hidden_layers=0)), "num_hidden_layers is 0"),
        (json.dumps(config("qwen3-8b", num_hidden_layers=10**9)), "4096"),
        (json.dumps(config("qwen3-8b", vocab_size=True)), "vocab_size is True"),
        (json.dumps(config("qwen3-8b", num_key_value_heads=5)), "does not divide 32 heads"),
        (json.dumps(config("mixtral-8x7b", num_experts_per_tok=9)), "only 8 experts"),
        (json.dumps(config("qwen3-8b"))[:-20], "not valid JSON.*line 1"),
        ('{"model_type": "llama", "model_type": "gpt2"}', "given twice"),
        ('{"bos_token_id": 1}', "not a model's config"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_configs_name_the_cause(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(OpbaseError, match=f"config.json: .*{message}"):
        read_config(tmp_path / "config.json")
