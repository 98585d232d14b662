"""Results have the strides that they have on the CPU, so views of them work alike."""

import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")
F = torch.nn.functional

OPERATORS = {
    "relu": torch.relu,
    "promoted": lambda x: x.half() * x[0, 0].int(),
    "second operand": lambda x: x[0, 0, 0].contiguous() + x,
    "where": lambda x: torch.where(x > 0, x, 0.0),
    "masked_fill": lambda x: x.masked_fill(x > 0, 0),
    "flip": lambda x: x.flip(1),
    "sort": lambda x: x.sort(2).indices,
    "index": lambda x: x[:, :, [1, 0, 1]],
    "cat": lambda x: torch.cat([x, x], 1),
    "conv": lambda x: F.conv2d(x, x.new_ones(4, 6, 2, 2)),
    "max_pool": lambda x: F.max_pool2d(x, 2),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "group_norm": lambda x: F.group_norm(x, 2),
    "interpolate": lambda x: F.interpolate(x, scale_factor=2),
    "crop": lambda x: F.pad(x, (-1, 0)),
    "grid_sample": lambda x: F.grid_sample(x, x[..., :2].tanh(), align_corners=True),
    "softmax": lambda x: x.softmax(1),
    "sum": lambda x: x.sum(0),
    "on the host": torch.lgamma,
}


@pytest.mark.parametrize("order", [(0, 3, 1, 2), (2, 3, 1, 0)], ids=["channels last", "other"])
def test_strides_and_values_are_the_cpus(npu, order):
    x = torch.randn(3, 4, 5, 6, generator=torch.Generator().manual_seed(0)).permute(order)
    for name, operator in OPERATORS.items():
        for _ in ("first", "planned"):
            got, expected = operator(x.npu()), operator(x)
            assert got.stride() == expected.stride(), name
        torch.testing.assert_close(got.cpu(), expected, msg=name, atol=1e-4, rtol=1e-3)


def test_a_result_is_viewed_and_shared_as_on_the_cpu(npu):
    def script(x):
        y = x.T + 1
        y.T.view(-1)[0] = 7  # which needs the strides of `x`
        y.reshape(-1)[1] = 9  # a copy, so `y` does not change
        return y.tolist()

    x = torch.arange(6.0).view(2, 3)
    assert script(x.npu()) == script(x) == [[7, 4], [2, 5], [3, 6]]
    assert [kernel.name for kernel in npu.trace.kernels][:2] == ["add", "fill"]
