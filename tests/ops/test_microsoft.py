"""The fused and quantized operators that ONNX Runtime's tools emit, against ONNX Runtime."""

import numpy as np
import pytest
from harness import assert_close, check, codes, fix_shapes, normal, reference, single
from onnx.helper import make_attribute

import graphkiln


def contrib(op, *inputs, **options):
    return single(f"com.microsoft.{op}", *inputs, **options)


def without_statistics(model, feeds):
    """Leaves out the mean and variance, which only training reads."""
    model.graph.node[0].output[1:3] = ["", ""]
    del model.graph.output[1:3]
    return model, feeds


X, GAMMA, BETA, BIAS = normal(2, 3, 12), *normal(3, 12)


@pytest.mark.parametrize("skip", [(2, 3, 12), (1, 3, 12), (3, 12)])
@pytest.mark.parametrize(
    ("op", "weights"),
    [
        ("SkipLayerNormalization", [GAMMA]),
        ("SkipLayerNormalization", [GAMMA, BETA, BIAS]),
        ("SkipSimplifiedLayerNormalization", [GAMMA]),
        ("SkipSimplifiedLayerNormalization", [GAMMA, BIAS]),
    ],
)
def test_skip_normalizations(skip, op, weights):
    model = contrib(op, X, normal(*skip, seed=1), *weights, outputs=4, epsilon=0.1)
    check(*without_statistics(*model))


def test_training_statistics_are_refused():
    with pytest.raises(graphkiln.Error, match="output 1"):
        graphkiln.load(contrib("SkipLayerNormalization", X, X, GAMMA, outputs=2)[0])


def test_simplified_layer_normalization():
    check(*single("SimplifiedLayerNormalization", X, GAMMA))
    check(*single("SimplifiedLayerNormalization", X, X[0], axis=1, epsilon=0.5))


@pytest.mark.parametrize("segments", [False, True])
@pytest.mark.parametrize("mask", [None, np.int32([[1, 1, 1], [1, 0, 0]])])
@pytest.mark.parametrize("positions", [None, np.int32([[4, 2, 0]])])
def test_embed_layer_normalization(segments, mask, positions):
    ids = np.int32([[3, 0, 8], [1, 1, 5]])
    tables = normal(9, 12), normal(5, 12), normal(2, 12) if segments else None
    inputs = ids, ids % 2 if segments else None, *tables, GAMMA, BETA, mask, positions
    model, feeds = contrib("EmbedLayerNormalization", *inputs, outputs=3)
    check(fix_shapes(model, feeds), feeds)


def test_quantized_embed_layer_normalization():
    ids = np.int32([[3, 0, 8], [1, 1, 5]])
    tables = [codes(np.uint8, *rows, 12, seed=i) for i, rows in enumerate([[9], [5], [2], [], []])]
    parameters = *np.float32([0.01, 0.02, 0.03, 0.04, 0.05]), *np.uint8([120, 125, 130, 135, 140])
    inputs = ids, ids % 2, *tables, np.int32([[1, 1, 1], [1, 0, 0]]), *parameters
    model, feeds = contrib("QEmbedLayerNormalization", *inputs, outputs=2)
    check(fix_shapes(model, feeds), feeds)


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, BIAS], {}),
        ("FastGelu", [X], {}),
        ("FastGelu", [X, BIAS], {}),
        ("QuickGelu", [X], {}),
        ("QuickGelu", [X], {"alpha": 1.0}),
        ("FusedMatMul", [X, X], {"transB": 1, "alpha": 0.3}),
        ("FusedMatMul", [X, normal(2, 3, 5)], {"transA": 1}),
        ("FusedMatMul", [normal(5, 2, 3, 4), normal(2, 3, 4, 6)], {"transBatchA": 1}),
        ("FusedMatMul", [X, X], {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
        ("FusedGemm", [X[0], X[1]], {"transB": 1, "activation": "Relu"}),
        ("FusedGemm", [X[0], X[1]], {"transA": 1, "activation": "Elu", "activation_alpha": 0.4}),
    ],
)
def test_fused_arithmetic(op, inputs, options):
    check(*contrib(op, *inputs, **options))


@pytest.mark.parametrize("residual", [None, normal(1, 4, 5, 5)])
@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("LeakyRelu", [0.3]),
        ("Clip", [-1.0, 2.0]),
        ("HardSigmoid", [0.1, 0.4]),
    ],
)
def test_fused_conv(residual, activation, parameters):
    inputs = normal(1, 3, 5, 5), normal(4, 3, 3, 3), normal(4), residual
    options = {"activation": activation, "activation_params": parameters, "pads": [1] * 4}
    check(*contrib("FusedConv", *inputs, constant=(1, 2), **options))


def test_unknown_activation_is_refused():
    with pytest.raises(graphkiln.Error, match="Shape"):
        graphkiln.load(contrib("FusedConv", X, X, activation="Shape")[0])


@pytest.mark.parametrize("columns", [(), (7,)])
def test_products_of_quantized_weights(columns):
    b, scale, zero = codes(np.uint8, 12, 7), np.abs(normal(*columns)), codes(np.uint8, *columns)
    check(*contrib("DynamicQuantizeMatMul", X, b, scale, zero, normal(7), constant=(1, 2, 3)))
    a = codes(np.uint8, 2, 3, 12)
    check(*contrib("MatMulIntegerToFloat", a, b, np.float32(0.1), scale, np.uint8(99), zero))
    left, bias = (a[0].T, np.float32(0.01), np.uint8(99)), np.arange(7, dtype=np.int32) * 999
    options = {"transA": 1, "transB": 1, "alpha": 0.5}
    check(*contrib("QGemm", *left, b.T, scale, zero, bias, **options))
    check(*contrib("QGemm", *left, b.T, scale, zero, bias, np.float32(3), np.uint8(128), **options))


@pytest.mark.parametrize("gates", [(), (16,)])
def test_dynamic_quantize_lstm(gates):
    x, w, r = normal(5, 2, 6), codes(np.uint8, 2, 6, 16), codes(np.uint8, 2, 4, 16)
    scale = (np.abs(normal(2, *gates)) + 1) / 500
    zero, bias = np.full(scale.shape, 128, np.uint8), normal(2, 32)
    options = {"hidden_size": 4, "direction": "bidirectional", "outputs": 3}
    real = [((q - np.float32(128)) * scale.reshape(2, 1, -1)).swapaxes(1, 2) for q in (w, r)]
    exact = reference(*single("LSTM", x, *real, bias, **options))
    model = contrib(
        "DynamicQuantizeLSTM", x, w, r, bias, *[None] * 4, *[scale, zero] * 2, **options
    )
    check(*model, exact)
    # ONNX Runtime also rounds inputs and states to 8 bits.
    assert_close(reference(*model), exact, 0.02)


def quantized(dtype, *shape, seed=0):
    return codes(dtype, *shape, seed=seed), np.float32(0.0213 + seed / 97), dtype(9 + seed)


def qlinear_cases(dtype):
    image, other = quantized(dtype, 2, 3, 5, 4), quantized(dtype, 2, 3, 5, 4, seed=1)
    out, fine = (np.float32(0.0371), dtype(20)), (np.float32(1 / 256), dtype(np.iinfo(dtype).min))
    window = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 0]}
    return [
        ("QLinearAdd", [*image, *quantized(dtype, 5, 1, seed=1), *out], {}),
        ("QLinearSigmoid", [*image[:2], None, out[0], None], {}),
        ("QLinearMul", [*image, *other, *out], {}),
        ("QLinearSigmoid", [*image, *fine], {}),
        ("QLinearLeakyRelu", [*image, *out], {"alpha": 0.2}),
        ("QLinearSoftmax", [*image, *fine], {"axis": 1, "opset": 13}),
        ("QLinearSoftmax", [*image, *fine], {"axis": 2, "opset": 11}),
        ("QLinearGlobalAveragePool", [*image, *out], {"channels_last": 0}),
        ("QLinearGlobalAveragePool", [*image, *out], {"channels_last": 1}),
        ("QLinearAveragePool", [*image, *out], window),
        ("QLinearAveragePool", [*image, *out], window | {"channels_last": 1}),
        ("QLinearConcat", [*out, *image, *other], {"axis": -2}),
        ("QLinearWhere", [normal(2, 3, 5, 4) > 0, *image, *other, *out], {}),
        ("DequantizeLinear", image, {}),
    ]


@pytest.mark.parametrize(
    ("op", "inputs", "options"), [*qlinear_cases(np.uint8), *qlinear_cases(np.int8)]
)
def test_qlinear_operators(op, inputs, options):
    parameters = [i for i, x in enumerate(inputs) if x is not None and np.ndim(x) == 0]
    model, feeds = contrib(op, *inputs, constant=parameters)
    model.graph.node[0].attribute.extend(make_attribute(*option) for option in options.items())
    check(model, feeds)
