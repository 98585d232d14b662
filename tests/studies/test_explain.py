import json

import numpy as np
import pytest

import opbase as ob
from hwmodel.system.trace import Span, Trace
from opbase.studies.explanation.bounds import kernel_bounds


def kernel(op, *shapes, chip="ascend910b2", **options):
    with ob.Device(chip, values=False) as device:
        getattr(ob.ops, op)(*[ob.create_tensor(shape, "float16") for shape in shapes], **options)
    return ob.explain(device.trace).kernels[0]


@pytest.mark.parametrize(
    ("op", "shapes", "tiling", "bound"),
    [
        ("matmul", [(4096, 4096)] * 2, {}, "cube"),
        ("matmul", [(4096, 4096)] * 2, {"buffers": 1}, "MTE2"),
        ("matmul", [(700, 3300), (3300, 2100)], {}, "MTE2"),  # DDR is idle four fifths of the time
        ("matmul", [(1, 8192), (8192, 16384)], {}, "DDR"),
        ("add", [(8192, 8192)] * 2, {}, "DDR"),
        ("add", [(8192, 8192)] * 2, {"cores": 1}, "vector MTE2"),
        ("add", [(64,)] * 2, {}, "launch"),
    ],
)
def test_names_what_bounds_a_kernel(op, shapes, tiling, bound):
    assert kernel(op, *shapes, tiling=tiling).bound == bound


def test_a_kernel_with_uneven_cores_is_not_bound_by_launch():
    group = kernel("sum", (1000, 1000), axis=0)
    assert group.stalls_us["uneven cores"] > group.stalls_us["launch"]
    assert group.bound == "vector MTE2"


def test_roofline_of_a_matmul_by_hand():
    group = kernel("matmul", (4096, 4096), (4096, 4096))
    # 24 cores at 1800 MHz each multiply 16×16×16 in a cycle.
    assert group.roofline.least_us == pytest.approx(4096**3 / (24 * 16**3 * 1800))
    assert group.roofline.operations == 2 * 4096**3


@pytest.mark.parametrize("chip", ["ascend910b2", "generic910"])
def test_causes_add_up_and_nothing_beats_its_roofline(chip):
    rng = np.random.default_rng(5)
    for m, n, k in rng.integers(1, 1500, (4, 3)).tolist():
        for group in (
            kernel("matmul", (m, k), (k, n), chip=chip),
            kernel("mul", (m, n), (n,), chip=chip),
            kernel("flash_attention", *[(1, m, 2, 64)] * 3, chip=chip),
        ):
            causes = kernel_bounds(group.timing).time_by_cause
            assert sum(causes.values()) == pytest.approx(group.total_us, rel=0.01)
            assert 0 < group.roofline_share <= 1


def test_critical_path_crosses_streams_and_skips_slack():
    spans = [
        Span("host", "call", "host", "host", 0, 1),
        Span("copy", "upload", "a", "h2d", 1, 10),
        Span("copy", "slack", "c", "d2d", 1, 8),
        Span("host", "later call", "host", "host", 1, 2),
        Span("wait", "event", "b", "", 2, 10),
        Span("copy", "download", "b", "d2h", 10, 14),
        Span("wait", "b", "host", "", 2, 14),
        Span("host", "synchronize", "host", "host", 14, 16),
    ]
    explanation = ob.explain(Trace(ob.load_chip("generic910"), spans))
    path = [link.span.name for link in explanation.critical_path]
    assert path == ["call", "upload", "download", "synchronize"]
    assert explanation.critical_us == {"H2D copy": 9, "D2H copy": 4, "host": 3}


def test_many_small_launches_are_bound_by_the_host(timed):
    def program():
        x = ob.create_tensor([64], "float16")
        for _ in range(200):
            ob.ops.add(x, x, stream=ob.current_device().default_stream)

    variant = timed(program).variants["default"]
    explanation = ob.explain(variant.trace)
    assert explanation.bottleneck == "host"
    assert sum(explanation.critical_us.values()) == pytest.approx(variant.time_us)


def test_advice_gains_are_what_the_changes_give(opbase):
    def run(*more):
        words = ["run", "gemm", "--timing-only", "--json", "--set", "n=1024", *more]
        return json.loads(opbase(*words).stdout)["variants"]

    variants = run("--explain")
    advice = {piece["change"].split(" in ")[0]: piece for piece in variants["single"]["advice"]}
    assert advice["buffers: 2"]["time_us"] == pytest.approx(variants["default"]["time_us"])
    faster = run("--set", "chip.ddr.bandwidth=3.2 TB/s")["single"]["time_us"]
    gain = variants["single"]["time_us"] / faster
    assert advice["twice the DDR bandwidth"]["speedup"] == pytest.approx(gain)
    assert variants["single"]["explain"]["kernels"][0]["stalls_us"]["waiting for MTE2"] > 0
