"""The step that runs a whole model."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from opbase.core.errors import unknown
from opbase.frontends.model_files import is_onnx, model_file
from opbase.frontends.workload.fields import Formula, Reference
from opbase.frontends.workload.scope import Scope
from opbase.frontends.workload.steps.base import Step
from opbase.runtime.device import current_device

if TYPE_CHECKING:
    from opbase.frontends.huggingface.deployment import Deployment

_CONFIG_ONLY = {"decode", "prefill", "engine", "dp", "ep", "kv_dtype"}
_ONNX_ONLY = {"inputs", "out"}
_LAUNCHES_IN_A_LAYER = 10  # roughly, to count against the limit on steps


class WithModel(Step):
    """The keys of the steps that take a model."""

    dtype: str | None = None
    kv_dtype: str | None = Field(None, description="Config: int8, or auto")
    fused: Formula = Field(True, description="Fused kernels, or else basic ones")
    settings: dict[str, Any] = Field({}, alias="set", description="Dimensions or config keys")
    prompt: Formula = None
    engine: str | None = Field(None, description="Config: a framework's name or file")
    dp: Formula = Field(None, description="Config: replicas that share the requests")
    ep: Formula = Field(None, description="Config: chips that share out the experts")

    def _size(self, scope: Scope, key: str) -> int | None:
        return None if getattr(self, key) is None else scope.integer(getattr(self, key), key)

    def _dtype(self, scope: Scope) -> str | None:
        return self.dtype and scope.choice(self.dtype, "dtype", str)

    def _path(self, scope: Scope, name: str) -> Path:
        return model_file(scope.params.get(name, name), scope.document.path.parent)

    def _deploy(self, scope: Scope, path: Path, engine: str, **chosen: Any) -> "Deployment":
        """`engine` is the default."""
        from opbase.core.frameworks import load_framework
        from opbase.frontends.huggingface.config.reading import read_config
        from opbase.frontends.huggingface.deployment import deploy

        name = self.engine or engine
        chosen = {**{key: self._size(scope, key) for key in ("dp", "ep")}, **chosen}
        return deploy(
            read_config(path, scope.value(self.settings, "set")),
            current_device().chip,
            engine=load_framework(
                str(scope.params.get(name, name)), None, scope.document.path.parent
            ),
            dtype=self._dtype(scope),
            kv_dtype=self.kv_dtype and scope.choice(self.kv_dtype, "kv_dtype", str),
            fused=scope.flag(self.fused, "fused"),
            **chosen,
        )


class ModelStep(WithModel):
    """Runs an ONNX file once, or one batch of requests through a Hugging Face config."""

    key = "model"
    model: str = Field(description="An .onnx file or a config.json, relative to the workload")
    batch: Formula = None
    decode: Formula = Field(0, description="Config: steps after the prompt")
    prefill: Formula = Field(True, description="Config: if false, the prompt is already cached")
    inputs: dict[str, Reference] = Field({}, alias="in", description="ONNX: a tensor by input")
    out: dict[str, Reference] = Field({}, description="ONNX: a new name by output")

    def run(self, scope: Scope) -> None:
        path = self._path(scope, self.model)
        for field in self.model_fields_set & (_CONFIG_ONLY if is_onnx(path) else _ONNX_ONLY):
            key = ModelStep.model_fields[field].alias or field
            raise scope.error(key, f"it does not apply to a {path.suffix} file; leave it out")
        (self._run_onnx if is_onnx(path) else self._run_config)(scope, path)

    def _run_config(self, scope: Scope, path: Path) -> None:
        from opbase.frontends.huggingface.decoder import Decoder
        from opbase.frontends.serving.batch import Batch, generate
        from opbase.frontends.serving.capacity import check_fits, needed_memory
        from opbase.frontends.serving.costs import StepCosts
        from opbase.frontends.serving.memory import resident_memory

        device = current_device()
        ranks = device.cluster.size if device.cluster else 1
        dp = 1 if self.dp is None else scope.integer(self.dp, "dp", least=1)
        if ranks % dp:
            raise scope.error("dp", f"dp {dp} does not divide the {ranks} ranks")
        plan = self._deploy(scope, path, "none", tp=ranks // dp, dp=dp)
        sizes = {key: self._size(scope, key) for key in ("batch", "prompt", "decode")}
        batch = Batch.checked(plan, **sizes)
        own = batch.divided(dp)
        scope.expect_steps(own.decode * len(plan.model.blocks) * _LAUNCHES_IN_A_LAYER, "decode")
        key = (plan.model, plan.parallel, plan.framework, plan.dtype, plan.fused, own)
        if key not in scope.models:
            resident = resident_memory(plan, own.size, own.tokens).total
            if resident > plan.framework.usable_bytes(plan.chip):
                check_fits(
                    plan, batch, needed_memory(StepCosts(plan, own.recurring_sizes(plan)), own)
                )
            scope.models[key] = Decoder(plan, own.cache_capacity(plan))
            scope.notes += plan.notes
        generate(scope.models[key], plan, own, prefill=scope.flag(self.prefill, "prefill"))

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
        tensors |= {name: values.upload(each, name) for name, each in inputs.constants.items()}
        outputs, notes = launch_network(network, values, tensors, scope.flag(self.fused, "fused"))
        scope.notes += inputs.notes + notes
        for name, reference in self.out.items():
            scope.bind(reference, "out", outputs[name])
