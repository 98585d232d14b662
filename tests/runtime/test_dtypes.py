"""Types narrower than 16 bits, from their bytes in memory to the cube."""

import ml_dtypes
import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk

RNG = np.random.default_rng(4)
SMALL_FLOATS = ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]
WITH_SMALL_FLOATS = {
    "cube.depth": {"float16": 16, "float8_e4m3fn": 32, "float8_e5m2": 32, "float4_e2m1fn": 64},
    "vector.cast_dtypes": ["bfloat16", "float8_e8m0fnu", *SMALL_FLOATS],
}


def int4(*shape):
    return RNG.integers(-8, 8, shape).astype(ml_dtypes.int4)


def test_int4_lies_two_to_a_byte_with_the_low_bits_first():
    with ob.Device():
        x = ob.from_numpy(np.array([[1, -2], [-8, 7]], ml_dtypes.int4))
        assert x.buffer.numpy().tolist() == [0xE1, 0x78]


def test_a_packed_view_is_written_without_harm_to_its_neighbours():
    old, new = int4(5, 70), int4(5, 20)
    with ob.Device(check=True):
        x = ob.from_numpy(old)
        ob.ops.copy(ob.from_numpy(new), out=x[:, 6:26])
        old[:, 6:26] = new
        np.testing.assert_array_equal(x.numpy().astype(int), old.astype(int))
        with pytest.raises(ob.OpbaseError, match="inside a byte"):
            x[:, 1:3]


def test_a_copy_of_bytes_refuses_an_array_that_is_not_packed():
    with ob.Device(), pytest.raises(ob.OpbaseError, match="from_numpy"):
        ob.memcpy_h2d(ob.malloc(64), int4(64))


@pytest.mark.parametrize("format", ["ND", "NZ"])
def test_int4_matmul_is_exact(format):
    a, b = int4(37, 1030), int4(1030, 66)
    with ob.Device(check=True) as dev:
        got = ob.ops.matmul(ob.from_numpy(a), ob.from_numpy(b, format)).numpy()
    np.testing.assert_array_equal(got, a.astype(int) @ b.astype(int))
    assert not dev.mismatches


def test_int4_multiplies_twice_as_fast_as_int8_and_only_where_the_chip_has_it():
    def time(dtype, chip="ascend910b2"):
        with ob.Device(chip, values=False) as dev:
            x = ob.create_tensor([4096, 16384], dtype)
            ob.ops.matmul(x, x, transpose_b=True)
        return dev.trace.device_us

    assert time("int8") / time("int4") == pytest.approx(2, rel=0.15)
    with pytest.raises(ob.OpbaseError, match="has no int4"):
        time("int4", "ascend910a")


@pytest.mark.parametrize("name", SMALL_FLOATS)
def test_small_floats_convert_and_multiply_on_a_chip_that_lists_them(name):
    x = RNG.standard_normal((34, 130)).astype(np.float32)
    rounded = x.astype(getattr(ml_dtypes, name)).astype(float)
    with ob.Device(ob.load_chip("ascend910b2", WITH_SMALL_FLOATS), check=True) as dev:
        small = ob.ops.cast(ob.from_numpy(x), dtype=name)
        np.testing.assert_array_equal(ob.ops.cast(small, dtype="bf16").numpy(), rounded)
        product = ob.ops.matmul(small, small, transpose_b=True).numpy()
    np.testing.assert_allclose(product, rounded @ rounded.T, atol=1e-4)
    assert not dev.mismatches
    with ob.Device(), pytest.raises(ob.OpbaseError, match=f"has no {name}"):
        ob.ops.cast(ob.from_numpy(x), dtype=name)


def test_bitcast_unpacks_words_of_int4():
    @tk.kernel
    def unpack(words, out):
        tk.copy(tk.cast(tk.bitcast(tk.copy(words, tk.UB()), tk.i4), tk.f16), out)

    with ob.Device():
        out = ob.create_tensor([1, 16], "float16")
        ob.launch_kernel(unpack, ob.from_numpy(np.array([[0x76543210, -1]], np.int32)), out=out)
        assert out.numpy().tolist() == [[*range(8), *[-1] * 8]]


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float4_e2m1fn"])
def test_mx_scales_apply_to_each_32_terms(name):
    a, b = (RNG.standard_normal(s).astype(getattr(ml_dtypes, name)) for s in [(3, 4160), (4160, 6)])
    of_a, of_b = (2.0 ** RNG.integers(-3, 4, shape) for shape in [(3, 130), (130, 6)])
    arrays = [a, b, *[scale.astype(ml_dtypes.float8_e8m0fnu) for scale in (of_a, of_b)]]
    with ob.Device(ob.load_chip("ascend910b2", WITH_SMALL_FLOATS | {"cube.scale_block": 32})):
        got = ob.ops.mx_matmul(*map(ob.from_numpy, arrays), out_dtype="float32").numpy()
    expected = (a.astype(float) * of_a.repeat(32, 1)) @ (b.astype(float) * of_b.repeat(32, 0))
    np.testing.assert_allclose(got, expected, atol=0.02)
    without = ob.load_chip("ascend910b2", WITH_SMALL_FLOATS)
    with ob.Device(without), pytest.raises(ob.OpbaseError, match="no MX formats"):
        ob.ops.mx_matmul(*map(ob.from_numpy, arrays))
