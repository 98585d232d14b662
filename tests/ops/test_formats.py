"""An image means the same in every format, whatever has been done to it."""

import numpy as np
import pytest

import opbase as ob
import opbase.tile as tk

RNG = np.random.default_rng(3)
X = RNG.standard_normal((2, 22, 9, 11)).astype(np.float16)
BY_CHANNEL = [RNG.uniform(1, 2, 22).astype(np.float16) for _ in range(4)]
FILTERS = {
    name: RNG.standard_normal(shape).astype(np.float16) / 8
    for name, shape in {"3x3": (22, 22, 3, 3), "1x1": (5, 22, 1, 1), "own": (22, 1, 3, 3)}.items()
}
o = ob.ops


def weight(name, like):
    return ob.from_numpy(FILTERS[name], "FRACTAL_Z" if like.format == "NC1HWC0" else "ND")


def image(format):
    return ob.from_numpy(X.transpose(0, 2, 3, 1) if format == "NHWC" else X, format)


PROGRAMS = {
    "elementwise": lambda x: o.cast(o.add(o.relu(x), x), dtype="float32"),
    "conv": lambda x: o.conv2d(o.relu(x), weight("3x3", x), padding=1, activation="silu"),
    "pointwise": lambda x: o.conv2d(x, weight("1x1", x)),
    "depthwise": lambda x: o.conv2d(x, weight("own", x), groups=22),
    "grad_input": lambda x: o.conv2d_grad_input(x, weight("3x3", x), input_size=(11, 13)),
    "grad_weight": lambda x: o.conv2d_grad_weight(x, o.neg(x), kernel_size=3, padding=1),
    "max_pool": lambda x: o.max_pool2d(o.relu(x), kernel_size=3, stride=2, padding=1),
    "global_pool": lambda x: o.avg_pool2d(x, kernel_size=(9, 11)),
    "pool_grad": lambda x: o.max_pool2d_grad(x, o.max_pool2d(x, kernel_size=2), kernel_size=2),
    "batch_norm": lambda x: o.batch_norm(x, *map(ob.from_numpy, BY_CHANNEL)),
    "group_norm": lambda x: o.group_norm(x, *map(ob.from_numpy, BY_CHANNEL[:2]), num_groups=2),
    "resize": lambda x: o.resize(o.abs(x), size=(5, 7)),
    "concat": lambda x: o.max_pool2d(o.concat(x, x, axis=0), kernel_size=2),
}


@pytest.mark.parametrize("format", ["NHWC", "NC1HWC0"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_the_same_image_in_any_format(name, format):
    with ob.Device(check=True) as dev:
        expected = PROGRAMS[name](image("ND")).numpy()
        got = o.format_cast(PROGRAMS[name](image(format)), format="NCHW").numpy()
    np.testing.assert_allclose(got, expected, rtol=4e-3, atol=4e-3)
    assert not dev.mismatches


@pytest.mark.parametrize("format", ["NHWC", "NC1HWC0"])
def test_a_fused_graph_keeps_the_format(format):
    def program(x):
        return o.max_pool2d(o.relu(o.mul(PROGRAMS["conv"](x), scalar=2)), kernel_size=2)

    with ob.Device():
        x = image(format)
        expected = program(x)
        with ob.Graph() as graph:
            got = program(x)
            graph.keep(got)
        graph.replay()
        assert got.format == format
        np.testing.assert_array_equal(got.numpy(), expected.numpy())


def test_views_follow_the_channels():
    with ob.Device(values=False):
        x = ob.create_tensor([2, 4, 4, 4], "float16", "NHWC")
        views = {
            "NHWC": [x[:, 1:], x.permute(0, 2, 1, 3), o.reshape(x, shape=x.shape)],
            "NCHW": [x.permute(0, 3, 1, 2), o.transpose(x, perm=(0, 3, 1, 2))],
            "ND": [x[0], x.permute(3, 1, 2, 0), x.view([2, 2, 4, 8]), o.transpose(x)],
        }
    for format, tensors in views.items():
        assert [tensor.format for tensor in tensors] == [format] * len(tensors)


def test_axes_that_mean_different_things_do_not_mix():
    with ob.Device(values=False):
        a, b = (ob.create_tensor([2, 4, 4, 4], "float16", each) for each in ("NHWC", "NCHW"))
        with pytest.raises(ob.OpbaseError, match="format_cast to NHWC"):
            o.add(a, b)
        with pytest.raises(ob.OpbaseError, match="gives NHWC"):
            o.relu(a, out=b)


def test_blocked_images_and_filters_lie_as_the_vendor_lays_them():
    with ob.Device():
        x, w = image("NC1HWC0"), ob.from_numpy(FILTERS["3x3"], "FRACTAL_Z")
        stored_x = x.buffer.numpy("float16").reshape(2, 2, 9, 11, 16)
        stored_w = w.buffer.numpy("float16").reshape(2 * 9, 2, 16, 16)
    assert stored_x[1, 1, 7, 5, 3] == X[1, 19, 7, 5]
    assert stored_w[9 + 2 * 3 + 1, 1, 4, 3] == FILTERS["3x3"][20, 19, 2, 1]
    assert not stored_x[:, 1, :, :, 6:].any()


def test_a_kernel_of_your_own_gets_a_blocked_image_through_a_copy():
    @tk.kernel
    def double(x, out):
        tk.copy(tk.copy(x.reshape(-1), tk.UB()) * 2, out.reshape(-1))

    with ob.Device() as dev:
        out = ob.create_tensor(X.shape, "float16")
        ob.launch_kernel(double, image("NC1HWC0"), out=out)
        np.testing.assert_array_equal(out.numpy(), 2 * X)
    assert [kernel.name for kernel in dev.trace.kernels] == ["copy", "double"]


def test_a_convolution_of_plain_tensors_pays_for_converting_them():
    def time(image_format, filter_format):
        with ob.Device(values=False) as dev:
            x = ob.create_tensor([16, 128, 28, 28], "float16", image_format)
            o.conv2d(x, ob.create_tensor([128, 128, 3, 3], "float16", filter_format), padding=1)
        return dev.trace.device_us

    blocked = time("NC1HWC0", "FRACTAL_Z")
    # 3.2 MB come from DDR and are written again, between barriers.
    assert blocked + 4 < time("NCHW", "FRACTAL_Z") < time("NCHW", "ND") < 2 * blocked


def test_exported_rows_of_blocked_images_replay_as_they_ran(opbase, tmp_path):
    with ob.Device(values=False) as dev:
        PROGRAMS["max_pool"](PROGRAMS["conv"](image("NC1HWC0")))
    ob.report({"run": dev}, tmp_path / "out")
    replayed = opbase("replay", "out/run/op_summary.csv", "--chip", "ascend910b2")
    assert "100.0% of the time is covered" in replayed.output
