"""Results that a narrower type would spoil equal onnxruntime's, or are refused."""

import numpy as np
import onnx
import onnxruntime
import pytest

import opbase as ob

TYPES = {"float32": "float", "float64": "double"}
rng = np.random.default_rng(0)


@pytest.fixture
def run(tmp_path):
    def run(body, result, chip="ascend910b2", dtype=None, opset=18, weights={}, **inputs):  # noqa: B006
        """Our `y`, and onnxruntime's."""
        declared = ", ".join(
            f"{TYPES.get(x.dtype.name, x.dtype.name)}{list(x.shape)} {name}"
            for name, x in inputs.items()
        )
        model = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["" : {opset}]> g ({declared}) => ({result}[] y) '
            f"{{ {body} }}"
        )
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items()
        )
        onnx.save(model, tmp_path / "model.onnx")
        ours = ob.run_onnx(tmp_path / "model.onnx", chip, inputs, dtype=dtype)
        assert ours.verified
        session = onnxruntime.InferenceSession(model.SerializeToString())
        return ours.outputs["y"], session.run(None, inputs)[0]

    return run


BIG = np.array([50000, 1700006399, 2**31 - 1, -(2**40) - 7, 2**53 + 1, -7])


@pytest.mark.parametrize(
    ("body", "result", "c"),
    [
        ("y = Mul(x, c)", "int64", 1000003),
        ("y = Add(x, c)", "int64", 2**40),
        ("y = Div(x, c)", "int64", 86400),
        ("y = Div(c, x)", "int64", -(2**62)),
        ("y = Mod(x, c)", "int64", -86400),
        ("y = Equal(x, c)", "bool", 2**32 + 1),
        ("y = Less(x, c)", "bool", 2**53 + 2),
        ("y = Clip(x, c)", "int64", 2**33 + 1),
        ("y = CumSum(x, c)", "int64", 0),
        ("y = Max(x, c)", "int64", [2**35] * 6),
        ("m = Mod(x, c) t = Constant<value = int64 {3}>() y = Pow(m, t)", "int64", 100003),
        ("m = Mod(x, c) y = ReduceSumSquare(m)", "int64", 100003),
        ("y, i = TopK<largest = 0>(x, c)", "int64", [4]),
        ("n = Cast<to = 5>(x) a = Add(n, n) y = Cast<to = 7>(a)", "int64", 0),
        ("n = Cast<to = 4>(x) y = Cast<to = 7>(n)", "int64", 0),
    ],
)
@pytest.mark.parametrize("chip", ["ascend910b2", "ascend910a"])
def test_int64_is_exact(run, body, result, c, chip):
    got, expected = run(body, result, chip, weights={"c": c}, x=BIG)
    assert got.dtype == expected.dtype
    np.testing.assert_array_equal(got, expected)


def test_int32_division_is_exact_past_float32(run):
    x, c = np.array([1700006399, -1700006399], np.int32), np.int32(86400)
    np.testing.assert_array_equal(*run("y = Div(x, c)", "int32", weights={"c": c}, x=x))


@pytest.mark.parametrize(
    ("body", "result", "x"),
    [
        ("y = Sub(x, c)", "double", np.array([1700000030.0])),
        ("y = Less(x, c)", "bool", np.array([1699999999.0])),
        ("y = Cast<to = 7>(x)", "int64", np.array([1700000030.0])),
        ("d = Cast<to = 11>(x) s = Sub(d, c) y = Cast<to = 1>(s)", "float", np.array([1700000030])),
        ("y = Identity(c)", "double", np.array([0.0])),
    ],
)
def test_float64_is_refused_unless_a_dtype_is_named(run, body, result, x):
    with pytest.raises(ob.OpbaseError, match=r"float64.*add --dtype fp32"):
        run(body, result, weights={"c": 1.7e9 + 1}, x=x)
    run(body, result, dtype="fp32", weights={"c": 1.7e9 + 1}, x=x)


def test_float64_at_the_ends_of_a_float32_model_is_exact(run):
    got, expected = run("f = Cast<to = 1>(x) n = Neg(f) y = Cast<to = 11>(n)", "double", x=BIG / 7)
    assert got.dtype == np.float64
    np.testing.assert_array_equal(got, expected)


def test_uint64_arithmetic_is_refused(run):
    with pytest.raises(ob.OpbaseError, match="uint64"):
        run("s = Sub(x, c) y = Less(s, x)", "bool", weights={"c": np.uint64(9)}, x=np.ones(1, "u8"))


@pytest.mark.parametrize("divisor", [1e5, -1e5, [1e5, -2e5]])
@pytest.mark.parametrize(
    ("chip", "dtype"), [("ascend310p3", None), ("ascend910a", None), ("ascend910b2", "fp16")]
)
def test_a_divisor_beyond_float16_keeps_its_value(run, divisor, chip, dtype):
    x, weights = np.array([50000, 25000], "f4"), {"c": np.float32(divisor)}
    got, expected = run("y = Div(x, c)", "float", chip, dtype, weights=weights, x=x)
    np.testing.assert_allclose(got, expected, rtol=1e-3 if dtype else 1e-6)


@pytest.mark.parametrize("body", ["y = MatMul(x, w)", "y = Conv(x, w)"])
def test_a_cube_without_float32_refuses_what_float16_cannot_hold(run, body):
    x, w = rng.random((2, 1, 1, 4, 4), "f4")
    np.testing.assert_allclose(*run(body, "float", "ascend910a", weights={"w": w}, x=x), rtol=2e-3)
    for big, small in ((1e6, 1), (1, 1e6), (1e-8, 1), (1, 1e-8)):
        with pytest.raises(ob.OpbaseError, match="float16 cannot hold"):
            run(body, "float", "ascend910a", weights={"w": w * small}, x=x * big)


def test_sums_beyond_float16_on_a_cube_without_float32(run):
    x = np.full((1, 1, 4, 4), 300, "f4")
    np.testing.assert_array_equal(*run("y = MatMul(x, x)", "float", "ascend910a", x=x))
    with pytest.raises(ob.OpbaseError, match="overflowed float16"):
        run("y = Conv(x, x)", "float", "ascend910a", x=x)


def test_an_input_or_a_weight_that_the_named_dtype_cannot_hold_is_refused(run):
    small, large = np.ones((4, 4), "f4"), np.full((4, 4), 1e5, "f4")
    for x, w in ((small, large), (large, small), (small, -large)):
        with pytest.raises(ob.OpbaseError, match="float16 cannot hold the value"):
            run("y = MatMul(x, w)", "float", dtype="fp16", weights={"w": w}, x=x)


@pytest.mark.parametrize("mode", ["half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize("sizes", [(10, 14), (8, 3), (5, 23)])
def test_linear_resize_of_bytes(run, mode, sizes):
    body = f'y = Resize<mode = "linear", coordinate_transformation_mode = "{mode}">(x, , , s)'
    x = rng.integers(0, 256, (1, 2, 5, 7), np.uint8)
    np.testing.assert_array_equal(*run(body, "uint8", weights={"s": [1, 2, *sizes]}, x=x))


@pytest.mark.parametrize("reverse", [0, 1])
def test_an_exclusive_sum_beside_a_huge_value(run, reverse):
    x = np.array([1, 2, 1e30, 3, np.inf, 4], "f4")
    body = f"y = CumSum<exclusive = 1, reverse = {reverse}>(x, a)"
    np.testing.assert_array_equal(*run(body, "float", weights={"a": 0}, x=x))


@pytest.mark.parametrize("body", ["y = Mean(x, x)", "n = Neg(x) y = Sum(x, x, n)"])
def test_half_precision_partial_sums_do_not_overflow(run, body):
    got, _ = run(body, "float16", x=np.float16([6e4, 1]))
    assert got.dtype == np.float16
    assert got.tolist() == [6e4, 1]


def test_half_precision_batch_norm_keeps_a_large_variance(run):
    values = {"w": [1, 2], "b": [0, 1], "m": [9e4, 0], "v": [1e9, 1e-9]}
    weights = {name: np.float32(each) for name, each in values.items()}
    body, x = "y = BatchNormalization(x, w, b, m, v)", rng.random((3, 2, 4), "f4")
    np.testing.assert_allclose(*run(body, "float", dtype="fp16", weights=weights, x=x), rtol=2e-3)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bij,bjk->bik", [(1, 3, 4), (5, 4, 2)]),
        ("...ij,...jk->...ik", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("ij,jk", [(3, 1), (4, 2)]),
        ("ij,k->ik", [(3, 4), (5,)]),
        ("iij,jk,kl->li", [(3, 3, 4), (4, 2), (2, 5)]),
    ],
)
def test_einsum(run, equation, shapes):
    inputs = {f"x{n}": rng.random(shape, "f4") for n, shape in enumerate(shapes)}
    body = f'y = Einsum<equation = "{equation}">({", ".join(inputs)})'
    np.testing.assert_allclose(*run(body, "float", **inputs), rtol=1e-5)


@pytest.mark.parametrize("zeros", [[128] * 6, [3] * 6])
def test_quantised_convolutions(run, zeros):
    x, w = (
        rng.integers(0, 256, (2, 4, 7, 9), np.uint8),
        rng.integers(0, 256, (6, 2, 3, 3), np.uint8),
    )
    weights = {"w": w, "p": np.uint8(7), "q": np.uint8(zeros[0]), "qs": np.uint8(zeros)}
    weights |= {"s": np.float32(0.02), "ss": rng.random(6, "f4") / 99, "t": np.float32(0.11)}
    weights["b"] = rng.integers(-999, 999, 6, np.int32)
    attrs = "<group = 2, pads = [1, 0, 2, 1], strides = [1, 2]>"
    for body, result in (
        (f"y = ConvInteger{attrs}(x, w, p, q)", "int32"),
        (f"y = QLinearConv{attrs}(x, s, p, w, ss, qs, t, q, b)", "uint8"),
    ):
        np.testing.assert_array_equal(*run(body, result, weights=weights, x=x))


def saved(folder, body, shape):
    text = f"g (float{shape} x) => (float[] y) {{ {body} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> {text}')
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize("options", [{}, {"fused": False}, {"check": False}])
@pytest.mark.parametrize(
    "body",
    [
        "big = Exp(x) y = Log(big)",
        "big = Exp(x) y = Div(x, big)",
        "a = Abs(x) big = Mul(x, a) y = Div(a, big)",
        "big = MatMul(x, x) y = Div(x, big)",
        "big = MatMul(x, x) r = Relu(big) y = Tanh(r)",
        "big = Mul(x, x) y = Sigmoid(big)",
        "a = Abs(x) big = Mul(x, a) s = ReduceMin(big) y = Reciprocal(s)",
    ],
)
def test_an_overflow_is_refused_even_if_the_output_is_finite(tmp_path, body, options):
    path, x = saved(tmp_path, body, [2, 2]), np.full((2, 2), 20 if "Exp" in body else 300, "f4")
    with pytest.raises(ob.OpbaseError, match=r"model\.onnx: .*float16 cannot hold .* bf16"):
        ob.run_onnx(path, inputs={"x": x}, dtype="fp16", **options)
    assert np.isfinite(ob.run_onnx(path, inputs={"x": x / 9}, dtype="fp16").outputs["y"]).all()


def test_an_infinity_that_float32_gives_too_is_no_overflow(tmp_path):
    path = saved(tmp_path, "l = Log(x) y = Exp(l)", [2])
    result = ob.run_onnx(path, inputs={"x": [0, 1]}, dtype="fp16")
    assert result.verified and result.outputs["y"].tolist() == [0, 1]


@pytest.mark.parametrize("x", [20, -70000])
def test_a_workloads_model_step_refuses_an_overflow(tmp_path, x):
    saved(tmp_path, "big = Exp(x) y = Div(x, big)", [2])
    (tmp_path / "job.yaml").write_text(
        f"tensors: {{x: {{shape: [2], dtype: fp32, init: {x}}}}}\n"
        "steps: [{model: model.onnx, dtype: fp16, in: {x: x}}]\n"
    )
    with pytest.raises(ob.OpbaseError, match="float16 cannot hold"):
        ob.run_workload(ob.load_workload(tmp_path / "job.yaml"))


@pytest.mark.parametrize("scale", [0.1, 1 / 3, 0.6, 0.7, 1.1, 1.3])
@pytest.mark.parametrize("mode", ["half_pixel", "asymmetric"])
def test_resize_finds_its_size_and_its_neighbours_in_float32(run, scale, mode):
    attrs = f'nearest_mode = "floor", coordinate_transformation_mode = "{mode}"'
    weights, x = {"s": np.float32([1, 1, scale, scale])}, rng.random((1, 1, 10, 30), "f4")
    got, expected = run(f"y = Resize<{attrs}>(x, , s)", "float", weights=weights, x=x)
    np.testing.assert_array_equal(got, expected)


def test_a_backward_slice_from_before_the_start_keeps_the_first_element(run):
    weights = {"start": [-10], "end": [-20], "axes": [0], "step": [-1]}
    got, expected = run("y = Slice(x, start, end, axes, step)", "int64", weights=weights, x=BIG)
    assert got.tolist() == expected.tolist() == [50000]


def test_a_half_precision_mean_stays_in_half_precision(run):
    x = rng.random((4, 4), "f4")
    got, expected = run("m = Mean(x, x) y = MatMul(m, x)", "float", dtype="fp16", x=x)
    np.testing.assert_allclose(got, expected, rtol=3e-3)


def test_arithmetic_that_only_resembles_gelu_keeps_its_constants(run):
    body = "d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)"
    weights = {"root": np.float32(2**0.5), "one": np.float32(1.0009), "half": np.float32(0.5)}
    got, expected = run(body, "float", weights=weights, x=np.float32([-100, 100]))
    np.testing.assert_allclose(got, expected, rtol=1e-3)


def test_an_old_resize_rounds_up_where_it_shrinks(run):
    weights, x = {"s": np.float32([1, 1, 0.6, 1.5])}, rng.random((1, 1, 10, 10), "f4")
    np.testing.assert_array_equal(*run("y = Resize(x, s)", "float", opset=10, weights=weights, x=x))


@pytest.mark.parametrize(
    "kind", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad = 1, "]
)
def test_pooling_volumes(run, kind):
    window = "kernel_shape = [3, 2, 3], strides = [3, 2, 2], dilations = [2, 1, 1], ceil_mode = 1"
    body, x = (
        f"y = {kind}{window}, pads = [0, 1, 0, 0, 0, 2]>(x)",
        rng.random((1, 2, 9, 6, 5), "f4"),
    )
    np.testing.assert_allclose(*run(body, "float", opset=19, x=x), rtol=1e-5)
