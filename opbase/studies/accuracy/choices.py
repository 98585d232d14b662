"""What each choice that was made for single operators does to their error."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from typing import Any, NamedTuple

from opbase.ops.templates.vector import VectorOperator
from opbase.runtime.launch.compiler import Compiled, compile_kernel
from opbase.runtime.operators.operator import Operator
from opbase.runtime.operators.registry import Frozen, make_operator
from opbase.studies.accuracy.launches import Launch, errors_over, launches_of
from opbase.studies.replay import Errors, Replay

# The operator and the given tiling as they would be without a choice; None if it made none.
Undo = Callable[[Compiled], tuple[Operator, Frozen] | None]


class Effect(NamedTuple):
    choice: str
    operators: list[str]
    chosen: Errors
    undone: Errors


def _overridden(compiled: Compiled, name: str, value: Any) -> tuple[Operator, Frozen]:
    operator = copy(compiled.operator)
    operator.__class__ = type(type(operator).__name__, (type(operator),), {name: value})
    return operator, compiled.given_tiling


def _switched_off(switch: str) -> Undo:
    return lambda c: _overridden(c, switch, False) if getattr(c.operator, switch) else None


def _template_tiling(compiled: Compiled) -> tuple[Operator, Frozen] | None:
    kind, rule = type(compiled.operator), VectorOperator.choose_tiling
    has_its_own = issubclass(kind, VectorOperator) and kind.choose_tiling is not rule
    return _overridden(compiled, "choose_tiling", rule) if has_its_own else None


def _default_tiling(*keys: str) -> Undo:
    def undo(compiled: Compiled) -> tuple[Operator, Frozen] | None:
        rest = tuple(item for item in compiled.given_tiling if item[0] not in keys)
        return (compiled.operator, rest) if rest != compiled.given_tiling else None

    return undo


def _exact_gelu(compiled: Compiled) -> tuple[Operator, Frozen] | None:
    return (make_operator("gelu", {}), ()) if compiled.operator.name == "gelu" else None


# Each with whether it is reported for each operator apart.
_CHOICES: dict[str, tuple[Undo, bool]] = {
    "`fetches_tiling`": (_switched_off("fetches_tiling"), False),
    "`launches_mixed`": (_switched_off("launches_mixed"), False),
    "Its own tile and buffering": (_template_tiling, True),
    "In replay, whole images or equal parts to a core": (_default_tiling("cores"), True),
    "In replay, another tiling": (_default_tiling("tile", "buffers", "rows", "l1"), True),
    "In replay, always the tanh form": (_exact_gelu, False),
}


def effects_of_choices(replays: Iterable[Replay]) -> Iterator[Effect]:
    """Over the rows that a choice touches. The chip's figures stay as they were fitted with it."""
    launches = [launch for replay in replays for launch in launches_of(replay)]
    for choice, (undo, is_by_operator) in _CHOICES.items():
        groups = defaultdict[str, list[tuple[Launch, float]]](list)
        for compiled, own in _by_kernel(launches).items():
            if undone := undo(compiled):
                chip, (operator, tiling) = compiled.timed.chip, undone
                other = compile_kernel(operator, chip, compiled.inputs, compiled.outputs, tiling)
                groups[operator.name * is_by_operator] += [
                    (launch, launch.predicted_us(other.timed)) for launch in own
                ]
        for _, group in sorted(groups.items()):
            chosen = errors_over((launch, launch.predicted_us()) for launch, _ in group)
            names = sorted({launch.operator for launch, _ in group})
            if chosen != (without := errors_over(group)):
                yield Effect(choice, names, chosen, without)


def _by_kernel(launches: Iterable[Launch]) -> dict[Compiled, list[Launch]]:
    found = defaultdict(list)
    for launch in launches:
        found[launch.compiled].append(launch)
    return found
