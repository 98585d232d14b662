"""The step that runs a whole model."""

from pathlib import Path
from typing import Any

from pydantic import Field

from opbase.core.errors import unknown
from opbase.frontends.model_files import is_onnx, model_file
from opbase.frontends.workload.fields import Formula, Reference
from opbase.frontends.workload.scope import Scope
from opbase.frontends.workload.steps.base import Step
from opbase.runtime.device import current_device

_CONFIG_ONLY, _ONNX_ONLY = {"decode", "prefill"}, {"inputs", "out"}
_LAUNCHES_IN_A_LAYER = 10  # roughly, to count against the limit on steps


class ModelStep(Step):
    """Runs an ONNX file once, or one batch of requests through a Hugging Face config."""

    key = "model"
    model: str = Field(description="An .onnx file or a config.json, relative to the workload")
    dtype: str | None = None
    fused: Formula = Field(True, description="Fused kernels in a graph, or else plain launches")
    settings: dict[str, Any] = Field({}, alias="set", description="Dimensions or config keys")
    batch: Formula = None
    prompt: Formula = None
    decode: Formula = Field(0, description="Config: steps after the prompt")
    prefill: Formula = Field(True, description="Config: if false, the prompt is already cached")
    inputs: dict[str, Reference] = Field({}, alias="in", description="ONNX: a tensor by input")
    out: dict[str, Reference] = Field({}, description="ONNX: a new name by output")

    def run(self, scope: Scope) -> None:
        path = model_file(scope.params.get(self.model, self.model), scope.document.path.parent)
        for field in self.model_fields_set & (_CONFIG_ONLY if is_onnx(path) else _ONNX_ONLY):
            key = ModelStep.model_fields[field].alias or field
            raise scope.error(key, f"it does not apply to a {path.suffix} file; leave it out")
        (self._run_onnx if is_onnx(path) else self._run_config)(scope, path)

    def _size(self, scope: Scope, key: str) -> int | None:
        return None if getattr(self, key) is None else scope.integer(getattr(self, key), key)

    def _dtype(self, scope: Scope) -> str | None:
        return self.dtype and scope.choice(self.dtype, "dtype", str)

    def _run_config(self, scope: Scope, path: Path) -> None:
        from opbase.frontends.huggingface.config import read_config
        from opbase.frontends.huggingface.decoder import Decoder
        from opbase.frontends.huggingface.deployment import deploy
        from opbase.frontends.huggingface.memory import does_not_fit, resident_memory
        from opbase.frontends.huggingface.server import generate

        device = current_device()
        model = read_config(path, scope.value(self.settings, "set"))
        plan = deploy(
            model,
            device.chip,
            dtype=self._dtype(scope),
            fused=scope.flag(self.fused, "fused"),
            tp=device.cluster.size if device.cluster else 1,
            **{key: self._size(scope, key) for key in ("batch", "prompt", "decode")},
        )
        scope.expect_steps(plan.decode * len(model.blocks) * _LAUNCHES_IN_A_LAYER, "decode")
        key = (model, plan)
        if key not in scope.models:
            if resident_memory(model, plan).total > device.chip.ddr.size:
                raise does_not_fit(model, plan, device.chip)
            scope.models[key] = Decoder(model, plan, device.rank)
        generate(scope.models[key], plan, prefill=scope.flag(self.prefill, "prefill"))

    def _run_onnx(self, scope: Scope, path: Path) -> None:
        from opbase.frontends.launching import float_dtype
        from opbase.frontends.onnx.importer import load_network
        from opbase.frontends.onnx.inputs import Inputs
        from opbase.frontends.onnx.running import launch_network

        named = self._dtype(scope)
        dtype = float_dtype(named, current_device().chip) if named else None
        key = (path, dtype)
        if key not in scope.models:
            network = load_network(path)
            scope.models[key] = network, network.start(dtype)
        network, values = scope.models[key]
        for name in self.out:
            if name not in network.outputs:
                raise scope.error("out", unknown("output", name, network.outputs))
        tensors = {name: scope.tensor(reference, "in") for name, reference in self.inputs.items()}
        sizes = self._size(scope, "batch"), self._size(scope, "prompt")
        inputs = Inputs(network, {}, scope.value(self.settings, "set"), *sizes, tensors=tensors)
        tensors |= {name: values.upload(each) for name, each in inputs.constants.items()}
        outputs, notes = launch_network(network, values, tensors, scope.flag(self.fused, "fused"))
        scope.notes += inputs.notes + notes
        for name, reference in self.out.items():
            scope.bind(reference, "out", outputs[name])
