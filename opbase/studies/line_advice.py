"""What a translated kernel's compiler makes slow, each with the simulated gain of doing without."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hwmodel.system.trace import Trace
from opbase.core.errors import OpbaseError
from opbase.runtime.launch.compiler import compile_kernel
from opbase.runtime.launch.launch import KernelDetail
from opbase.studies.advice import WORTH_SAYING, Advice
from opbase.studies.explanation.explain import KernelGroup, explain

_KERNELS_TRIED = 4
_PROBLEMS = {
    "elements": "this {} moves one element at a time; load a range, and pick with tl.gather",
    "rows": "this {} moves one row at a time; make its offsets linear",
    "mask": "the mask of this {} is no range, so it is computed; test one range against a scalar",
    "unaligned": "this tile's width is unaligned; make it a multiple of 32 bytes",
    "scalar compare": "this integer compare runs on the scalar unit; compare as tl.float32",
    "scalar loop": "this {} runs on the scalar unit; use tl.float32, or another axis",
}


def advise_lines(trace: Trace, time_us: float) -> list[Advice]:
    """Gains and times are those of one launch of the kernel. The largest gain comes first."""
    groups = explain(trace, time_us).kernels
    slow = [group for group in groups if group.compiled and group.compiled.kernel.findings]
    advice = [each for group in slow[:_KERNELS_TRIED] for each in _mended(group)]
    worthwhile = [each for each in advice if each.speedup >= WORTH_SAYING]
    return sorted(worthwhile, key=lambda each: -each.speedup)


def _mended(group: KernelGroup) -> Iterator[Advice]:
    detail, before = group.typical.detail, group.timing
    assert isinstance(detail, KernelDetail)
    own, operator = detail.compiled, detail.compiled.operator
    for finding in own.kernel.findings:
        mended = type(operator)(**operator.attrs | {"mended": finding})
        with suppress(OpbaseError):
            compiled = compile_kernel(
                mended, own.timed.chip, own.inputs, own.outputs, own.given_tiling, own.timed.exact
            )
            time_us = compiled.timed_for(detail.data).timing(before.cache_state).duration_us
            place = f"{operator.name}, {Path(finding.source.file).name}:{finding.source.line}"
            change = f"{place}: {_PROBLEMS[finding.kind].format(finding.what)}"
            yield Advice("line", change, time_us, before.duration_us / time_us)
