"""Quantized tensors and their products, beyond onnx's own cases."""

import ml_dtypes
import numpy as np
import onnx.reference
import pytest
from harness import check, codes, normal, reference, single

import graphkiln

BYTES = [np.uint8, np.int8]


def scales(*shape):
    return np.asarray(np.abs(normal(*shape, seed=7)) / 50 + np.float32(0.002))


@pytest.mark.parametrize("dtype", [*BYTES, np.uint16, np.int16])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((), {}),
        ((1,), {}),
        ((3,), {"axis": 0}),
        ((7,), {}),
        ((5,), {"axis": -1}),
        ((3, 3, 5), {"block_size": 3}),
        ((3, 7, 2), {"axis": 2, "block_size": 4}),
    ],
)
def test_granularities(dtype, shape, options):
    parameters = scales(*shape), codes(dtype, *shape)
    for op, x in ("QuantizeLinear", normal(3, 7, 5)), ("DequantizeLinear", codes(dtype, 3, 7, 5)):
        check(*single(op, x, *parameters, opset=21, **options), tolerance=0)
        check(*single(op, x, *parameters, opset=21, constant=(1, 2), **options), tolerance=0)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_bytes_per_axis_in_long_rows(dtype, axis):
    shape = 3, 5, 77
    parameters = scales(shape[axis]), codes(dtype, shape[axis])
    x = normal(*shape) * 4
    x[0, 0, :4] = np.inf, -np.inf, 1e30, -1e30
    check(*single("QuantizeLinear", x, *parameters, axis=axis), tolerance=0)
    check(*single("DequantizeLinear", codes(dtype, *shape), *parameters, axis=axis), tolerance=0)


@pytest.mark.parametrize("op", ["QuantizeLinear", "com.microsoft.QuantizeLinear"])
def test_ties_round_to_even_before_the_shift_and_extremes_saturate(op):
    x = np.float32([0.5, 1.5, 2.5, -0.5, 1e30, -1e30, np.inf, -np.inf])
    expected = np.uint8([3, 5, 5, 3, 255, 0, 255, 0])
    check(*single(op, x, np.float32(1), np.uint8(3), opset=10), [expected])


def test_division_has_the_precision_of_the_scale():
    x, scale, zero = np.float32([2049.4]), np.float16(1), np.int16(0)
    check(*single("QuantizeLinear", x, scale, zero, opset=23), [np.int16([2050])])
    check(*single("QuantizeLinear", x, scale, zero, opset=23, precision=1), [np.int16([2049])])


def test_sub_byte_round_trip():
    x, zero = np.float32([-9, -3.2, 0, 2.6, 9]), np.array(1, ml_dtypes.int4)
    y = np.array([-8, -2, 1, 4, 7], ml_dtypes.int4)
    check(*single("QuantizeLinear", x, np.float32(1), zero, opset=21), [y])
    back = np.float32([-9, -3, 0, 3, 6])
    check(*single("DequantizeLinear", y, np.float32(1), zero, opset=21), [back])


@pytest.mark.parametrize("x", [normal(37, 301), -np.abs(normal(5)), np.zeros(3, np.float32)])
def test_dynamic_quantization(x):
    check(*single("DynamicQuantizeLinear", x, outputs=3), tolerance=0)


def test_dynamic_quantization_of_nothing():
    expected = [np.zeros((0, 2), np.uint8), np.array(1, np.float32), np.array(0, np.uint8)]
    check(*single("DynamicQuantizeLinear", normal(0, 2), outputs=3), expected)


@pytest.mark.parametrize("left", BYTES)
@pytest.mark.parametrize("right", BYTES)
@pytest.mark.parametrize("constant", [(), (1, 3)])
@pytest.mark.parametrize(
    "shapes",
    [
        [(13, 1537), (1537, 35), (), ()],
        [(2, 5, 9), (9, 70), (1,), (70,)],
        [(5, 9), (9, 5), (5,), (5,)],
        [(2, 1, 5, 9), (3, 9, 4), (2, 1, 5, 1), (3, 1, 4)],
        [(9,), (2, 9, 4), (), ()],
        [(5, 9), (9,), (), ()],
        [(5, 0), (0, 3), (), ()],
        [(0, 4), (4, 3), (), ()],
    ],
)
def test_integer_products_are_exact(left, right, constant, shapes):
    a, b, a_zero, b_zero = (codes(t, *s) for t, s in zip([left, right] * 2, shapes, strict=True))
    rows = a_zero[:, None] if a_zero.ndim == 1 else a_zero
    expected = (a.astype(np.int32) - rows) @ (b.astype(np.int32) - b_zero)
    check(*single("MatMulInteger", a, b, a_zero, b_zero, constant=constant), [expected])


def test_extreme_products_do_not_saturate():
    a, b = np.full((7, 1001), 255, np.uint8), np.full((1001, 19), -128, np.int8)
    expected = np.full((7, 19), 255 * -128 * 1001, np.int32)
    check(*single("MatMulInteger", a, b, constant=(1,)), [expected])


CONVOLUTIONS = [
    ((2, 4, 41), (6, 2, 3), {"group": 2, "pads": [2, 1], "dilations": [2]}),
    ((1, 5, 9, 11), (7, 5, 3, 2), {"strides": [2, 1], "auto_pad": "SAME_LOWER"}),
    ((1, 3, 8, 8), (3, 1, 3, 3), {"group": 3, "pads": [1] * 4}),
    ((1, 2, 4, 5, 6), (3, 2, 2, 2, 2), {}),
]


@pytest.mark.parametrize(("image", "weights", "options"), CONVOLUTIONS)
def test_convolutions(image, weights, options):
    x, w = codes(np.uint8, *image), codes(np.uint8, *weights)
    x_zero, w_zero, filters = np.uint8(117), np.uint8(131), weights[0]
    check(*single("ConvInteger", x, w, x_zero, w_zero, **options))
    bias = codes(np.int16, filters).astype(np.int32)
    operands = x, scales(), x_zero, w, scales(filters), w_zero, np.float32(0.2), x_zero, bias
    check(*single("QLinearConv", *operands, constant=range(1, 9), **options))


def test_convolution_with_a_zero_point_per_filter():
    x, w, zeros = codes(np.int8, 1, 3, 4), codes(np.int8, 2, 3, 1), np.int8([5, -9])
    expected = (w[..., 0].astype(np.int32) - zeros[:, None]) @ x.astype(np.int32)
    check(*single("ConvInteger", x, w, None, zeros), [expected])


def test_qlinear_matmul_per_column():
    a = codes(np.uint8, 2, 5, 33), scales(), np.uint8(120)
    b = codes(np.uint8, 33, 6), scales(6), codes(np.uint8, 6)
    check(*single("QLinearMatMul", *a, *b, np.float32(0.3), np.uint8(127)))


def test_qlinear_matmul_of_float8():
    def float8(values):
        return np.array(values, ml_dtypes.float8_e4m3fn)

    a, b = (float8([[1, 2]]), np.float32(2), float8(0)), (float8([[3], [0.5]]), np.float32(4))
    model = single("QLinearMatMul", *a, *b, float8(0), np.float32(16), float8(0), opset=21)
    check(*model, [float8([[2]])])


@pytest.mark.parametrize("storage", [onnx.TensorProto.UINT8, onnx.TensorProto.UINT32])
@pytest.mark.parametrize(
    "coding", [{"bits": 3}, {"radix": 3, "group_size": 5}, {"radix": 7, "group_size": 22}]
)
def test_packing_round_trip(storage, coding):
    x = codes(np.uint8, 2, 47, 3) % coding.get("radix", 8)
    model, feeds = single("Pack", x, opset=29, axis=1, output_type=storage, **coding)
    packed = onnx.reference.ReferenceEvaluator(model).run(None, feeds)
    check(model, feeds, packed)
    check(*single("Unpack", *packed, np.int64(47), opset=29, axis=1, **coding), [x])


# fmt: off
BLOCKS = {
    "q1_0": (128, 18), "q2_0": (64, 18), "q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22),
    "q5_1": (32, 24), "q8_0": (32, 34), "q8_1": (32, 36), "q2_k": (256, 84), "q3_k": (256, 110),
    "q4_k": (256, 144), "q5_k": (256, 176), "q6_k": (256, 210), "q8_k": (256, 292),
    "iq4_nl": (32, 18), "iq4_xs": (256, 136), "tq1_0": (256, 54), "tq2_0": (256, 66),
    "mxfp4": (32, 17), "nvfp4": (64, 36),
}
# fmt: on


@pytest.mark.parametrize("name", BLOCKS)
def test_gguf_formats(name):
    elements, size = BLOCKS[name]
    options = {"format": f"gguf:{name}", "shape": [20, 2 * elements]}
    model, feeds = single("DequantizePacked", codes(np.uint8, 40 * size), opset=29, **options)
    with np.errstate(all="ignore"):
        expected = onnx.reference.ReferenceEvaluator(model).run(None, feeds)
    check(model, feeds, expected, tolerance=0)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", [None, "packed"])
@pytest.mark.parametrize(("rows", "depth", "block"), [((1,), 96, 32), ((2, 7), 70, 16)])
def test_matmul_nbits(bits, zeros, rows, depth, block):
    columns, blocks = 21, -(-depth // block)
    weights = codes(np.uint8, columns, blocks, block * bits // 8), scales(columns, blocks)
    zeros = zeros and codes(np.uint8, columns, -(-blocks * bits // 8))
    operands = normal(*rows, depth), *weights, zeros, None, normal(columns)
    options = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    constant = (1, 2, 5) if zeros is None else (1, 2, 3, 5)
    check(*single("com.microsoft.MatMulNBits", *operands, constant=constant, **options))


def test_matmul_nbits_with_real_zero_points_and_flat_scales():
    operands = normal(3, 64), codes(np.uint8, 5, 2, 16), scales(10), normal(10) + 8
    model = single("com.microsoft.MatMulNBits", *operands, K=64, N=5, bits=4, block_size=32)
    check(*model)


GATHER, BNB4 = "com.microsoft.GatherBlockQuantized", "com.microsoft.MatMulBnb4"


@pytest.mark.parametrize("zeros", [False, True])
def test_matmul_nbits_with_uneven_groups(zeros):
    groups = np.int32(codes(np.uint8, 40) % 3)
    operands = normal(3, 40), codes(np.uint8, 5, 3, 8), scales(5, 3)
    operands += normal(5, 3) + 8 if zeros else None, groups, normal(5)
    options = {"K": 40, "N": 5, "block_size": 16, "constant": [1, 2, 4, 5]}
    check(*single("com.microsoft.MatMulNBits", *operands, **options))


@pytest.mark.parametrize("kind", [0, 1])
def test_matmul_bnb4_with_blocks_across_columns(kind):
    def build(x, **more):
        options = {"K": 21, "N": 5, "block_size": 16, "quant_type": kind, "constant": [1, 2]}
        return single(BNB4, x, codes(np.uint8, 53), scales(7), **options, **more)

    check(*build(normal(2, 3, 21)))
    # ONNX Runtime reads past its weights if they are not transposed.
    (weights,) = reference(*build(np.eye(21, dtype=np.float32)))
    check(*build(normal(3, 5), transB=0), [normal(3, 5) @ weights.T])


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("shape", [(9,), (9, 2)])
def test_gather_from_codes_in_bytes(shape, dtype, zeros, bits):
    table, indices = codes(np.uint8, *shape, 40 * bits // 8), [[8, 0, -9], [-1, 9, -10]]
    zeros = [codes(np.uint8, *shape, -(-3 * bits // 8))] if zeros else []
    operands = table, np.int32(indices), dtype(scales(*shape, 3)), *zeros
    options = {"bits": bits, "block_size": 16, "quantize_axis": -1}
    constant = [0, 2, 3] if zeros else [0, 2]
    check(*single(GATHER, *operands, constant=constant, **options), tolerance=0)


@pytest.mark.parametrize("gather_axis", [0, 1, -1])
@pytest.mark.parametrize("quantize_axis", [0, 1, 2])
@pytest.mark.parametrize("kind", ["int4", "uint4", "int4 zeros", "uint4 zeros", "float8_e4m3fn"])
def test_gather_from_narrow_types(kind, quantize_axis, gather_axis):
    dtype, shape = getattr(ml_dtypes, kind.split()[0]), [17, 35, 19]
    table = (codes(np.uint8, *shape) % 16 - 8.0 * (kind[0] != "u")).astype(dtype)
    shape[quantize_axis] = -(-shape[quantize_axis] // 16)
    if kind.startswith("float"):
        shape[quantize_axis - 1] = 1
    zeros = [np.resize(table, shape)] if "zeros" in kind else []
    operands = table, np.int64([16, -2, 99, 0]), scales(*shape), *zeros
    options = {"block_size": 16, "gather_axis": gather_axis, "quantize_axis": quantize_axis}
    constant = [0, 2, 3] if zeros else [0, 2]
    check(*single(GATHER, *operands, constant=constant, opset=21, **options), tolerance=0)


X, U = normal(2, 6), codes(np.uint8, 2, 6)
NBITS = {"K": 6, "N": 2, "block_size": 16}
PACKED = X, codes(np.uint8, 2, 1, 8), scales(2, 1)


@pytest.mark.parametrize(
    ("op", "inputs", "options", "message"),
    [
        ("QuantizeLinear", (X, scales(5)), {}, "scale has shape"),
        ("QuantizeLinear", (X, scales(6)), {"axis": 2}, "axis"),
        ("QuantizeLinear", (X, scales(6), np.uint8([1])), {}, "zero point"),
        ("QuantizeLinear", (X, scales(), np.uint8(1)), {"output_dtype": 3}, "output_dtype"),
        ("DequantizeLinear", (U, scales(2, 2)), {"block_size": 2}, "scale has shape"),
        ("DequantizeLinear", (U, scales(), np.int8(0)), {}, "one type"),
        ("MatMulInteger", (U, U), {}, "cannot multiply"),
        ("MatMulInteger", (U, U.T, U[0]), {}, "zero point"),
        ("ConvInteger", (U[None], U[None]), {"group": 2}, "groups"),
        ("ConvInteger", (U[None], U[None], None, U[0]), {}, "zero points"),
        ("Pack", (U,), {"bits": 2}, "not below 4"),
        ("Pack", (U,), {"radix": 3, "group_size": 40}, "63 bits"),
        ("Unpack", (U, np.int64(99)), {"bits": 4}, "does not hold"),
        ("DequantizePacked", (U[0],), {"format": "gguf:q4_0", "shape": [32]}, "18 bytes"),
        ("DequantizePacked", (U[0],), {"format": "gguf:iq1_s", "shape": [256]}, "iq1_s"),
        (GATHER, (U, [0], scales(2, 2)), {}, "scales have shape"),
        (GATHER, (U, [0], scales(2, 1), U), {}, "zero points have shape"),
        (GATHER, (U, [0], scales(2, 1)), {"bits": 3}, "codes of 3 bits"),
        (GATHER, (U, [0], scales(2, 1)), {"block_size": 0}, "block_size"),
        (GATHER, (U, [0], scales(2, 1)), {"gather_axis": 1}, "first axis"),
        (GATHER, (X, [0], scales(2, 1)), {}, "type float32"),
        ("com.microsoft.MatMulNBits", (X, U, scales(2, 1)), NBITS, "weights have shape"),
        ("com.microsoft.MatMulNBits", (*PACKED, None, np.ones(6, np.int32)), NBITS, "block 1 of"),
        ("com.microsoft.MatMulNBits", (*PACKED, None, np.zeros(5, np.int32)), NBITS, "g_idx has"),
        (BNB4, (X, U[0], scales(1)), NBITS | {"quant_type": 2}, "quant_type"),
        (BNB4, (X, U, scales(1)), NBITS | {"quant_type": 0}, "weights have shape"),
        (BNB4, (X, U[0], scales(2)), NBITS | {"quant_type": 0}, "scales have shape"),
    ],
)
def test_bad_operands_are_errors(op, inputs, options, message):
    model, feeds = single(op, *inputs, opset=29, **options)
    with pytest.raises(graphkiln.Error, match=message):
        graphkiln.load(model).run(feeds)
