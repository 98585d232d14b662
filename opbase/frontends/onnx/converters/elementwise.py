"""Arithmetic, comparisons, logic, activations and casts."""

from functools import reduce

import numpy as np

from opbase.core.dtypes import DType
from opbase.frontends.onnx.file import STEERING_ELEMENTS, Constant, numpy_dtype
from opbase.frontends.onnx.node import Site, converts
from opbase.frontends.onnx.precision import MASKED, device_dtype, narrowed
from opbase.frontends.onnx.values import Unsupported, Value
from opbase.ops.decompositions.calls import cast, launch
from opbase.ops.templates.vector import holds
from opbase.runtime.memory.tensor import Tensor

_UNARY = {
    **{kind: kind.lower() for kind in ("Abs", "Cos", "Erf", "Exp", "Log", "Mish", "Neg")},
    **{kind: kind.lower() for kind in ("Floor", "Relu", "Round", "Sigmoid", "Sin", "Tanh")},
    **{kind: kind.lower() for kind in ("Ceil", "Sign", "Tan", "Sinh", "Cosh", "Softplus")},
    **{kind: kind.lower() for kind in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")},
    "HardSwish": "hardswish",
    "Not": "logical_not",
    "BitwiseNot": "bitwise_not",
}
_BINARY = {
    **{kind: kind.lower() for kind in ("Add", "Sub", "Mul", "Div")},
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
}
_VARIADIC = {"Sum": "add", "Mean": "add", "Max": "maximum", "Min": "minimum"}
_PAIRWISE = {
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "not_equal",
    "PRelu": "prelu",
    **{f"Bitwise{kind}": f"bitwise_{kind.lower()}" for kind in ("And", "Or", "Xor")},
}
_HALVES = (DType.FLOAT16, DType.BFLOAT16)


def held_dtype(site: Site, position: int) -> DType:
    """float32 for a value that is widened, and otherwise its own dtype."""
    return DType.FLOAT32 if site.name(position) in site.values.widened else site.dtype(position)


def keep_wide(site: Site, result: Tensor, output: int = 0) -> Tensor:
    """Squares overflow half precision, so they stay in float32 until they meet another tensor."""
    own = site.dtype(0)
    if result.dtype is DType.FLOAT32 and own in _HALVES:
        site.values.widened[site.node.outputs[output]] = own
    return result


def _squaring_dtype(site: Site) -> DType:
    return DType.FLOAT32 if site.dtype(0).is_float else site.dtype(0)


def _scalar(site: Site, position: int, dtype: DType) -> float | None:
    value = site.value(position)
    if not isinstance(value, Constant) or value.size != 1:
        return None
    if len(value.shape) > len(site.shape(1 - position)):
        return None
    number: float = value.read().item()
    # An epsilon and a mask's value adapt to half precision. Other numbers keep their value.
    kind = site.node.kind
    is_mask = number <= MASKED and kind in ("Add", "Mul")
    is_plain = holds(dtype, number) and (kind == "Add" or not _is_tiny(number, dtype))
    return (
        narrowed(value.read(), dtype).item() if dtype.is_float and (is_mask or is_plain) else number
    )


def _is_tiny(number: float, dtype: DType) -> bool:
    return dtype.is_float and abs(number) < dtype.finfo.smallest_normal


def _dtype_for(site: Site, position: int) -> DType:
    """float32 also for a few numbers, such as a divisor for each channel, that need its range."""
    value, dtype = site.value(position), held_dtype(site, position)
    if dtype in _HALVES and isinstance(value, Constant) and value.size <= STEERING_ELEMENTS:
        is_scalar = position == 1 and _scalar(site, 1, dtype) is not None
        numbers = [] if is_scalar else value.read().ravel().tolist()
        if any(x > MASKED and (not holds(dtype, x) or (x and _is_tiny(x, dtype))) for x in numbers):
            return DType.FLOAT32
    return dtype


@converts(*_UNARY)
def unary(site: Site) -> Tensor:
    return launch(_UNARY[site.node.kind], site.tensor(0))


@converts("Sqrt", "Reciprocal")
def step_of_a_norm(site: Site) -> Tensor:
    return keep_wide(site, launch(site.node.kind.lower(), site.tensor(0, held_dtype(site, 0))))


@converts(*_BINARY)
def binary(site: Site) -> Tensor:
    name = _BINARY[site.node.kind]
    if name == "mul" and site.name(0) == site.name(1):
        x = site.tensor(0, _squaring_dtype(site))
        return keep_wide(site, launch("mul", x, x))
    if name == "div" and not site.dtype(0).is_float:
        name = "trunc_divide"
    dtype = max(_dtype_for(site, 0), _dtype_for(site, 1), key=lambda each: each.itemsize)
    for position in (1, 0) if name in ("add", "mul") else (1,):
        if (scalar := _scalar(site, position, dtype)) is not None:
            return keep_wide(site, launch(name, site.tensor(1 - position, dtype), scalar=scalar))
    result = launch(name, site.tensor(0, dtype), site.tensor(1, dtype))
    if result.dtype is DType.BOOL or any(isinstance(site.value(n), Constant) for n in (0, 1)):
        return keep_wide(site, result)
    return cast(result, site.dtype(0))


@converts("Pow")
def power(site: Site) -> Tensor:
    if not (site.dtype(0).is_float or site.dtype(1).is_float):
        return launch("pow", site.tensor(0), site.tensor(1, site.dtype(0)))
    if not site.dtype(0).is_float:
        if site.scalar(1) is None or site.scalar(1) % 1:
            raise Unsupported("an integer to a float power is not exact without float64")
        return launch("pow", site.tensor(0), scalar=int(site.scalar(1)))
    x = site.tensor(0, DType.FLOAT32)
    exponent = _scalar(site, 1, DType.FLOAT32)
    if exponent is None:
        result = launch("pow", x, site.tensor(1, DType.FLOAT32))
    else:
        result = launch("mul", x, x) if exponent == 2 else launch("pow", x, scalar=exponent)
    return keep_wide(site, result)


@converts("Mod")
def modulo(site: Site) -> Tensor:
    return launch("fmod" if site.attrs.get("fmod") else "remainder", site.tensor(0), site.tensor(1))


@converts("BitShift")
def shift(site: Site) -> Tensor:
    return launch(f"shift_{site.attrs['direction'].lower()}", site.tensor(0), site.tensor(1))


@converts(*_VARIADIC)
def variadic(site: Site) -> Tensor:
    name, count = _VARIADIC[site.node.kind], len(site.node.inputs)
    # A partial sum can overflow half precision where the result does not.
    is_partial = site.node.kind == "Mean" or (site.node.kind == "Sum" and count > 2)
    dtype = DType.FLOAT32 if is_partial and site.dtype(0) in _HALVES else None
    terms = (site.tensor(position, dtype) for position in range(count))
    result = reduce(lambda a, b: launch(name, a, b), terms)
    result = launch("div", result, scalar=count) if site.node.kind == "Mean" else result
    return cast(result, site.dtype(0))


@converts(*_PAIRWISE)
def pairwise(site: Site) -> Tensor:
    return launch(_PAIRWISE[site.node.kind], site.tensor(0), site.tensor(1))


@converts("IsInf", detect_negative=[1], detect_positive=[1])
def is_inf(site: Site) -> Tensor:
    return launch("is_inf", site.tensor(0))


@converts("NanToZero")
def nan_to_zero(site: Site) -> Tensor:
    return launch("nan_to_num", site.tensor(0), posinf=np.inf, neginf=-np.inf)


@converts("IsNaN")
def is_nan(site: Site) -> Tensor:
    x = site.tensor(0)
    return launch("not_equal", x, x)


@converts("Where")
def where(site: Site) -> Tensor:
    return launch("where", site.tensor(0), site.tensor(1), site.tensor(2))


@converts("Clip")
def clip(site: Site) -> Tensor:
    x = site.tensor(0, held_dtype(site, 0))
    bounds = {}
    for position, key, name in ((1, "min", "maximum"), (2, "max", "minimum")):
        bound = site.scalar(position) if site.has(position) else site.attrs.get(key)
        if bound is not None:
            is_lowest = key == "min" and x.dtype.is_float and -np.inf < bound < x.dtype.finfo.min
            bounds[key] = float(x.dtype.finfo.min) if is_lowest else bound
        elif site.has(position):
            x = launch(name, x, site.tensor(position, x.dtype))
    return keep_wide(site, launch("clip", x, **bounds) if bounds else x)


@converts("Gelu")
def gelu(site: Site) -> Tensor:
    return launch("gelu", site.tensor(0), approximate=site.attrs.get("approximate", "none"))


@converts("Swish", alpha=[1.0])
def swish(site: Site) -> Tensor:
    return launch("silu", site.tensor(0))


@converts("LeakyRelu")
def leaky_relu(site: Site) -> Tensor:
    return launch("leaky_relu", site.tensor(0), slope=site.attrs.get("alpha", 0.01))


@converts("Elu", "Selu", "Celu")
def elu(site: Site) -> Tensor:
    alpha, scale = (1.67326319, 1.05070102) if site.node.kind == "Selu" else (1.0, 1.0)
    alpha, scale = site.attrs.get("alpha", alpha), site.attrs.get("gamma", scale)
    input_scale = 1 / alpha if site.node.kind == "Celu" else 1
    return launch("elu", site.tensor(0), alpha=alpha, scale=scale, input_scale=input_scale)


@converts("Softsign")
def softsign(site: Site) -> Tensor:
    x = site.tensor(0)
    return launch("div", x, launch("add", launch("abs", x), scalar=1))


@converts("HardSigmoid")
def hard_sigmoid(site: Site) -> Tensor:
    alpha, beta = site.attrs.get("alpha", 0.2), site.attrs.get("beta", 0.5)
    return launch("hardsigmoid", site.tensor(0), alpha=alpha, beta=beta)


@converts("Cast")
def cast_to(site: Site) -> Tensor:
    dtype = device_dtype(numpy_dtype(site.attrs["to"]), site.values.floats)
    if dtype in _HALVES and site.name(0) in site.values.accumulators:
        site.values.widened[site.node.outputs[0]] = dtype
        return site.tensor(0, DType.FLOAT32)
    return site.tensor(0, dtype)


@converts("CastLike")
def cast_like(site: Site) -> Tensor:
    return site.tensor(0, site.dtype(1))


@converts("Identity")
def identity(site: Site) -> Tensor:
    return site.tensor(0)


@converts("Dropout")
def dropout(site: Site) -> list[Value]:
    if site.setting("training_mode", 2, False) and site.setting("ratio", 1, 0.5):
        raise Unsupported("it is in training mode; export the model for inference")
    return [site.tensor(0), Constant.of(np.broadcast_to(True, site.shape(0)))]
