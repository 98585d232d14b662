"""Rows as serving frameworks emit them. Their operands follow CANN's operator definitions."""

import sqlite3

import pytest

from opbase.core.errors import OpbaseError
from opbase.studies.replay import replay

CHIP = "ascend910b2"
_DTYPES = {"b": "DT_BF16", "f": "FLOAT", "i": "INT32", "l": "INT64", "q": "INT8", "m": "BOOL"}


def row(op_type, inputs, outputs="", task="AI_VECTOR_CORE", **more):
    """A tensor is its shape after a letter for any dtype but bfloat16, and a `z` if it is NZ."""
    cells = {"Name": op_type, "Type": op_type, "Accelerator Core": task, "Duration(us)": 10}
    for side, text in (("Input", inputs), ("Output", outputs)):
        tensors = text.split(";") if text else []
        cells[f"{side} Shapes"] = ";".join(each.lstrip("bfilqmz") for each in tensors)
        cells[f"{side} Data Types"] = ";".join(_DTYPES.get(each[:1], "DT_BF16") for each in tensors)
        cells[f"{side} Formats"] = ";".join("FRACTAL_NZ" if "z" in x else "ND" for x in tensors)
    return cells | more


@pytest.fixture
def replayed(write_rows):
    return lambda *rows, **assumed: replay(write_rows([*rows]), CHIP, **assumed)


def attention(query, cache, rest=""):
    return row("FusedInferAttentionScore", f"{query};{cache};{cache};;;l12;l12;;i12,288{rest}")


@pytest.mark.parametrize("query", ["12,32,128", "12,1,4096", "12,32,1,128", "12,1,32,128"])
@pytest.mark.parametrize(
    "cache", ["900,128,512", "900,4,128,128", "900,128,4,128", "900,4,8,128,16", "900,32,128,16"]
)
def test_every_layout_of_a_paged_cache_is_the_same_work(replayed, query, cache):
    compiled = replayed(attention(query, cache), kv_length=700).steps[0].kernel.compiled
    shapes = [layout.shape for layout in compiled.inputs[:3]]
    assert shapes == [(12, 1, 32, 128), *[(900, 128, 4, 128)] * 2]
    assert compiled.operator.attrs == {"assumed_lengths": 700}


def test_an_unknown_length_gets_a_guess_that_stays_out_of_the_errors(replayed):
    rows = row("Add", "4096;4096", "4096"), attention("12,32,128", "3000,128,512")
    guessed, short, long = (replayed(*rows, kv_length=n) for n in (None, 256, 16384))
    assert (guessed.models, guessed.coverage) == (["kernel", "unknown"], 0.5)
    assert guessed.errors().rows == 1 and "--kv-length" in guessed.steps[1].kernel.note
    assert (long.models, long.coverage, long.errors().rows) == (["kernel"] * 2, 1, 2)
    assert short.predicted_us[1] < guessed.predicted_us[1] < long.predicted_us[1] / 4


def gmm(rows=768, weights="16,2048,1536"):
    return row("GroupedMatmul", f"{rows},2048;{weights};;;;;;l16", f"{rows},1536", "MIX_AIC")


def ends_of(result, number=-1):
    return result.steps[number].kernel.compiled.operator.attrs["group_list"]


GATE = row("MoeGatingTopK", "12,128", "12,8;i12,8;f12,128")
DISPATCH = row("MoeDistributeDispatchV2", "12,2048;i12,8", "768,2048;f768;i98304;l16;i128")


def test_a_dispatch_tells_how_many_rows_of_the_buffer_hold_tokens(replayed):
    result = replayed(GATE, DISPATCH, gmm())
    assert result.models == ["kernel", "skipped", "kernel"]
    assert ends_of(result)[-1] == 12 * 8  # as many as each rank sends


def test_a_rank_keeps_its_share_of_gathered_tokens(replayed):
    routing = row("MoeInitRoutingV3", "12,2048;i12,8", "96,2048;i96;l16;f96")
    ends = ends_of(replayed(GATE, routing, gmm(96)))
    assert ends[-1] == 96 * 16 // 128
    assert len(set(ends)) == round(16 * (1 - (1 - 8 / 128) ** 12))


def test_routing_that_nothing_tells_is_unknown_until_it_is_given(replayed):
    assert replayed(gmm(96)).models == ["unknown"]
    given = replayed(gmm(96), routed_rows=3)
    assert (given.models, ends_of(given)[-1]) == (["kernel"], 3)


def test_a_list_of_weights_is_the_same_as_one_tensor(replayed):
    listed = ";".join(["2048,1536"] * 16)
    apart = ";".join(["256,2048"] * 16)
    lists = row("GroupedMatmul", f"{apart};{listed}", ";".join(["256,1536"] * 16))
    joined = row("GroupedMatmul", f"{apart};{listed}", "4096,1536")
    times = {
        replayed(each).predicted_us[0] for each in (gmm(4096), gmm(4096, listed), lists, joined)
    }
    assert len(times) == 1


CACHE, LATENT = "9000,128,4,128", "9000,128,1,512"
SERVING = [
    ("ReshapeAndCacheNdKernel", f"12,4,128;12,4,128;{CACHE};{CACHE};i12", f"{CACHE};{CACHE}"),
    ("ScatterPaKvCache", f"12,4,128;{CACHE};i12;12,4,128;{CACHE}", f"{CACHE};{CACHE}"),
    ("ScatterNdUpdate", "1152000,512;l12,1;12,512", "1152000,512"),
    ("Scatter", "12,4,32768,128;l12;12,4,1,128", "12,4,32768,128"),
    ("IndexPutV2", "1152000,512;12,512;l1;l1;l12", "1152000,512"),
    ("ViewCopy", "589824000;l2;l2;l1;12,512;l2;l2;l1", "589824000"),
    ("KvRmsNormRopeCache", f"12,1,1,576;512;12,1,1,64;12,1,1,64;l12;9000,128,1,64;{LATENT}", ""),
    ("Index", "1048576,128;l1;l2;l12", "12,128"),
    ("RopeWithSinCosCache", "l12;12,4096;12,512;1048576,128", "12,4096;12,512"),
    ("my_cache_update", f"12,4,128;{CACHE};i12", CACHE),
    ("my_lookup", "1048576,512;l12", "12,512"),
]


@pytest.mark.parametrize(("op_type", "inputs", "outputs"), SERVING, ids=[x[0] for x in SERVING])
def test_a_part_of_a_large_buffer_costs_that_part(replayed, op_type, inputs, outputs):
    result = replayed(row(op_type, inputs, outputs))
    assert (result.models == ["estimate"]) == op_type.startswith("my_")
    assert 1 < result.predicted_us[0] < 12


def test_a_large_operand_with_an_index_for_each_row_moves_whole(replayed):
    result = replayed(row("my_loss", "f4096,32768;l4096", "f4096,1"))
    assert result.predicted_us[0] > 2**29 / 1.6e6


KINDS = [
    ("PagedAttentionMaskNdKernel", f"12,32,128;{CACHE};{CACHE};i12,64", "", "paged_attention"),
    ("MLAKernel", f"4,16,512;4,16,64;{LATENT};9000,128,1,64;i4,64", "", "mla_attention"),
    ("FusedInferAttentionScore",
     "4,1,8192;900,128,512;900,128,512;l4;i4,64;4,1,1024;900,128,64", "", "mla_attention"),
    ("FusedInferAttentionScore",
     "512,16,128;512,16,128;512,16,128;q2048,2048;l1;512,16,64;512,16,64", "", "flash_attention"),
    ("FusedInferAttentionScore", "2,8,1,128;1,2,300,128;1,2,500,128;1,2,300,128;1,2,500,128", "",
     "flash_attention"),
    ("IncreFlashAttention", "4,32,1,128;4,8,4096,128;4,8,4096,128;;;l4", "", "flash_attention"),
    ("QuantBatchMatmulV3", "q4,512;qz8,32,16,32;f256;;i256;f4", "4,256", "quant_matmul"),
    ("QuantBatchMatmulV4", "q4,512;i512,32;;f4;f2,256", "4,256", "w4a8_matmul"),
    ("WeightQuantBatchMatmulV2", "2,2,512;i512,32;4,256;4,256", "2,2,256", "weight_quant_matmul"),
    ("GroupedMatmul", "q64,512;i2,512,32;f2,256;l2,2,256;;;;l2;f64", "64,256",
     "w4a8_grouped_matmul"),
    ("GroupedMatmul", "64,512;q2,512,256;;;;2,256;2,256;l2", "64,256",
     "weight_quant_grouped_matmul"),
    ("GroupedMatmul", "512,64;512,32;;;;;;l4", "4,64,32", "matmul"),
    ("PagedMultiLatentAttentionCombineCacheMaskNdKernel", "4,16,576;900,128,1,576;i4,64;",
     "4,16,512", "mla_attention"),
    ("SparseFlashAttention",
     f"4,16,512;{LATENT};{LATENT};i4,1,2048;i4,64;i4;i4;4,16,64;9000,128,1,64", "4,16,512",
     "mla_attention"),
    ("MLAPreprocessKernel",
     "4,1024;1024;1024;1;q1;qz1,32,2112,32;i2112;1536;1536;1;q1;512;4,64;4,64;4,64;4,64;"
     "900,128,1,576;i4;qz1,48,1536,32;i1536;8,128,512;f2112;f1536;;", "4,8,576", "mla_prolog"),
    ("PpMatMulI8WeightNzKernel", "q4,512;qz1,16,256,32;i256;l256;", "4,256", "quant_matmul"),
    ("PpMatmulEinSumKernel", "4,16,128;16,128,512", "4,16,512", "matmul"),
    ("PreRmsNormKernel", "12,2048;;12,2048;1,2048", "12,2048;12,2048", "add_rms_norm"),
    ("AtbRopeKernel", "12,4096;12,512;12,128;12,128;i12", "12,4096;12,512", "rope"),
    ("_triton_rope", "12,32,128;12,4,128;40960,128", "12,32,128;12,4,128", "rope"),
    ("MoeTokenPermute", "64,512;i64,2", "128,512;i128", "moe_dispatch"),
    ("MoeTokenUnpermute", "128,512;i128;f64,2", "64,512", "moe_combine"),
    ("MoeFinalizeRouting", "128,512;64,512;;8,512;64,2;i128;i64,2", "64,512", "moe_combine"),
    ("MoeGatingTopKSoftmaxV2", "64,128", "64,8;i64,8", "moe_route"),
    ("ForeachAddcdivScalarList", "f64;f8,8;f64;f8,8;f64;f8,8;f2", "f64;f8,8", "addcdiv"),
    ("ForeachNorm", "f64;f8,8;f", "f1;f1", "norm"),
    ("LayerNormGradV3", "8,64;8,64;f8,1;f8,1;64", "8,64;f64;f64", "layer_norm_grad"),
    ("BatchNormV3", "2,8,5,5;f8;f8;f8;f8", "2,8,5,5;f8;f8;f8;f8", "batch_norm_train"),
    ("BatchNormGrad", "2,8,5,5;2,8,5,5;f8;f8;f8", "2,8,5,5;f8;f8", "batch_norm_grad"),
    ("AvgPoolV2Grad", "i4;2,8,5,5", "2,8,10,10", "avg_pool2d_grad"),
    ("Sort", "f2,4096", "f2,4096;i2,4096", "sort"),
    ("AscendQuantV2", "12,512;512;512", "q12,512", "quantize"),
]  # fmt: skip


@pytest.mark.parametrize(("op_type", "inputs", "outputs", "operator"), KINDS)
def test_types_reach_their_kernels(replayed, op_type, inputs, outputs, operator):
    kernel = replayed(row(op_type, inputs, outputs), kv_length=256).steps[0].kernel
    assert kernel.compiled.operator.name == operator, kernel.note


WEIGHTS = "qz16,48,64,16,32"  # 16 experts, each 1024 by 1536
FUSED_EXPERTS = [
    ("GroupedMatmulSwigluQuant", f"q96,1024;{WEIGHTS};f16,1536;f96;l16", "q96,768;f96", 1),
    ("GroupedMatmulSwigluQuantV2", f"q96,1024;f96;l16;{WEIGHTS};f16,1536", "q96,768;f96", 1),
    ("GroupedMatmulSwigluQuantWeightNzTensorList",
     f"q96,1024;{'qz48,64,16,32;' * 16}{'f1536;' * 16}f96;l16", "q96,768;f96", 1),
    ("GmmDeqSwigluQuantGmmDeqN256Kernel",
     f"q96,1024;{WEIGHTS};f16,1536;f96;l16;qz16,32,48,16,32;f16,1024", "96,1024", 1.5),
]  # fmt: skip


@pytest.mark.parametrize(("op_type", "inputs", "outputs", "weights"), FUSED_EXPERTS)
def test_fused_experts_read_only_the_weights_that_get_rows(
    replayed, op_type, inputs, outputs, weights
):
    result = replayed(row(op_type, inputs, outputs), routed_rows=2)
    assert result.models == ["kernel"], result.steps[0].kernel.note
    assert result.steps[0].timing().ddr_read_bytes == pytest.approx(2 * weights * 1024 * 1536, 0.1)


def test_the_norm_and_rope_of_triton_cover_queries_and_keys(replayed):
    found = row("split_qkv_rmsnorm_rope_kernel_0", "12,5120;128", "12,4096;12,512;12,512")
    assert replayed(found).steps[0].kernel.compiled.outputs[0].shape == (1, 12, 36, 128)


@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [
        ("FusedInferAttentionScore", "512,16,192;512,16,192;512,16,128;;q2048,2048;l1;l1"),
        ("FusedInferAttentionScore", "16,512,192;16,512,192;16,512,128;;q2048,2048;l1;l1"),
        ("MLAPrefillBF16Kernel", "512,16,128;512,16,64;512,16,128;512,16,64;512,16,128;512,512"),
    ],
)
def test_every_layout_of_a_latent_prefill_is_the_same_work(replayed, op_type, inputs):
    compiled = replayed(row(op_type, inputs)).steps[0].kernel.compiled
    assert [x.shape for x in compiled.inputs] == [(1, 512, 16, size) for size in (192, 192, 128)]
    assert compiled.operator.attrs == {"causal": True}


def test_mindspore_s_names_of_dtypes_and_formats_are_read(replayed):
    plain = row("MatMul", "fz4,2,16,16;fz8,4,16,16", "fz8,2,16,16")
    renamed = {
        title: cell.replace("FLOAT", "FLOAT32_").replace("FRACTAL_NZ", "FRAC_NZ_")
        for title, cell in plain.items()
        if title.endswith(("Types", "Formats"))
    }
    result = replayed(plain, plain | renamed, row("Add", "4294967295,8;8"))
    assert result.profile.rows[0] == result.profile.rows[1]
    assert result.models == ["kernel", "kernel", "unknown"]


def test_a_stand_in_counts_in_the_errors_but_not_in_the_coverage(replayed):
    result = replayed(row("Roll", "64,64", "64,64"), row("Cast", "i", "l", "AI_CPU"))
    assert (result.models, result.coverage, result.errors().rows) == (
        ["stand-in", "ai_cpu"],
        0.5,
        2,
    )
    assert result.predicted_us[1] == pytest.approx(result.chip.ai_cpu.launch, rel=0.01)


def test_odd_rows_say_why_in_plain_words(replayed):
    junk = row("my_kernel", "5;64,288", "4096") | {"Input Data Types": "1234567890;INT32"}
    result = replayed(row("RotaryMul", "0;0"), row("Transpose", "2,3", "7"), junk)
    assert result.models == ["estimate", "estimate", "unknown"]
    assert replayed(row("MoeTokenUnpermute", "8,8"), row("Add", "0,4;")).models == ["estimate"] * 2
    notes = [step.kernel.note for step in result.steps]
    assert notes[:2] == ["its tensors are not the usual ones"] * 2 and "1234567890" in notes[2]


def test_each_device_has_its_own_cache(replayed):
    rows = [row("Relu", "8388608", "8388608", Device_id=device) for device in (0, 1, 1)]
    result = replayed(*rows)
    assert [step.timing().ddr_read_bytes > 0 for step in result.steps] == [True, True, False]
    assert [each["rows"] for each in result.to_json()["devices"].values()] == [1, 2]


def test_a_database_replays_as_its_csv_export_does(replayed, tmp_path):
    rows = [row("MatMulV2", "64,512;256,512", "64,256", "AI_CORE"), row("Relu", "64,256", "64,256")]
    columns = {
        "name": "Name", "opType": "Type", "taskType": "Accelerator Core",
        **{f"{side}{kind.replace(' ', '')}": f"{side.title()} {kind}"
           for side in ("input", "output") for kind in ("Shapes", "Data Types", "Formats")},
    }  # fmt: skip
    strings = sorted({each[title] for each in rows for title in columns.values()} | {"hcom_x"})
    database = sqlite3.connect(tmp_path / "msprof #1.db")
    database.executescript(f"""
        CREATE TABLE STRING_IDS (id, value);
        CREATE TABLE TASK (startNs, endNs, deviceId, globalTaskId, streamId);
        CREATE TABLE COMPUTE_TASK_INFO (globalTaskId, blockDim, {", ".join(columns)});
        CREATE TABLE COMMUNICATION_OP (opName, startNs, endNs);
        INSERT INTO TASK VALUES (9000, 11500, 3, 1, 2), (1000, 8000, 3, 0, 2), (0, 5, 3, 9, 2);
        INSERT INTO COMMUNICATION_OP VALUES ({strings.index("hcom_x")}, 12000, 50000);
    """)
    database.executemany("INSERT INTO STRING_IDS VALUES (?, ?)", enumerate(strings))
    for number, each in reversed([*enumerate(rows)]):
        cells = (number, 8, *[strings.index(each[title]) for title in columns.values()])
        database.execute(f"INSERT INTO COMPUTE_TASK_INFO VALUES {cells}")
    database.commit()
    result = replay(tmp_path / "msprof #1.db", CHIP)
    assert result.measured_us == [7, 2.5, 38]
    assert result.predicted_us == [*replayed(*rows).predicted_us, None]
    database.executescript("DROP TABLE TASK")
    database.close()
    with pytest.raises(OpbaseError, match="no table TASK"):
        replay(tmp_path / "msprof #1.db", CHIP)


def test_a_table_of_sizes_must_say_what_it_timed(tmp_path):
    for name in ("w8a8.csv", "gemm.csv"):
        (tmp_path / name).write_text("m,n,k,us\n1,16384,16384,190\n")
    (time,) = replay(tmp_path / "w8a8.csv", CHIP).predicted_us
    assert 1 < time / (2**28 / 1.6e6) < 1.5
    with pytest.raises(OpbaseError, match="do not say what was timed"):
        replay(tmp_path / "gemm.csv", CHIP)


def test_a_database_may_hold_what_msprof_s_exporter_writes(tmp_path):
    """Shapes in quotes, NULL for none, a text in `blockDim`, and a task that ran twice."""
    strings = ["x", "Relu", "AI_VECTOR_CORE", '"64,256"', "FLOAT16", "ND", "NULL", "HCCL_AI_CPU"]
    database = sqlite3.connect(tmp_path / "msprof.db")
    database.executescript("""
        CREATE TABLE STRING_IDS (id, value);
        CREATE TABLE TASK (startNs, endNs, deviceId, globalTaskId, taskType, streamId);
        CREATE TABLE COMPUTE_TASK_INFO (name, globalTaskId, blockNum, taskType, opType, blockDim,
            inputShapes, inputDataTypes, inputFormats,
            outputShapes, outputDataTypes, outputFormats);
        INSERT INTO COMPUTE_TASK_INFO VALUES
            (0, 0, 8, 2, 1, 6, 3, 4, 5, 3, 4, 5), (0, 1, 1, 7, 0, 6, 6, 6, 6, 6, 6, 6);
        INSERT INTO TASK VALUES
            (1779440805781809542, 1779440805781811543, 0, 0, 0, 2),
            (1779440805781820000, 1779440805781823000, 0, 0, 0, 2),
            (1779440805781830000, 1779440805781930000, 0, 1, 0, 3);
    """)
    database.executemany("INSERT INTO STRING_IDS VALUES (?, ?)", enumerate(strings))
    database.commit()
    database.close()
    result = replay(tmp_path / "msprof.db", CHIP)
    assert (result.models, result.measured_us) == (["kernel", "kernel", "skipped"], [2.001, 3, 100])
    assert result.profile.rows[0].input(0).shape == (64, 256)
    assert result.profile.table.column("Block Num") == ["8", "8", "1"]
