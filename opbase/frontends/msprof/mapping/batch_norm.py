"""Batch norm, in the steps that the vendor's compilers make of it and fuse with convolutions."""

from math import prod

from opbase.core.layout import Layout
from opbase.frontends.msprof.mapping.convolution import filters_of, geometry_of, image_of
from opbase.frontends.msprof.mapping.rules import Call, call, call_for, floats, rule
from opbase.frontends.msprof.rows import Row


def _activations(row: Row, number: int = 0) -> tuple[Layout, Layout]:
    """An input with its channels on the second axis, and the shape of a statistic."""
    slot = row.input(number)
    if slot.format in ("NC1HWC0", "NHWC") or len(slot.shape) == 4:
        x = image_of(slot)
    else:
        x = slot.shaped(*slot.shape[:2], prod(slot.shape[2:]))
    return x, floats(x.shape[1])


@rule("BatchNorm")
def _whole(row: Row) -> Call:
    """In training it also gives the batch's statistics."""
    x, channel = _activations(row)
    return call("batch_norm_train", x, channel, channel) if row.output(3).shape else _inference(row)


@rule("BatchNormGrad")
def _whole_grad(row: Row) -> Call:
    x, channel = _activations(row)
    return call("batch_norm_grad", x, x, *[channel] * 3)


@rule("BNInfer")
def _inference(row: Row) -> Call:
    x, channel = _activations(row)
    return call("batch_norm", x, *[channel._replace(dtype=x.dtype)] * 4)


@rule("BNTrainingReduce")
def _reduce(row: Row) -> Call:
    return call("bn_training_reduce", _activations(row)[0])


@rule("BNTrainingUpdate FusionOp_BNTrainingUpdate*")
def _update(row: Row) -> Call:
    x, channel = _activations(row)
    residual = [x for slot in row.inputs[1:] if slot.shape == row.input(0).shape][:1]
    relu = "relu" in row.op_type.lower()
    return call("bn_training_update", x, *[channel] * 6, *residual, relu=relu)


@rule("BNTrainingUpdateGrad")
def _parameter_grads(row: Row) -> Call:
    x, channel = _activations(row)
    return call("bn_training_update_grad", x, x, channel, channel)


@rule("BNTrainingReduceGrad")
def _input_grad(row: Row) -> Call:
    x, channel = _activations(row)
    return call("bn_training_reduce_grad", x, x, *[channel] * 5)


@rule("FusionOp_Conv2D_BNTrainingReduce")
def _conv_and_reduce(row: Row) -> Call:
    conv = call_for(row._replace(op_type="Conv2D", inputs=row.inputs[:2]))
    return conv._replace(operator="conv2d_bn_reduce")


@rule("FusionOp_Conv2DBackpropInput*")
def _conv_grad_and_relu(row: Row) -> Call:
    conv, out = call_for(row._replace(op_type="Conv2DBackpropInput")), row.output()
    addends = [image_of(out) for slot in row.inputs[2:] if slot == out][:1]
    # Tiles have no masks of single bits. One value for each pixel is about as little to load.
    _, _, height, width = shape = image_of(out).shape
    mask = Layout(shape, out.dtype, (height * width, 0, width, 1))
    inputs = (*conv.inputs, mask, *addends)
    return conv._replace(operator="conv2d_grad_input_relu", inputs=inputs)


@rule("FusedDbnDw")
def _bn_and_weight_grads(row: Row) -> Call:
    x, (y, channel) = image_of(row.input(0)), _activations(row, 1)
    w = filters_of(row.output(1), x, y)
    return call(
        "bn_conv2d_grad_weight", x, y, y, *[channel] * 5, kernel_size=w.shape[2:],
        **geometry_of(x, w, y),
    )  # fmt: skip
