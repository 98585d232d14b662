"""How real models call each registered operator. A template's operators need no entry here."""

from collections.abc import Callable
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from opbase.ops.along_axis import AlongAxis
from opbase.ops.elementwise import Elementwise
from opbase.ops.reduction import Reduction
from opbase.runtime.operators.registry import operator_class

# fmt: off
# Two classes, points, boxes, 7×7 planes, experts, key points, heads, ViT's tokens, CLIP's text,
# ImageNet's classes, and the vocabularies of BERT, GPT-2 and Qwen.
ARRAYS = [
    (1 << 20, 2), (1 << 19, 3), (32, 8400, 4), (65536, 7, 7), (1 << 17, 8), (64, 3072, 17),
    (4096, 8, 40), (2048, 16, 72), (8, 8400, 85), (96, 197, 197), (512, 77, 77), (33, 3, 50176),
    (4096, 1000), (2560, 21128), (33, 50257), (12, 151936), (1, 151936),
]
ROWS = [(prod(shape[:-1]), shape[-1]) for shape in ARRAYS]
# Experts of Mixtral, Qwen1.5, DeepSeek V2, Kimi K2; hidden sizes, some cut for 8 ranks.
ROUTERS = [(4096, 8), (8191, 60), (33, 160), (4097, 384)]
HIDDEN = [(33, 7168), (4097, 2880), (8191, 360), (1023, 1368), (2049, 684)]
PHOTOS = [(33, 224, 224), (8, 299, 299), (1, 1080, 1920), (1024, 28, 28)]
# Of ResNet, Inception, MobileNet, YOLO's heads and Stable Diffusion.
FEATURES = [
    (33, 3, 224, 224), (33, 64, 56, 56), (32, 256, 14, 14), (33, 512, 7, 7), (32, 288, 35, 35),
    (32, 24, 28, 28), (8, 255, 20, 20), (2, 320, 64, 64),
]
# M, K and N: vocabularies, a classifier, routers, LoRA, patches, and a batch of 33.
MATMULS = [
    (1024, 768, 50257), (2560, 768, 21128), (33, 2048, 1000), (8192, 4096, 8), (8192, 2048, 60),
    (4096, 8, 4096), (8224, 588, 1024), (33, 4096, 4096), (1024, 50257, 768),
]
# K is in groups of 128, and N is even, as packed weights need.
QUANTISED = [(33, 4096, 4096), (1, 3584, 18944), (257, 1408, 2050), (1025, 2048, 1000)]
# Batch, tokens, heads and their size: ViT, CLIP, SigLIP, Stable Diffusion, Phi-2, Swin.
HEADS = [(33, 197, 12, 64), (32, 77, 8, 64), (4, 729, 16, 72), (2, 1024, 8, 40),
         (1, 2049, 32, 80), (512, 49, 3, 32)]
DECODE = [(33, 1, 28, 128), (33, 3, 32, 80), (7, 1, 12, 64)]
SIGNALS = [(3000, 400), (4096, 257), (65536, 7), (33, 16000)]
# fmt: on


class Call(NamedTuple):
    inputs: list[tuple[tuple[int, ...], str | None]]  # shapes, and any dtype that is fixed
    attrs: dict


class Recipe(NamedTuple):
    """`make` takes one of `sizes`. With `has_axis` it takes them as a shape, and then an axis."""

    sizes: list[tuple[int, ...]]
    make: Callable[..., Call]
    has_axis: bool = False
    pads_last: bool = True  # whether a larger last size still holds the result


def call(*inputs, **attrs):
    """An input is a shape, which may end in a dtype."""
    typed = [(x[:-1], x[-1]) if x and isinstance(x[-1], str) else (x, None) for x in inputs]
    return Call(typed, attrs)


def along(make):
    return Recipe(ARRAYS, make, has_axis=True)


def sized(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def only(shape, axis, size):
    return sized((1,) * len(shape), axis, size)


def _elementwise(operator):
    """Its last input repeats along the axis, or else along all the others."""
    example = operator.example(np.random.default_rng(0), *[(2, 2)] * operator.arity)
    dtypes = [(x.dtype.name,) if isinstance(x, np.ndarray) else () for x in example.inputs]

    def make(shape, axis):
        shapes = [shape] * len(dtypes)
        if len(shapes) > 1 and not operator.__module__.endswith(("optimizer", "optimizers")):
            is_column = len(operator.name) % 2
            shapes[-1] = sized(shape, axis, 1) if is_column else only(shape, axis, shape[axis])
        shapes = [
            () if np.ndim(x) == 0 else own for x, own in zip(example.inputs, shapes, strict=True)
        ]
        return call(*map(tuple.__add__, shapes, dtypes), **example.attrs)

    return along(make)


def _halves(shape, axis):
    return sized(shape, axis, 2 * shape[axis])


def _resampled(x, axis, **attrs):
    return call(x, axes=[axis], positions=[range(x[axis] - 1, -1, -1)], **attrs)


def _scattered(shape, axis):
    return call(shape, (shape[axis] // 2 + 1, I64), sized(shape, axis, shape[axis] // 2 + 1),
                axis=axis)  # fmt: skip


def _rows(make):
    return Recipe(ROWS, make)


def _norm(full, vectors):
    return _rows(lambda r, w: call(*[(r, w)] * full, *[(w,)] * vectors))


def _photos(**attrs):
    """As they are decoded: bytes, with the channels last."""
    return Recipe(PHOTOS, lambda n, h, w: call((n, h, w, 3, "uint8"), channels_last=True, **attrs))


def _features(make):
    return Recipe(FEATURES, lambda *shape: make(shape))


def _by_channel(full, floats, **attrs):
    return _features(lambda x: call(*[x] * full, *[(x[1], F32)] * floats, **attrs))


def _pooled(x):
    return (*x[:2], (x[2] + 1) // 2, (x[3] + 1) // 2)


def _filtered(x):
    return (x[0], 64, *x[2:])


def _quantised(make):
    return Recipe(QUANTISED, make)


def _heads(make):
    return Recipe(HEADS, lambda *shape: make(shape))


def _paged(b, s, n, d, *scales, dtype=()):
    pages = (16 * b, 128, 4, d, *dtype)
    return call((b, s, -(-n // 4) * 4, d), pages, pages, *scales, (b, 16, I32), (b, I32))


F32, I8, I4, I32, I64 = "float32", "int8", "int4", "int32", "int64"
E8M0 = "float8_e8m0fnu"
POOL = {"kernel_size": 3, "stride": 2, "padding": 1}
LATENT = (2048, 128, 1, 512), (2048, 128, 1, 64)
# fmt: off
RECIPES = {
    "broadcast_to": along(lambda x, axis: call(sized(x, axis, 1), shape=x)),
    "checked_cast": along(lambda x, axis: call(x, dtype=F32)),
    "concat": along(lambda x, axis: call(x, sized(x, axis, 1), x, axis=axis)),
    "dropout": along(lambda x, axis: call(x)),
    "gather": along(lambda x, axis: call(x, (x[axis] // 2 + 1, I64), axis=axis)),
    "gather_elements": along(
        lambda x, axis: call(x, (*sized(x, axis, x[axis] // 2 + 1), I64), axis=axis)),
    "pad": along(
        lambda x, axis: call(x, pad_width=[[int(n == axis), 0] for n in range(len(x))])),
    "resample": along(_resampled),
    "resample_grad": along(lambda x, axis: _resampled(x, axis, shape=x)),
    "slice": along(
        lambda x, axis: call(x, start=[int(n == axis and x[n] > 1) for n in range(len(x))], end=x)),
    "sort": along(lambda x, axis: call(x, axis=axis, descending=True)),
    "split": along(lambda x, axis: call(x, sections=(1, x[axis] - 1), axis=axis)),
    "swiglu_grad": _rows(lambda r, w: call((r, w), (r, 2 * w))),
    "top_k": along(lambda x, axis: call(x, k=min(x[axis], 50) // 2 + 1, axis=axis)),
    **dict.fromkeys(("scatter", "scatter_add"), along(_scattered)),
    **dict.fromkeys(("softmax_grad", "log_softmax_grad"),
                    along(lambda x, axis: call(x, x, axis=axis))),
    **dict.fromkeys(("swiglu", "geglu", "clipped_swiglu"),
                    along(lambda x, axis: call(_halves(x, axis), axis=axis))),

    "reshape": _rows(lambda r, w: call((r, w), shape=[-1])),
    "transpose": Recipe(ARRAYS + HEADS, lambda *x: call(x, perm=[1, 0, *range(2, len(x))])),
    "format_cast": _features(lambda x: call(x, format="NC1HWC0")),
    "triangle": Recipe(ARRAYS, lambda *x: call(x)),
    "histogram": _rows(lambda r, w: call((r, w), bins=64, min=0, max=1)),
    "nonzero": _rows(lambda r, w: call((r, w, "bool"), count=1000)),
    "search_sorted": _rows(lambda r, w: call((r, w), (r, 3))),
    "arange": _rows(lambda r, w: call(count=r * w, dtype=I32)),
    "dropout_gen_mask": _rows(lambda r, w: call(shape=[r * w // 8])),
    "dropout_do_mask": _rows(lambda r, w: call((r, w), (-(-r * w // 8), "uint8"))),
    **dict.fromkeys(("fill", "uniform", "normal"),
                    _rows(lambda r, w: call(shape=(r, w), dtype="float16"))),
    "bernoulli": _rows(lambda r, w: call(shape=(r, w))),
    "embedding": _rows(lambda r, w: call((r, w), (r // 2 + 1, I64))),
    "embedding_grad": _rows(lambda r, w: call((r, w), (r, I64), rows=r // 2 + 1)),
    "nll_loss": _rows(lambda r, w: call((r, w), (r, I64))),
    "nll_loss_grad": _rows(lambda r, w: call((), (r, I64), (F32,), classes=w)),

    "rms_norm": _norm(1, 1), "layer_norm": _norm(1, 2), "layer_norm_train": _norm(1, 2),
    "add_rms_norm": _norm(2, 1), "add_rms_norm_quant": _norm(2, 1), "rms_norm_grad": _norm(2, 1),
    "dynamic_quant": _norm(1, 0),
    "layer_norm_grad": _rows(lambda r, w: call((r, w), (r, w), (r, F32), (r, F32), (w,))),
    "dequant_swiglu_quant": Recipe(HIDDEN, lambda r, w: call((r, 2 * w))),
    **dict.fromkeys(("fft", "ifft"),
                    Recipe(SIGNALS, lambda r, w: call((r, w, 2)), pads_last=False)),
    "rfft": Recipe(SIGNALS, lambda r, w: call((r, w)), pads_last=False),

    "convert_color": _photos(code="rgb_to_yuv"),
    "crop": _photos(top=3, left=3, height=23, width=23),
    "normalize": _photos(mean=(124, 116, 104), std=58),
    "resize": _photos(size=(227, 227)),

    "avg_pool2d": _features(lambda x: call(x, **POOL)),
    "max_pool2d": _features(lambda x: call(x, **POOL)),
    "max_pool2d_with_indices": _features(lambda x: call(x, **POOL)),
    "avg_pool2d_grad": _features(lambda x: call(_pooled(x), input_size=x[2:], **POOL)),
    "max_pool2d_grad": _features(lambda x: call(x, _pooled(x), **POOL)),
    "batch_norm": _by_channel(1, 4), "batch_norm_train": _by_channel(1, 2),
    "batch_norm_grad": _by_channel(2, 3), "bn_training_reduce": _by_channel(1, 0),
    "bn_training_update": _by_channel(1, 6), "bn_training_update_grad": _by_channel(2, 2),
    "bn_training_reduce_grad": _by_channel(2, 5),
    **dict.fromkeys(("group_norm", "group_norm_train"), _features(
        lambda x: call(x, x[1:2], x[1:2], num_groups=1 if x[1] % 32 else 32))),
    "group_norm_grad": _features(lambda x: call(x, x, *[(x[0], F32)] * 2, x[1:2], num_groups=1)),
    **dict.fromkeys(("conv2d", "conv2d_bn_reduce"),
                    _features(lambda x: call(x, (64, x[1], 3, 3), padding=1))),
    "conv2d_grad_input": _features(
        lambda x: call(_filtered(x), (64, x[1], 3, 3), input_size=x, padding=1)),
    "conv2d_grad_input_relu": _features(
        lambda x: call(_filtered(x), (64, x[1], 3, 3), x, input_size=x, padding=1)),
    "conv2d_grad_weight": _features(lambda x: call(x, _filtered(x), kernel_size=3, padding=1)),
    "bn_conv2d_grad_weight": _features(
        lambda x: call(x, *[_filtered(x)] * 2, *[(64, F32)] * 5, kernel_size=3, padding=1)),

    "matmul": Recipe(MATMULS, lambda m, k, n: call((m, k), (k, n))),
    "linear": Recipe(MATMULS, lambda m, k, n: call((m, k), (n, k), (n,))),
    "grouped_matmul": Recipe(MATMULS, lambda m, k, n: call((m, k), (4, k, n), (4, I32))),
    "grouped_matmul_grad": Recipe(MATMULS, lambda m, k, n: call((m, k), (m, n), (4, I32))),
    "quant_matmul": Recipe(MATMULS, lambda m, k, n: call((m, k, I8), (k, n, I8), (n, F32))),
    "quant_grouped_matmul": _quantised(
        lambda m, k, n: call((m, k, I8), (4, k, n, I8), (4, I32), (4, n, F32), (m, F32))),
    "mx_matmul": _quantised(lambda m, k, n: call(
        (m, k), (k, n), (m, k // 32, E8M0), (k // 32, n, E8M0))),
    "mx_grouped_matmul": _quantised(lambda m, k, n: call(
        (m, k), (4, k, n), (4, I32), (m, k // 32, E8M0), (4, k // 32, n, E8M0))),
    "dynamic_mx_quant": _quantised(lambda m, k, n: call((m, k))),
    "weight_quant_matmul": _quantised(lambda m, k, n: call((m, k), (k, n, I8), (n,))),
    "weight_quant_grouped_matmul": _quantised(
        lambda m, k, n: call((m, k), (4, k, n, I8), (4, I32), (4, n))),
    "w4a8_matmul": _quantised(
        lambda m, k, n: call((m, k), (k, n, I4), (k // 128, n, F32), (m, F32))),
    "w4a8_grouped_matmul": _quantised(
        lambda m, k, n: call((m, k), (4, k, n, I4), (4, I32), (4, k // 128, n, F32), (m, F32))),

    **dict.fromkeys(("attention", "flash_attention"), _heads(lambda x: call(x, x, x))),
    "flash_attention_grad": _heads(lambda x: call(*[x] * 5, (x[0], x[2], x[1], F32))),
    **dict.fromkeys(("rope", "rope_grad"), _heads(lambda x: call(x, x[1::2], x[1::2]))),
    "qkv_matmul": Recipe(HEADS, lambda b, s, n, d: call(
        (b, s, 1024), (3 * n * d, 1024), (s, d), (s, d), heads=n)),
    "paged_attention": Recipe(DECODE, _paged),
    "quant_paged_attention": Recipe(
        DECODE, lambda b, s, n, d: _paged(b, s, n, d, (4, d), (4, d), dtype=[I8])),
    "kv_cache_write": Recipe(
        HEADS, lambda b, s, n, d: call((512, 128, n, d), (b * s, I32), (b * s, n, d))),
    "index_scores": Recipe(DECODE, lambda b, s, n, d: call((b, s, n, d), (b, 4097, d), (b, s, n))),
    "gated_delta_rule": Recipe(DECODE, lambda b, s, n, d: call(
        *[(b, s, n, d)] * 3, *[(b, s, n)] * 2, (n,), (n,), (b, n, d, d, F32))),
    "causal_conv1d": Recipe(HIDDEN, lambda s, c: call((2, s, c), (4, c), (2, 3, c))),
    "mla_attention": Recipe([(33, 1, 16), (7, 3, 20)], lambda b, s, n: call(
        (b, s, n, 512), (b, s, n, 64), *LATENT, (b, 16, I32), (b, I32))),
    "quant_mla_attention": Recipe([(33, 1, 16), (7, 3, 20)], lambda b, s, n: call(
        (b, s, n, 512), (b, s, n, 64), (*LATENT[0], I8), LATENT[1], (1, 512), (b, 16, I32),
        (b, I32))),
    "sparse_mla_attention": Recipe([(33, 16), (7, 20)], lambda t, n: call(
        (t, 1, n, 512), (t, 1, n, 64), (8192, 1, 1, 512), (8192, 1, 1, 64), (t, 256, I32),
        (t, I32))),
    "mla_cache_write": Recipe([(33,), (4097,)], lambda t: call(
        (t, 576), (512,), (t, 64), (t, 64), (t, I32), *LATENT)),
    "mla_prolog": Recipe([(33, 16), (257, 20)], lambda t, n: call(
        (t, 2048), (2048, 768), (768,), (768, n * 192), (n, 128, 512), (2048, 576), (512,),
        (t, 64), (t, 64), (t, I32), *LATENT)),

    "moe_route": Recipe(ROUTERS, lambda t, e: call((t, e), top_k=6)),
    "moe_dispatch": Recipe(HIDDEN, lambda t, h: call((t, h), (t, 6, I32), num_experts=60)),
    "moe_combine": Recipe(HIDDEN, lambda t, h: call((6 * t, h), (t, 6, F32), (t, 6, I32))),
    "moe": Recipe(HIDDEN, lambda t, h: call(
        (t, h), (t, 2, F32), (t, 2, I32), (8, h, 1024), (8, 512, h))),
}
# fmt: on

# Other chips lack their dtypes.
ONLY_ON = {
    **dict.fromkeys(("mx_matmul", "mx_grouped_matmul", "dynamic_mx_quant"), "ascend950pr"),
    **dict.fromkeys(("w4a8_matmul", "w4a8_grouped_matmul"), "ascend910b2"),
}
_BYTES = "it sends bytes in their order in memory, whatever their shape"
_MATMUL = "it is `matmul` in chunks of rows, beside a collective"
WITHOUT_DETOUR = {
    **dict.fromkeys(("all_gather", "all_reduce", "all_to_all", "all_to_all_v"), _BYTES),
    **dict.fromkeys(("broadcast", "reduce_scatter", "send"), _BYTES),
    **dict.fromkeys(("all_gather_matmul", "matmul_all_reduce", "matmul_reduce_scatter"), _MATMUL),
}


@cache
def recipe_for(name):
    operator = operator_class(name)
    if name in RECIPES:
        return RECIPES[name]
    if issubclass(operator, Elementwise):
        return _elementwise(operator)
    if issubclass(operator, Reduction):
        return along(lambda x, axis: call(*[x] * operator.arity, axis=axis, keepdims=True))
    if issubclass(operator, AlongAxis):
        return along(lambda x, axis: call(x, axis=axis))
    raise LookupError(f"{name} needs an entry in RECIPES, or a reason in WITHOUT_DETOUR")
