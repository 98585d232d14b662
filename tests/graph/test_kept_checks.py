"""A fault that one launch reports is reported too once launches are merged or fused."""

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk
from opbase import ops
from opbase.ops.elementwise import Elementwise
from opbase.runtime.calls.operators import call_operator


@tk.kernel
def reads_unwritten_half(x, out):
    for _ in tk.grid(1):
        tile = tk.alloc(tk.UB(), (64,), "float32")
        tk.copy(x[:32], tile[:32])
        tk.copy(tk.add(tile, tile), out)


@tk.kernel
def writes_half(x, out):
    for _ in tk.grid(1):
        tk.copy(tk.copy(x[:32], tk.UB()), out[:32])


class AddsUnwrittenHalf(Elementwise):
    def apply(self, x):
        tile = tk.alloc(tk.UB(), x.shape, x.dtype)
        tk.copy(x[:32], tile[:32])
        return tk.add(x, tile)


def ones(dtype="float32"):
    return ob.from_numpy(np.ones(64, dtype))


def launch_four(kernel):
    pairs = [(ones(), ob.create_tensor([64], "float32")) for _ in range(4)]
    for x, out in pairs:
        ob.launch_kernel(kernel, x, out=out)
    ob.synchronize()
    return out.numpy()


def test_merged_kernels_of_a_user_are_sanitised():
    with pytest.raises(ob.OpbaseError, match=r"merged_.*uninitialised read"), ob.Device():
        launch_four(reads_unwritten_half)


def test_what_merged_kernels_leave_out_does_not_pass_for_zeros():
    with ob.Device() as device:
        assert np.isnan(launch_four(writes_half)[32:]).all()
    assert [span.name for span in device.trace.kernels] == ["merged_writes_half"]


def test_merged_operators_check_their_inputs():
    with pytest.raises(ob.OpbaseError, match=r"merged_.*divided by zero"), ob.Device():
        x, divisors = ones("int32"), [ob.from_numpy(np.full(64, n, np.int32)) for n in (3, 2, 1, 0)]
        _ = [ops.remainder(x, divisor) for divisor in divisors]


def test_an_operator_in_a_chain_checks_its_inputs():
    with pytest.raises(ob.OpbaseError, match="divided by zero"), ob.Device():
        x = ones("int32")
        with ob.Graph() as graph:
            graph.keep(ops.add(ops.remainder(x, ops.sub(x, x)), x))
        graph.replay()


def test_a_users_operator_in_a_chain_is_sanitised():
    with pytest.raises(ob.OpbaseError, match=r"fused_.*uninitialised read"), ob.Device():
        x = ones()
        with ob.Graph() as graph:
            graph.keep(ops.exp(*call_operator(AddsUnwrittenHalf(), [x])))
        graph.replay()
