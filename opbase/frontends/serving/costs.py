"""What a step costs: its kernels, those of any draft layer, and the framework's host."""

from collections.abc import Iterator

from opbase.core.dtypes import Array
from opbase.frontends.huggingface.deployment import Deployment
from opbase.frontends.serving.interpolation import KernelTimes, RecurringSizes
from opbase.frontends.serving.passes import DEVICE_US
from opbase.frontends.serving.step import Cost, Duration, Step

# Decode steps between two events are timed by their middle one, at most so many at once.
STRETCH = 32


class StepCosts:
    """With `every_step`, each step is simulated whole, and nothing is interpolated."""

    def __init__(
        self,
        plan: Deployment,
        recurring: RecurringSizes,
        every_step: bool = False,
        exact: bool = False,
    ) -> None:
        self.plan, self.every_step = plan, every_step or exact
        self._main = KernelTimes(plan, recurring, self.every_step, exact)
        self._draft = (
            KernelTimes(plan.draft(), recurring, self.every_step, exact) if plan.drafted else None
        )

    @property
    def decode_lengths(self) -> int:
        """At how many lengths decoding has been simulated."""
        return len(self._main.decode_lengths)

    def duration(self, step: Step) -> Duration:
        figures = self._main.figures(*self._verified(step))
        if self._draft is not None:
            figures = figures.copy()
            for drafting, times in self._drafts(step):
                figures[..., -1:] += self._draft.figures(*drafting) * times
        return _under_framework(self.plan, step, figures)

    def cost(self, step: Step) -> Cost:
        terms = self._main.terms(*self._verified(step))
        for drafting, times in self._drafts(step):
            assert self._draft is not None
            terms += [(timing, share * times) for timing, share in self._draft.terms(*drafting)]
        parts = ((timing.kernels_us, share) for timing, share in terms)
        return Cost.total(self.duration(step).latency_us, parts)

    def peak_bytes(self, step: Step) -> int:
        """Of the activations. The parts of a step come one after another."""
        parts = self._main.parts(*self._verified(step))
        return round(max(sum(t.peak_bytes * share for t, share in terms) for terms in parts))

    def _verified(self, step: Step) -> tuple[Step, int, int]:
        """The step, each decoding sequence's new tokens, and the rows that get logits."""
        width = 1 + self.plan.drafted
        return step, width, step.decoding * width + sum(chunk.count for chunk in step.chunks)

    def _drafts(self, step: Step) -> Iterator[tuple[tuple[Step, int, int], int]]:
        """The draft layer sees every token of the step, and then its own for each further one."""
        if drafted := self.plan.drafted:
            yield (step, 1 + drafted, step.decoding + sum(c.count for c in step.chunks)), 1
            if drafted > 1 and step.decoding:
                yield (Step((), step.contexts), 1, step.decoding), drafted - 1


def is_replayed(plan: Deployment, prefills: bool) -> bool:
    """Whether a step is launched as a graph."""
    graphs = plan.framework.graphs
    return plan.fused if graphs == "fused" else graphs == "decode" and not prefills


def _under_framework(plan: Deployment, step: Step, figures: Array) -> Duration:
    """Launched one by one, the layers go at the pace of the host or the device, the slower."""
    framework, host = plan.framework, plan.chip.host
    if is_replayed(plan, bool(step.chunks)):
        stages_us = [sum(parts) + host.launch for parts in figures[DEVICE_US].T.tolist()]
    else:
        each_us = framework.call_us(plan.chip), framework.collective, framework.experts
        launches = figures[1:].T @ each_us
        stages_us = [
            max(body + head, launching_body + max(head, launching_head))
            for body, head, launching_body, launching_head in zip(
                *figures[DEVICE_US].tolist(), *launches.T.tolist(), strict=True
            )
        ]
    sequences = step.decoding + sum(chunk.count for chunk in step.chunks)
    host_us = host.synchronize + framework.step_us(sequences, plan.parallel.workers)
    return Duration(stages_us, host_us)
