"""Runs the variants of a workload."""

from collections.abc import Sequence

import numpy as np

from opbase.core.dtypes import Array
from opbase.frontends.result import RunResult, VariantResult
from opbase.frontends.workload.scope import Scope
from opbase.frontends.workload.spec import DEFAULT_VARIANT, WorkloadSpec
from opbase.frontends.workload.workload import Workload
from opbase.graph.device import Device
from opbase.runtime import ordering
from opbase.runtime.buffer import Buffer
from opbase.runtime.device import call_site
from opbase.runtime.streams import create_stream
from opbase.runtime.tensor import Tensor


def run_workload(
    workload: Workload,
    *,
    values: bool = True,
    exact: bool = False,
    check: bool = True,
    variants: Sequence[str] | None = None,
) -> RunResult:
    """Runs every variant, or those named. `check=False` skips the operators' references."""
    results = {
        name: run_variant(workload, name, values=values, exact=exact, check=check)
        for name in variants or workload.variant_names
    }
    return RunResult(workload.name, workload.chip, results)


def run_variant(
    workload: Workload,
    variant: str = DEFAULT_VARIANT,
    *,
    values: bool = True,
    exact: bool = False,
    check: bool = True,
) -> VariantResult:
    spec = workload.spec
    scope = Scope(workload.document, workload.params_of(variant), spec.outputs)
    values = values and not scope.flag(spec.timing_only, "timing_only")
    checked = values and check
    with Device(workload.chip_of(variant), values, exact, check=checked) as device:
        with device.setting_up():
            _declare(spec, scope, device)
        scope.run(spec.steps, "steps")
        with scope.inside("steps"):
            device.flush()
            device.drain()
        outputs = _outputs(spec.outputs, scope, values)
    return VariantResult(
        variant,
        device.now_us,
        device.trace,
        device.memory.peak_bytes,
        verified=not device.mismatches if checked else None,
        mismatches=device.mismatches,
        outputs=outputs,
        notes=scope.notes,
    )


def _declare(spec: WorkloadSpec, scope: Scope, device: Device) -> None:
    seed = scope.integer(spec.seed, "seed")
    for name, tensor in spec.tensors.items():
        with scope.inside("tensors", name):
            tensor.declare(scope, name, seed)
    scope.streams["default"] = device.default_stream
    with scope.inside("streams"):
        for name, written in spec.streams.items():
            count = 1 if written is None else scope.integer(written, name, least=1)
            scope.expect_steps(count, name)
            for number in range(count):
                member = name if written is None else f"{name}[{number}]"
                if member not in scope.streams:
                    scope.streams[member] = create_stream(member)


def _outputs(references: Sequence[str], scope: Scope, values: bool) -> dict[str, Array]:
    """Looks at the memory from outside, so that it costs no simulated time."""
    outputs = {}
    for reference in references:
        name, memory = scope.name(reference, "outputs"), scope.memory(reference, "outputs")
        if isinstance(memory, Buffer):
            memory = Tensor(memory, memory.layout)
        if isinstance(memory, Tensor):
            with scope.inside("outputs"):
                ordering.check_alive(memory.buffer, f"the output '{name}'", call_site())
        if values:
            is_host = isinstance(memory, np.ndarray)
            outputs[name] = memory if is_host else memory.buffer.contents.read(*memory.region)
    return outputs
