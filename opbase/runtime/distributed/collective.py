"""Operators that span the ranks of a cluster: sequences of kernels and exchanges."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from hwmodel.system.collective import CollectiveTask
from hwmodel.system.fabric import Group
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.core.source import Source
from opbase.runtime.arguments import describe, whole_number
from opbase.runtime.device import device_of
from opbase.runtime.distributed.cluster import cluster_of
from opbase.runtime.distributed.rendezvous import Call, Exchange, Share
from opbase.runtime.launch.launch import placed_range, touches_of, unplaced
from opbase.runtime.launch.planning import Outputs, Planner, plan_launches
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.memory.unwritten import check_written
from opbase.runtime.operators.operator import Operator, Tiling
from opbase.runtime.operators.registry import Frozen, freeze, make_operator
from opbase.runtime.stream import Event, Stream

Tensors = Sequence[Tensor]


class Collective(Operator):
    """`infer`, `compute` and `reference` describe it on one rank alone, with nobody to talk to."""

    group: Group | None = None
    # Whether it has kernels to tile, and so the tiling key `chunks` for how finely they overlap.
    multiplies: ClassVar[bool] = False

    def set_group(self, group: Sequence[int] | None) -> None:
        if group is None:
            return
        if not isinstance(group, tuple | range) or len(set(group)) != len(group):
            raise OpbaseError(f"a group is a list of different ranks, not {describe(group)}")
        self.group = tuple(whole_number(rank, "a rank") for rank in group)

    def shape_among(self, ranks: int, alone: Shape) -> Shape:
        """The output's shape, from the one that it has on a rank alone."""
        return alone

    def outputs_among(self, ranks: int, inputs: Sequence[Layout]) -> Sequence[Layout]:
        alone = self.outputs_for(inputs)[0]
        return [Layout.dense(self.shape_among(ranks, alone.shape), alone.dtype, alone.format)]

    def agreed_inputs(self, inputs: Sequence[Tensor]) -> list[str]:
        """What must be the same on all ranks about the inputs."""
        return [f"{list(tensor.shape)} {tensor.dtype}" for tensor in inputs]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The attributes that all ranks must agree on, with their defaults."""
        parameters = inspect.signature(self.init).parameters.values()
        return {p.name: self.attrs.get(p.name, p.default) for p in parameters if p.name != "group"}

    def issue(self, steps: Steps, *operands: Any, **_: Any) -> None:
        """Gives `steps` the kernels and exchanges of one rank."""
        raise NotImplementedError

    def plan(
        self, planner: Planner, inputs: Sequence[Tensor], outputs: Outputs
    ) -> tuple[list[Any], list[Tensor]]:
        """As `plan_launches`."""
        device, tiling, source = planner.device, planner.tiling, planner.source
        if (cluster := cluster_of(device)) is None:
            if self.group not in (None, (0,)):
                raise OpbaseError(f"{self.name} in a group needs the devices of an ob.Cluster")
            group: Group = (0,)
        else:
            group = cluster.group(self.group, device.rank)
        if len(group) == 1:
            tiling = tuple(setting for setting in tiling if setting[0] != "chunks")
            return plan_launches(device, self, inputs, outputs, tiling, source)
        if tiling and not self.multiplies:
            raise OpbaseError(f"{self.name} runs on the links, and takes no tiling")
        inputs = [planner.usable(tensor) for tensor in inputs]
        layouts = self.outputs_among(len(group), [tensor.layout for tensor in inputs])
        results = planner.outputs(layouts, outputs)
        if self.multiplies and any(results[0].overlaps(tensor) for tensor in inputs):
            raise invalid_tensor(
                f"the output of {self.name} overlaps an input; give it its own memory"
            )
        return [CollectiveLaunch(self, group, inputs, results, tiling, source)], results


@dataclass(eq=False)
class CollectiveLaunch:
    """Stands in a device's queue as a Launch does."""

    operator: Collective
    group: Group
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    tiling: Frozen
    source: Source

    def submit(self, stream: Stream) -> None:
        operator, device = self.operator, device_of(stream)
        stream.prepare(touches_of(self.inputs, self.outputs), operator.name, self.source)
        steps = Steps(self, stream)
        device.host.spend(f"launch {operator.name}", device.chip.host.launch)
        operator.issue(steps, *self.inputs, *self.outputs)


class Steps:
    """Issues the parts of one launch. The device runs them by itself, at no cost to the host."""

    def __init__(self, launch: CollectiveLaunch, stream: Stream) -> None:
        self.stream, self.ranks, self.rank = stream, len(launch.group), device_of(stream).rank
        self.group, self._source, self._device = launch.group, launch.source, device_of(stream)
        self.tiling = dict(launch.tiling)
        self._is_started = False
        operator = launch.operator
        parts = operator.agreed_inputs(launch.inputs)
        settings = operator.settings | self.tiling
        parts += [f"{key}={value}" for key, value in settings.items()]
        if operator.group and list(operator.group) != sorted(operator.group):
            parts.append(f"group={list(operator.group)}")
        self._call = Call(self._device.rank, f"{operator.name}({', '.join(parts)})", self._source)
        cluster = cluster_of(self._device)
        assert cluster is not None
        self._rendezvous = cluster.rendezvous
        self._rendezvous.check(self.group, self._call)

    @cached_property
    def side_stream(self) -> Stream:
        """For exchanges that overlap the kernels of `stream`."""
        return self._device.streams.built_in(f"{self.stream.name}, links")

    def temporary(self, shape: Shape, like: Tensor) -> Tensor:
        return unplaced(self._device, Layout.dense(shape, like.dtype), self._source)

    def kernel(
        self,
        name: str,
        inputs: Sequence[Tensor],
        output: Tensor,
        tiling: Tiling | None = None,
        stream: Stream | None = None,
        **attrs: Any,
    ) -> None:
        operator, frozen = make_operator(name, attrs), freeze(tiling or {})
        launches, _ = plan_launches(self._device, operator, inputs, [output], frozen, self._source)
        for launch in launches:
            launch.submit(stream or self.stream, by_host=False)

    def exchange(
        self, exchange: Exchange, source: Tensor, target: Tensor, stream: Stream | None = None
    ) -> None:
        self.exchange_all(exchange, [source], [target], stream or self.stream)

    def exchange_all(
        self, exchange: Exchange, sources: Tensors, targets: Tensors, stream: Stream
    ) -> None:
        """The links move contiguous memory, so anything else goes through a copy."""
        sent, received = (
            [t if _is_flat(t.layout) else self.temporary(t.shape, t) for t in tensors]
            for tensors in (sources, targets)
        )
        for source, staged in zip(sources, sent, strict=True):
            if staged is not source and self._sends(exchange):
                self.kernel("copy", [source], staged, stream=stream)
        self._meet(exchange, sent, received, stream)
        for staged, target in zip(received, targets, strict=True):
            if staged is not target:
                self.kernel("copy", [staged], target, stream=stream)

    def order(self, before: Stream, after: Stream) -> None:
        """What `after` gets from now on follows all that `before` has got so far."""
        event = Event(self._device, f"a part of {self._call.text}")
        before.record(event, self._source)
        after.wait_for(event, self._source)

    def _sends(self, exchange: Exchange) -> bool:
        return exchange.senders is None or self.group.index(self.rank) in exchange.senders

    def _meet(self, exchange: Exchange, sent: Tensors, received: Tensors, stream: Stream) -> None:
        touches = touches_of(sent, received)
        stream.prepare(touches, exchange.name, self._source)
        if self._sends(exchange):
            # Where a second input says which rows of the first are sent, the rest may be unwritten.
            check_written(sent[-1], exchange.name, self._source)
        written = [placed_range(tensor, stream) for tensor in received]
        inputs, outputs = ([(t.buffer.contents, t.region) for t in ts] for ts in (sent, received))
        share = Share(exchange, inputs, outputs)
        joint = self._rendezvous.join(
            self.group, self._call, share, self._device.values, self._is_started
        )
        self._is_started = True
        size = max(sent[0].nbytes, received[0].nbytes)
        task = CollectiveTask(exchange.name, joint, self.rank, size, written)
        task.detail = self._source
        stream.submit(task, touches, self._source)


def _is_flat(layout: Layout) -> bool:
    return layout.is_contiguous and not layout.format.is_blocked
