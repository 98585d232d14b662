"""The step that runs a pipeline."""

from functools import partial

from pydantic import Field

from opbase.core.errors import OpbaseError, unknown
from opbase.core.forms import Form
from opbase.frontends.workload.fields import Formula, References
from opbase.frontends.workload.scope import Scope
from opbase.frontends.workload.steps.base import Step, Steps
from opbase.runtime.calls import pipelines


class Stage(Form):
    name: str
    steps: Steps = Field(min_length=1, description="They see the params `chunk` and `slot`")
    after: References | None = Field(None, description="The stage before it, if left out")
    on_host: Formula = Field(False, description="The host does the work, and no stream")


class Pipeline(Step):
    """Runs stages over chunks, each stage on a stream of its own, and waits for the last."""

    key = "pipeline"
    pipeline: list[Stage] = Field(min_length=1)
    chunks: Formula
    depth: Formula = Field(2, description="Buffer slots: how far a stage may run ahead of the next")
    serial: Formula = Field(False, description="Waits for each stage, which gives a baseline")

    def run(self, scope: Scope) -> None:
        chunks = scope.integer(self.chunks, "chunks", least=1)
        scope.expect_steps(chunks * sum(len(stage.steps) for stage in self.pipeline), "chunks")
        pipeline = pipelines.create_pipeline(chunks, scope.integer(self.depth, "depth", least=1))
        for number, stage in enumerate(self.pipeline):
            with scope.inside(self.key, number):
                work = partial(self._work, scope, number)
                on_host = scope.flag(stage.on_host, "on_host")
                pipelines.add_stage(pipeline, stage.name, work, host=on_host)
        for number, stage in enumerate(self.pipeline):
            with scope.inside(self.key, number, "after"):
                for name in self._producers(number):
                    if name not in pipeline.stages:
                        raise OpbaseError(unknown("stage", name, pipeline.stages))
                    pipelines.add_dependency(pipeline.stages[name], pipeline.stages[stage.name])
        pipelines.pipeline_run(pipeline, serial=scope.flag(self.serial, "serial"))

    def _producers(self, number: int) -> list[str]:
        after = self.pipeline[number].after
        return [stage.name for stage in self.pipeline[:number][-1:]] if after is None else after

    def _work(self, scope: Scope, number: int, chunk: int, slot: int) -> None:
        with scope.given(chunk=chunk, slot=slot):
            scope.run(self.pipeline[number].steps, self.key, number, "steps")
