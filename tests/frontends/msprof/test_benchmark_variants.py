"""Forms that cann-bench's descriptions of its operators allow. The rows are ours, without times."""

import json

import pytest

from opbase.studies.replay import replay

B, H, F, I = "DT_BF16", "FLOAT16", "FLOAT", "INT32"  # noqa: E741
FINALIZE = ("MoeFinalizeRoutingV2", [B, I, B, B, B, F, I], {})
# fmt: off
# A row's type, dtypes, attributes and input shapes; then the operator and its input shapes.
VARIANTS = [
    (*FINALIZE, "64,32;64;;;;;", "moe_combine 64,32;64,1;64,1"),
    (*FINALIZE, "512,96;512;128,96;;;128,4;", "moe_combine 512,96;128,4;128,4;128,96"),
    (*FINALIZE, "8,40,256;200;;;8,256;;200,1", "moe_combine 320,256;200,1;200,1;8,256;200,1"),
    # As many experts as tokens, and as many choices as features.
    (*FINALIZE, "128,32;128;;;64,32;64,2;64,2", "moe_combine 128,32;64,2;64,2;64,32;64,2"),
    (*FINALIZE, "2048,32;2048;64,32;;;64,32;", "moe_combine 2048,32;64,32;64,32;64,32"),
    ("FusedInferAttentionScore", [H] * 5, {"inputLayout": "BNSD", "is_causal": False},
     "4,64,1,448;4,64,1,64;4,1,512,448;4,1,512,64;4,1,512,448",
     "mla_attention 4,1,64,448;4,1,64,64;4,512,1,448;4,512,1,64;4,512,1,448"),
    ("FusedInferAttentionScore", [H] * 5, {"inputLayout": "BSND", "is_causal": True},
     "1,128,32,128;1,128,32,64;1,256,1,128;1,256,1,64;1,256,1,128",
     "flash_attention 1,128,32,192;1,256,1,192;1,256,1,128"),
    ("WeightQuantBatchMatmulV2", [B, "INT8", B, B, F], {}, "96,512;512,512;1,512;;1,512",
     "weight_quant_matmul 96,512;512,512;512;512"),
    ("DequantSwigluQuant", [I, F, F, F], {}, "256,512;1,512;256;1,256",
     "dequant_swiglu_quant 256,512;1,512;256;1,256"),
    ("DequantSwigluQuant", [B, F, F, F], {}, "4,64,512;;;1,256",
     "dequant_swiglu_quant 256,512;1,256"),
    ("MoeGatingTopKSoftmax", [H, "BOOL"], {"k": 2}, "64,64;64", "moe_route 64,64"),
    ("SwiGlu", [H], {"dim": 0}, "64,7,48", "swiglu 1,21504"),
    ("SoftmaxV2", [F], {"dim": 2}, "3,7,11,13,29", "softmax 3,7,11,13,29"),
    ("Maximum", ["INT8"] * 2, {}, "64,64,4;1,64,1", "maximum 64,64,4;1,64,1"),
    ("Maximum", [F] * 2, {}, "2,8,64;1", "maximum 2,8,64;1"),
    ("Transpose", ["INT8"], {"perm": [0, 1, 3, 2]}, "2,3,70,101", "transpose 2,3,70,101"),
    ("GroupNorm", [B] * 3, {"num_groups": 4}, "2,8,131;8;8", "group_norm 2,8,131;8;8"),
]
# fmt: on


@pytest.mark.parametrize(("op_type", "dtypes", "attrs", "shapes", "expected"), VARIANTS)
def test_a_variant_replays_as_its_own_work(write_rows, op_type, dtypes, attrs, shapes, expected):
    cells = {
        "OP Type": op_type,
        "Input Shapes": shapes,
        "Input Data Types": ";".join(dtypes),
        "Attributes": json.dumps(attrs),
        "Timer": "profiler",
    }
    result = replay(write_rows([cells]), "ascend910b2")
    assert result.models == ["kernel"], result.notes
    compiled = result.steps[0].kernel.compiled
    inputs = ";".join(",".join(map(str, x.shape)) for x in compiled.inputs)
    assert f"{compiled.operator.name} {inputs}" == expected
