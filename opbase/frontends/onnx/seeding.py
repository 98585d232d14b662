"""Values for the inputs that the user does not give, such that the model can take them."""

from typing import Any

import numpy as np

from opbase.core.dtypes import Array
from opbase.core.layout import Shape
from opbase.frontends.onnx.importer import Network

_KEEP_VALUES = ("Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze")


def drawn_input(
    network: Network, name: str, shape: Shape, dtype: np.dtype[Any], seed: tuple[int, int]
) -> Array:
    rng, hint = np.random.default_rng(seed), name.lower()
    if "mask" in hint:
        return np.ones(shape, dtype)
    if dtype.kind not in "iub":
        return rng.standard_normal(shape, np.float32).astype(dtype)
    rows = _rows_indexed_by(network, name)
    if "position" in hint and shape:
        return np.broadcast_to(np.arange(shape[-1]) % (rows or shape[-1]), shape).astype(dtype)
    return rng.integers(rows or (256 if dtype == np.uint8 else 2), size=shape).astype(dtype)


def _rows_indexed_by(network: Network, name: str) -> int | None:
    """The size of the smallest table that the input picks from, such as the vocabulary."""
    aliases, sizes = {name}, list[int]()
    for node in network.nodes:
        if node.kind in _KEEP_VALUES and aliases.intersection(node.inputs[:1]):
            aliases.update(node.outputs)
        elif node.kind == "Gather" and aliases.intersection(node.inputs[1:]):
            table = network.constants.get(node.inputs[0])
            sizes += table.shape[node.attrs.get("axis", 0) :][:1] if table else ()
    return min(sizes, default=None)
