"""The fast engine against the event engine. benchmarks/bench_engines.py runs many more cases."""

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk
from tests.hwmodel.engine_cases import both_engines, operator_launches, random_launch

SMALL_L2 = ob.load_chip("ascend910b2", {"sram.size": "24 MiB"})


def differences(launch, chip):
    (time, moved), (exact_time, exact_moved) = both_engines(launch, chip)
    return abs(time / exact_time - 1), abs((moved + 1) / (exact_moved + 1) - 1)


def test_random_kernels():
    found = np.array([differences(random_launch(seed, 4)[1], SMALL_L2) for seed in range(10)])
    assert found.max() <= 0.1 and (found <= 0.05).mean(axis=0).min() >= 0.9


@pytest.mark.parametrize("name", ["sigmoid", "conv2d", "softmax", "transpose", "flash_attention"])
def test_operators(name):
    ((_, launch),) = operator_launches(name, ["ragged"])
    assert max(differences(launch, "ascend910b2")) <= 0.05


@pytest.mark.parametrize(("tiling", "most"), [({"swizzle": 3}, 0.05), ({"l2": (1024, 1024)}, 0.1)])
def test_a_matmul_that_just_overflows_l2(tiling, most):
    def launch():
        inputs = [ob.create_tensor(s, "float16") for s in ((2048, 2048), (2048, 4096))]
        ob.ops.matmul(*inputs, tiling=tiling)

    assert max(differences(launch, SMALL_L2)) <= most


@pytest.mark.parametrize("exact", [False, True])
def test_a_shared_first_row_saves_only_itself(exact):
    def kernel(x, out):
        for i in tk.grid(96):
            total = tk.full(tk.UB(), (1024,), 0.0, tk.f16)
            for k in tk.loop(8):
                total += tk.copy(x[tk.select(k == 0, 0, i * 8 + k)], tk.UB(2))
            tk.copy(total, out[i])

    with ob.Device(values=False, exact=exact) as device:
        x, out = (ob.create_tensor((rows, 1024), "float16") for rows in (96 * 8, 96))
        ob.launch_kernel(kernel, x, out=out)
    assert device.trace.kernels[0].timing.ddr_read_bytes == pytest.approx((96 * 7 + 1) * 2048)


def rows_by_load(table, ids, out):
    for i in tk.grid(ids.shape[0]):
        tk.copy(tk.copy(table[tk.load(ids[i])], tk.UB(2)), out[i])


def rows_by_gather(table, ids, out):
    for i in tk.grid(ids.shape[0] // 8):
        some = slice(8 * i, 8 * i + 8)
        tk.copy(tk.gather(table, tk.copy(ids[some], tk.UB())), out[some])


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("kernel", [rows_by_load, rows_by_gather])
@pytest.mark.parametrize("distinct", [3, 64])
def test_loaded_addresses_follow_the_data(exact, kernel, distinct):
    with ob.Device(exact=exact) as device:
        table = ob.from_numpy(np.ones((100, 1024), np.float16))
        ids = ob.from_numpy(np.arange(64, dtype=np.int32) % distinct)
        ob.launch_kernel(kernel, table, ids, out=ob.create_tensor((64, 1024), "float16"))
    index_bytes = 64 * 4 * (kernel is rows_by_gather)
    read = device.trace.kernels[0].timing.ddr_read_bytes
    assert read == pytest.approx(distinct * 2048 + index_bytes)
