"""What `op_db` does not look at: launches, distributions, large sizes and bad indices."""

import pytest

import opbase as ob

torch = pytest.importorskip("torch", reason="needs the torch extra")
from opbase.torch import host_fallbacks  # noqa: E402

F = torch.nn.functional


def launches(device, function, *inputs):
    on_device = [x.npu() for x in inputs]
    torch.npu.synchronize()
    before = len(device.trace.kernels)
    result = function(*on_device)
    torch.npu.synchronize()
    names = [span.name for span in device.trace.kernels[before:]]
    torch.testing.assert_close(result, function(*inputs), check_device=False)
    assert not host_fallbacks()
    return names


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, i: x.add_(x, alpha=0.5), ["axpy"]),
        (lambda x, i: 2 - x, ["sub"]),
        (lambda x, i: F.linear(x, x, x[:, 0]), ["matmul"]),
        (lambda x, i: F.layer_norm(x, [8], x[0], x[1]), ["layer_norm_train"]),
        (lambda x, i: F.cross_entropy(x, i), ["log_softmax", "nll_loss"]),
        (lambda x, i: x.index_add_(0, i, x * 2), ["mul", "scatter_add"]),
        (lambda x, i: x[i, i], ["flat_index", "gather"]),
        (lambda x, i: x.half() / (x[0, 0] * 0 + 1e5), ["cast", "mul", "add", "div"]),
        (lambda x, i: x.max(1), ["argmax"]),
        (lambda x, i: x.flip(0, 1), ["resample"]),
    ],
)
def test_an_operator_is_one_launch(npu, function, expected):
    torch.manual_seed(0)
    assert launches(npu, function, torch.randn(8, 8), torch.randint(8, (8,))) == expected


def test_sampling_over_a_vocabulary(npu):
    def unsorted(logits):
        values, order = logits.sort(descending=True, stable=True)
        return order, values.scatter(1, order, values), logits.topk(3000).values

    launches(npu, unsorted, torch.randn(2, 20011).round(decimals=2))


def test_integers_add_up_past_32_bits(npu):
    def totals(x, i):
        return x.index_add(0, i, x), x.sum(), x.int().sum(), x.int().cumsum(0), x // 86400

    launches(
        npu, totals, torch.tensor([2**31 - 1, -(2**61) + 5, 2**31 - 1]), torch.tensor([1, 1, 0])
    )


def test_a_norm_takes_an_empty_batch(npu):
    def gradients(x, weight):
        y = F.layer_norm(x.requires_grad_(), [4], weight.requires_grad_())
        return y, torch.autograd.grad(y.sum(), (x, weight))

    launches(npu, gradients, torch.zeros(0, 4), torch.ones(4))


def test_batch_norm_moves_its_running_statistics(npu):
    def trained(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True, momentum=0.3), mean, variance

    launches(npu, trained, torch.randn(4, 3, 5) + 2, torch.zeros(3), torch.ones(3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: F.embedding(i - 5, x),
        lambda x, i: x[i - 4, i],
        lambda x, i: x.gather(1, i[None]),
        lambda x, i: x.scatter(1, i[None], 1.0),
        lambda x, i: F.nll_loss(x[:1], i),
    ],
)
def test_an_index_out_of_range_is_an_error(npu, function):
    with pytest.raises(ob.OpbaseError, match=r"index (4|-1) is out of range"):
        function(torch.ones(3, 4).npu(), torch.tensor([4]).npu()).cpu()


def test_draws_follow_their_distributions(npu):
    torch.manual_seed(0)
    count, chances = 20000, torch.tensor([0.1, 0.0, 0.6, 0.3])
    for drawn in (
        torch.multinomial(chances.npu() * 7, count, replacement=True),
        torch.multinomial(chances.npu().expand(count, 4), 1),
        torch.multinomial(chances.npu().expand(count, 4), 2)[:, 0],
    ):
        shares = drawn.cpu().flatten().bincount(minlength=4) / count
        assert shares[1] == 0 and (shares - chances).abs().max() < 0.015
    dice = torch.randint(-2, 4, (count,), device="npu").cpu() + 2
    assert (dice.bincount() / count - 1 / 6).abs().max() < 0.015
    assert sorted(torch.randperm(999, device="npu").tolist()) == [*range(999)]
    assert abs(torch.empty(count, device="npu").exponential_(4).mean().item() - 0.25) < 0.01
    x = torch.ones(count, device="npu", requires_grad=True)
    (y := F.dropout(x, 0.2)).sum().backward()
    assert torch.equal(x.grad, y) and abs((y == 1.25).sum().item() / count - 0.8) < 0.015
    assert not host_fallbacks()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_operators_round_numbers_and_quotients_where_pytorch_does(npu, dtype):
    a, b = (torch.randn(2, 500, generator=torch.Generator().manual_seed(0)) * 9).to(dtype)
    a[0] = 0.3
    for operator in (
        lambda a, b: torch.div(a * 9, b, rounding_mode="trunc"),
        lambda a, b: a % 0.3,
        lambda a, b: a.fmod(0.3),
        lambda a, b: a == 0.3,
        lambda a, b: a > 0.3,
        lambda a, b: a < 1e39,
    ):
        assert torch.equal(operator(a.npu(), b.npu()).cpu(), operator(a, b))


@pytest.mark.parametrize(
    ("call", "values"),
    [
        (lambda x: x.multinomial(1), [0.5, float("nan")]),
        (lambda x: x.multinomial(2, replacement=True), [[1.0, 1.0], [0.0, 0.0]]),
        (lambda x: x.multinomial(1), [2.0, -1.0]),
        (torch.bernoulli, [0.5, 1.5]),
        (lambda x: torch.normal(0, x), [1.0, -1.0]),
        (lambda x: F.binary_cross_entropy(x, x.sigmoid()), [0.5, 1.5]),
        (lambda x: F.binary_cross_entropy(x.sigmoid(), x), [0.5, -1.0]),
    ],
)
def test_values_that_the_cpu_refuses_are_an_error_at_the_scripts_line(call, values):
    x, times = torch.tensor(values), []
    with pytest.raises(RuntimeError):
        call(x)
    with pytest.raises(ob.OpbaseError, match=rf"{__file__}:\d+, .* must"), ob.Device():
        call(x.npu())
    for has_values in (True, False):  # the check takes no time
        with ob.Device(values=has_values) as device:
            call(torch.full_like(x, 0.5).npu())
            device.synchronize()
            times.append(device.now_us)
    assert times[0] == times[1]


@pytest.mark.parametrize("beta", [0, 1, 2])
def test_alpha_scales_a_half_precision_matmul_before_it_can_overflow(npu, beta):
    x = torch.full((1, 1, 1), 256.0).half().npu()
    assert torch.baddbmm(x, x, x, alpha=1 / 64, beta=beta).item() == 1024 + 256 * beta


def test_repeat_interleave_checks_its_output_size(npu):
    with pytest.raises(ob.OpbaseError, match="output_size"):
        torch.repeat_interleave(torch.tensor([1, 2, 3]).npu(), output_size=5).cpu()
