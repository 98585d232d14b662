"""What Triton's interpreter cannot judge: libdevice, casts with a mode, printing and flags."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from scipy import special
from triton.language.extra.cann import extension, libdevice

from opbase.core.errors import OpbaseError
from tests.frontends.triton.tensors import ints, randn, zeros

pytestmark = pytest.mark.usefixtures("npu")


@triton.jit
def apply(x, y, out, FUNCTION: tl.constexpr, ARITY: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)
    if ARITY == 1:
        tl.store(out + at, FUNCTION(tl.load(x + at)))
    else:
        tl.store(out + at, FUNCTION(tl.load(x + at), tl.load(y + at)))


def applied(name, *arrays, dtype=torch.float32):
    tensors = [torch.from_numpy(array).npu() for array in arrays]
    out = zeros(len(arrays[0]), dtype=dtype)
    apply[(1,)](tensors[0], tensors[-1], out, getattr(libdevice, name), len(arrays), len(out))
    return out.cpu().numpy()


X = np.float32([-7.5, -2.5, -0.7, -1e-3, 1e-5, 0.3, 0.5, 0.99, 1.5, 7.9999995, 11.25])
ON_FLOATS = {
    **{name: getattr(np, name) for name in ("log1p", "expm1", "tanh", "tan", "rint", "cbrt")},
    "asinh": np.arcsinh, "erfinv": special.erfinv, "lgamma": special.gammaln, "signbit": np.signbit,
    "logb": lambda x: np.frexp(x)[1] - 1, "ilogb": lambda x: np.frexp(x)[1] - 1,
    "float2int_rn": np.rint, "float2int_rd": np.floor, "float2ll_ru": np.ceil,
    "llround": lambda x: np.trunc(x + np.copysign(0.5, x)), "rcbrt": lambda x: 1 / np.cbrt(x),
}  # fmt: skip


@pytest.mark.parametrize("name", ON_FLOATS)
def test_libdevice_on_floats(name):
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(applied(name, X), ON_FLOATS[name](X.astype(float)), 2e-6)


def test_libdevice_on_bits():
    x = np.float32([0.0, 0.0, 1.0, 1.0, -3.0, -3.0, 2.0, np.inf])
    goals = np.float32([1.0, -1.0, 2.0, -2.0, 0.0, -9.0, 2.0, 0.0])
    np.testing.assert_array_equal(applied("nextafter", x, goals), np.nextafter(x, goals))
    x, powers = np.float32([1e-30, 3.0, 1e30, 0.0]), np.int32([200, -3, -200, 999])
    np.testing.assert_array_equal(applied("ldexp", x, powers), np.ldexp(x, powers))
    words = np.int32([0, 1, -1, 2**31 - 1, -(2**31), 0x12345])
    unsigned = words.view(np.uint32).tolist()
    assert applied("popc", words).tolist() == [n.bit_count() for n in unsigned]
    assert applied("clz", words).tolist() == [32 - n.bit_length() for n in unsigned]


@triton.jit
def saturate(x, out):
    at = tl.arange(0, 4)
    tl.store(
        out + at, extension.cast(tl.load(x + at), out.dtype.element_ty, overflow_mode="saturate")
    )


@pytest.mark.parametrize("source", [torch.float32, torch.int64])
@pytest.mark.parametrize("target", [torch.int8, torch.uint8, torch.int32])
def test_casts_that_saturate(source, target):
    values, out, limits = (-(2**40), -5, 200, 2**40), zeros(4, dtype=target), torch.iinfo(target)
    saturate[(1,)](ints(*values, dtype=source), out)
    assert out.tolist() == [min(max(n, limits.min), limits.max) for n in values]


@triton.jit
def truncate(x, out):
    at = tl.arange(0, 32)
    tl.store(out + at, tl.load(x + at).to(tl.bfloat16, fp_downcast_rounding="rtz"))


def test_rounding_towards_zero():
    x, out = randn(32), zeros(32)
    truncate[(1,)](x, out)
    assert torch.equal(out.cpu().view(torch.int32), x.cpu().view(torch.int32) & -0x10000)


@triton.jit
def talk(x):
    pair = tl.load(x + 2 * tl.program_id(0) + tl.arange(0, 2))
    tl.device_print("pair", pair)
    if tl.program_id(0) == 1:
        tl.device_print("sum", tl.sum(pair), hex=True)


def test_printing(capsys):
    talk[(2,)](ints(1, -2, 15, 16))
    torch.npu.synchronize()
    lines = [
        "pid (0, 0, 0) pair: [ 1 -2]",
        "pid (1, 0, 0) pair: [15 16]",
        "pid (1, 0, 0) sum: [0x1f]",
    ]
    assert sorted(capsys.readouterr().out.splitlines()) == lines


@triton.jit
def hand_over(x, out, IS_SET: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    with extension.scope(core_mode="cube"):
        tl.store(out + at, tl.dot(tl.load(x + at), tl.load(x + at)))
        if IS_SET:
            extension.sync_block_set("cube", "vector", 3)
    with extension.scope(core_mode="vector"):
        extension.sync_block_wait("cube", "vector", 3)
        tl.store(out + at, tl.load(out + at) + extension.sub_vec_num())


def test_flags_between_cube_and_vector():
    x, out = randn(16, 16), zeros(16, 16)
    hand_over[(1,)](x, out, True)
    torch.testing.assert_close(out.cpu(), x.cpu() @ x.cpu() + 2)
    with pytest.raises(OpbaseError, match="waits for flag 3 before"):
        hand_over[(1,)](x, out, False)
        torch.npu.synchronize()


@triton.jit
def move_on(x, address, distance):
    tl.store(address, x.to(tl.int64))
    tl.store((x.to(tl.int64) + distance).to(tl.pointer_type(tl.float32)), 1.0)


def test_an_address_must_stay_in_its_tensor():
    x, address = zeros(4)[1:], zeros(1, dtype=torch.int64)
    move_on[(1,)](x, address, 8)
    assert (x.tolist(), address.item()) == ([0, 0, 1], x.data_ptr())
    with pytest.raises(OpbaseError, match="out of bounds"):
        move_on[(1,)](x, address, 12)
