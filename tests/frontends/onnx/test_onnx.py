"""Whole models through the simulated kernels, against onnxruntime."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto

import opbase as ob
from benchmarks.networks import Builder, encoder, resnet
from opbase.core.dtypes import as_dtype
from opbase.frontends.onnx.importer import Network, load_network
from opbase.frontends.onnx.inputs import Inputs
from opbase.frontends.onnx.running import run_network, run_onnx

CHIP = ob.load_chip("ascend910b2")
PADDED = {"attention_mask": np.array([[1] * 9, [1] * 5 + [0] * 4])}


def compare(model, arrays=None, dtype=None, fused=True, check=False):
    """The run, with its first output and onnxruntime's."""
    is_file = isinstance(model, Path)
    network = load_network(model) if is_file else Network(model).checked()
    inputs = Inputs(network, arrays or {}, {})
    run = run_network(
        network, inputs, CHIP, dtype=dtype and as_dtype(dtype), fused=fused, check=check
    )
    session = onnxruntime.InferenceSession(model if is_file else model.SerializeToString())
    expected = session.run(None, {name: each.read() for name, each in inputs.constants.items()})
    return run, next(iter(run.outputs.values())).astype(np.float32), expected[0]


def least_cosine(a, b):
    return ((a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)).min()


def kernels(run):
    return [span.name for span in run.trace.kernels]


@pytest.fixture(scope="module")
def minilm():
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except Exception as error:
        pytest.skip(f"cannot download Xenova/all-MiniLM-L6-v2: {error}")


def test_minilm_matches_in_fp32(minilm):
    run, got, expected = compare(minilm, PADDED, check=True)
    assert not run.mismatches
    assert np.abs(got - expected).max() < 1e-3


def test_minilm_matches_in_fp16(minilm):
    run, got, expected = compare(minilm, PADDED, "fp16")
    assert run.outputs["last_hidden_state"].dtype == np.float16
    assert least_cosine(got, expected) >= 0.999


@pytest.mark.parametrize("fused", [True, False])
def test_an_encoder_matches(fused):
    run, got, expected = compare(encoder(), PADDED, fused=fused, check=True)
    assert run.verified
    assert np.abs(got - expected).max() < 1e-4
    assert kernels(run).count("layer_norm") == 5


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_half_precision_survives_the_mask_and_squares_that_overflow_it(dtype):
    run, got, expected = compare(encoder(layers=1, embedding_scale=300), PADDED, dtype)
    assert least_cosine(got, expected) >= 0.999
    # At this size, whether one kernel for q, k and v is quicker is a close call.
    assert any(note.startswith("qkv: matmul, matmul, matmul") for note in run.notes)
    assert "flash_attention" in kernels(run) and "copy" not in kernels(run)


def test_a_model_that_only_rearranges_its_input_still_writes_its_output():
    b = Builder()
    run, got, expected = compare(b.model(y=b.Transpose(b.input("x", [3, 5]))))
    assert kernels(run) == ["copy"]
    assert np.array_equal(got, expected)


def test_a_chip_with_no_fp32_cube_multiplies_in_fp16_and_says_so():
    network = Network(resnet((1,), 4, 8, 2))
    run = run_network(network, Inputs(network, {}, {}), ob.load_chip("ascend910a"))
    assert run.verified and run.outputs["logits"].dtype == np.float32
    assert any("operands are rounded to float16" in note for note in run.notes)


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), ("fp16", 0.02)])
def test_a_quantised_layer_whose_integer_sums_overflow_fp16(dtype, tolerance):
    b = Builder(opset=11)
    steps, scale, zero = b.DynamicQuantizeLinear(b.input("x", [5, 64]), outputs=3)
    weight = b.rng.integers(0, 256, (64, 24), np.uint8)
    sums = b.MatMulInteger(steps, weight, zero, b.rng.integers(0, 256, 24, np.uint8))
    model = b.model(y=b.Mul(b.Cast(sums, to=TensorProto.FLOAT), b.Mul(scale, [3e-4] * 24)))
    _, got, expected = compare(model, dtype=dtype)
    np.testing.assert_allclose(got, expected, atol=tolerance)


def test_a_norm_that_is_not_recognised_keeps_its_squares_in_fp32():
    b = Builder()
    x = b.input("x", [3, 40])
    model = b.model(y=b.Div(x, b.Sqrt(b.Add(b.ReduceMean(b.Pow(x, 2.0), axes=[1]), 1e-12))))
    rows = np.random.default_rng(0).normal(size=(3, 40)) * [[0], [1e-3], [2000]]
    run, got, expected = compare(model, {"x": rows}, "fp16")
    assert run.outputs["y"].dtype == np.float16
    np.testing.assert_allclose(got, expected, atol=5e-3)


def test_a_form_whose_middle_is_used_elsewhere_stays_as_it_is():
    b = Builder()
    x = b.input("x", [4, 8])
    gate = b.Sigmoid(x)
    run, got, expected = compare(b.model(y=b.Sub(b.Mul(x, gate), gate)), fused=False)
    assert kernels(run) == ["sigmoid", "mul", "sub"]
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize(("dtype", "batch_norm"), [(None, True), ("fp16", False)])
def test_a_resnet_matches(dtype, batch_norm):
    _, got, expected = compare(resnet((1, 2), 8, 32, 10, batch_norm), dtype=dtype)
    assert least_cosine(got, expected) >= 0.999
    assert dtype or np.abs(got - expected).max() < 1e-3


def test_a_decoder_with_an_empty_and_a_filled_cache():
    b = Builder()
    x, past = b.input("x", [1, 3, 16]), b.input("past", [1, "past_length", 16])
    rms = b.Sqrt(b.Add(b.ReduceMean(b.Pow(x, 2.0), axes=[-1]), 1e-6))
    q = b.Mul(b.weight(16), b.Mul(x, b.Div(1.0, rms)))
    first, second = b.Split(q, axis=-1, outputs=2)
    keys = b.Concat(past, b.Concat(b.Neg(second), first, axis=-1), axis=1)
    scores = b.MatMul(q, b.Transpose(keys, perm=[0, 2, 1]))
    ones = b.ConstantOfShape(b.Shape(scores))
    future = b.Trilu(b.Add(ones, 1.0), b.Add(b.Gather(b.Shape(past), 1), 1))
    hidden = b.Where(b.Cast(future, to=TensorProto.BOOL), np.finfo(np.float32).min, scores)
    mixed = b.MatMul(b.Softmax(hidden), keys)
    model = b.model(y=b.Mul(mixed, b.Sigmoid(mixed)))
    for length in (0, 5):
        run, got, expected = compare(model, {"past": np.ones((1, length, 16))}, fused=False)
        np.testing.assert_allclose(got, expected, atol=1e-5)
        assert {"rms_norm", "silu"} <= set(kernels(run))


@pytest.mark.parametrize("length", [1, 3])
def test_a_branch_on_a_shape_is_taken_at_import(length):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 17]>
        g (float[2, n] x) => (y) <int64[1] one = {1}> {
            size = Shape <start = 1> (x)
            is_one = Equal(size, one)
            y = If (is_one) <
                then_branch = a () => (r) { t = Squeeze(x, one)  r = Neg(t) },
                else_branch = b () => (r) { t = Exp(x)  r = Relu(t) }>
        }""")
    run, got, expected = compare(model, {"x": np.ones((2, length))}, fused=False)
    assert kernels(run) == (["neg"] if length == 1 else ["exp", "relu"])
    np.testing.assert_allclose(got, expected, rtol=1e-6)


def test_fusion_saves_time_and_values_do_not_change_it():
    network = Network(encoder(layers=1))
    inputs = Inputs(network, {}, {"sequence": 9})
    fused, timed, eager = (
        run_network(network, inputs, CHIP, fused=fused, values=values, check=False).time_us
        for fused, values in ((True, True), (True, False), (False, False))
    )
    assert fused == timed < eager


def test_seeded_inputs_are_valid_ids_and_a_full_mask():
    inputs = Inputs(Network(encoder(vocabulary=7)), {}, {}, batch=4, length=50)
    assert set(inputs.constants["input_ids"].read().ravel()) == set(range(7))
    assert np.array_equal(inputs.constants["attention_mask"].read(), np.ones((4, 50)))


@pytest.mark.parametrize(
    ("arrays", "sizes", "message"),
    [
        ({}, {}, "add --set sequence=N"),
        ({}, {"seqence": 4}, "did you mean 'sequence'"),
        ({}, {"sequence": 0}, "sequence must be a whole number from 1 up, not 0"),
        (PADDED, {"sequence": 4}, r"has shape \[2, 9\], and needs \[2, 4\]"),
        ({"ids": np.ones((1, 4))}, {}, "unknown input 'ids'"),
        ({"input_ids": np.full((1, 4), 0.5)}, {}, "needs int64"),
    ],
)
def test_bad_inputs_name_the_cause(arrays, sizes, message):
    with pytest.raises(ob.OpbaseError, match=message):
        Inputs(Network(encoder(layers=0)), arrays, sizes)


def test_all_unsupported_operators_are_listed_at_once():
    b = Builder()
    x = b.input("x", [1, 1, 4, 4])
    cubic = b.Resize(b.Det(b.Det(b.NonZero(x))), "", [1.0] * 4, mode="cubic", antialias=1)
    model = b.model(y=b.Add(cubic, b.Atan(b.weight(1))), z=b.Fancy(x, domain="com.example"))
    assert Network(model).unsupported() == [
        "Det (×2)",
        "NonZero (×1)",
        "Resize with antialias=1 (×1)",
        "com.example.Fancy (×1)",
    ]


@pytest.fixture
def external(tmp_path):
    b = Builder()
    model = b.model(y=b.Gemm(b.input("x", [2, 8]), b.Transpose(b.weight(4, 8)), b.weight(4)))
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def test_external_data_is_read_only_for_values(external):
    run, got, expected = compare(external)
    np.testing.assert_allclose(got, expected, atol=1e-5)
    weights = external.with_name("weights")
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(ob.OpbaseError, match="weights is truncated"):
        run_onnx(external)
    weights.unlink()
    with pytest.raises(ob.OpbaseError, match=r"weights is missing.*--timing-only"):
        run_onnx(external)
    assert run_onnx(external, values=False).time_us == run.time_us


def test_timing_needs_no_external_scalars_but_does_need_an_exponent(tmp_path):
    def without_data(last):
        b, path = Builder(), tmp_path / f"{last}.onnx"
        clipped = b.Clip(b.input("x", ["rows", 8]), 0.0, 6.0)
        model = b.model(y=getattr(b, last)(clipped, 3.0))
        onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
        whole = run_onnx(path, inputs={"x": [[1.0] * 8] * 2})
        path.with_name("data").unlink()
        return whole.time_us, run_onnx(path, sizes={"rows": np.int64(2)}, values=False).time_us

    with_values, timed = without_data("Div")
    assert timed == with_values
    with pytest.raises(ob.OpbaseError, match="even timing may depend"):
        without_data("Pow")


@pytest.mark.parametrize("location", ["../weights", "{folder}/weights", "link"])
def test_external_data_stays_in_the_models_folder(external, tmp_path, location):
    external.with_name("weights").rename(tmp_path / "weights")
    external.with_name("link").symlink_to(tmp_path / "weights")
    model = onnx.load(external, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(folder=tmp_path)
    external.write_bytes(model.SerializeToString())
    with pytest.raises(ob.OpbaseError, match="outside the model's folder"):
        load_network(external)


def test_a_file_cut_anywhere_is_refused(external):
    whole = external.read_bytes()
    for length in range(len(whole)):
        external.write_bytes(whole[:length])
        with pytest.raises(ob.OpbaseError, match="truncated or is not an ONNX model"):
            load_network(external)


def guarded_attention(scores_too=False):
    """As PyTorch's exporters write it. The second of the batch has no key to see."""
    b = Builder()
    q, k, v = (b.input(name, [2, 2, 32, 16]) for name in "qkv")
    mask = b.Where(b.Less(b.input("m", [2, 1, 1, 32]), 0.5), -np.inf, 0.0)
    weights = b.Softmax(b.Add(b.MatMul(q, b.Transpose(k, perm=[0, 1, 3, 2])), mask))
    y = b.MatMul(b.Where(b.IsNaN(weights), 0.0, weights), v)
    seen = (np.arange(32) < np.array([20, 0]).reshape(2, 1, 1, 1)).astype(np.float32)
    return b.model(y=y, **({"w": b.Neg(weights)} if scores_too else {})), {"m": seen}


def test_masked_attention_fuses_despite_its_guard():
    run, got, expected = compare(*guarded_attention(), "fp16", check=True)
    assert run.verified and "flash_attention" in kernels(run) and "softmax" not in kernels(run)
    assert not got[1].any()
    np.testing.assert_allclose(got, expected, atol=2e-2)


@pytest.mark.parametrize(
    ("dtype", "scores_too", "reason"),
    [(None, False, "float32 is not"), ("fp16", True, "softmax is needed elsewhere")],
)
def test_attention_that_stays_unfused_says_why(dtype, scores_too, reason):
    run, _, _ = compare(*guarded_attention(scores_too), dtype)
    assert "softmax" in kernels(run)
    assert any(note.startswith("attention") and reason in note for note in run.notes)
