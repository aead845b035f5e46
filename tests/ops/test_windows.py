"""Convolutions and pools."""

import numpy as np
import pytest
from harness import check, normal, parse, reference, single
from spatial import floats, ints, refused


def random_window(seed):
    """A spatial shape, a kernel shape and attributes, on one to three axes."""
    rng = np.random.default_rng(seed)
    rank = seed % 3 + 1
    kernel = rng.integers(1, 4, rank)
    attributes = {
        "strides": rng.integers(1, 4, rank).tolist(),
        "dilations": rng.integers(1, 3, rank).tolist(),
        "pads": rng.integers(0, np.tile(kernel, 2)).tolist(),
    }
    return rng.integers(5, (300, 30, 10)[rank - 1], rank).tolist(), kernel.tolist(), attributes


@pytest.mark.parametrize("seed", range(18))
def test_convolutions(seed):
    space, kernel, attributes = random_window(seed)
    group = (1, 2, 6)[seed // 6]
    x, bias = normal(2, 6, *space), normal(18)
    check(*single("Conv", x, normal(18, 6 // group, *kernel), bias, group=group, **attributes))
    attributes["output_padding"] = [seed % stride for stride in attributes["strides"]]
    weights = normal(6, 18 // group, *kernel)
    check(*single("ConvTranspose", x, weights, bias, group=group, **attributes))


@pytest.mark.parametrize("seed", range(18))
def test_pools(seed):
    space, kernel, attributes = random_window(seed)
    attributes |= {"kernel_shape": kernel, "ceil_mode": seed % 2, "opset": 22}
    x = normal(2, 3, *space)
    check(*single("MaxPool", x.round(), outputs=2, storage_order=seed // 9, **attributes))
    check(*single("MaxPool", (x * 20).astype(np.int8), **attributes))
    check(*single("AveragePool", x, count_include_pad=seed // 9, **attributes))
    check(*single("LpPool", x, p=seed // 6 + 1, **attributes))


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_automatic_padding(auto_pad):
    x, options = normal(1, 2, 7, 8), {"auto_pad": auto_pad, "strides": [2, 1]}
    check(*single("Conv", x, normal(300, 2, 3, 2), **options))
    check(*single("ConvTranspose", x, normal(2, 3, 3, 2), **options))
    check(*single("AveragePool", x, kernel_shape=[2, 2], **options))


@pytest.mark.parametrize("output_shape", [[7], [8], [9], [10], [1, 3, 8]])
def test_conv_transpose_to_a_stated_shape(output_shape):
    operands = normal(1, 2, 4), normal(2, 3, 3)
    expected = reference(
        *single("ConvTranspose", *operands, strides=[2], output_shape=output_shape[-1:])
    )
    check(*single("ConvTranspose", *operands, strides=[2], output_shape=output_shape), expected)


def test_conv_on_four_axes_and_in_other_types():
    x, w = normal(1, 1, 2, 2, 2, 3).round(), normal(1, 1, 2, 2, 2, 2).round()
    sums = np.reshape([(x[..., i : i + 2] * w).sum() for i in (0, 1)], (1, 1, 1, 1, 1, 2))
    for dtype in (np.float16, np.float64):
        check(*single("Conv", x.astype(dtype), w.astype(dtype)), [sums.astype(dtype)])


def test_empty_operands():
    check(*single("Conv", normal(0, 2, 5), normal(3, 2, 2)), [normal(0, 3, 4)])
    no_channels = single("Conv", normal(1, 0, 2), normal(1, 0, 1), floats(3), constant=[1])
    check(*no_channels, [floats([[3, 3]])])
    check(*single("MaxPool", normal(1, 0, 5), kernel_shape=[2]), [normal(1, 0, 4)])


def test_windows_past_the_edge():
    x, window = floats([[1, 2, 3, 4, 5]]), {"kernel_shape": [2], "strides": [2], "ceil_mode": 1}
    model, feeds = single("AveragePool", x, count_include_pad=1, opset=22, **window)
    check(model, feeds, [floats([[1.5, 3.5, 5]])])
    check(*single("MaxPool", x, pads=[1, 1], opset=22, **window), [floats([[1, 3, 5]])])


def test_a_pool_sees_the_zeros_of_a_pad():
    model = parse(
        """g (float[1, 1, 4, 4] x) => (y) {
            padded = Pad(x, pads)
            y = MaxPool<kernel_shape = [3, 3], strides = [3, 3]>(padded)
        }""",
        pads=[0, 0, 1, 1] * 2,
    )
    check(model, {"x": -np.ones((1, 1, 4, 4), np.float32)}, [np.zeros((1, 1, 2, 2), np.float32)])


def test_a_huge_window_costs_only_what_it_covers():
    size = 2**31 - 1
    window = {"kernel_shape": [size], "pads": [size // 2] * 2}
    check(*single("AveragePool", floats([[1, 3]]), **window), [floats([[2, 2]])])


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
@pytest.mark.parametrize("space", [(5,), (3, 4), (2, 3, 4)])
def test_global_pools(op_type, space):
    model, feeds = single(op_type, normal(2, 3, *space))
    check(model, feeds)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    check(model, feeds)


def test_max_unpool_puts_maxima_back():
    window = {"kernel_shape": [2, 3], "strides": [2, 3], "pads": [1, 0, 1, 0]}
    pooled = reference(*single("MaxPool", normal(2, 3, 4, 6), outputs=2, **window))
    check(*single("MaxUnpool", *pooled, **window))


@pytest.mark.parametrize("seed", range(6))
def test_col2im_is_a_transposed_convolution_with_unit_weights(seed):
    space, kernel, attributes = random_window(seed)
    taps = np.prod(kernel)
    x, units = normal(2, taps, *space), np.eye(taps, dtype=np.float32).reshape(taps, 1, *kernel)
    expected = reference(*single("ConvTranspose", x, units, **attributes))
    image = expected[0].shape[2:]
    check(*single("Col2Im", x.reshape(2, taps, -1), image, kernel, **attributes), expected)


@pytest.mark.parametrize(("group", "offset_group"), [(1, 1), (2, 3), (3, 2)])
def test_deform_conv(group, offset_group):
    offsets, mask = 2 * normal(2, offset_group * 12, 9, 8), normal(2, offset_group * 6, 9, 8)
    operands = normal(2, 6, 9, 17), normal(6, 6 // group, 3, 2), offsets, normal(6), mask
    window = {"pads": [1, 0, 1, 0], "strides": [1, 2], "dilations": [1, 2]}
    groups = {"group": group, "offset_group": offset_group}
    check(*single("DeformConv", *operands, opset=19, **window, **groups))
    operands = normal(2, 30, 9, 17), normal(6, 30 // group, 3, 2), *operands[2:]
    check(*single("DeformConv", *operands, opset=19, **window, **groups))


@pytest.mark.parametrize("length", [0, 1, 9])
def test_causal_conv_continues_from_its_state(length):
    x, w, past = normal(2, 3, length), normal(3, 1, 3), normal(2, 3, 4)
    joined = np.concatenate([past, x], 2)
    y = sum(w[:, :, k] * joined[:, :, 2 * k : 2 * k + length] for k in range(3))
    model, feeds = single("CausalConvWithState", x, w, None, past, dilation=2, outputs=2, opset=29)
    check(model, feeds, [y, joined[:, :, -4:]])


X, W = normal(1, 2, 5), normal(4, 2, 3)


@pytest.mark.parametrize(
    ("message", "op_type", "inputs", "attributes"),
    [
        ("channels", "Conv", [X, normal(4, 3, 3)], {}),
        ("3 axes", "Conv", [X[0], W[0]], {}),
        ("0 groups", "Conv", [X, W], {"group": 0}),
        ("2 groups", "Conv", [X, normal(3, 1, 3)], {"group": 2}),
        ("but needs", "Conv", [X, W, normal(3)], {}),
        ("kernel_shape", "Conv", [X, W], {"kernel_shape": [2]}),
        ("strides", "Conv", [X, W], {"strides": [0]}),
        ("pads", "Conv", [X, W], {"pads": [-1, 0]}),
        ("does not fit", "Conv", [X, W], {"dilations": [3]}),
        ("is unknown", "Conv", [X, W], {"auto_pad": "SAME"}),
        ("channels", "ConvTranspose", [X, W], {}),
        ("would have shape", "ConvTranspose", [X, W[:2]], {"pads": [9, 9]}),
        ("but needs", "DeformConv", [X, W, normal(1, 3, 2)], {}),
        ("offset groups", "DeformConv", [X, W, normal(1, 9, 3)], {"offset_group": 3}),
        ("do not make an image", "Col2Im", [X, ints(5), ints(2)], {}),
        ("but needs", "CausalConvWithState", [X, W], {"outputs": 2}),
        ("kernel_shape", "MaxPool", [X], {}),
        ("kernel is empty", "AveragePool", [X], {"kernel_shape": [0]}),
        ("positive", "LpPool", [X], {"kernel_shape": [2], "p": 0}),
        ("index 2", "MaxUnpool", [normal(1, 1, 1), ints([[2]])], {"kernel_shape": [2]}),
    ],
)
def test_bad_operands_are_refused(message, op_type, inputs, attributes):
    refused(message, op_type, *inputs, opset=27, **attributes)
