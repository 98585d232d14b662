"""From an operator and its layouts to a timed program. Equal launches share the result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from hwmodel.program.addresses import Range
from hwmodel.program.instructions import Program
from hwmodel.program.prices import forget_prices
from hwmodel.spec.chip import Chip
from hwmodel.system.kernel import TimedProgram
from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError
from opbase.core.log import log
from opbase.core.python_state import Snapshot
from opbase.core.region import Region
from opbase.runtime.launch.fitting import largest_fitting
from opbase.runtime.launch.structure import KeyedChip, without_speeds
from opbase.runtime.launch.tracing import Layouts, chosen_tiling, trace_operator
from opbase.runtime.operators.instances import state_of
from opbase.runtime.operators.launch_scalars import Scalars, generic, scalars_of
from opbase.runtime.operators.operator import Operator, Tiling
from opbase.runtime.operators.registry import Frozen, freeze
from opbase.tile.checks.capacity import BufferOverflow
from opbase.tile.checks.sanitizer import check_kernel
from opbase.tile.ir.nodes import TracedKernel
from opbase.tile.ir.scope import Data
from opbase.tile.ir.text import format_kernel
from opbase.tile.lower.lowering import lower
from opbase.tile.passes.steering import SteeringLoad, steering_inputs, steering_loads

SteeringData = tuple[tuple[int, np.dtype[Any], bytes], ...]  # the flat contents of some operands
_REMEMBERED = 2048


@dataclass(eq=False)
class Compiled:
    """One operator at one set of layouts, on one chip."""

    operator: Operator
    inputs: Layouts
    outputs: Layouts
    tiling: Tiling  # complete
    kernel: TracedKernel
    timed: TimedProgram
    steering: list[int]  # inputs whose contents decide its work or its addresses
    given_tiling: Frozen = ()
    state: Snapshot | None = None  # of a user's Python, when it was traced
    steering_scalars: Sequence[str] = ()
    scalars: Scalars = field(default_factory=dict)  # that the kernel gets at launch

    def __post_init__(self) -> None:
        # Every launch reads these, and plain attributes are the quickest to read.
        kernel, operator = self.kernel, self.operator
        self.binary, self.launch_name = operator.binary, f"launch {operator.name}"
        self.scratch = kernel.operands[kernel.arguments :]
        # The region, the layout and the size in bytes of each output, in a buffer of its own.
        self.results = [(Region(0, layout), layout, layout.nbytes) for layout in self.outputs]
        # The operands whose values decide those of the outputs.
        used = {*kernel.updated, *operator.updates(len(self.inputs)).values()}
        self.needed = sorted(number for number in used if number < kernel.arguments)
        # By the line and the addresses of a recent launch: its ranges, and its detail in the trace.
        self.launched: dict[tuple[object, ...], tuple[tuple[Range, ...], object]] = {}

    @property
    def is_outdated(self) -> bool:
        """The user's Python has changed since, so running it again would mean something else."""
        return self.state is not None and self.state.changed() is not None

    @property
    def ir(self) -> str:
        return format_kernel(self.kernel)

    @cached_property
    def steering_loads(self) -> list[SteeringLoad]:
        return steering_loads(self.kernel)

    def timed_for(self, data: SteeringData) -> TimedProgram:
        return _steered(self, data, self._steering_values) if data else self.timed

    def check_races(self, data: SteeringData = ()) -> None:
        """Raises if the kernel's cores, or the pipes of one, are out of order or out of bounds."""
        _check_races(self.kernel)
        if data or self.steering_scalars:
            _check_steered(self.kernel, data, self._steering_values)

    @property
    def _steering_values(self) -> Frozen:
        return tuple((name, self.scalars[name]) for name in self.steering_scalars)


def steering_data(contents: Iterable[tuple[int, Array]]) -> SteeringData:
    return tuple((number, flat.dtype, flat.tobytes()) for number, flat in contents)


@lru_cache(maxsize=64)
def _steered(compiled: Compiled, data: SteeringData, scalars: Frozen) -> TimedProgram:
    contents = _unpacked(data, scalars)
    return _timed(
        compiled.operator,
        lower(compiled.kernel, contents),
        compiled.timed.chip,
        compiled.timed.exact,
    )


@lru_cache(maxsize=64)
def _check_steered(kernel: TracedKernel, data: SteeringData, scalars: Frozen) -> None:
    check_kernel(kernel, _unpacked(data, scalars), with_rows=bool(data))


def _timed(operator: Operator, program: Program, chip: Chip, exact: bool) -> TimedProgram:
    if exact:
        from hwmodel.event.kernel import MOST_INSTRUCTIONS

        longest = max((stage.runs.total() for stage in program.stages), default=0)
        if longest > MOST_INSTRUCTIONS:
            raise OpbaseError(
                f"{operator.name} runs {longest:,} instructions, and exact mode holds at most "
                f"{MOST_INSTRUCTIONS:,} of one kernel; make it smaller, or leave exact mode off"
            )
    return TimedProgram(program, chip, exact)


def _unpacked(data: SteeringData, scalars: Frozen) -> Data:
    return dict([*[(number, np.frombuffer(raw, dtype)) for number, dtype, raw in data], *scalars])


@lru_cache(maxsize=_REMEMBERED)
def _check_races(kernel: TracedKernel) -> None:
    check_kernel(kernel)


@lru_cache(maxsize=_REMEMBERED)
def infer(operator: Operator, inputs: Layouts) -> Layouts:
    return operator.outputs_for(inputs)


def compile_kernel(
    operator: Operator,
    chip: Chip,
    inputs: Layouts,
    outputs: Layouts,
    tiling: Frozen = (),
    exact: bool = False,
) -> Compiled:
    keyed = KeyedChip(chip, chip.fingerprint)
    compile_with = _compile_with_scalars if operator.launch_scalars else _compile
    return compile_with(operator, keyed, inputs, outputs, tiling, exact)


def kernels_reused() -> int:
    """How often a kernel has been found compiled or traced already, since they were forgotten."""
    return _compile.cache_info().hits + _lowered.cache_info().hits


def forget_kernels() -> None:
    for remembered in (infer, _compile, _compile_with_scalars, _lowered, _steered, _check_races):
        remembered.cache_clear()


def forget_compiled() -> None:
    """Drops all that earlier launches left behind, so that a benchmark starts cold."""
    forget_kernels()
    forget_prices()


@lru_cache(maxsize=_REMEMBERED)
def _compile_with_scalars(operator: Operator, *call: Any) -> Compiled:
    scalars = scalars_of(operator)
    shared = _compile(generic(operator, scalars), *call)
    steering = tuple((name, scalars[name]) for name in shared.steering_scalars)
    timed = _steered(shared, (), steering) if steering else shared.timed
    return replace(
        shared, operator=operator, timed=timed, state=state_of(operator), scalars=scalars
    )


@lru_cache(maxsize=_REMEMBERED)
def _compile(
    operator: Operator,
    keyed: KeyedChip,
    inputs: Layouts,
    outputs: Layouts,
    frozen: Frozen,
    exact: bool,
) -> Compiled:
    chip, given = keyed.chip, dict(frozen)
    tiling = chosen_tiling(operator, chip, inputs, given)
    while True:
        try:
            kernel, program = _shared(operator, keyed, inputs, outputs, freeze(tiling))
            break
        except BufferOverflow as overflow:
            smaller = operator.shrink_tiling(tiling, given, overflow)
            if smaller is None or smaller == tiling:
                attempt = partial(trace_operator, operator, chip, inputs, outputs)
                overflow.fitting = largest_fitting({**operator.tiling_defaults, **tiling}, attempt)
                raise
            tiling = smaller
    log.debug("compiled %s for %s with tiling %s", operator.name, chip.name, tiling)
    timed = _timed(operator, program, chip, exact)
    complete = {**operator.tiling_defaults, **tiling}
    (steering, scalars), state = steering_inputs(kernel), state_of(operator)
    return Compiled(
        operator, inputs, outputs, complete, kernel, timed, steering, frozen, state, scalars
    )


def _shared(
    operator: Operator, keyed: KeyedChip, inputs: Layouts, outputs: Layouts, frozen: Frozen
) -> tuple[TracedKernel, Program]:
    """One trace serves chips of every speed, unless the kernel asks for a speed."""
    with suppress(AttributeError):
        return _lowered(operator, without_speeds(keyed), inputs, outputs, frozen)
    return _lowered(operator, keyed, inputs, outputs, frozen)


@lru_cache(maxsize=_REMEMBERED)
def _lowered(
    operator: Operator, keyed: KeyedChip, inputs: Layouts, outputs: Layouts, frozen: Frozen
) -> tuple[TracedKernel, Program]:
    kernel = trace_operator(operator, keyed.chip, inputs, outputs, dict(frozen))
    return kernel, lower(kernel)
