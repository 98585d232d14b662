"""Pipelines: a graph of stages that runs once for each chunk, overlapped by streams and events."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import closing
from graphlib import CycleError, TopologicalSorter

from opbase.core.errors import OpbaseError, Status
from opbase.runtime.arguments import describe, expect, whole_number
from opbase.runtime.caller import call_site
from opbase.runtime.calls import streams
from opbase.runtime.calls.operators import Op, launch_op
from opbase.runtime.device import Device, current_device
from opbase.runtime.stream import Event

Work = Callable[..., object]  # of as many of the chunk, its slot and the stream as it takes
_A_PIPELINE, _A_STAGE = "a pipeline from create_pipeline", "a stage from add_stage"


class Pipeline:
    def __init__(self, device: Device, chunks: int, depth: int) -> None:
        self.device, self.chunks, self.depth = device, chunks, depth
        self.stages: dict[str, Stage] = {}


class Stage:
    def __init__(self, pipeline: Pipeline, name: str, work: Work, on_host: bool) -> None:
        self.pipeline, self.name, self.work, self.on_host = pipeline, name, work, on_host
        self.arguments = _argument_count(name, work)
        self.producers: list[Stage] = []
        self.consumers: list[Stage] = []

    def __repr__(self) -> str:
        return f"stage '{self.name}'"


def _argument_count(name: str, work: Work) -> int:
    parameters = inspect.signature(work).parameters.values()
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return 2
    count = sum(p.default is p.empty and p.kind is not p.VAR_KEYWORD for p in parameters)
    if count > 3:
        raise OpbaseError(f"stage '{name}' takes {count} arguments; it can get chunk, slot, stream")
    return count


def create_pipeline(chunks: int = 1, depth: int = 2) -> Pipeline:
    """A stage may run `depth` chunks ahead of the stages that depend on it directly."""
    return Pipeline(
        current_device(),
        whole_number(chunks, "a pipeline's chunk count"),
        whole_number(depth, "a pipeline's depth", 1),
    )


def add_stage(pipeline: Pipeline, name: str, work: Work | Op, *, host: bool = False) -> Stage:
    """`work(chunk, slot)` makes one chunk's calls, in buffer `slot`, which is `chunk % depth`.

    It may leave out the slot, or take the stream as well; calls that name no stream go there
    anyway. A `host` stage has none: the host waits for its inputs, and does the work itself.
    """
    if name in expect(pipeline, Pipeline, _A_PIPELINE).stages:
        raise OpbaseError(f"the pipeline already has a stage '{name}'")
    if not (callable(work) or isinstance(work, Op)):
        raise OpbaseError(
            f"stage '{name}' needs a function of (chunk, slot) or an operator from create_op, "
            f"not {describe(work)}"
        )
    function = work if callable(work) else lambda: launch_op(work)
    pipeline.stages[name] = Stage(pipeline, str(name), function, host)
    return pipeline.stages[name]


def add_dependency(before: Stage, after: Stage) -> None:
    """For each chunk, `after` starts once `before` is over."""
    pipeline = expect(before, Stage, _A_STAGE).pipeline
    if expect(after, Stage, _A_STAGE).pipeline is not pipeline:
        raise OpbaseError(f"{before} and {after} belong to different pipelines")
    if before in after.producers:
        return
    graph = {stage: stage.producers for stage in pipeline.stages.values()}
    try:
        TopologicalSorter(graph | {after: [*after.producers, before]}).prepare()
    except CycleError as error:
        cycle = " → ".join(stage.name for stage in error.args[1])
        raise OpbaseError(
            f"deadlock: the dependency at {call_site()} closes the cycle {cycle}, in which each "
            "stage waits for the one before; remove one dependency",
            Status.DEADLOCK,
        ) from None
    before.consumers.append(after)
    after.producers.append(before)


def pipeline_run(pipeline: Pipeline, chunks: int | None = None, *, serial: bool = False) -> None:
    """Runs every chunk, after the default stream's work, and returns when all are done.

    `serial` waits for each stage before it starts the next, which gives a baseline.
    """
    expect(pipeline, Pipeline, _A_PIPELINE)
    count = pipeline.chunks if chunks is None else whole_number(chunks, "the chunk count")
    with pipeline.device.current():
        run = _Run(pipeline, count)
        with closing(run):
            if serial:
                run.serially()
            else:
                run.overlapped()


class _Run:
    def __init__(self, pipeline: Pipeline, chunks: int) -> None:
        self._device, self._depth, self._chunks = pipeline.device, pipeline.depth, chunks
        graph = {stage: stage.producers for stage in pipeline.stages.values()}
        self._levels: dict[Stage, int] = {}
        for stage in TopologicalSorter(graph).static_order():
            self._levels[stage] = max((self._levels[p] + 1 for p in stage.producers), default=0)
        self._issued = dict.fromkeys(self._levels, 0)
        self._events: dict[tuple[Stage, int], Event] = {}  # the end of the latest chunk in a slot
        self._streams = {s: streams.create_stream(s.name) for s in self._levels if not s.on_host}
        self._follow_default_stream()

    def serially(self) -> None:
        for chunk in range(self._chunks):
            for stage in self._levels:
                self._work(stage, chunk)
                if not stage.on_host:
                    streams.stream_synchronize(self._streams[stage])

    def overlapped(self) -> None:
        while ready := [stage for stage in self._levels if self._may_issue(stage)]:
            self._issue(min(ready, key=self._urgency))

    def close(self) -> None:
        for stream in self._streams.values():
            streams.destroy_stream(stream)

    def _follow_default_stream(self) -> None:
        device = self._device
        with device.lock:
            device.flush()
            if not device.host.is_after(device.default_stream.position()):
                start = streams.create_event("start of the pipeline")
                streams.record_event(start, device.default_stream)
                for stream in self._streams.values():
                    streams.stream_wait_event(stream, start)

    def _needs(self, stage: Stage) -> list[tuple[Stage, int]]:
        """The next chunk needs its inputs, and that its slot's last contents have been used."""
        chunk = self._issued[stage]
        reused = stage.consumers if chunk >= self._depth else []
        return [(p, chunk) for p in stage.producers] + [(c, chunk - self._depth) for c in reused]

    def _may_issue(self, stage: Stage) -> bool:
        return self._issued[stage] < self._chunks and all(
            chunk < self._issued[other] for other, chunk in self._needs(stage)
        )

    def _awaited(self, stage: Stage) -> list[Event]:
        needs = self._needs(stage)
        return [self._events[s, chunk % self._depth] for s, chunk in needs if not s.on_host]

    def _urgency(self, stage: Stage) -> tuple[bool, bool, int]:
        """The host feeds the streams before it works, and works before it waits."""
        blocks = stage.on_host and not all(event.has_happened() for event in self._awaited(stage))
        return stage.on_host, blocks, self._issued[stage] + self._levels[stage]

    def _issue(self, stage: Stage) -> None:
        chunk = self._issued[stage]
        for event in self._awaited(stage):
            if stage.on_host:
                streams.event_synchronize(event)
            else:
                streams.stream_wait_event(self._streams[stage], event)
        self._work(stage, chunk)
        if not stage.on_host and (stage.producers or stage.consumers):
            key = (stage, chunk % self._depth)
            if key not in self._events:
                self._events[key] = streams.create_event(f"{stage.name}, slot {key[1]}")
            streams.record_event(self._events[key], self._streams[stage])
        self._issued[stage] += 1

    def _work(self, stage: Stage, chunk: int) -> None:
        stream = self._streams.get(stage, self._device.default_stream)
        with streams.on_stream(stream):
            stage.work(*(chunk, chunk % self._depth, stream)[: stage.arguments])
