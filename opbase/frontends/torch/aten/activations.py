"""Activations and softmax, forward and backward."""

from functools import partial

from opbase.core.dtypes import DType
from opbase.frontends.torch.aten.arguments import as_number, require, with_an_axis
from opbase.frontends.torch.aten.table import entry
from opbase.ops.decompositions.calls import cast, filled, launch, reshaped
from opbase.runtime.memory.tensor import Tensor


def _kernel(name: str, inputs: int, keys: str, *arguments: object) -> Tensor:
    """For a schema with the kernel's tensors first, and then its attributes, named in `keys`."""
    attrs = dict(zip(keys.split(), arguments[inputs:], strict=False))
    return launch(name, *arguments[:inputs], **attrs)  # type: ignore[arg-type]


for _name, _kernel_name, _inputs, _keys in (
    *[(each, each, 1, "") for each in ("relu", "silu", "mish", "hardswish", "hardsigmoid")],
    *[(f"{x}_backward", f"{x}_grad", 2, "") for x in ("silu", "mish", "hardswish", "tanh")],
    ("sigmoid_backward", "sigmoid_grad", 2, ""),
    ("leaky_relu", "leaky_relu", 1, "slope"),
    ("elu", "elu", 1, "alpha scale input_scale"),
    ("softplus", "softplus", 1, "beta threshold"),
    ("softplus_backward", "softplus_grad", 2, "beta threshold"),
    ("threshold_backward", "relu_grad", 2, "threshold"),
    ("hardtanh_backward", "clip_grad", 2, "min max"),
    ("_prelu_kernel", "prelu", 2, ""),
):
    entry(_name)(partial(_kernel, _kernel_name, _inputs, _keys))

entry("gelu")(lambda x, approximate: launch("gelu", x, approximate=approximate))
entry("celu")(lambda x, alpha: launch("elu", x, alpha=alpha, input_scale=1 / alpha))
entry("log_sigmoid_forward")(lambda x: (launch("log_sigmoid", x), filled([0], 0, x.dtype)))
entry("log_sigmoid_backward")(
    lambda g, x, _: launch("softplus_grad", g, x, beta=-1, threshold=1e30)
)


@entry("hardtanh")
def hardtanh(x: Tensor, low: float, high: float) -> Tensor:
    return launch("clip", x, min=as_number(low, x.dtype), max=as_number(high, x.dtype))


@entry("threshold")
def threshold(x: Tensor, limit: float, value: float) -> Tensor:
    limit, value = as_number(limit, x.dtype), as_number(value, x.dtype)
    return launch("threshold", x, threshold=limit, value=value)


@entry("gelu_backward")
def gelu_backward(grad: Tensor, x: Tensor, approximate: str) -> Tensor:
    return launch("gelu_tanh_grad" if approximate == "tanh" else "gelu_grad", grad, x)


@entry("leaky_relu_backward")
def leaky_relu_backward(grad: Tensor, x: Tensor, slope: float, is_result: bool) -> Tensor:
    require(slope >= 0 or not is_result, "a negative slope hides the sign of the input")
    return launch("leaky_relu_grad", grad, x, slope=slope)


@entry("hardsigmoid_backward")
def hardsigmoid_backward(grad: Tensor, x: Tensor) -> Tensor:
    return launch("clip_grad", grad, x, min=-3, max=3, scale=1 / 6)


@entry("elu_backward")
def elu_backward(
    grad: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor
) -> Tensor:
    require(alpha >= 0 or not is_result, "a negative alpha hides the sign of the input")
    name = "elu_grad_from_result" if is_result else "elu_grad"
    return launch(name, grad, x, alpha=alpha, scale=scale, input_scale=input_scale)


@entry("_prelu_kernel_backward")
def prelu_backward(grad: Tensor, x: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
    is_positive, below = launch("greater", x, scalar=0), launch("mul", grad, slope)
    for_slope = launch("masked_fill", is_positive, launch("mul", grad, x), value=0)
    return launch("where", is_positive, grad, below), for_slope


def _softmax(name: str, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return launch(name, cast(x, DType.FLOAT32) if half_to_float else x, axis=dim)


def _softmax_backward(name: str, grad: Tensor, y: Tensor, dim: int, dtype: DType | int) -> Tensor:
    result = reshaped(launch(name, with_an_axis(grad), with_an_axis(y), axis=dim), y.shape)
    return cast(result, dtype) if isinstance(dtype, DType) else result


for _name in ("softmax", "log_softmax"):
    entry(f"_{_name}")(partial(_softmax, _name))
    entry(f"_{_name}_backward_data")(partial(_softmax_backward, f"{_name}_grad"))
