"""Computes the values of one launch, when the simulated kernel ends."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from opbase.core.errors import OpbaseError
from opbase.core.region import Region
from opbase.core.source import Source
from opbase.core.storage import strided
from opbase.runtime.launch.compiler import Compiled
from opbase.runtime.memory.contents import Contents
from opbase.runtime.operators.checking import Checks, Expectation, Mismatch, refusing_overflow
from opbase.runtime.operators.operator import Operator
from opbase.tile.checks.sanitizer import check_kernel
from opbase.tile.evaluate.evaluator import evaluate
from opbase.tile.evaluate.slots import garbage

Bound = tuple[Contents, Region]


@contextmanager
def explaining(operator: Operator, source: Source) -> Iterator[None]:
    """A fault surfaces at some later wait, whose traceback does not show the launch."""
    try:
        yield
    except OpbaseError as error:
        message = operator.explained(f"{operator.name} launched at {source}: {error}")
        raise OpbaseError(message, error.status) from None


def execute(
    compiled: Compiled,
    operands: Sequence[Bound],
    source: Source,
    checks: Checks | None,
    sanitize: bool = False,
) -> None:
    """With `checks`, it also checks the results and notes there those that are wrong.

    `sanitize` adds the checks that need the data.
    """
    operator, count = compiled.operator, len(compiled.inputs)
    expected = None
    range_check = refusing_overflow if checks and source in checks.narrowed else nullcontext
    if checks is not None and compiled.is_outdated:
        reason = "Python state that it reads changed between its launch and its run"
        checks.unchecked[f"{operator.name} is not checked: {reason}"] = None
    elif checks is not None:
        inputs = [contents.read(*region) for contents, region in operands[:count]]
        with range_check(source):
            expected = Expectation(operator, inputs, compiled.inputs)
        if expected.outputs is None:
            checks.unchecked[f"{operator.name} is not checked: it has no reference"] = None
    memory = [contents.flat(*region) for contents, region in operands]
    memory += [garbage((layout.size,), layout.dtype) for layout in compiled.scratch]
    with explaining(operator, source):
        if operator.checks_values:
            operator.check_values(*[data.read(*region) for data, region in operands[:count]])
        if sanitize and compiled.kernel.has_run_time_scalars:
            check_kernel(
                compiled.kernel,
                dict([*enumerate(memory[: len(operands)]), *compiled.scalars.items()]),
            )
        evaluate(compiled.kernel, memory, compiled.scalars, sanitize)
    for (contents, region), flat in zip(operands[count:], memory[count:], strict=False):
        if not region.layout.is_plain:
            contents.write(*region, strided(flat, region.layout))
    if expected is not None and checks is not None:
        results = [contents.read(*region) for contents, region in operands[count:]]
        with range_check(source):
            problems = [*expected.problems(results)]
        checks.mismatches += [Mismatch(operator.name, source, each) for each in problems]
