"""The suite for the search: five published architectures, with seeded weights."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from suite import Entry


class Network:
    """Batch normalization is left out, as an export folds it into the convolutions."""

    def __init__(self, *shape):
        self.shape, self.nodes, self.weights = shape, [], []
        self.random = np.random.default_rng(0)

    def op(self, kind, *inputs, **attributes):
        name = f"{kind.lower()}{len(self.nodes)}"
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def normal(self, *shape, terms):
        return self.random.standard_normal(shape, np.float32) * np.float32((2 / terms) ** 0.5)

    def conv(self, x, channels, filters, window, strides=None, dilation=1):
        weights = self.normal(filters, channels, *window, terms=channels * np.prod(window))
        return self.op(
            "Conv",
            x,
            weights,
            self.normal(filters, terms=200),
            strides=strides or [1] * len(window),
            dilations=[dilation] * len(window),
            pads=[taps // 2 * dilation for taps in window] * 2,
        )

    def enlarge(self, x, channels, filters, taps=4, stride=2, pad=1, **more):
        weights = self.normal(channels, filters, taps, taps, terms=channels * (taps / stride) ** 2)
        bias = self.normal(filters, terms=200)
        return self.op(
            "ConvTranspose", x, weights, bias, strides=[stride] * 2, pads=[pad] * 4, **more
        )

    def dense(self, x, inputs, outputs):
        weights = self.normal(inputs, outputs, terms=inputs)
        return self.op("Gemm", x, weights, self.normal(outputs, terms=200))

    def model(self):
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.shape)
        y = helper.make_tensor_value_info(self.nodes[-1].name, onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "network", [x], [y], self.weights)
        model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
        return onnx.shape_inference.infer_shapes(model)


def dcgan():
    net = Network(16, 100, 1, 1)
    x = net.enlarge("x", 100, 512, stride=1, pad=0)
    for channels, filters in ((512, 256), (256, 128), (128, 64), (64, 3)):
        x = net.enlarge(net.op("Relu", x), channels, filters)
    net.op("Tanh", x)
    return net


def infogan():
    """The generator for 32×32 faces."""
    net = Network(16, 228)
    x = net.op("Reshape", net.op("Relu", net.dense("x", 228, 1792)), np.int64([-1, 448, 2, 2]))
    for channels, filters in ((448, 256), (256, 128), (128, 64)):
        x = net.op("Relu", net.enlarge(x, channels, filters))
    net.op("Tanh", net.enlarge(x, 64, 3))
    return net


def fsrcnn():
    """Enlarges three times."""
    net, x = Network(1, 1, 128, 128), "x"
    for channels, filters, taps in ((1, 56, 5), (56, 12, 1), *[(12, 12, 3)] * 4, (12, 56, 1)):
        slopes = net.normal(filters, 1, 1, terms=50)
        x = net.op("PRelu", net.conv(x, channels, filters, [taps] * 2), slopes)
    net.enlarge(x, 56, 1, taps=9, stride=3, pad=4, output_padding=[2, 2])
    return net


def csrnet():
    net, x, channels = Network(1, 3, 224, 224), "x", 3
    blocks = ([64] * 2, [128] * 2, [256] * 3, [512] * 3, [512, 512, 512, 256, 128, 64])
    for number, block in enumerate(blocks):
        for filters in block:
            x = net.op("Relu", net.conv(x, channels, filters, [3, 3], dilation=1 + (number == 4)))
            channels = filters
        if number < 3:
            x = net.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    net.conv(x, 64, 1, [1, 1])
    return net


def resnet3d18():
    net, channels = Network(1, 3, 16, 112, 112), 64
    x = net.op("Relu", net.conv("x", 3, 64, [3, 7, 7], [1, 2, 2]))
    for filters in (64, 64, 128, 128, 256, 256, 512, 512):
        strides = [filters // channels] * 3
        y = net.op("Relu", net.conv(x, channels, filters, [3] * 3, strides))
        y = net.conv(y, filters, filters, [3] * 3)
        shortcut = x if filters == channels else net.conv(x, channels, filters, [1] * 3, strides)
        x, channels = net.op("Relu", net.op("Add", y, shortcut)), filters
    net.dense(net.op("Flatten", net.op("GlobalAveragePool", x)), 512, 400)
    return net


def noise(path):
    dims = onnx.load(path).graph.input[0].type.tensor_type.shape.dim
    return {"x": np.random.default_rng(1).standard_normal([d.dim_value for d in dims], np.float32)}


SEARCHED = {
    make.__name__: Entry(lambda path, make=make: onnx.save(make().model(), path), noise)
    for make in (dcgan, infogan, fsrcnn, csrnet, resnet3d18)
}
