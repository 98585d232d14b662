"""The step that serves requests with a language model."""

from pydantic import Field

from opbase.frontends.model_files import is_onnx
from opbase.frontends.workload.fields import Formula
from opbase.frontends.workload.scope import Scope
from opbase.frontends.workload.steps.model import WithModel
from opbase.runtime.calls.host import host_work
from opbase.runtime.calls.memory import create_tensor


class ServeStep(WithModel):
    """Serves a load on chips of its own, as `opbase serve` does, and takes as long as that."""

    key = "serve"
    serve: str = Field(description="A config.json relative to the workload, or a shipped name")
    rate: Formula = Field(None, description="Requests a second, arriving at random")
    concurrency: Formula = Field(None, description="Clients that each wait for their answer")
    trace: str | None = Field(None, description="Recorded requests, as CSV or JSON lines")
    requests: Formula = None
    decode: Formula = Field(None, description="Tokens after the first")
    prefix_hit: Formula = Field(None, description="The share of each prompt that is cached")
    seed: Formula = None
    tp: Formula = Field(None, description="Chips that split each layer")
    pp: Formula = Field(None, description="Pipeline stages")
    prefill_dp: Formula = Field(None, description="Replicas in a pool that only prefills")
    prefill_tp: Formula = None
    mtp: Formula = Field(None, description="Tokens to draft in each step")
    acceptance: Formula = Field(None, description="How often a drafted token is right")

    def run(self, scope: Scope) -> None:
        from opbase.frontends.huggingface.deployment import DEFAULT_ENGINE
        from opbase.frontends.serving.load import make_load
        from opbase.frontends.serving.serve import serve
        from opbase.frontends.serving.step import US_PER_SECOND

        def given(*keys: str) -> dict[str, Formula]:
            written = {key: getattr(self, key) for key in keys}
            return {k: scope.value(v, k) for k, v in written.items() if v is not None}

        if is_onnx(path := self._path(scope, self.serve)):
            raise scope.error("serve", "it takes a language model's config.json")
        if scope.figures:
            raise scope.error("serve", "a variant serves once; make each load a variant of its own")
        chosen = given("tp", "pp", "mtp", "acceptance")
        plan = self._deploy(scope, path, DEFAULT_ENGINE, **chosen)
        sizes = given("rate", "concurrency", "requests", "prompt", "decode", "prefix_hit", "seed")
        trace = self.trace and scope.document.path.parent / str(
            scope.params.get(self.trace, self.trace)
        )
        service = serve(
            plan, make_load(plan, trace=trace, **sizes), **given("prefill_dp", "prefill_tp")
        )
        # The workload's own chip stands for one of them, so that claims on its memory hold true.
        held = create_tensor([service.peak_bytes], "int8")
        host_work("serve", service.seconds * US_PER_SECOND)
        del held
        scope.figures |= service.figures
        scope.notes += service.notes
