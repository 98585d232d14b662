"""Constants and elementwise operations. What is known of indices and masks is carried along."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import DType
from opbase.frontends.triton.translate import scalars, vector
from opbase.frontends.triton.translate.linear import Box, Linear
from opbase.frontends.triton.translate.merging import selected_pointer
from opbase.frontends.triton.translate.translator import Translator, translates
from opbase.frontends.triton.translate.values import (
    DTYPES,
    Pointer,
    Scalar,
    Tensor,
    Unsupported,
    Value,
    as_scalar,
    as_tensor,
)
from opbase.frontends.triton.ttir import Op, parse_type
from opbase.tile.ir import expr
from opbase.tile.ir.nodes import Compute
from opbase.tile.language.builder import current

_CONVERSIONS = [
    "extf",
    "truncf",
    "extsi",
    "extui",
    "trunci",
    "sitofp",
    "uitofp",
    "fptosi",
    "fptoui",
    "index_cast",
    "index_castui",
    "bitcast",
]
_INDEX_ARITHMETIC = ("addi", "subi", "muli")


@translates("arith.constant", "ub.poison")
def _constant(_: Translator, op: Op) -> Value:
    literal = op.text.split(" : ")[0].strip().removeprefix("dense<").removesuffix(">")
    kind = op.type if " : " in op.text else parse_type("i1")
    dtype = DTYPES[kind.element]
    if kind.is_pointer:
        return Pointer((), 0, dtype)
    if literal.startswith(("[", '"')):
        raise Unsupported("a constant tile with several values has no translation")
    value: Scalar
    if literal.startswith("0x") and dtype.is_float:
        value = np.array(int(literal, 16), f"u{dtype.itemsize}").view(dtype.numpy).item()
    elif dtype.is_float:
        value = scalars.rounded(float(literal or 0), dtype)
    else:
        value = int(literal == "true" if dtype is DType.BOOL else literal or 0)
    return value if kind.shape is None else Tensor.filled(value, kind.shape, dtype)


@translates("tt.get_program_id")
def _program_id(t: Translator, op: Op) -> Scalar:
    return t.program_ids["xyz".index(op.keyword)]


@translates("tt.get_num_programs")
def _program_count(t: Translator, op: Op) -> Scalar:
    return t.grid["xyz".index(op.keyword)]


@translates("tt.make_range")
def _range(_: Translator, op: Op) -> Tensor:
    start = int(op.attribute("start"))
    return arange(int(op.attribute("end")) - start, start)


def arange(length: int, start: int = 0) -> Tensor:
    linear = Linear(start, (((length, int(length > 1)),),))
    return Tensor((length,), tk.i32, lambda: tk.arange(length, tk.i32, start), linear=linear)


def function_of(op: Op) -> str:
    """A libdevice symbol, such as `__hmf_fast_exp_fp32`, also names its type and its precision."""
    if op.name != "tt.extern_elementwise":
        return op.name.partition(".")[2]
    name = op.attribute("symbol").removeprefix("__hmf_").removeprefix("fast_")
    name = re.sub(r"(_rn)?_(fp|bf|i|u)\d+$|D[hb]$", "", name)
    return name if name in vector.INSTRUCTIONS else name.removesuffix("f")


def _apply(
    operands: Sequence[Value], dtype: DType, result: DType, on_scalars: Callable[..., Scalar],
    on_tiles: Callable[..., tk.View],
) -> Value:  # fmt: skip
    """The result, not yet computed if it is a tensor."""
    tensors = [each for each in operands if isinstance(each, Tensor)]
    if all(tensor.uniform is not None for tensor in tensors):
        numbers = [x.uniform if isinstance(x, Tensor) else x for x in operands]
        value = on_scalars(*numbers)
        if value is None:
            value = as_scalar(on_tiles(tk.full(tk.UB(), (1,), numbers[0], dtype), *numbers[1:]))
        value = int(value) if isinstance(value, bool | expr.Truth) else value
        return Tensor.filled(value, tensors[0].shape, result) if tensors else value
    shape = tensors[0].shape
    varies = tuple(any(x.varies_along(axis) for x in tensors) for axis in range(len(shape)))

    def make() -> tk.View:
        return on_tiles(*[x.operand() if isinstance(x, Tensor) else x for x in operands])

    return Tensor(shape, result, make, varies=varies)


def _now(t: Translator, op: Op, value: Value) -> Value:
    """Computes a tensor here, unless all that its users need may be known without it."""
    if not isinstance(value, Tensor) or value.uniform is not None:
        return value
    if value.linear or value.box or value.in_l0c is not None:
        return value
    return t.result(op, value.make(), value.shape)


def _plainly(name: str, operands: Sequence[Value], dtype: DType, result: DType) -> Value:
    return _apply(
        operands, dtype, result,
        lambda *numbers: scalars.arithmetic(name, [*numbers], dtype),
        lambda *tiles: vector.arithmetic(name, tiles, dtype, result),
    )  # fmt: skip


def arithmetic(
    name: str, operands: Sequence[Value], dtype: DType, result: DType | None = None
) -> Value:
    value = _plainly(name, operands, dtype, dtype if result is None else result)
    if isinstance(value, Tensor) and value.uniform is None and len(operands) == 2:
        a, b = (as_tensor(each, value.shape, dtype) for each in operands)
        if dtype is DType.BOOL and name == "andi" and (a.box or b.box):
            value.box = a.box.intersection(b.box) if a.box and b.box else a.box or b.box
            value.is_box = a.is_box and b.is_box
        elif dtype.bits >= 32 and name in _INDEX_ARITHMETIC:
            _follow_index(value, name, a, b)
    return value


def _follow_index(result: Tensor, name: str, a: Tensor, b: Tensor) -> None:
    if not (a.linear or b.linear):
        return
    zero, dtype = Linear.uniform(0, result.shape), result.dtype
    a, b = (b, a) if name == "muli" and b.uniform is None else (a, b)
    rest, other = (x.rest if x.linear else x for x in (a, b))
    if name == "muli":
        linear = a.linear.times(b.uniform) if a.linear else None
        rest = rest and _plainly(name, [rest, b], dtype, dtype)
    else:
        linear = (a.linear or zero).plus((b.linear or zero).times(1 - 2 * (name == "subi")) or zero)
        if other is not None:
            is_alone = rest is None and name == "addi"
            rest = other if is_alone else _plainly(name, [rest or 0, other], dtype, dtype)
    if linear is not None and linear.reach < 1 << result.dtype.bits - 1:
        result.linear = linear._replace(start=scalars.wrapped(linear.start, result.dtype))
        result.rest = rest


@translates(
    *[f"{dialect}.{name}" for dialect in ("arith", "math") for name in vector.INSTRUCTIONS],
    *[f"arith.{name}" for name in scalars.AS_UNSIGNED],
    "tt.extern_elementwise", "tt.precise_sqrt", "tt.precise_divf", "tt.mulhiui", "tt.clampf",
)  # fmt: skip
def _arithmetic(t: Translator, op: Op, *operands: Value) -> Value:
    name, result = function_of(op), DTYPES[op.type.element]
    dtype = DTYPES[op.operand_types[0].element] if op.name == "tt.extern_elementwise" else result
    if name == "mulhiui" and dtype.bits != 32:
        raise Unsupported(f"tl.umulhi has no translation for {dtype}")
    if op.name == "tt.extern_elementwise":  # whose operands may differ in type
        operands = tuple(
            _converted("sitofp", x, x.dtype, dtype)
            if isinstance(x, Tensor) and dtype.is_float and x.dtype != dtype
            else x
            for x in operands
        )
    value = arithmetic(name, operands, dtype, result)
    if isinstance(value, Tensor) and value.uniform is None:
        _divide_index(t, op, value, *operands)
        value.make = _watching_for_scalar_loops(t, value.make, name)
    return _now(t, op, value)


def _divide_index(
    t: Translator, op: Op, result: Tensor, a: Value, b: Value = None, *_: Value
) -> None:
    """The compiler knows a divisor only if it is a constant of the kernel, and no argument."""
    if op.name not in ("arith.divsi", "arith.remsi") or not isinstance(a, Tensor):
        return
    maker = t.uses.inputs[op][1][0]
    is_constant = isinstance(maker, Op) and maker.name == "arith.constant" and isinstance(b, Tensor)
    if is_constant and a.linear is not None and a.is_linear and b.uniform > 0:
        result.linear = a.linear.divided(b.uniform, op.name == "arith.remsi")


def _watching_for_scalar_loops(
    t: Translator, make: Callable[[], tk.View], what: str
) -> Callable[[], tk.View]:
    def watched() -> tk.View:
        body = current().bodies[-1]
        before, tile = len(body), make()
        for each in body[before:]:
            if isinstance(each, Compute) and "scalar" in each.passes:
                kind: Any = "scalar compare" if what == "compare" else "scalar loop"
                each.passes = each.passes if t.is_slow(kind, what) else ("cast", "basic")
        return tile

    return watched


def comparison(predicate: str, a: Value, b: Value, dtype: DType) -> Value:
    def on_scalars(x: Scalar, y: Scalar) -> Scalar:
        if dtype.is_float and predicate not in ("oeq", "une", "olt", "ole", "ogt", "oge"):
            return None
        relation = scalars.COMPARISONS[predicate[-2:]]
        if predicate[0] == "u" and not dtype.is_float:
            x, y = scalars.unsigned(x, dtype), scalars.unsigned(y, dtype)
            if min(expr.low(x), expr.low(y)) < 0:  # of 64 bits
                return tk.select((x < 0) == (y < 0), *[relation(*p) for p in ((x, y), (y, x))])
        return relation(x, y)

    value = _apply(
        (a, b), dtype, tk.boolean, on_scalars, lambda *x: vector.comparison(predicate, x, dtype)
    )
    if isinstance(value, Tensor) and value.uniform is None and predicate[0] in "se":
        value.box = _box(predicate[-2:], *[as_tensor(x, value.shape, dtype) for x in (a, b)])
        value.is_box = value.box is not None
    return value


def _box(relation: str, a: Tensor, b: Tensor) -> Box | None:
    """A range against a scalar, along one axis."""
    if a.linear is None or b.linear is None or a.rest or b.rest:
        return None
    if relation == "eq":
        below, above = _box("le", a, b), _box("ge", a, b)
        return below.intersection(above) if below and above else None
    low, high = (a.linear, b.linear) if relation[0] == "l" else (b.linear, a.linear)
    difference = low.plus(high.times(-1) or high)
    if difference is None:
        return None
    return Box.where_negative(difference._replace(start=difference.start - (relation[1] == "e")))


@translates("arith.cmpi", "arith.cmpf")
def _comparison(t: Translator, op: Op, a: Value, b: Value) -> Value:
    value = comparison(op.keyword, a, b, DTYPES[op.type.element])
    if isinstance(value, Tensor) and value.uniform is None:
        value.make = _watching_for_scalar_loops(t, value.make, "compare")
    return _now(t, op, value)


def _converted(name: str, value: Value, source: DType, target: DType) -> Value:
    result = _apply(
        (value,), source, target,
        lambda number: scalars.conversion(name, number, source, target),
        lambda tile: vector.conversion(name, tile, target),
    )  # fmt: skip
    if not isinstance(result, Tensor) or result.uniform is not None:
        return result
    if name in ("extsi", "index_cast") and value.linear:
        result.linear = value.linear
        result.rest = value.rest and _converted(name, value.rest, source, target)
    elif name == "truncf":
        result.in_l0c = value.in_l0c
    return result


def as_int64(value: Value, dtype: DType) -> Value:
    return value if dtype is tk.i64 else _converted("extsi", value, dtype, tk.i64)


@translates(*[f"arith.{name}" for name in _CONVERSIONS], "tt.fp_to_fp")
def converted(t: Translator, op: Op, value: Value) -> Value:
    name, target = function_of(op), DTYPES[op.type.element]
    if "rounding = rtz" in op.text:
        name = "truncf_rtz"
    hints = [user.attribute("overflow_mode") for user in t.uses.users[op, 0]]
    if "saturate" in hints and name in ("trunci", "fptosi", "fptoui"):
        name += "_saturating"
    return _now(t, op, _converted(name, value, DTYPES[op.operand_types[0].element], target))


@translates("arith.select")
def _select(t: Translator, op: Op, condition: Value, a: Value, b: Value) -> Value:
    if isinstance(condition, Tensor) and condition.uniform is not None:
        condition = condition.uniform
    if isinstance(condition, int):
        return a if condition else b
    if isinstance(a, Pointer):
        return selected_pointer(condition, a, b, lambda x, y: _now(t, op, select(condition, x, y)))
    kind = parse_type(op.text.split(" : ")[-1].split(", ")[-1])  # after the condition's, if any
    return _now(t, op, select(condition, a, b, DTYPES[kind.element]))


def select(condition: Value, a: Value, b: Value, dtype: DType = tk.i64) -> Value:
    dtype = next((x.dtype for x in (a, b) if isinstance(x, Tensor)), dtype)

    def on_tiles(mask: Any, x: Any, y: Any) -> tk.View:
        like = next(each for each in (mask, x, y) if isinstance(each, tk.View))
        one = (1,) * like.ndim
        mask = mask if isinstance(mask, tk.View) else tk.full(tk.UB(), one, mask, tk.boolean)
        if not isinstance(x, tk.View) and not isinstance(y, tk.View):
            x = tk.full(tk.UB(), one, x, dtype)
        return tk.where(mask, x, y)

    return _apply((condition, a, b), tk.boolean, dtype, tk.select, on_tiles)
