"""Checks operators, built in or not, against their references."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import prod
from zlib import crc32

import numpy as np

from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType, Format, as_dtype
from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout, Shape
from opbase.runtime.calls.copies import from_numpy
from opbase.runtime.calls.operators import call_operator
from opbase.runtime.device import Device
from opbase.runtime.launch.compiler import compile_kernel
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.operators.checking import Expectation
from opbase.runtime.operators.examples import RAGGED_SHAPES, Example
from opbase.runtime.operators.operator import Operator
from opbase.runtime.operators.registry import make_operator, operator_class
from opbase.tile.evaluate.slots import garbage
from opbase.tile.ir.errors import CubeLacksDtype, VectorLacksDtype

# A chip whose cores each have a cube and a vector unit, and one where those are apart.
DEFAULT_CHIPS = ("ascend910a", "ascend910b2")
_QUICK_CASES = 2
_EASY_SHAPE = (2, 2, 64, 64)


@dataclass
class OperatorReport:
    """`failures` names each case that failed and what was wrong, and `skipped` has dtypes."""

    operator: str
    chip: str
    dtypes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    cases: int = 0
    failures: list[str] = field(default_factory=list)


def check_operator(name: str, chip: Chip, *, seed: int = 0, quick: bool = False) -> OperatorReport:
    """Runs its examples in each of its dtypes that the chip has, some also on strided views.

    `quick` takes a few of those cases, which the seed and the chip choose.
    """
    operator = operator_class(name)
    rng = np.random.default_rng([seed, crc32(f"{operator.name} {chip.name}".encode())])
    known = (*chip.vector.dtypes, *chip.vector.cast_dtypes)
    dtypes = [dtype for dtype in operator.dtypes if dtype.label in known]
    report = OperatorReport(operator.name, chip.name)
    for dtype in [dtypes[n] for n in rng.permutation(len(dtypes))] if quick else dtypes:
        examples = [*operator.examples(rng, dtype)] or _general_examples(operator, chip, dtype)
        examples = [example for example in examples if _has_dtypes_of(example, known)]
        if not examples:
            report.skipped.append(dtype.label)
            continue
        cases = [(example, False) for example in examples]
        cases += [(example, True) for example in examples[int(dtype) % 2 :: 2]]
        if quick:
            cases = [cases[n] for n in rng.permutation(len(cases))[:_QUICK_CASES]]
        try:
            for example, is_strided in cases:
                arrays = example.arrays(rng, dtype)
                for problem in _problems(operator, chip, example, arrays, is_strided):
                    report.failures.append(f"{_describe(example, arrays, is_strided)}: {problem}")
                report.cases += 1
        except (CubeLacksDtype, VectorLacksDtype):
            report.skipped.append(dtype.label)
            continue
        report.dtypes.append(dtype.label)
        if quick:
            break
    return report


def _has_dtypes_of(example: Example, known: Sequence[str]) -> bool:
    """A chip without int4, say, skips the cases whose weights have it."""
    return all(x.dtype.name in known for x in example.inputs if isinstance(x, np.ndarray))


def _general_examples(operator: type[Operator], chip: Chip, dtype: DType) -> list[Example]:
    """Ragged shapes, equal for all inputs, in the ranks that the kernel is written for."""
    ranks = _ranks(operator, chip, dtype)
    if not ranks:
        takes_others = any(_ranks(operator, chip, other) for other in operator.dtypes)
        if takes_others and operator.dtypes is Operator.dtypes:
            return []
        ranks = [2]  # so that the failure shows
    shapes = [x if len(x) in ranks else _in_rank(x, ranks[-1]) for x in RAGGED_SHAPES]
    return [Example([shape] * _input_count(operator)) for shape in dict.fromkeys(shapes)]


def _ranks(operator: type[Operator], chip: Chip, dtype: DType) -> list[int]:
    """Those in which it compiles for a shape that needs no care."""
    ranks = []
    for rank in range(len(_EASY_SHAPE) + 1):
        inputs = (Layout.dense(_EASY_SHAPE[len(_EASY_SHAPE) - rank :], dtype),) * _input_count(
            operator
        )
        # A kernel that unpacks or indexes its shape fails in Python's own ways.
        with suppress(OpbaseError, ValueError, IndexError):
            instance = make_operator(operator.name, {})
            compile_kernel(instance, chip, inputs, instance.outputs_for(inputs))
            ranks.append(rank)
    return ranks


def _in_rank(shape: Shape, rank: int) -> Shape:
    padded = (1,) * (rank - len(shape)) + shape
    joined = len(padded) - rank + 1
    return (prod(padded[:joined]), *padded[joined:])[:rank]


def _input_count(operator: type[Operator]) -> int:
    return max(sum(p.default is p.empty for p in operator.input_parameters()), 1)


def _problems(
    kind: type[Operator], chip: Chip, example: Example, arrays: Sequence[Array], is_strided: bool
) -> Iterator[str]:
    try:
        operator = make_operator(kind.name, example.attrs)
        with Device(chip):
            inputs = [_strided(x) if is_strided else from_numpy(x) for x in arrays]
            layouts = operator.outputs_for([tensor.layout for tensor in inputs])
            outputs = [_spoilt(layout, is_strided) for layout in layouts]
            call_operator(operator, inputs, outputs, example.tiling)
            results = [tensor.numpy() for tensor in outputs]
    except OpbaseError as error:
        if _is_excused(error, kind, arrays):
            raise
        yield str(error)
        return
    expectation = Expectation(operator, arrays)
    if expectation.outputs is None:
        raise OpbaseError(
            f"{kind.name} has nothing to be checked against; give it a `reference` method"
        )
    yield from expectation.problems(results)


def _is_excused(error: OpbaseError, operator: type[Operator], arrays: Sequence[Array]) -> bool:
    """No kernel can make up for the cube. For the vector unit, one that lists the dtype must."""
    if isinstance(error, VectorLacksDtype) and operator.dtypes is Operator.dtypes:
        return any(x.dtype == error.dtype.numpy for x in arrays)
    return isinstance(error, CubeLacksDtype)


def _spoilt(layout: Layout, is_strided: bool) -> Tensor:
    """An output in which any element that the kernel misses stands out."""
    values = garbage(layout.shape, layout.dtype)
    if is_strided and layout.format is Format.ND:
        return _strided(values)
    return from_numpy(values, layout.format)


def _strided(values: Array) -> Tensor:
    """The values as a view into longer rows, which starts off any alignment."""
    if not values.ndim:
        return from_numpy(values)
    lead = 1 + as_dtype(values.dtype).is_packed  # a row starts at a whole byte
    wider = np.pad(values, [*[(0, 0)] * (values.ndim - 1), (lead, 2)], constant_values=1)
    return from_numpy(wider)[..., lead:-2]


def _describe(example: Example, arrays: Iterable[Array], is_strided: bool) -> str:
    parts = [f"{x.dtype}{list(x.shape)}" for x in arrays]
    parts += [f"{key}={value}" for key, value in (*example.attrs.items(), *example.tiling.items())]
    return ", ".join(parts + ["strided"] * is_strided)
