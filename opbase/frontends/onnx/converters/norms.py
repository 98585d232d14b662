"""Normalisations."""

from functools import partial
from math import prod

from opbase.core.dtypes import DType
from opbase.frontends.launching import launch, reshaped
from opbase.frontends.onnx.node import Site, converts
from opbase.frontends.onnx.values import cast
from opbase.runtime.memory.tensor import Tensor


def _epsilon(site: Site) -> float:
    return float(site.attrs.get("epsilon", 1e-5))


@converts("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def row_norm(site: Site) -> list[Tensor]:
    wants_statistics = site.node.kind == "LayerNormalization" and any(site.node.outputs[1:])
    return [_normalized(site), *(_statistics(site) if wants_statistics else ())]


def _statistics(site: Site) -> list[Tensor]:
    """The mean, and one over the deviation."""
    x = site.tensor(0, DType.FLOAT32)
    mean = partial(launch, "mean", axis=tuple(range(site.axis(-1), x.ndim)), keepdims=True)
    centre = mean(x)
    centred = launch("sub", x, centre)
    variance = mean(launch("mul", centred, centred))
    return [centre, launch("rsqrt", launch("add", variance, scalar=_epsilon(site)))]


def _normalized(site: Site) -> Tensor:
    name = "layer_norm" if site.node.kind == "LayerNormalization" else "rms_norm"
    x, axis = site.tensor(0), site.axis(-1)
    rows = reshaped(x, (*x.shape[:axis], prod(x.shape[axis:])))
    affine = [each for n in (1, 2) if (each := site.optional(n, x.dtype)) is not None]
    if all(each.shape == x.shape[axis:] for each in affine):
        flat = [reshaped(each, [-1]) for each in affine]
        return reshaped(launch(name, rows, *flat, eps=_epsilon(site)), x.shape)
    result = reshaped(launch(name, rows, eps=_epsilon(site)), x.shape)
    for step, operand in zip(("mul", "add"), affine, strict=False):
        result = launch(step, result, operand)
    return result


@converts("BatchNormalization", training_mode=[0], spatial=[1])
def batch_norm(site: Site) -> Tensor:
    x = site.tensor(0)
    statistics = [site.tensor(n, x.dtype) for n in range(1, 5)]
    return launch("batch_norm", x, *statistics, eps=_epsilon(site))


@converts("InstanceNormalization", "GroupNormalization")
def group_norm(site: Site) -> Tensor:
    x = site.tensor(0)
    groups = site.attrs.get("num_groups", x.shape[1])
    # Opset 18 has one scale for each group, and later ones have one for each channel.
    channels = reshaped(x, (x.shape[0], site.shape(1)[0], -1))
    affine = [site.tensor(n, x.dtype) for n in (1, 2)]
    normed = launch("group_norm", channels, *affine, num_groups=groups, eps=_epsilon(site))
    return reshaped(normed, x.shape)


@converts("LRN")
def local_response_norm(site: Site) -> Tensor:
    x, size, attrs = site.tensor(0, DType.FLOAT32), site.attrs["size"], site.attrs
    squares = reshaped(launch("mul", x, x), (x.shape[0], 1, x.shape[1], -1))
    padding = ((size - 1) // 2, 0, size // 2, 0)
    nearby = launch("avg_pool2d", squares, kernel_size=(size, 1), stride=1, padding=padding)
    scaled = launch("mul", reshaped(nearby, x.shape), scalar=attrs.get("alpha", 1e-4))
    base = launch("add", scaled, scalar=attrs.get("bias", 1.0))
    factor = launch("pow", base, scalar=-attrs.get("beta", 0.75))
    return cast(launch("mul", x, factor), site.dtype(0))
