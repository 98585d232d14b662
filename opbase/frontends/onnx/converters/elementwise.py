"""Arithmetic, comparisons, logic, activations and casts."""

from functools import reduce

import numpy as np

from opbase.core.dtypes import DType
from opbase.frontends.launching import launch
from opbase.frontends.onnx.file import Constant, numpy_dtype
from opbase.frontends.onnx.node import Site, converts
from opbase.frontends.onnx.precision import device_dtype, narrowed
from opbase.frontends.onnx.values import Unsupported, Value, cast
from opbase.runtime.memory.tensor import Tensor

_UNARY = {
    **{kind: kind.lower() for kind in ("Abs", "Cos", "Erf", "Exp", "Log", "Mish", "Neg")},
    **{kind: kind.lower() for kind in ("Floor", "Relu", "Round", "Sigmoid", "Sin", "Tanh")},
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
_LOGIC = {"And": "logical_and", "Or": "logical_or", "Xor": "not_equal"}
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
    number: float = narrowed(value.read(), dtype).item()
    return number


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
        quotient = launch("div", site.tensor(0, DType.FLOAT32), site.tensor(1, DType.FLOAT32))
        return cast(quotient, site.dtype(0))
    dtype = max(held_dtype(site, 0), held_dtype(site, 1), key=lambda each: each.itemsize)
    for position in (1, 0) if name in ("add", "mul") else (1,):
        if (scalar := _scalar(site, position, dtype)) is not None:
            return keep_wide(site, launch(name, site.tensor(1 - position, dtype), scalar=scalar))
    result = launch(name, site.tensor(0, dtype), site.tensor(1, dtype))
    if result.dtype is DType.BOOL or any(isinstance(site.value(n), Constant) for n in (0, 1)):
        return keep_wide(site, result)
    return cast(result, site.dtype(0))


@converts("Pow")
def power(site: Site) -> Tensor:
    x = site.tensor(0, DType.FLOAT32)
    exponent = _scalar(site, 1, DType.FLOAT32)
    if exponent is None:
        result = launch("pow", x, site.tensor(1, DType.FLOAT32))
    else:
        result = launch("mul", x, x) if exponent == 2 else launch("pow", x, scalar=exponent)
    if site.dtype(0).is_float:
        return keep_wide(site, result)
    return cast(launch("round", result), site.dtype(0))


@converts(*_VARIADIC)
def variadic(site: Site) -> Tensor:
    name, count = _VARIADIC[site.node.kind], len(site.node.inputs)
    result = reduce(lambda a, b: launch(name, a, b), map(site.tensor, range(count)))
    return launch("div", result, scalar=count) if site.node.kind == "Mean" else result


@converts(*_LOGIC)
def logic(site: Site) -> Tensor:
    return launch(_LOGIC[site.node.kind], site.tensor(0), site.tensor(1))


@converts("Not")
def logical_not(site: Site) -> Tensor:
    return launch("logical_not", site.tensor(0))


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
            bounds[key] = narrowed(np.array(bound), x.dtype, headroom=1).item()
        elif site.has(position):
            x = launch(name, x, site.tensor(position, x.dtype))
    return keep_wide(site, launch("clip", x, **bounds) if bounds else x)


@converts("Gelu")
def gelu(site: Site) -> Tensor:
    return launch("gelu", site.tensor(0), approximate=site.attrs.get("approximate", "none"))


@converts("Swish", alpha=[1.0])
def swish(site: Site) -> Tensor:
    return launch("silu", site.tensor(0))


def _by_sign(x: Tensor, negative: Tensor) -> Tensor:
    return launch("where", launch("less", x, scalar=0), negative, x)


@converts("LeakyRelu")
def leaky_relu(site: Site) -> Tensor:
    x = site.tensor(0)
    return _by_sign(x, launch("mul", x, scalar=site.attrs.get("alpha", 0.01)))


@converts("PRelu")
def prelu(site: Site) -> Tensor:
    x = site.tensor(0)
    return _by_sign(x, launch("mul", x, site.tensor(1)))


def _elu(x: Tensor, alpha: float) -> Tensor:
    return _by_sign(x, launch("mul", launch("sub", launch("exp", x), scalar=1), scalar=alpha))


@converts("Elu")
def elu(site: Site) -> Tensor:
    return _elu(site.tensor(0), site.attrs.get("alpha", 1.0))


@converts("Selu")
def selu(site: Site) -> Tensor:
    unscaled = _elu(site.tensor(0), site.attrs.get("alpha", 1.67326319))
    return launch("mul", unscaled, scalar=site.attrs.get("gamma", 1.05070102))


@converts("Softsign")
def softsign(site: Site) -> Tensor:
    x = site.tensor(0)
    return launch("div", x, launch("add", launch("abs", x), scalar=1))


@converts("Ceil")
def ceil(site: Site) -> Tensor:
    return launch("neg", launch("floor", launch("neg", site.tensor(0))))


@converts("Softplus")
def softplus(site: Site) -> Tensor:
    x = site.tensor(0)
    decay = launch("exp", launch("neg", launch("abs", x)))
    return launch("add", launch("relu", x), launch("log", launch("add", decay, scalar=1)))


@converts("HardSigmoid", "HardSwish")
def hard_sigmoid(site: Site) -> Tensor:
    x, is_swish = site.tensor(0), site.node.kind == "HardSwish"
    scaled = launch("mul", x, scalar=1 / 6 if is_swish else site.attrs.get("alpha", 0.2))
    gate = launch("clip", launch("add", scaled, scalar=site.attrs.get("beta", 0.5)), min=0, max=1)
    return launch("mul", x, gate) if is_swish else gate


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
