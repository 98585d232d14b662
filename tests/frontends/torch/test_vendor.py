"""torch_npu's fused calls, against the formulas of its manual on the CPU."""

from itertools import pairwise

import pytest

import opbase as ob

torch = pytest.importorskip("torch", reason="needs the torch extra")
opbase_torch = pytest.importorskip("opbase.torch")
torch_npu = pytest.importorskip("torch_npu")
F = torch.nn.functional
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


@pytest.fixture(autouse=True)
def seeded(npu):
    torch.manual_seed(0)
    yield
    assert opbase_torch.host_fallbacks() == []


def close(ours, expected, tolerance=1e-4):
    torch.testing.assert_close(ours, expected, check_device=False, atol=tolerance, rtol=tolerance)


def agree(call, formula, *inputs, learned=None):
    """In values, and in the gradients of the first `learned` inputs."""
    results = []
    for function, device in ((call, "npu"), (formula, "cpu")):
        given = [each.detach().to(device) for each in inputs]
        leaves = [each.requires_grad_() for each in given[:learned]]
        out = function(*given)
        weights = torch.linspace(-1, 1, out.numel()).view(out.shape).to(device)
        results.append((out, torch.autograd.grad(out, leaves, weights) if leaves else ()))
    close(*results)


def launched(device):
    device.synchronize()
    return [kernel.name for kernel in device.trace.kernels]


def rstd(x, axes=-1):
    return (x.square().mean(axes, keepdim=True) + 1e-5).rsqrt()


def test_rms_norms(npu):
    x, other, gamma = torch.randn(3, 5, 40), torch.randn(3, 5, 40), torch.randn(40)
    y, scale, total = torch_npu.npu_add_rms_norm(x.npu(), other.npu(), gamma.npu(), 1e-5)
    close((y, scale, total), ((x + other) * rstd(x + other) * gamma, rstd(x + other), x + other))
    close(torch_npu.npu_rms_norm(x.npu(), gamma.npu(), epsilon=1e-5)[1], rstd(x))
    assert launched(npu) == ["add_rms_norm", "rms_norm"]
    for weight, axes in ((gamma, -1), (torch.randn(5, 40), (1, 2))):
        agree(
            lambda x, g: torch_npu.npu_rms_norm(x, g, 1e-5)[0],
            lambda x, g, axes=axes: x * rstd(x, axes) * g,
            *(x, weight),
        )
    agree(
        lambda a, b, g: torch.mul(*torch_npu.npu_add_rms_norm(a, b, g, 1e-5)[::2]),
        lambda a, b, g: (a + b) * rstd(a + b) * g * (a + b),
        *(x, other, gamma),
    )


@pytest.mark.parametrize(
    "table", [(1, 1, 7, 16), (2, 1, 7, 16), (1, 3, 1, 16), (2, 1, 1, 16), (2, 3, 7, 16)]
)
def test_rotary_mul_is_one_kernel_in_every_layout(npu, table):
    def formula(x, cos, sin):
        return x * cos + torch.cat((-x[..., 8:], x[..., :8]), -1) * sin

    inputs = torch.randn(2, 3, 7, 16), torch.randn(table), torch.randn(table)
    agree(torch_npu.npu_rotary_mul, formula, *inputs, learned=1)
    assert launched(npu) == ["rope", "rope_grad"]
    agree(torch_npu.npu_rotary_mul, formula, *inputs)


def test_interleaved_rotation_is_a_complex_product():
    x, angle = torch.randn(1, 5, 2, 8), torch.randn(1, 5, 1, 4)
    cos, sin = (f(angle).repeat_interleave(2, -1).npu() for f in (torch.cos, torch.sin))
    turned = torch.view_as_complex(x.unflatten(-1, (4, 2))) * torch.exp(1j * angle)
    close(
        torch_npu.npu_rotary_mul(x.npu(), cos, sin, "interleave"),
        torch.view_as_real(turned).flatten(3),
    )


@pytest.mark.parametrize("dim", [-1, 1])
def test_swiglu(dim):
    def formula(x):
        gate, up = x.chunk(2, dim)
        return F.silu(gate) * up

    agree(lambda x: torch_npu.npu_swiglu(x, dim=dim), formula, torch.randn(3, 6, 20))


def test_dynamic_quant_and_quant_matmul():
    x, weight = torch.randn(2, 9, 64).half(), torch.randint(-127, 127, (48, 64), dtype=torch.int8)
    scale, bias = torch.rand(48) / 100, torch.randint(-500, 500, (48,), dtype=torch.int32)
    rows, row_scale = torch_npu.npu_dynamic_quant(x.npu())
    close(row_scale, x.float().abs().amax(-1) / 127)
    assert (rows.cpu() - x / row_scale.cpu()[..., None]).abs().max() <= 0.5001
    sums = rows.cpu().int() @ weight.int().T

    def matmul(**options):
        options = {k: v.npu() if isinstance(v, torch.Tensor) else v for k, v in options.items()}
        return torch_npu.npu_quant_matmul(rows, weight.npu().T, scale.npu(), **options)

    close(matmul(bias=bias, output_dtype=torch.int32), sums + bias)
    out = matmul(pertoken_scale=row_scale.flatten(), bias=bias, output_dtype=torch.float16)
    close(out, ((sums + bias) * scale * row_scale.cpu()[..., None]).half(), 2e-3)
    close(matmul(bias=scale, output_dtype=torch.bfloat16), (sums * scale + scale).bfloat16(), 1e-2)
    expected = (sums * scale + 3).round().clamp(-128, 127)
    assert (matmul(offset=torch.tensor([3.0])).cpu() - expected).abs().max() <= 1


def test_grouped_matmul(npu):
    x, weight, bias = torch.randn(30, 32), torch.randn(3, 32, 24), torch.randn(3, 24)
    ends = [7, 7, 30]
    parts = [x[a:b] @ weight[g] + bias[g] for g, (a, b) in enumerate(pairwise([0, *ends]))]
    x, weight, bias, grouped = x.npu(), weight.npu(), bias.npu(), torch_npu.npu_grouped_matmul
    joined = {"bias": [bias], "split_item": 2, "group_type": 0}
    close(grouped([x], [weight], group_list=torch.tensor(ends).npu(), **joined), [torch.cat(parts)])
    assert launched(npu) == ["grouped_matmul"]
    counts = torch.tensor([7, 0, 23]).npu()
    close(
        grouped([x], [weight], group_list=counts, group_list_type=1, **joined), [torch.cat(parts)]
    )
    close(grouped([x], [*weight], bias=[*bias], group_list=ends), parts)
    close(grouped([x[:7], x[7:7], x[7:]], [*weight], bias=[*bias], group_type=-1), parts)


def test_quantised_grouped_matmul():
    x, weight = (torch.randint(-9, 9, s, dtype=torch.int8) for s in ((20, 32), (2, 32, 16)))
    scale, rows = torch.rand(2, 16), torch.rand(20)
    group = (torch.arange(20) >= 5).long()
    expected = torch.einsum("mk,mkn->mn", x.float(), weight[group].float()) * scale[group]
    (out,) = torch_npu.npu_grouped_matmul(
        *([x.npu()], [weight.npu()]),
        scale=[scale.npu()],
        per_token_scale=[rows.npu()],
        group_list=torch.tensor([5, 20]).npu(),
        split_item=3,
        group_type=0,
        output_dtype=torch.float16,
    )
    close(out, (expected * rows[:, None]).half(), 2e-3)


def attend(q, k, v, hidden=None, added=0):
    """On N,S,D or B,N,S,D."""
    k, v = (each.repeat_interleave(q.shape[-3] // each.shape[-3], -3) for each in (k, v))
    scores = (q @ k.mT + added) * 0.25
    return (scores if hidden is None else scores.masked_fill(hidden, -torch.inf)).softmax(-1) @ v


def band(queries, keys, before, after, own=0):
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - own
    return (ahead > after) | (ahead < -before)


LAYOUTS = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}
RANDOM_MASK = (torch.rand(2, 1, 12, 20, generator=torch.Generator().manual_seed(0)) < 0.3).triu(1)


@pytest.mark.parametrize(
    ("layout", "options", "hidden"),
    [
        ("BNSD", {}, None),
        ("BSH", {"atten_mask": RANDOM_MASK}, RANDOM_MASK),
        ("SBH", {"atten_mask": TRIANGLE, "sparse_mode": 2}, band(12, 20, 99, 0)),
        ("BSND", {"atten_mask": TRIANGLE, "sparse_mode": 3}, band(12, 20, 99, 0, 8)),
        (
            "BNSD",
            {"atten_mask": TRIANGLE, "sparse_mode": 4, "pre_tockens": 3, "next_tockens": 0},
            band(12, 20, 3, 0, 8),
        ),
        (
            "BNSD",
            {"atten_mask": TRIANGLE, "sparse_mode": 4, "pre_tockens": 3, "next_tockens": 2},
            band(12, 20, 3, 2, 8),
        ),
    ],
)
def test_fusion_attention(layout, options, hidden):
    options = {k: v.npu() if isinstance(v, torch.Tensor) else v for k, v in options.items()}

    def call(*qkv):
        qkv = [LAYOUTS[layout](each).contiguous() for each in qkv]
        return torch_npu.npu_fusion_attention(*qkv, 4, layout, scale=0.25, **options)[0]

    inputs = torch.randn(2, 4, 12, 16), torch.randn(2, 2, 20, 16), torch.randn(2, 2, 20, 16)
    agree(call, lambda *qkv: LAYOUTS[layout](attend(*qkv, hidden)), *inputs)


def test_fusion_attention_adds_positions_before_the_scale_and_gives_its_statistics():
    q, pse = torch.randn(2, 2, 9, 16), torch.randn(1, 2, 9, 9)
    out, peak, total, *_ = torch_npu.npu_fusion_attention(
        *[q.npu()] * 3, 2, "BNSD", pse=pse.npu(), scale=0.25
    )
    close(out, attend(q, q, q, added=pse))
    scores = (q @ q.mT + pse) * 0.25
    largest = scores.amax(-1, keepdim=True)
    close(peak, largest.expand(2, 2, 9, 8))
    close(total, (scores - largest).exp().sum(-1, keepdim=True).expand(2, 2, 9, 8))


def test_a_compressed_mask_that_is_not_the_triangle_is_an_error():
    q, mask = torch.randn(1, 2, 4, 16).npu(), TRIANGLE.npu().logical_not()
    with pytest.raises(ob.OpbaseError, match="above its diagonal"):
        torch_npu.npu_fusion_attention(q, q, q, 2, "BNSD", atten_mask=mask, sparse_mode=3)[0].cpu()


def test_packed_sequences():
    def formula(*qkv):
        parts = [[each[a:b].transpose(0, 1) for each in qkv] for a, b in pairwise([0, 5, 16])]
        outs = [attend(*p, TRIANGLE[: p[0].shape[1], : p[0].shape[1]]) for p in parts]
        return torch.cat(outs, 1).transpose(0, 1)

    options = {"atten_mask": TRIANGLE.npu(), "sparse_mode": 3, "scale": 0.25, "input_layout": "TND"}
    inputs = [torch.randn(16, 2, 16) for _ in range(3)]
    ends = {"actual_seq_qlen": [5, 16], "actual_seq_kvlen": [5, 16]}
    agree(lambda *x: torch_npu.npu_fusion_attention(*x, 2, **options, **ends)[0], formula, *inputs)
    ends = {"actual_seq_lengths": [5, 16], "actual_seq_lengths_kv": [5, 16], "num_heads": 2}
    infer = torch_npu.npu_fused_infer_attention_score
    agree(lambda *x: infer(*x, **options, **ends)[0], formula, *inputs, learned=0)
    _, lse = infer(*[each.npu() for each in inputs], **options, **ends, softmax_lse_flag=True)
    # The first query of a sequence sees only its own key.
    close(lse[5], (inputs[0][5] * inputs[1][5]).sum(-1, keepdim=True) * 0.25)


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("paged", [False, True])
def test_infer_attention_over_a_cache(queries, paged):
    q, k, v = torch.randn(2, 4, queries, 16), torch.randn(2, 2, 32, 16), torch.randn(2, 2, 32, 16)
    lengths = [30, 7]
    expected = torch.stack(
        [
            attend(q[b], k[b, :, :n], v[b, :, :n], band(queries, n, 99, 0, n - queries))
            for b, n in enumerate(lengths)
        ]
    )
    options = {"atten_mask": TRIANGLE.npu(), "sparse_mode": 3} if queries > 1 else {}
    if paged:
        table = torch.tensor([[2, 0], [3, 1]], dtype=torch.int32)
        k, v = (LAYOUTS["BSH"](x).reshape(4, 16, 32)[table.flatten().argsort()] for x in (k, v))
        options |= {"block_table": table.npu(), "block_size": 16}
    out, _ = torch_npu.npu_fused_infer_attention_score(
        *(q.npu(), k.npu(), v.npu()),
        actual_seq_lengths_kv=lengths,
        num_heads=4,
        num_key_value_heads=2,
        input_layout="BNSD",
        scale=0.25,
        **options,
    )
    close(out, expected)


def test_an_argument_that_is_not_supported_is_refused():
    q = torch.randn(1, 2, 4, 16).npu()
    calls = {
        "sink": lambda: torch_npu.npu_fusion_attention(q, q, q, 2, "BNSD", sink=q),
        "sparse_mode=6": lambda: torch_npu.npu_fusion_attention(q, q, q, 2, "BNSD", sparse_mode=6),
        "antiquant_mode": lambda: torch_npu.npu_fused_infer_attention_score(
            q, q, q, antiquant_mode=1
        ),
        "quant_mode": lambda: torch_npu.npu_dynamic_quant(q, quant_mode="pertensor"),
        "dst_type": lambda: torch_npu.npu_dynamic_quant(q, dst_type=torch.quint4x2),
    }
    for argument, call in calls.items():
        with pytest.raises(ob.OpbaseError, match=f"test_vendor.py.*does not support.*{argument}"):
            call()
    with pytest.raises(AttributeError, match="npu_rms_norm"):
        _ = torch_npu.npu_anything_else
