"""Operators that rearrange a tensor. Most give a view, and launch nothing."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from opbase.core.errors import OpbaseError
from opbase.core.layout import ceil_div
from opbase.frontends.onnx.folding import taken_results
from opbase.frontends.onnx.node import Site, converts
from opbase.ops.decompositions.calls import along, launch, normalized_axis, reshaped
from opbase.ops.decompositions.indexing import repeated
from opbase.runtime.memory.tensor import Tensor


@converts("Reshape")
def reshape(site: Site) -> Tensor:
    x, shape = site.tensor(0), site.known(1).tolist()
    if not site.attrs.get("allowzero"):
        shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    return reshaped(x, shape)


@converts("Flatten")
def flatten(site: Site) -> Tensor:
    x, axis = site.tensor(0), site.attrs.get("axis", 1)
    return reshaped(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


@converts("Squeeze")
def squeeze(site: Site) -> Tensor:
    x, axes = site.tensor(0), site.setting("axes", 1)
    blank = np.broadcast_to(0, x.shape)
    return reshaped(x, blank.squeeze(None if axes is None else tuple(axes)).shape)


@converts("Unsqueeze")
def unsqueeze(site: Site) -> Tensor:
    x = site.tensor(0)
    return reshaped(x, np.expand_dims(np.broadcast_to(0, x.shape), site.setting("axes", 1)).shape)


@converts("Transpose")
def transpose(site: Site) -> Tensor:
    x = site.tensor(0)
    return x.permute(*site.attrs.get("perm", reversed(range(x.ndim))))


@converts("Expand")
def expand(site: Site) -> Tensor:
    x = site.tensor(0)
    shape = np.broadcast_shapes(x.shape, tuple(site.known(1).tolist()))
    return x if x.shape == shape else launch("broadcast_to", x, shape=shape)


@converts("Tile")
def tile(site: Site) -> Tensor:
    return repeated(site.tensor(0), site.known(1).tolist())


@converts("Concat")
def concat(site: Site) -> Tensor:
    axis, parts = site.axis(0), [site.tensor(n) for n in range(len(site.node.inputs))]
    filled = [part for part in parts if part.shape[axis]] or parts[:1]
    return filled[0] if len(filled) == 1 else launch("concat", *filled, axis=axis)


@converts("Split")
def split(site: Site) -> list[Tensor]:
    x, axis, count = site.tensor(0), site.axis(0), len(site.node.outputs)
    sizes = site.setting("split", 1)
    if sizes and sum(sizes) != x.shape[axis]:
        raise OpbaseError(f"parts of {sizes} do not make up axis {axis} of {x}")
    ends = accumulate(sizes or [ceil_div(x.shape[axis], count)] * count, initial=0)
    return [along(x, axis, slice(*bounds)) for bounds in pairwise(ends)]


@converts("DepthToSpace")
def depth_to_space(site: Site) -> Tensor:
    x, block = site.tensor(0), site.attrs["blocksize"]
    n, _, h, w = x.shape
    if site.attrs.get("mode", "DCR") == "DCR":
        blocks = reshaped(x, (n, block, block, -1, h, w)).permute(0, 3, 4, 1, 5, 2)
    else:
        blocks = reshaped(x, (n, -1, block, block, h, w)).permute(0, 1, 4, 2, 5, 3)
    return reshaped(blocks, (n, -1, h * block, w * block))


@converts("SpaceToDepth", mode=["DCR"])
def space_to_depth(site: Site) -> Tensor:
    x, block = site.tensor(0), site.attrs["blocksize"]
    n, c, h, w = x.shape
    blocks = reshaped(x, (n, c, h // block, block, w // block, block)).permute(0, 3, 5, 1, 2, 4)
    return reshaped(blocks, (n, -1, h // block, w // block))


@converts("If")
def branch(site: Site) -> list[Tensor]:
    return [site.tensor(position) for position in taken_results(site)]


def listed_axes(axes: Sequence[int] | None, count: int, rank: int) -> list[int]:
    """The axes that a node names, or else the first `count`."""
    return [normalized_axis(axis, rank) for axis in (range(count) if axes is None else axes)]
