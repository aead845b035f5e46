"""Two kernels for 3×3 convolutions, which pad their output maps differently."""

import numpy as np
import onnx.parser

import graphkiln
from graphkiln import custom

# How these kernels see the built-in Conv. They are not offered a node with any other attribute.
conv = custom.define(
    "onnx::Conv(Tensor x, Tensor w, *, int[4] pads=0, int[2] kernel_shape=3) -> Tensor y"
)


def is_plain(w, pads):
    return w.shape[2:] == (3, 3) and pads == (0, 0, 0, 0)


def maps_apart(y, multiple):
    """Each output map starts at a multiple of this many elements."""
    batch, maps, height, width = y.shape
    step = -(-height * width // multiple) * multiple
    return {"y": custom.Layout((maps * step, step, width, 1), batch * maps * step, 4 * multiple)}


@conv.kernel(
    applies=lambda w, pads: is_plain(w, pads) and w.shape[1] < 8,
    layouts=lambda y: maps_apart(y, 4),
)
def tap_by_tap(x, w, y):
    height, width = y.shape[2:]
    y[...] = 0
    for i, j in np.ndindex(3, 3):
        y += np.einsum("nchw,mc->nmhw", x[:, :, i : i + height, j : j + width], w[:, :, i, j])


@conv.kernel(
    applies=is_plain,
    layouts=lambda y: maps_apart(y, 64),
    workspace=lambda x, y: x.dtype.itemsize * x.shape[0] * x.shape[1] * 9 * y.shape[2] * y.shape[3],
)
def by_patches(x, w, y, workspace):
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    patches = workspace.view(x.dtype).reshape(windows.shape)
    patches[...] = windows
    np.einsum("nchwij,mcij->nmhw", patches, w, out=y)


random = np.random.default_rng(0)
network = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18]>
    net (float[N, 3, 9, 9] x, float[8, 3, 3, 3] w1, float[4, 8, 3, 3] w2) => (float[N, 4, 5, 5] y) {
        first = Conv(x, w1)
        second = Conv(first, w2)
        y = Relu(second)
    }""")
shapes = {"x": (1, 3, 9, 9), "w1": (8, 3, 3, 3), "w2": (4, 8, 3, 3)}
feeds = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}

model = graphkiln.load(network)
for buffer in model.memory_plan(shapes).buffers:
    if buffer.kernel in ("tap_by_tap", "by_patches"):
        print(buffer.kernel, buffer.value or "workspace", buffer.bytes)

conv.remove()
expected = graphkiln.load(network).run(feeds)["y"]
print("agrees with the built-in kernel:", np.allclose(model.run(feeds)["y"], expected, atol=1e-4))
