"""Normalisations."""

from opbase.core.dtypes import DType
from opbase.frontends.onnx.node import Site, converts
from opbase.ops.decompositions import norms
from opbase.ops.decompositions.calls import cast, launch, reshaped
from opbase.runtime.memory.tensor import Tensor


def _epsilon(site: Site) -> float:
    return float(site.attrs.get("epsilon", 1e-5))


@converts("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def row_norm(site: Site) -> list[Tensor]:
    name = "layer_norm_train" if any(site.node.outputs[1:]) else "layer_norm"
    name = name if site.node.kind == "LayerNormalization" else "rms_norm"
    x = site.tensor(0)
    weight, bias = (site.optional(position, x.dtype) for position in (1, 2))
    return norms.row_norm(name, x, site.axis(-1), weight, bias, _epsilon(site))


@converts("BatchNormalization", training_mode=[0], spatial=[1])
def batch_norm(site: Site) -> Tensor:
    x = site.tensor(0)
    parameters = [site.parameter(position) for position in range(1, 5)]
    parameters = [
        p if p is None or p.dtype is x.dtype else cast(p, DType.FLOAT32) for p in parameters
    ]
    return launch("batch_norm", x, *parameters, eps=_epsilon(site))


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
