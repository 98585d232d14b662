"""What must hold for the time of any kernel, on seeded ragged shapes."""

import numpy as np
import pytest

import opbase as ob
from opbase.runtime.launch.compiler import forget_compiled

CHIPS = ["ascend910b2", "ascend910b4", "generic910", "ascend310p3"]


def random_call(rng):
    """An operator, its input shapes, its attributes and its tiling."""
    m, n, k = (int(size) for size in rng.integers(1, 1500, 3))
    vector = {"tile": int(rng.choice([1024, 4000])), "buffers": int(rng.integers(1, 3))}
    calls = [
        ("matmul", [(m, k), (k, n)], {}, {"buffers": int(rng.integers(1, 3))}),
        ("matmul", [(m % 17 + 1, 8 * k), (n, 8 * k)], {"transpose_b": True}, {}),
        ("add", [(m, n), (n,)], {}, vector),
        ("gelu", [(m, n)], {}, vector),
        ("sum", [(m, n)], {"axis": int(rng.integers(2))}, {}),
        ("softmax", [(m, n)], {}, {}),
        ("flash_attention", [(2, m, 5, 64)] * 3, {"causal": bool(rng.integers(2))}, {}),
        ("conv2d", [(2, m % 60 + 1, 29, 31), (n % 90 + 1, m % 60 + 1, 3, 3)], {"padding": 1}, {}),
    ]
    return calls[rng.integers(len(calls))]


def run(calls, chip, **modes):
    """Each call goes on a stream of its own."""
    with ob.Device(chip, **{"values": False, **modes}) as device:
        with device.setting_up():
            inputs = [[ob.create_tensor(shape, "float16") for shape in call[1]] for call in calls]
        kept = [
            getattr(ob.ops, name)(*tensors, tiling=tiling, stream=ob.create_stream(), **attrs)
            for (name, _, attrs, tiling), tensors in zip(calls, inputs, strict=True)
        ]
    assert len(kept) == len(calls)
    return device.trace


def eager_host(chip, **settings):
    """So that all kernels are queued before the first one starts."""
    costs = ("launch", "call", "driver_alloc", "pool_alloc", "kernel_load")
    return ob.load_chip(chip, {f"host.{cost}": "0 us" for cost in costs} | settings)


@pytest.mark.parametrize("seed", range(24))
def test_a_lone_kernel(seed):
    call, chip = random_call(np.random.default_rng(seed)), ob.load_chip(CHIPS[seed % 4])
    trace, walked = run([call], chip), run([call], chip, exact=True)
    assert trace.device_us == pytest.approx(walked.device_us, rel=0.1)
    assert trace.instructions == walked.instructions
    shares = trace.utilization(trace.device_us)
    assert all(0 <= shares[unit] <= 1 for unit in ("cube", "vector", "ddr", "sram"))
    cold_bytes = sum(2 * np.prod(shape) for shape in call[1])
    assert trace.device_us > cold_bytes / chip.ddr.bandwidth
    assert trace.device_us * 1e-6 > trace.kernels[0].timing.cube_flops / chip.peak_flops()
    forget_compiled()
    assert run([call], chip).device_us == trace.device_us


@pytest.mark.parametrize("shape", [(2048, 4096), (1009, 2053), (700, 3001)])
def test_waits_stay_within_the_run_where_a_light_core_overtakes(shape):
    """The core that pads the edges is the slowest, and loads little."""
    timing = run([("pad", [shape], {"pad_width": 1}, {})], CHIPS[0]).kernels[0].timing
    assert max(timing.stalls_us.values()) <= timing.core_us["vector"]
    assert all(stage.pipe_us.min() > -1e-6 for stage in timing.stages)


@pytest.mark.parametrize("seed", range(8))
def test_overlapping_kernels(seed):
    rng, chip = np.random.default_rng(100 + seed), eager_host(CHIPS[seed % 4])
    calls = [random_call(rng) for _ in range(3)]
    trace = run(calls, chip)
    assert trace.end_us == pytest.approx(run(calls, chip, exact=True).end_us, rel=0.15)
    assert all(0 <= share <= 1 for share in trace.utilization().values())
    alone = [run([call], chip).device_us for call in calls]
    assert max(alone) <= trace.end_us


def test_values_do_not_change_the_time():
    shapes = [(300, 500), (500, 77)]
    with ob.Device() as device:
        ob.ops.matmul(*[ob.from_numpy(np.ones(shape, np.float16)) for shape in shapes])
    timing_only = run([("matmul", shapes, {}, {})], "ascend910b2")
    assert device.trace.device_us == pytest.approx(timing_only.device_us, rel=1e-9)


def streaming(cores, elements):
    return ("sum", [(elements // 8192, 8192)], {"axis": 1}, {"cores": cores})


def test_eight_cores_streaming_from_ddr_share_it():
    chip, each = eager_host("ascend910b2", **{"ddr.bandwidth": "20 GB/s"}), 1 << 23
    one_share_us = 2 * each / (chip.ddr.bandwidth * chip.ddr.read_efficiency)
    in_one_kernel = run([streaming(8, 8 * each)], chip).end_us
    on_eight_streams = run([streaming(1, each)] * 8, chip).end_us
    assert run([streaming(1, each)], chip).end_us == pytest.approx(one_share_us, rel=0.1)
    assert in_one_kernel == pytest.approx(8 * one_share_us, rel=0.03)
    assert on_eight_streams == pytest.approx(8 * one_share_us, rel=0.03)


def test_kernels_that_want_every_core_take_turns():
    call, chip = ("matmul", [(2048, 2048)] * 2, {}, {}), eager_host("ascend910b2")
    first, second = run([call] * 2, chip).kernels
    assert second.start_us >= first.end_us


# Profiler times from hicann/cann-bench (the matmuls) and Huawei's asc-devkit samples (the add).
@pytest.mark.parametrize(
    ("chip", "name", "side", "measured_us"),
    [
        ("ascend910b2", "matmul", 8192, 4038),
        ("ascend910b2", "matmul", 2048, 81),
        ("ascend910b1", "add", 8192, 264),
    ],
)
def test_three_kernels_of_real_chips(chip, name, side, measured_us):
    trace = run([(name, [(side, side)] * 2, {}, {})], chip)
    assert trace.device_us == pytest.approx(measured_us, rel=0.1)
