import numpy as np
import pytest

import opbase as ob

X = np.arange(20 * 24, dtype=np.float32).reshape(20, 24)


@pytest.fixture(autouse=True)
def device():
    with ob.Device() as device:
        yield device


@pytest.mark.parametrize("format", ["ND", "NZ", "NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", ob.DType)
def test_every_dtype_and_format_comes_back_from_a_strided_array(dtype, format):
    array = (np.arange(2 * 3 * 34 * 5) % 7).astype(dtype.numpy).reshape(5, 34, 3, 2).T[:, :, ::-2]
    tensor = ob.from_numpy(array, format)
    assert tensor.desc == ob.TensorDesc(array.shape, dtype, format)
    assert (tensor.numpy().dtype, tensor.numpy().tobytes()) == (array.dtype, array.tobytes())


def test_nz_lies_in_fractals():
    stored = ob.from_numpy(X, "NZ").buffer.numpy("float32")
    for i, j in ((0, 0), (3, 7), (17, 8), (19, 23)):
        assert stored[j // 8 * 32 * 8 + i * 8 + j % 8] == X[i, j]


@pytest.mark.parametrize(
    ("start", "end", "axes"),
    [("ND", "NZ", (0, 1, 2, 3)), ("NZ", "ND", (0, 1, 2, 3)), ("NCHW", "NHWC", (0, 2, 3, 1))],
)
def test_conversion_on_the_device_is_a_timed_kernel(device, start, end, axes):
    array = np.arange(2 * 3 * 20 * 24, dtype=np.float32).reshape(2, 3, 20, 24)
    converted = ob.ops.format_cast(ob.from_numpy(array, start), format=end)
    assert converted.format == end
    np.testing.assert_array_equal(converted.numpy(), array.transpose(axes))
    assert device.trace.device_us > 0


def test_views_share_memory_and_take_no_time(device):
    tensor = ob.from_numpy(X)
    start = device.now_us
    part, flat = ob.slice(tensor, [2, 4], [5, 9]), ob.create_view(tensor, 50, [2, 3])
    assert device.now_us == start
    np.testing.assert_array_equal(part.permute(1, 0).numpy(), X[2:5, 4:9].T)
    ob.ops.add(part, part, out=part)
    assert flat.numpy().tolist() == [[50, 51, 104], [106, 108, 110]]


def test_a_copy_goes_element_by_element_through_strided_sides():
    tensor, host = ob.from_numpy(X), np.zeros((24, 40), np.float32)
    ob.memcpy_d2h(host.T[::2], tensor)
    np.testing.assert_array_equal(host.T[::2], X)
    assert not host.T[1::2].any()
    ob.memcpy_h2d(tensor[:, 0], np.full(20, -1, np.float32).tobytes())
    ob.memcpy_d2d(tensor[1], tensor[0], 8)
    assert tensor.numpy()[1, :3].tolist() == [-1, 1, 26]


def test_only_pinned_memory_copies_asynchronously(device):
    target, pinned, stream = ob.malloc(8 << 20), ob.malloc_host(8 << 20), ob.create_stream()
    link_us, start = (8 << 20) / device.chip.host_link.bandwidth, device.now_us
    ob.memcpy_h2d_async(target, pinned, 8 << 20, stream)
    assert device.now_us - start < link_us / 100
    ob.memcpy_h2d_async(target, np.zeros(8 << 20, np.uint8), 8 << 20, stream)
    assert device.now_us - start > 2 * link_us


def test_dynamic_dimensions_are_bound_at_each_launch(device):
    desc = ob.TensorDesc([-1, 24], "float32", ranges=[ob.ShapeRange(1, 16)])
    x, y, op = ob.create_tensor(desc), ob.create_tensor([-1, -1], "float32"), ob.create_op("relu")
    ob.set_input(op, 0, x)
    ob.set_output(op, 0, y)
    assert x.shape == (-1, 24)
    with pytest.raises(ob.OpbaseError, match="no sizes yet"):
        ob.launch_op(op)
    for rows in (3, 16, 1):
        ob.memcpy_h2d(x, X[:rows])
        ob.launch_op(op)
        np.testing.assert_array_equal(y.numpy(), X[:rows])
    with pytest.raises(
        ob.OpbaseError, match=r"\[17, 24\] does not fit TensorDesc\(\[1\.\.16, 24\]"
    ):
        ob.memcpy_h2d(x, X[:17])


def test_a_queued_launch_keeps_the_shape_that_it_was_given():
    x = ob.create_tensor([-1], "float32", ranges=ob.ShapeRange(1, 480))
    ob.memcpy_h2d(x, X.ravel())
    long, short = ob.ops.relu(x), ob.ops.relu(x.bind([5]))
    assert (long.numpy().size, short.numpy().size) == (480, 5)
