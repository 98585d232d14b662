"""The cube unit's instruction."""

from operator import ge

from hwmodel.program.instructions import Pipe
from opbase.core.dtypes import DType
from opbase.core.errors import Status
from opbase.core.layout import ceil_div
from opbase.tile.ir import expr
from opbase.tile.ir.errors import CubeLacksDtype, KernelError, here
from opbase.tile.ir.expr import Int
from opbase.tile.ir.nodes import Compute, Mmad
from opbase.tile.language.builder import current
from opbase.tile.language.view import View, clipped

_MAX_SIZE = 4095


def accumulator_dtype(dtype: DType) -> DType:
    return DType.FLOAT32 if dtype.is_float else DType.INT32


def mmad(
    acc: View,
    a: View,
    b: View,
    *,
    init: Int | None = None,
    bias: View | None = None,
    hf32: bool = False,
    scales: tuple[View, View] | None = None,
) -> None:
    """`acc += a @ b`. Where `init` holds, `acc` starts from zero, or from a row of bias in L1.

    In the MX formats, `scales` are two matrices of E8M0 in L1, for `a` and for `b`, each with a
    value for every block of K.
    """
    chip = current().chip
    for view, space in ((acc, "L0C"), (a, "L0A"), (b, "L0B")):
        if view.space != space or view.ndim != 2:
            raise KernelError(f"mmad needs a matrix in {space}, not {view}")
    mode = "hf32" if hf32 and a.dtype is DType.FLOAT32 else a.dtype.label
    if mode not in chip.cube.depth:
        raise CubeLacksDtype(
            f"the cube unit of {chip.name} has no {mode}; cast to one of "
            f"{', '.join(chip.cube.depth)}",
            Status.INVALID_TENSOR,
        )
    if b.dtype != a.dtype or acc.dtype != accumulator_dtype(a.dtype):
        raise KernelError(
            f"mmad of {a} needs the same dtype in {b}, and {accumulator_dtype(a.dtype)} in L0C"
        )
    if bias is not None:
        _check_bias(bias, acc, b, init)
    (m, k), (other_k, n) = a.shape, b.shape
    fixed = isinstance(k, int) and isinstance(other_k, int)
    uneven = fixed and a.dims[1] != b.dims[0] and not (a.storage.allocated or b.storage.allocated)
    if uneven or a.dims[0] > acc.dims[0] or b.dims[1] > acc.dims[1]:
        raise KernelError(f"cannot multiply {a} by {b} into {acc}")
    if max(*a.dims, *b.dims) > _MAX_SIZE:
        raise KernelError(f"mmad takes sizes up to {_MAX_SIZE}, not {a} by {b}")
    m, n, k = expr.minimum(m, acc.shape[0]), expr.minimum(n, acc.shape[1]), expr.minimum(k, other_k)
    reads = (
        clipped(a, (m, k)),
        clipped(b, (k, n)),
        *([] if bias is None else [clipped(bias, (n,))]),
    )
    block = 0
    if scales is not None:
        block = _scale_block(a, b, scales, bias)
        blocks = expr.ceil_div(k, block)
        reads += (clipped(scales[0], (m, blocks)), clipped(scales[1], (blocks, n)))
    start = init if isinstance(init, expr.Expr) else int(init or 0)
    current().add(
        Mmad(
            here(),
            "mmad",
            Pipe.CUBE,
            reads,
            (clipped(acc, (m, n)),),
            (m, n, k),
            init=start,
            mode=mode,
            scale_block=block,
        )
    )


def _check_bias(bias: View, acc: View, b: View, init: Int | None) -> None:
    if bias.space != "L1" or bias.ndim != 1:
        raise KernelError(f"a bias is one row in L1, not {bias}")
    if init is None:
        raise KernelError("the accumulator starts from the bias, so say where with init=")
    is_short = isinstance(b.shape[1], int) and bias.dims[0] < b.dims[1] and not b.storage.allocated
    if is_short or (bias.dtype.is_float and not acc.dtype.is_float):
        raise KernelError(f"{bias} is no bias for {b.dims[1]} columns of {acc.dtype}")


def _scale_block(a: View, b: View, scales: tuple[View, View], bias: View | None) -> int:
    chip = current().chip
    if (block := chip.cube.scale_block) is None:
        raise CubeLacksDtype(
            f"the cube unit of {chip.name} has no MX formats; apply the scales in UB",
            Status.INVALID_TENSOR,
        )
    if not a.dtype.is_float or a.dtype.bits > 8 or bias is not None:
        raise KernelError(f"mmad takes scales with fp8 or fp4 and no bias, not with {a}")
    blocks = ceil_div(min(a.dims[1], b.dims[0]), block)
    for scale, shape in zip(scales, ((a.dims[0], blocks), (blocks, b.dims[1])), strict=True):
        fits = scale.ndim == 2 and all(map(ge, scale.dims, shape))
        if not fits or scale.space != "L1" or scale.dtype is not DType.FLOAT8_E8M0FNU:
            raise KernelError(f"mmad needs scales of {list(shape)} in E8M0 in L1, not {scale}")
    return block


def fill_l1(tile: View, value: Int | float) -> None:
    """The load pipe does it, at about the speed at which L1 is read."""
    current().add(
        Compute(
            here(), "fill", Pipe.MTE2, (), (tile,), tile.shape,
            operands=(value,), passes=(), itemsize=tile.dtype.nbytes(1), route="l1_to_l0a",
        )
    )  # fmt: skip
