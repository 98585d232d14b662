"""What one vector instruction cannot do takes more than one, and gives the same values."""

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk


def cycles(body, shape=(64, 128), dtype="float32", beside_cube=False, chip="ascend910b2"):
    """Of the vector unit, for one more run of `body` on a tile."""

    @tk.kernel
    def repeated(a, x, out, *, times=1):
        if beside_cube:
            acc = tk.alloc(tk.L0C(), (16, 16), tk.f32)
            tk.mmad(acc, tk.copy(a, tk.L0A()), tk.copy(a, tk.L0B()), init=True)
        tile = tk.copy(x, tk.UB())
        for _ in tk.loop(times):
            body(tile)
        tk.copy(tile, out)

    def total(times):
        with ob.Device(chip, values=False) as dev:
            a, x = ob.create_tensor((16, 16), "float16"), ob.create_tensor(shape, dtype)
            out = ob.create_tensor(shape, dtype)
            ob.launch_kernel(repeated, a, x, out=out, tiling={"times": times})
        return dev.trace.device_us * dev.chip.clock

    return round((total(200) - total(100)) / 100)


def test_a_strided_operand_is_rearranged_first():
    multiply = 24 + 64  # 64 x 64 float32 values are 64 repeats
    assert cycles(lambda t: t[:, :64] * 2.0) == multiply
    assert cycles(lambda t: t[:, :64].T * 2.0) == multiply + 24 + 180  # 2.8 cycles a repeat
    assert cycles(lambda t: t[:, ::2] * 2.0) == multiply + 24 + 64 * 16


def test_a_cast_takes_the_steps_that_the_chip_has():
    through_half = cycles(lambda t: tk.cast(tk.cast(t, tk.f16), tk.i32), dtype="uint8")
    assert cycles(lambda t: tk.cast(t, tk.i32), dtype="uint8") == through_half == 2 * 24 + 64 + 128
    direct = ob.load_chip("ascend910b2", {"vector.casts": {"uint8": ["int32"]}})
    assert cycles(lambda t: tk.cast(t, tk.i32), dtype="uint8", chip=direct) == 24 + 128


@pytest.mark.parametrize(
    "work", [lambda t: t < 5, lambda t: t // 3, lambda t: t % 3, lambda t: t >> t, tk.argmax]
)
def test_integer_work_falls_to_the_scalar_unit_where_the_vector_unit_lacks_it(work):
    chip = ob.load_chip("ascend910b2")
    assert cycles(work, dtype="int32") == 64 * 128 * chip.scalar.element
    assert cycles(work, dtype="int32", chip=ob.load_chip(chip, {"vector.lacks": []})) < 2000


def test_the_library_orders_integers_on_the_vector_unit():
    def time(dtype):
        with ob.Device(values=False) as dev:
            x = ob.create_tensor([1 << 22], dtype)
            ob.ops.less(x, x)
        return dev.trace.device_us

    assert time("int32") < 1.2 * time("float32")


def test_two_vector_cores_share_only_work_that_keeps_to_its_rows():
    square = (128, 128)
    assert cycles(lambda t: t * 2.0, square, beside_cube=True) == 24 + 128
    for work in (tk.transpose, lambda t: tk.cumsum(t, 0)):
        assert cycles(work, square, beside_cube=True) == cycles(work, square)


def test_rows_that_meet_must_fit_one_ub():
    assert cycles(lambda t: tk.neg(t, out=t), (640, 128), beside_cube=True)
    with pytest.raises(ob.OpbaseError, match="UB overflows"):
        cycles(lambda t: t[0] + t[639], (640, 128), beside_cube=True)


def test_rearranged_operands_and_results_keep_their_values(values_of, normal):
    @tk.kernel
    def shuffle(x, out):
        tile = tk.copy(x, tk.UB())
        tk.add(tile.T[:, ::2], tile[:, :1], out=tile[:, ::2])
        tk.copy(tile.T, out)

    x = normal(24, 24)
    expected = x.copy()
    expected[:, ::2] = x.T[:, ::2] + x[:, :1]
    np.testing.assert_array_equal(values_of(shuffle, [x], 0 * x), expected.T)


def test_integers_divide_as_in_numpy(values_of):
    @tk.kernel
    def divide(x, out):
        tile = tk.copy(x, tk.UB())
        tk.copy(tile // 7 * 100 + tile % -5, out)

    x = np.arange(-32, 32, dtype=np.int32)
    np.testing.assert_array_equal(values_of(divide, [x], 0 * x), x // 7 * 100 + x % -5)


def test_the_advice_for_bytes_is_a_cast_to_integers():
    with pytest.raises(ob.OpbaseError, match="cast to int32"):
        cycles(lambda t: t & 15, dtype="uint8")


def test_a_number_is_held_by_the_tile_or_is_a_pattern_of_its_bits(values_of):
    @tk.kernel
    def hashed(x, out, *, factor=0):
        tk.copy((tk.copy(x, tk.UB()) * factor) & 0xFFFFFF00, out)

    x = np.arange(64, dtype=np.int32)
    expected = (x.astype(np.int64) * 0x9E3779B9 & 0xFFFFFF00).astype(np.int32)
    np.testing.assert_array_equal(values_of(hashed, [x], 0 * x, factor=0x9E3779B9), expected)
    with pytest.raises(ob.OpbaseError, match="int32 cannot hold"):
        values_of(hashed, [x], 0 * x, factor=1 << 32)
