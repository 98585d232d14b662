"""Checks of a tensor's values, which take no simulated time and do not make the host wait."""

from collections.abc import Callable
from typing import Any

import torch

from hwmodel.system.tasks import RecordTask
from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.frontends.torch.aten.table import Assertion
from opbase.frontends.torch.context import stream_of
from opbase.frontends.torch.errors import for_scripts
from opbase.frontends.torch.modules import script_line
from opbase.frontends.torch.signatures import named_arguments
from opbase.frontends.torch.tensors import DTYPES, operand, owner_of


def assert_arguments(assertion: Assertion, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    given, name = named_arguments(op, args, kwargs), assertion.argument
    if isinstance(tensor := given.get(name), torch.Tensor) and tensor.is_npu:
        others = [*map(given.get, assertion.others)]
        demand = f"`{name}` of {op._opname} {assertion.demand}"
        assert_values(tensor, lambda values: assertion.holds(values, *others), demand)


def assert_values(tensor: torch.Tensor, holds: Callable[[Array], object], demand: str) -> None:
    """It runs when the stream has got that far, as a GPU's assertions do. Graphs have none."""
    device, line = owner_of(tensor), script_line()
    if not (device.values and tensor.numel() and tensor.dtype in DTYPES) or device.streams.guard:
        return
    ours = operand(tensor)
    contents, region = ours.buffer.contents, ours.region

    def check() -> None:
        if not holds(contents.read(*region)):
            raise invalid_tensor(f"at {line}, {demand}")

    task = RecordTask("check values", device.machine.env.event())
    task.effect = check
    with device.lock:
        touches, stream = [(ours.buffer, region, False)], stream_of(device)
        try:
            stream.prepare(touches, task.name, line)
        except OpbaseError as error:
            raise for_scripts(error) from None
        stream.submit(task, touches, line)
