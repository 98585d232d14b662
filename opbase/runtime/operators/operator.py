"""What an operator is: shape inference, a tiling rule, a tile kernel and a reference."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from types import MethodType
from typing import Any, ClassVar

import numpy as np

from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType, Format
from opbase.core.errors import OpbaseError, invalid_tensor, unknown
from opbase.core.layout import Layout
from opbase.runtime.arguments import describe
from opbase.runtime.operators.examples import Example
from opbase.tile.checks.capacity import BufferOverflow
from opbase.tile.language.builder import current

Tiling = Mapping[str, Any]


class Operator:
    """Subclass it, write `compute`, and add `@register_kernel("name")`.

    One instance serves every launch with the same attributes, so it keeps no other state.
    """

    name: str = "operator"
    # Whether each launch takes the attributes `seed` and `offset` from its device's generator.
    needs_seed: bool = False
    # What `opcheck` tries, where the chip has them.
    dtypes: ClassVar[tuple[DType, ...]] = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32)
    # Whether an output may be the very same tensor as an input. If not, it goes through a copy.
    in_place: ClassVar[bool] = False
    # How many units in the last place of the result's dtype it may be from the reference.
    # With 0 it must be exact, and the reference gets the inputs in their own dtypes.
    ulps: ClassVar[float] = 4
    # Whether it is written for NCHW images. Those in NHWC then reach it as permuted views.
    channels_first: ClassVar[bool] = False
    # Whether the four axes of a result mean what those of an image among the inputs do.
    keeps_axes: ClassVar[bool] = True
    # Whether its kernel takes NC1HWC0 and FRACTAL_Z as they lie. If not, they go through a copy.
    takes_blocked_images: ClassVar[bool] = False
    # Whether a view that its kernel would move in short runs goes through a contiguous copy, as
    # with Huawei's aclnn calls. The registry sets it for all the library's operators.
    copies_scattered_views: ClassVar[bool] = False
    # Whether each core starts by fetching its tiling, as in a kernel compiled for any shape.
    fetches_tiling: ClassVar[bool] = False
    # Whether its cube cores start together with their vector cores, even if those stay idle.
    launches_mixed: ClassVar[bool] = False
    # Attributes, and numbers that `init` keeps on self, which the kernel gets at each launch.
    launch_scalars: ClassVar[tuple[str, ...]] = ()
    # Tiling keys that make no difference to `least_time_us`, which the tuner then asks less often.
    bound_ignores: ClassVar[tuple[str, ...]] = ()
    # Whether a front end made it from a program in another language, so that it reads no Python.
    is_translated: ClassVar[bool] = False
    # Of one that the scheduler or a graph has made: the operators whose code it runs.
    fused_operators: Sequence[Operator] = ()

    def __init__(self, **attrs: Any) -> None:
        self.attrs = attrs
        _check_call(self, "attribute", self.init, (), attrs)
        _check_switches(self, attrs)
        self.init(**attrs)

    @property
    def binary(self) -> str:
        """The code that a device loads before the first launch."""
        return self.name

    def init(self, *args: Any, **attrs: Any) -> None:
        """Takes the attributes, as keyword-only parameters."""
        if attrs:
            raise OpbaseError(f"{self.name} takes no attributes, but got {next(iter(attrs))!r}")

    def infer(self, *inputs: Any, **_: Any) -> Layout | Sequence[Layout]:
        """The outputs, given a Layout for each input. By default one, like the inputs."""
        if not inputs:
            raise OpbaseError(f"{self.name} needs an input")
        self.check_same_dtype(*inputs)
        if any(other.shape != inputs[0].shape for other in inputs):
            shapes = " and ".join(str(list(layout.shape)) for layout in inputs)
            raise invalid_tensor(
                f"{self.name} has no infer method, so it needs inputs of one shape, not {shapes}"
            )
        return Layout.dense(inputs[0].shape, inputs[0].dtype)

    def compute(self, *operands: Any, **tiling: Any) -> None:
        """The tile kernel. It gets a view of each input and output; the tiling is keyword-only."""
        raise OpbaseError(f"{type(self).__name__} has no kernel; give it a compute method")

    def explained(self, message: str) -> str:
        """The message of a fault that shows only when the kernel runs, with what would help."""
        return message

    def check_values(self, *inputs: Array) -> None:
        """Raises for values that the kernel would get wrong. It is called with values only."""

    @property
    def checks_values(self) -> bool:
        return type(self).check_values is not Operator.check_values

    def trace_into(self, *operands: Any, **tiling: Any) -> object:
        """Adds `compute`, and what the operator declares, to the kernel that is being traced."""
        kernel = current().kernel
        first = len(kernel.stages) - 1
        compute: Callable[..., object] = self.compute
        returned = compute(*operands, **tiling)
        kernel.fetches_tiling |= self.fetches_tiling
        for stage in kernel.stages[first:]:
            stage.holds_vector_cores |= self.launches_mixed and kernel.chip.is_split
        return returned

    def reference(self, *inputs: Any, **_: Any) -> Any:
        """The outputs in plain NumPy, for checking only. Float inputs arrive widened."""
        return NotImplemented

    def reference_for(self, inputs: Sequence[Layout]) -> Callable[..., Any]:
        """For a reference that depends on more than the inputs' values, such as their format."""
        return self.reference

    def reduction_length(self, *inputs: Array) -> int:
        """How many terms one result adds up at most, which sets the check's tolerance."""
        return max((size for x in inputs for size in x.shape), default=1)

    def absolute_error(self, *inputs: Array) -> Any:
        """How far its method may put a result off: a number or an array, or a list by output."""
        return 0.0

    def ulps_in(self, dtype: DType) -> float:
        """For a tolerance that depends on the result's dtype."""
        return self.ulps

    def unspecified(self, expected: Array, *inputs: Array) -> Array | bool:
        """Where in the first output any value is right, given the reference's."""
        return False

    def rows_in_use(self, output: int, *inputs: Array) -> int | None:
        """How many rows of an output have a meaning, if the others are spare capacity."""
        return None

    def updates(self, inputs: int) -> Mapping[int, int]:
        """For each output that the kernel writes only in part, the input that has the rest.

        Such an output is that input itself, like a KV cache, unless the caller gives another.
        """
        return {}

    def view(self, *inputs: Layout) -> Layout | None:
        """The result's layout in the first input's memory, if no kernel has to run."""
        return None

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        """Completes the user's tiling. What it leaves out takes `compute`'s defaults."""
        return given

    def shrink_tiling(
        self, tiling: Tiling, given: Tiling, overflow: BufferOverflow
    ) -> Tiling | None:
        """A smaller tiling to try after an overflow. It never changes what the user gave."""
        tile = tiling.get("tile", self.tiling_defaults.get("tile"))
        if "tile" in given or not isinstance(tile, int) or tile <= 32:
            return None
        smaller = int(tile / overflow.excess)
        multiple = 256 if smaller > 512 else 16
        return {**tiling, "tile": max(smaller // multiple * multiple, 16)}

    def tiling_space(self, chip: Chip, inputs: Sequence[Layout]) -> Mapping[str, Sequence[Any]]:
        """The values worth trying for each tiling key."""
        return {}

    def least_time_us(self, chip: Chip, inputs: Sequence[Layout], tiling: Tiling) -> float:
        """A time that the tiling cannot beat, for the tuner; infinite if it is illegal."""
        return 0.0

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        """Cases for `opcheck`. With none, it tries ragged shapes that are equal for all inputs."""
        return ()

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        """A `small`, a `large` and a `ragged` case, to run in the first of `dtypes`."""
        return {}

    def check_same_dtype(self, *inputs: Layout) -> None:
        for other in inputs[1:]:
            if other.dtype != inputs[0].dtype:
                raise invalid_tensor(
                    f"{self.name} got {inputs[0].dtype} and {other.dtype}; "
                    f"add a cast of the {other.dtype} input to {inputs[0].dtype}"
                )

    @cached_property
    def tiling_defaults(self) -> dict[str, Any]:
        parameters = _signature(self.compute).parameters.values()
        return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}

    @classmethod
    def input_parameters(cls) -> list[inspect.Parameter]:
        """Those of `infer`, or else of `compute`, whose last one is taken to be the output."""
        inferred, computed = _positional(cls.infer), _positional(cls.compute)
        if any(p.kind is not p.VAR_POSITIONAL for p in inferred) or not inferred:
            return inferred
        named = [p for p in computed if p.kind is not p.VAR_POSITIONAL]
        return (named[:-1] if named == computed else named) or inferred

    def operand_names(self, inputs: int, outputs: int) -> list[str]:
        named = [p.name for p in self.input_parameters() if p.kind is not p.VAR_POSITIONAL]
        names = [named[n] if n < len(named) else f"input{n}" for n in range(inputs)]
        return names + [
            f"out{n}" if outputs > 1 or "out" in names else "out" for n in range(outputs)
        ]

    def outputs_for(self, inputs: Sequence[Layout]) -> tuple[Layout, ...]:
        try:
            outputs: Any = self.infer(*inputs)
        except TypeError:
            _check_call(self, "input", self.infer, inputs, {})
            raise
        is_several = isinstance(outputs, Sequence) and not isinstance(outputs, Layout)
        layouts = tuple(outputs if is_several else [outputs])
        if not all(isinstance(layout, Layout) for layout in layouts):
            raise OpbaseError(
                f"the infer of {self.name} must give ob.Layout.dense(shape, dtype) for each "
                f"output, not {describe(outputs)}"
            )
        format = self.image_format(inputs)
        return tuple(
            each._replace(format=format) if (each.ndim, each.format) == (4, Format.ND) else each
            for each in layouts
        )

    def image_format(self, inputs: Sequence[Layout]) -> Format:
        """The format of the results with four axes, where `infer` names none."""
        images = [x for x in inputs if x and x.format.channel_axis and self.keeps_axes]
        for other in images[1:]:
            if other.format.channel_axis != images[0].format.channel_axis:
                raise invalid_tensor(
                    f"{self.name} got {images[0].format} and {other.format}, whose axes mean "
                    f"different things; add a format_cast to {images[0].format}"
                )
        return images[0].format if images else Format.ND

    def check_operands(self, inputs: int, outputs: int, tiling: Tiling) -> None:
        """Explains why `compute` does not take these, if it does not."""
        try:
            inspect.signature(self.compute).bind(*range(inputs + outputs), **tiling)
        except TypeError as error:
            raise OpbaseError(
                f"{self.name} got {inputs} input{'s' * (inputs != 1)} and has {outputs} "
                f"output{'s' * (outputs != 1)}, but its compute takes "
                f"{', '.join(p.name for p in _positional(self.compute))}: {error}"
            ) from None


def _signature(method: Any) -> inspect.Signature:
    """Each new shape asks again, so that of a class's method is worked out once."""
    if inspect.ismethod(method) and inspect.isfunction(method.__func__):
        return _signature_of_method(method.__func__)
    return _signature_of(method) if inspect.isfunction(method) else inspect.signature(method)


_signature_of = lru_cache(maxsize=1024)(inspect.signature)


@lru_cache(maxsize=1024)
def _signature_of_method(function: Any) -> inspect.Signature:
    return inspect.signature(MethodType(function, object()))


def _positional(method: Any) -> list[inspect.Parameter]:
    parameters = _signature(method).parameters.values()
    return [p for p in parameters if p.kind < p.KEYWORD_ONLY and p.name != "self"]


def _check_switches(operator: Operator, attrs: Mapping[str, Any]) -> None:
    """Any text, "no" included, would count as true."""
    for key, parameter in _signature(operator.init).parameters.items():
        if isinstance(parameter.default, bool) and attrs.get(key, False) not in (False, True):
            raise OpbaseError(f"{operator.name}: {key} must be true or false, not {attrs[key]!r}")


def _check_call(
    operator: Operator, kind: str, method: Any, args: Sequence[Any], named: Mapping[str, Any]
) -> None:
    signature = _signature(method)
    try:
        signature.bind(*args, **named)
    except TypeError as error:
        names = list(signature.parameters)
        stray = [key for key in named if key not in names]
        if stray:
            raise OpbaseError(f"{operator.name}: {unknown(kind, stray[0], names)}") from None
        raise OpbaseError(
            f"{operator.name} takes the {kind}s {', '.join(names)}: {error}"
        ) from None
