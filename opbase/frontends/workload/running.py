"""Runs the variants of a workload."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from opbase.core.documents import PlacedError
from opbase.core.dtypes import Array
from opbase.core.host_memory import require_host_memory
from opbase.frontends.host_needs import working_bytes
from opbase.frontends.model_files import is_onnx
from opbase.frontends.result import RunResult, VariantResult, result_of
from opbase.frontends.scripts import add_findings
from opbase.frontends.workload.evaluator import Evaluator
from opbase.frontends.workload.ranks import run_in_lockstep
from opbase.frontends.workload.scope import Scope, size_of
from opbase.frontends.workload.spec import DEFAULT_VARIANT
from opbase.frontends.workload.workload import Workload
from opbase.runtime.caller import call_site
from opbase.runtime.calls.streams import create_stream
from opbase.runtime.device import Device
from opbase.runtime.distributed.cluster import Cluster
from opbase.runtime.memory.tensor import as_tensor
from opbase.runtime.memory.unwritten import check_written


def run_workload(
    workload: Workload,
    *,
    values: bool = True,
    exact: bool = False,
    check: bool = True,
    variants: Sequence[str] | None = None,
) -> RunResult:
    """Runs every variant, or those named. `check=False` skips the operators' references."""
    names = variants or workload.variant_names
    with_values = [name for name in names if values and _wants_values(workload, name)]
    # Timing is quick, and finds faults and sizes before any time goes into values.
    kept = 0
    for name in [] if workload.file_names("script") else with_values:  # which must run only once
        with _naming(name):
            dry_run = _Run(workload, name, False, False, False, may_guess=True)
            kept += dry_run.output_bytes()
        require_host_memory(kept + dry_run.working_bytes(), f"'{workload.document.path}'")
    results = {}
    for name in names:
        with _naming(name):
            results[name] = _Run(workload, name, name in with_values, exact, check).result()
    return RunResult(workload.name, workload.chip, results)


def run_variant(
    workload: Workload,
    variant: str = DEFAULT_VARIANT,
    *,
    values: bool = True,
    exact: bool = False,
    check: bool = True,
) -> VariantResult:
    result = run_workload(workload, values=values, exact=exact, check=check, variants=[variant])
    return result.variants[variant]


def time_needs_values(workload: Workload) -> bool:
    """Whether some work of the default variant is steered by data that only values can give."""
    if workload.file_names("script"):  # which may read any value
        return _wants_values(workload, DEFAULT_VARIANT)
    run = _Run(workload, DEFAULT_VARIANT, values=False, exact=False, check=False, may_guess=True)
    return bool(run.result().assumptions) and _wants_values(workload, DEFAULT_VARIANT)


@contextmanager
def _naming(variant: str) -> Iterator[None]:
    """A line that is at fault in one variant may be right in the others."""
    try:
        yield
    except PlacedError as error:
        if variant == DEFAULT_VARIANT:
            raise
        raise PlacedError(f"{error} (in the variant '{variant}')", error.status) from None


def _wants_values(workload: Workload, variant: str) -> bool:
    reader = Evaluator(workload.document, workload.params_of(variant))
    models = [str(reader.params.get(name, name)) for name in workload.file_names("model").values()]
    # A Hugging Face config has no weights to compute with.
    has_weights = all(is_onnx(Path(name)) for name in models) and not workload.file_names("serve")
    return has_weights and not reader.flag(workload.spec.timing_only, "timing_only")


class _Run:
    """One variant, simulated to its end. With several ranks, the result is that of rank 0."""

    def __init__(
        self,
        workload: Workload,
        variant: str,
        values: bool,
        exact: bool,
        check: bool,
        may_guess: bool = False,
    ) -> None:
        self._workload, self._spec, self._variant = workload, workload.spec, variant
        self._values, self._check = values, values and check
        self._params = workload.params_of(variant)
        self._ranks = self._open_ranks(exact)
        self._scope, self._device = next(iter(self._ranks.items()))
        for scope, device in self._ranks.items():
            device.launches.may_guess = may_guess
            with device.current(), device.setting_up():
                self._declare(scope, device)
        if len(self._ranks) == 1:
            with self._device.current():
                self._scope.run(self._spec.steps, "steps")
        else:
            run_in_lockstep(self._ranks, self._spec.steps, "steps")
        for scope, device in self._ranks.items():
            with device.current(), scope.inside("steps"):
                device.finish()

    def result(self) -> VariantResult:
        variant = result_of(self._variant, [*self._ranks.values()])
        variant.outputs, variant.params = self._outputs(), self._params
        variant.notes += self._scope.notes
        variant.figures = self._scope.figures
        if self._workload.file_names("script"):
            add_findings(variant, self._device)
        return variant

    def output_bytes(self) -> int:
        self._outputs()
        return sum(size_of(self._scope.memory(name, "outputs")) for name in self._spec.outputs)

    def working_bytes(self) -> int:
        """An estimate of the host memory that the run takes with values, beside its outputs."""
        ranks: int = self._scope.params["ranks"] if self._device.cluster else 1
        held = self._device.memory.peak_bytes + self._scope.host_bytes
        return ranks * held + working_bytes(self._device.trace)

    def _open_ranks(self, exact: bool) -> dict[Scope, Device]:
        workload, spec = self._workload, self._spec
        params, chip = self._params, workload.chip_of(self._variant)
        new_scope = partial(
            Scope, workload.document, params, workload.formulas_of(self._variant), spec.outputs
        )
        scope = new_scope()
        warm = not scope.flag(spec.cold, "cold")
        if spec.ranks is None:
            return {scope: Device(chip, self._values, exact, check=self._check, warm=warm)}
        count = scope.integer(spec.ranks, "ranks", least=1)
        identical = not workload.tells_ranks_apart
        with scope.inside("ranks"):
            cluster = Cluster(
                chip, count, self._values, exact, identical=identical, check=self._check, warm=warm
            )
        ranks = {new_scope(): device for device in cluster.devices}
        for scope, device in ranks.items():
            scope.update(rank=device.rank, ranks=count)
        return ranks

    def _declare(self, scope: Scope, device: Device) -> None:
        seed = scope.integer(self._spec.seed, "seed")
        device.generator.seed = seed
        for name, tensor in self._spec.tensors.items():
            with scope.inside("tensors", name):
                tensor.declare(scope, name, seed)
        scope.streams["default"] = device.default_stream
        with scope.inside("streams"):
            for name, written in self._spec.streams.items():
                for member in [name] if written is None else scope.family(name, written, name):
                    if member not in scope.streams:
                        scope.streams[member] = create_stream(member)

    def _outputs(self) -> dict[str, Array]:
        """Looks at the memory from outside, so that it costs no simulated time."""
        scope, outputs = self._scope, {}
        for reference in self._spec.outputs:
            name, memory = scope.name(reference, "outputs"), scope.memory(reference, "outputs")
            if isinstance(memory, np.ndarray):
                outputs[name] = memory
                continue
            with scope.inside("outputs"):
                tensor = as_tensor(memory)
                tensor.buffer.check_usable(self._device, f"the output '{name}'", call_site())
                check_written(tensor, f"the output '{name}'", call_site())
            if self._values:
                outputs[name] = tensor.buffer.contents.read(*tensor.region)
        return outputs if self._values else {}
