"""ONNX models with random weights, written as PyTorch's exporter writes them."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class Builder:
    """`b.Relu(x)` adds a node and gives its output. Arrays and numbers become initializers."""

    def __init__(self, opset=17):
        self.opset, self.rng = opset, np.random.default_rng(0)
        self.nodes, self.initializers, self.inputs = [], [], []

    def input(self, name, shape, dtype=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def weight(self, *shape, scale=None):
        scale = np.prod(shape[1:]) ** -0.5 if scale is None else scale
        return self.constant(self.rng.standard_normal(shape, np.float32) * np.float32(scale))

    def constant(self, values):
        if isinstance(values, str):
            return values
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.initializers.append(numpy_helper.from_array(array, f"w{len(self.initializers)}"))
        return self.initializers[-1].name

    def __getattr__(self, kind):
        def add(*inputs, outputs=1, **attrs):
            names = [f"{kind}{len(self.nodes)}_{n}" for n in range(outputs)]
            self.nodes.append(helper.make_node(kind, [*map(self.constant, inputs)], names, **attrs))
            return names[0] if outputs == 1 else names

        return add

    def model(self, **outputs):
        nodes = self.nodes + [helper.make_node("Identity", [v], [k]) for k, v in outputs.items()]
        declared = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(nodes, "network", self.inputs, declared, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def resnet(blocks=(3, 4, 6, 3), width=64, size=224, classes=1000, batch_norm=False):
    """ResNet-50 by default. Exporters usually fold batch norms into the convolutions."""
    b = Builder()

    def conv(x, channels, features, kernel, stride=1):
        weight = b.weight(features, channels, kernel, kernel)
        attrs = {"strides": [stride] * 2, "pads": [kernel // 2] * 4}
        if not batch_norm:
            return b.Conv(x, weight, b.weight(features, scale=0.1), **attrs)
        gain, variance = b.rng.uniform(0.5, 1.5, (2, features))
        shift, mean = b.rng.normal(0, 0.1, (2, features))
        return b.BatchNormalization(b.Conv(x, weight, **attrs), gain, shift, mean, variance)

    x = b.Relu(conv(b.input("image", ["batch", 3, size, size]), 3, width, 7, 2))
    x, channels = b.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), width
    for stage, count in enumerate(blocks):
        inner = width << stage
        for block in range(count):
            stride = 2 if stage and not block else 1
            y = b.Relu(conv(x, channels, inner, 1))
            y = conv(b.Relu(conv(y, inner, inner, 3, stride)), inner, 4 * inner, 1)
            shortcut = x if block else conv(x, channels, 4 * inner, 1, stride)
            x, channels = b.Relu(b.Add(y, shortcut)), 4 * inner
    x = b.Flatten(b.GlobalAveragePool(x))
    return b.model(logits=b.Gemm(x, b.weight(classes, channels), b.weight(classes), transB=1))


def encoder(layers=2, hidden=32, heads=2, vocabulary=100, embedding_scale=1.0):
    """BERT at opset 11: shape arithmetic, a -3.4e38 mask, and layer norm and GELU spelled out."""
    b = Builder(opset=11)
    ids, mask = (
        b.input(name, ["batch", "sequence"], TensorProto.INT64)
        for name in ("input_ids", "attention_mask")
    )

    def norm(x):
        centred = b.Sub(x, b.ReduceMean(x, axes=[-1]))
        deviation = b.Sqrt(b.Add(b.ReduceMean(b.Pow(centred, 2.0), axes=[-1]), 1e-12))
        return b.Add(b.Mul(b.Div(centred, deviation), b.weight(hidden)), b.weight(hidden))

    def dense(x, inputs=hidden, outputs=hidden):
        product = b.MatMul(x, b.weight(inputs, outputs, scale=inputs**-0.5))
        return b.Add(b.weight(outputs, scale=0.1), product)

    def size(x, axis):
        return b.Unsqueeze(b.Gather(b.Shape(x), axis), axes=[0])

    def regrouped(x, *last):
        return b.Reshape(x, b.Concat(size(x, 0), size(x, 1), last, axis=0))

    seen = b.Cast(b.Unsqueeze(mask, axes=[1, 2]), to=TensorProto.FLOAT)
    bias = b.Mul(b.Sub(1.0, seen), np.finfo(np.float32).min)
    positions = b.Gather(b.weight(512, hidden), b.Slice([range(512)], [0], size(ids, 1), [1]))
    x = norm(b.Add(b.Gather(b.weight(vocabulary, hidden, scale=embedding_scale), ids), positions))
    for _ in range(layers):
        q, k, v = (
            b.Transpose(regrouped(dense(x), heads, -1), perm=perm)
            for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        shares = b.Softmax(b.Add(b.Div(b.MatMul(q, k), (hidden / heads) ** 0.5), bias), axis=3)
        mixed = regrouped(b.Transpose(b.MatMul(shares, v), perm=[0, 2, 1, 3]), hidden)
        x = norm(b.Add(dense(mixed), x))
        y = dense(x, hidden, 4 * hidden)
        y = b.Mul(b.Mul(y, b.Add(b.Erf(b.Div(y, 2**0.5)), 1.0)), 0.5)
        x = norm(b.Add(dense(y, 4 * hidden, hidden), x))
    return b.model(hidden_state=x)
