"""Exported tilings, against the constraints of Ascend C's reference and of catlass's headers."""

import json
import random
from math import ceil
from pathlib import Path

import pytest

import opbase as ob
from opbase.studies.tuning.hardware import hardware_forms


def launched(m, n, k, *rows, op="matmul", dtype="float16", **tiling):
    with ob.Device("ascend910b2", values=False) as device:
        a, b = ob.create_tensor([m, k], dtype), ob.create_tensor([k, n], dtype)
        getattr(ob.ops, op)(a, b, *(ob.create_tensor([n], row) for row in rows), tiling=tiling)
    return device.trace.kernels[0].detail.compiled


def test_the_catlass_default():
    forms = hardware_forms(launched(4096, 2048, 1024, l1=[128, 256, 256], swizzle=3))
    assert forms["catlass"] == [
        "using L1TileShape = GemmShape<128, 256, 256>;",
        "using L0TileShape = GemmShape<128, 256, 64>;",
        "using BlockScheduler = Gemm::Block::GemmIdentityBlockSwizzle<3, 0>;",
    ]
    # 32 × 8 tiles on 24 cores: no rectangle is smaller than 11 × 1.
    expected = {"usedCoreNum": 24, "singleCoreM": 11 * 128, "singleCoreN": 256, "stepKa": 4}
    expected |= {"depthA1": 8, "depthB1": 8, "dbL0A": 2, "dbL0C": 1, "iterateOrder": 0}
    assert expected.items() <= forms["TCubeTiling"].items()


def test_split_k_has_its_own_swizzle_and_no_empty_part():
    forms = hardware_forms(launched(64, 64, 1024, l1=[64, 64, 512], split_k=8))
    assert forms["catlass"][2:] == [
        "using BlockScheduler = Gemm::Block::SplitkGemmIdentityBlockSwizzle<3, 1>;",
        "uint32_t splitkFactor = 2;",
    ]


@pytest.mark.parametrize("seed", range(25))
def test_cube_tilings_meet_every_documented_constraint(seed):
    draw = random.Random(seed)
    m, n, k = (draw.choice([1, 48, 300, 1024, 5000]) for _ in range(3))
    bias = ["float16"] * draw.randint(0, 1)
    tiling = {"buffers": draw.randint(1, 3), "split_k": draw.choice([1, 4]), "cores": 5 + seed % 20}
    tiling |= draw.choice([{}, {"l1": [64, 512, 64]}, {"l1": [128, 128, 96], "l0": [64, 64, 64]}])
    t = hardware_forms(launched(m, n, k, *bias, **tiling))["TCubeTiling"]
    assert t["usedCoreNum"] == ceil(m / t["singleCoreM"]) * ceil(n / t["singleCoreN"])
    assert t["usedCoreNum"] <= tiling["cores"] and t["singleCoreK"] == k
    assert t["baseM"] * t["baseK"] * 2 * t["dbL0A"] <= 64 << 10
    assert t["baseN"] * t["baseK"] * 2 * t["dbL0B"] <= 64 << 10
    assert t["baseM"] * t["baseN"] * 4 * t["dbL0C"] <= 128 << 10
    assert t["isBias"] == len(bias) and t["isBias"] * t["baseN"] * 4 <= 1024
    assert t["depthA1"] / (t["stepM"] * t["stepKa"]) in (1, 2)
    assert (t["baseM"] * t["depthA1"] + t["baseN"] * t["depthB1"]) * t["baseK"] * 2 <= 512 << 10
    assert t["stepM"] == t["stepN"] == 1


def test_scales_are_no_bias():
    def is_bias(*rows):
        compiled = launched(64, 64, 64, *rows, op="quant_matmul", dtype="int8")
        return hardware_forms(compiled)["TCubeTiling"]["isBias"]

    assert (is_bias("float32"), is_bias("float32", "int32")) == (0, 1)


def test_a_bias_has_to_fit_the_bias_table():
    wide = {"l1": [16, 512, 64], "l0": [16, 512, 16]}
    compiled = launched(16, 8192, 512, **wide)
    with pytest.raises(ob.OpbaseError, match="at most 256 wide, to fit the bias table"):
        launched(16, 8192, 512, "float16", **wide)
    biased = launched(16, 8192, 512, "float16")
    for each, widest in ((compiled, 512), (biased, 256)):
        space = each.operator.tiling_space(each.timed.chip, each.inputs)
        assert max(tile[1] for tile in space["l1"]) == widest


def test_the_time_beside_a_cube_tiling_is_that_of_its_rectangles(opbase):
    head = "tensors: {a: {shape: [1280, 1280]}}\nsteps: [{op: matmul, in: [a, a], out: c%s}]"
    Path("w.yaml").write_text(head % "")
    words = "--timing-only", "--json"
    step = json.loads(opbase("tune", "w.yaml", "--budget", "1", *words).stdout)["steps"][0]
    t = step["TCubeTiling"]
    tiling = {
        "l1": [t["baseM"], t["baseN"], t["baseK"] * t["stepKa"]],
        "split": [ceil(1280 / t["singleCoreM"]), ceil(1280 / t["singleCoreN"])],
        "swizzle": [0, 1 - t["iterateOrder"]],
    }
    Path("w.yaml").write_text(head % f", tiling: {json.dumps(tiling)}")
    run = json.loads(opbase("run", "w.yaml", *words).stdout)["variants"]["default"]
    assert step["TCubeTiling_us"] == pytest.approx(run["device_us"])
