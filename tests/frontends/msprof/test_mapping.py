import pytest

from opbase.core.dtypes import Format
from opbase.frontends.msprof.mapping import call_for
from opbase.frontends.msprof.profile import read_profile
from opbase.studies.replay import replay

MASKED = "DT_BF16;DT_BF16;DT_BF16;BOOL"


@pytest.fixture
def mapped(write_rows, launch):
    def mapping(*cells, **more):
        found = call_for(read_profile(write_rows([launch(*cells, **more)])).rows[0])
        return found.operator, [layout.shape for layout in found.inputs], dict(found.attrs)

    return mapping


@pytest.mark.parametrize(
    ("inputs", "output", "attrs"),
    [
        ("8,64;64,32", "8,32", {}),
        ("8,64;32,64", "8,32", {"transpose_b": True}),
        ("64,8;64,32", "8,32", {"transpose_a": True}),
        ("64,8;32,64", "8,32", {"transpose_a": True, "transpose_b": True}),
        ("64,32;64,32", "32,32", {"transpose_a": True}),
        ("64,32;64,32", "64,64", {"transpose_b": True}),
        ("5,8,64;5,32,64", "5,8,32", {"transpose_b": True}),
    ],
)
def test_transposes_follow_from_the_shapes(mapped, inputs, output, attrs):
    assert mapped("MatMulV2", inputs, output)[2] == attrs


def test_nz_shapes_are_storage_shapes(write_rows, launch):
    row = launch("MatMulV2", "136,5120;320,48,16,16", "136,760", Input_Formats="ND;FRACTAL_NZ")
    found = call_for(read_profile(write_rows([row])).rows[0])
    assert (found.inputs[1].shape, found.inputs[1].format) == ((760, 5120), Format.NZ)
    assert found.attrs == (("transpose_b", True),)


@pytest.mark.parametrize(
    ("query", "key"),
    [("512,2,1024", "512,2,256"), ("2,512,1024", "2,512,256"), ("2,16,512,64", "2,4,512,64"),
     ("2,512,16,64", "2,512,4,64")],
)  # fmt: skip
def test_every_layout_of_attention_is_the_same_work(mapped, query, key):
    found = mapped("FlashAttentionScore", f"{query};{key};{key};2048,2048", "2,16,512,8", MASKED)
    shapes = [(2, 512, 16, 64), (2, 512, 4, 64), (2, 512, 4, 64)]
    assert found == ("flash_attention", shapes, {"causal": True})


@pytest.mark.parametrize(
    ("op_type", "inputs", "output", "attrs"),
    [
        ("ReduceSum", "32,64,3025", "64", {"axis": (0, 2)}),
        ("ReduceMeanD", "32,4096", "1,4096", {"axis": 0}),
        ("ReduceMax", "64,64", "64,1", {"axis": 1}),
        ("Transpose", "2,3,5,7", "2,5,3,7", {"perm": (0, 2, 1, 3)}),
        ("Transpose", "8,64,64", "8,64,64", {"perm": (0, 2, 1)}),
        ("ConcatD", "4,8,16;4,2,16", "4,10,16", {"axis": 1}),
    ],
)
def test_axes_follow_from_the_shapes(mapped, op_type, inputs, output, attrs):
    assert mapped(op_type, inputs, output)[2] == attrs


def test_packed_sequences_are_split_evenly(mapped):
    packed = "1024,16,64;1024,4,64;1024,4,64;2048,2048;2"
    shapes = mapped("FlashAttentionScore", packed, "1024,16,8", f"{MASKED};INT64")[1]
    assert shapes[:2] == [(2, 512, 16, 64), (2, 512, 4, 64)]


def test_a_convolution_is_recovered_from_blocked_formats(mapped):
    formats = {"Input_Formats": "NC1HWC0;FRACTAL_Z", "Output_Formats": "NC1HWC0"}
    found = mapped("Conv2D", "32,1,224,224,8;121,4,16,8", "32,8,55,55,8", "FLOAT", **formats)
    attrs = {"stride": (4, 4), "padding": (2, 2), "groups": 1}
    assert found == ("conv2d", [(32, 8, 224, 224), (64, 8, 11, 11)], attrs)


def test_values_may_have_smaller_heads_than_keys(mapped):
    shapes = mapped("FlashAttentionScore", "512,1,3072;512,1,3072;512,1,2048", "1,16,512,8")[1]
    assert shapes == [(1, 512, 16, 192), (1, 512, 16, 192), (1, 512, 16, 128)]


def test_a_mask_for_each_sequence_is_not_the_causal_one(mapped):
    inputs = "2,4,512,64;" * 3 + "2,1,512,512"
    assert mapped("FlashAttentionScore", inputs, "2,4,512,8", MASKED)[2] == {}


@pytest.mark.parametrize(
    ("op_type", "inputs", "output", "operator", "first"),
    [
        ("MatMul", "64;64,32", "32", "matmul", (1, 64)),
        ("AllGatherMatmul", "8,64;64,32", "16,32", "matmul", (16, 64)),
        ("MatmulReduceScatter", "16,64;64,32", "8,32", "matmul", (16, 64)),
        ("LayerNormGradV3", "2,8,64;2,8,64;16;16;64", "2,8,64", "layer_norm_grad", (16, 64)),
        ("BNTrainingReduce", "2,8,5,5", "8", "bn_training_reduce", (2, 8, 5, 5)),
        ("GeluGrad", "8,64;8,64;8,64", "8,64", "gelu_tanh_grad", (8, 64)),
        ("LogSoftmaxGrad", "8,64;8,64", "8,64", "log_softmax_grad", (8, 64)),
        ("SplitVD", "8,64", "8,32;8,32", "split", (8, 64)),
        ("SwiGlu", "8,65", "", "swiglu", (8, 64)),
    ],
)
def test_common_types_have_kernels(mapped, op_type, inputs, output, operator, first):
    found, shapes, _ = mapped(op_type, inputs, output)
    assert (found, shapes[0]) == (operator, first)


def test_attributes_may_be_written_as_text(mapped):
    assert mapped("SoftmaxV2", "4,8,16", Attributes='{"dim": "-2"}')[2] == {"axis": -2}
    assert mapped("MatMul", "8,8;8,8", Attributes='{"transpose_b": "False"}')[2] == {}


def test_shapes_that_fit_no_rule_are_estimates_that_say_why(write_rows, launch):
    rows = [launch("MatMul", "8,64;63,32", "8,32"), launch("Conv2D", "5"), launch("RmsNorm", "0;0")]
    result = replay(write_rows(rows), "ascend910b2")
    assert result.models == ["estimate"] * 3 and min(result.predicted_us) > 0
    assert "[8, 64] by [63, 32]" in result.steps[0].kernel.note
