"""Runs an ONNX file: fused into a graph that is replayed, or one launch at a time."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from hwmodel.spec.chip import Chip
from opbase.core.chips import ChipLike, load_chip
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError
from opbase.core.host_memory import require_host_memory
from opbase.frontends.host_needs import working_bytes
from opbase.frontends.launching import float_dtype, model_error
from opbase.frontends.onnx.importer import Network, load_network
from opbase.frontends.onnx.inputs import Inputs
from opbase.frontends.onnx.values import Values
from opbase.frontends.result import VariantResult
from opbase.graph.graph import Graph
from opbase.runtime.device import DEFAULT_CHIP, Device, current_device
from opbase.runtime.memory.tensor import Tensor

_NARROWED = (
    "the cube has no float32, so its operands are rounded to float16; with --dtype fp16 all floats "
    "are, and no casts are needed"
)


def launch_network(
    network: Network, values: Values, inputs: Mapping[str, Tensor], fused: bool
) -> tuple[dict[str, Tensor], list[str]]:
    """Queues one inference on the current device. Returns its outputs, and what was fused."""
    try:
        if not fused:
            return network.launch(values, inputs), []
        with current_device().setting_up(), Graph() as graph:
            outputs = network.launch(values, inputs)
            graph.keep(*outputs.values())
        graph.preload()
        graph.replay()
        return outputs, graph.report.lines()
    except OpbaseError as error:
        raise model_error(network.path, error) from None


def run_network(
    network: Network,
    inputs: Inputs,
    chip: Chip,
    *,
    dtype: DType | None = None,
    fused: bool = True,
    values: bool = True,
    exact: bool = False,
    check: bool = True,
) -> VariantResult:
    """Weights and inputs are on the device at time zero, and the outputs stay there."""
    if values:
        # Timing is quick, and finds faults and sizes before any time goes into values.
        timed = run_network(network, inputs, chip, dtype=dtype, fused=fused, values=False)
        needed = timed.peak_memory_bytes + working_bytes(timed.trace)
        require_host_memory(needed, f"'{network.path}'")
    checked = values and (check or dtype is DType.FLOAT16)  # the references show an overflow
    with Device(chip, values, exact, check=checked, warm=True) as device:
        held = network.start(dtype, inputs.arrays)
        tensors = {name: held.upload(each, name) for name, each in inputs.constants.items()}
        outputs, notes = launch_network(network, held, tensors, fused)
        device.flush(awaited=True)
        device.drain()
    if any(span.name == "checked_cast" for span in device.trace.kernels):
        notes.insert(0, _NARROWED)
    arrays: dict[str, Array] = {
        name: network.as_declared(name, tensor.buffer.contents.read(*tensor.region), dtype)
        for name, tensor in outputs.items()
        if values
    }
    return VariantResult(
        "fused" if fused else "eager",
        device.now_us,
        device.trace,
        device.memory.peak_bytes,
        verified=device.verified if check else None,
        mismatches=device.mismatches,
        outputs=arrays,
        notes=[*inputs.notes, *notes, *device.checks.unchecked],
    )


def run_onnx(
    file: str | Path,
    chip: ChipLike = DEFAULT_CHIP,
    inputs: Mapping[str, ArrayLike] = {},
    sizes: Mapping[str, int] = {},
    *,
    dtype: str | None = None,
    **options: bool,
) -> VariantResult:
    """`opbase model` for an ONNX file. The options are fused, values, exact and check."""
    network, chip = load_network(Path(file)), load_chip(chip)
    floats = None if dtype is None else float_dtype(dtype, chip)
    arrays = {name: np.asarray(each) for name, each in inputs.items()}
    return run_network(network, Inputs(network, arrays, sizes), chip, dtype=floats, **options)
