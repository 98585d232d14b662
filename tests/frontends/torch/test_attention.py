"""`scaled_dot_product_attention`, against the CPU in float64."""

import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")
opbase_torch = pytest.importorskip("opbase.torch")
attention = torch.nn.functional.scaled_dot_product_attention

FLASH = {
    "plain": ((2, 4, 37, 16), (2, 4, 53, 16), {"scale": 0.3}),
    "causal": ((1, 2, 40, 16), (1, 2, 40, 16), {"is_causal": True}),
    "causal, more keys": ((1, 2, 9, 16), (1, 2, 40, 16), {"is_causal": True}),
    "causal, more queries": ((1, 2, 40, 16), (1, 2, 9, 16), {"is_causal": True}),
    "grouped": ((2, 6, 17, 8), (2, 2, 17, 8), {"enable_gqa": True}),
    "three axes": ((3, 17, 8), (3, 20, 8), {"attn_mask": torch.randn(17, 20)}),
    "a hidden row": ((2, 2, 5, 8), (2, 2, 7, 8), {"attn_mask": torch.ones(5, 7).tril(-1).bool()}),
}


def results(device, query_shape, key_shape, options):
    torch.manual_seed(0)
    dtype = torch.float64 if device == "cpu" else torch.float32

    def moved(value):
        is_tensor = isinstance(value, torch.Tensor)
        return (
            value.to(device, dtype if value.is_floating_point() else None) if is_tensor else value
        )

    qkv = [moved(torch.randn(s)).requires_grad_() for s in (query_shape, key_shape, key_shape)]
    out = attention(*qkv, **{name: moved(value) for name, value in options.items()})
    grads = torch.autograd.grad(out, qkv, moved(torch.randn(out.shape)))
    return [each.cpu().float() for each in (out, *grads)]


@pytest.mark.parametrize("case", FLASH)
def test_it_is_flash_attention_both_ways(npu, case):
    ours, expected = results("npu", *FLASH[case]), results("cpu", *FLASH[case])
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    names = [kernel.name for kernel in npu.trace.kernels]
    assert names.count("flash_attention") == names.count("flash_attention_grad") == 1
    assert "matmul" not in names and opbase_torch.host_fallbacks() == []


def test_a_learned_bias_gets_its_gradient(npu):
    grads = []
    for device in ("cpu", "npu"):
        torch.manual_seed(0)
        q, bias = torch.randn(2, 3, 9, 8).to(device), torch.randn(3, 9, 9).to(device)
        attention(q, q, q, bias.requires_grad_()).square().sum().backward()
        grads.append(bias.grad.cpu())
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


def test_dropout_thins_the_same_weights_both_ways(npu):
    torch.manual_seed(0)
    q, k = (torch.randn(2, 5, 24, 24, dtype=torch.float64, requires_grad=True) for _ in range(2))
    v = torch.eye(24, dtype=torch.float64).expand(2, 5, 24, 24).clone().requires_grad_()
    there = [each.detach().float().npu().requires_grad_() for each in (q, k, v)]
    out = attention(*there, dropout_p=0.25)
    kept = out.cpu() != 0  # with these values, the result is the weights
    assert 0.7 < kept.double().mean() < 0.8
    assert len(kept.flatten(0, 1).unique(dim=0)) == 10  # no two heads share a mask
    expected = ((q @ k.mT / 24**0.5).softmax(-1) * kept / 0.75) @ v
    upstream = torch.randn_like(expected)
    ours = out, *torch.autograd.grad(out, there, upstream.float().npu())
    theirs = expected, *torch.autograd.grad(expected, (q, k, v), upstream)
    torch.testing.assert_close([x.cpu().double() for x in ours], theirs, atol=1e-4, rtol=1e-4)
    assert "matmul" not in [kernel.name for kernel in npu.trace.kernels]


def test_a_mask_of_integers_is_refused_as_on_the_cpu(npu):
    q = torch.ones(1, 2, 3, 8).npu()
    with pytest.raises(RuntimeError, match="attn_mask dtype"):
        attention(q, q, q, torch.ones(3, 3, dtype=torch.int64).npu())
