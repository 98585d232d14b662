"""What each opcode computes. The first axis of every array runs over a batch of tasks."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opbase.core.dtypes import Array
from opbase.core.storage import pack, unpack
from opbase.tile.evaluate.im2col import im2col
from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.nodes import Compute


def _relu(x: Array) -> Any:
    return np.maximum(x, x.dtype.type(0))


def _rsqrt(x: Array) -> Any:
    return 1 / np.sqrt(x)


def _special(name: str) -> Callable[[Array], Any]:
    def apply(x: Array) -> Any:
        from scipy import special  # which is slow to load

        return getattr(special, name)(x)

    return apply


def _round_away(x: Array) -> Any:
    whole = np.trunc(x)
    return whole + np.sign(x) * (np.abs(x - whole) >= 0.5)


def _sum(x: Array, **where: Any) -> Any:
    return np.sum(x, dtype=x.dtype, **where)


def _take(op: Compute, values: Array, positions: Array) -> Any:
    width = values.shape[-1]
    if (outside := (positions < 0) | (positions >= width)).any():
        raise KernelError(
            f"index {positions[outside][0]} is out of range for tk.take, whose rows have size "
            f"{width}",
            source=op.source,
        )
    return np.take_along_axis(values, positions, -1)


def _argsort(_: Compute, values: Array) -> Any:
    rising = np.argsort(values[..., ::-1], axis=-1, kind="stable")
    return values.shape[-1] - 1 - rising[..., ::-1]


def _where(op: Compute, mask: Array, *values: Array) -> Any:
    dtype = op.writes[0].dtype.numpy
    first, second = (value.astype(dtype, copy=False) for value in values)
    return np.where(mask, first, second)


def _cast(op: Compute, x: Array) -> Any:
    """ml_dtypes does not convert between all of its own types."""
    return x if x.dtype.isbuiltin == 1 or op.writes[0].dtype.numpy.isbuiltin == 1 else np.float32(x)


def _bitcast(op: Compute, x: Array) -> Any:
    raw = np.ascontiguousarray(x).view(np.uint8)
    source, target = op.reads[0].dtype, op.writes[0].dtype
    if source.bits != target.bits:
        raw = pack(raw) if source.is_packed else unpack(raw) if target.is_packed else raw
    return raw.view(target.numpy)


_AS_IN_NUMPY = (
    "exp2", "log2", "log10", "log1p", "expm1", "ceil", "trunc", "tan", "sinh", "cosh", "cbrt",
    "fmax", "fmin", "fmod", "copysign", "hypot",
)  # fmt: skip
_INVERSES = ("atan", "asin", "acos", "asinh", "acosh", "atanh", "atan2")
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floor_div": np.floor_divide,
    "remainder": np.remainder,
    "neg": np.negative,
    "abs": np.abs,
    "relu": _relu,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": _rsqrt,
    "floor": np.floor,
    "rint": np.rint,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "equal": np.equal,
    "not_equal": np.not_equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "greater": np.greater,
    "greater_equal": np.greater_equal,
    "tanh": np.tanh,
    "erf": _special("erf"),
    "sin": np.sin,
    "cos": np.cos,
    "power": np.power,
    "maximum": np.maximum,
    "minimum": np.minimum,
    **{name: getattr(np, name) for name in _AS_IN_NUMPY},
    **{name: getattr(np, f"arc{name[1:]}") for name in _INVERSES},
    "round": _round_away,
    "erfc": _special("erfc"),
    "erfinv": _special("erfinv"),
    "lgamma": _special("gammaln"),
    "tgamma": _special("gamma"),
    "trunc_rem": np.fmod,
    "trunc_div": lambda a, b: (a - np.fmod(a, b)) // b,
}
REDUCTIONS: dict[str, Callable[..., Any]] = {
    "reduce_sum": _sum,
    "reduce_max": np.max,
    "reduce_min": np.min,
    "reduce_fmax": np.fmax.reduce,
    "reduce_fmin": np.fmin.reduce,
    "argmax": np.argmax,
}
# These take the instruction first. The result is converted to its destination's dtype.
_OTHERS: dict[str, Callable[..., Any]] = {
    "where": _where,
    "cast": _cast,
    "bitcast": _bitcast,
    "fill": lambda _, x: x,
    "transpose": lambda _, x: x,
    "gather": lambda _, x: x,
    "scatter": lambda _, x: x,
    "arange": lambda _, start, length: start + np.arange(length.flat[0]),
    "cumsum": lambda op, x: np.cumsum(x, op.attrs[0] + 1, x.dtype),
    "take": _take,
    "argsort": _argsort,
    "im2col": lambda op, *operands: im2col(*operands, flip=bool(op.attrs[0])),
}


def compute(op: Compute, operands: list[Array]) -> Any:
    if function := ELEMENTWISE.get(op.name):
        # Numbers among the operands take the tiles' dtype, as in a hardware register.
        dtype = op.reads[0].dtype.numpy
        return function(*[operand.astype(dtype, copy=False) for operand in operands])
    if function := REDUCTIONS.get(op.name):
        return function(operands[0], axis=op.attrs[0] + 1, keepdims=True)
    return _OTHERS[op.name](op, *operands)
