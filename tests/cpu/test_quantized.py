"""The tuned quantized kernels. Scales are powers of two, so that every engine rounds alike."""

import harness
import numpy as np
import pytest
from harness import assert_close, codes, normal, parse, reference, single
from steps import SMALL_GROUPS, check, steps_of

import graphkiln

INTEGER = "graphkiln.IntegerGemm"
BYTES = [np.uint8, np.int8]


def name_of(dtype):
    return np.dtype(dtype).name


def powers(*shape, low=-9):
    return np.float32(2.0 ** np.random.default_rng(shape).integers(low, low + 3, shape))


@pytest.mark.parametrize("count", [1, 15, 64, 70001])
@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("constant", [(), (1, 2)])
def test_linear_conversions(count, dtype, constant):
    x = np.round(normal(count) * 200) / 4  # with many ties
    x[-3:] = [np.inf, -np.inf, 1e30][:count]
    flip = " flip" if dtype is np.int8 and constant else ""
    check(
        *single("QuantizeLinear", x, np.float32(0.5), dtype(7), constant=constant),
        runs="quantize" + flip,
    )
    levels = codes(dtype, count)
    check(
        *single("DequantizeLinear", levels, np.float32(0.3), dtype(7), constant=constant),
        runs="dequantize",
    )


@pytest.mark.parametrize("shape", [(1,), (3, 7), (300, 1001)])
@pytest.mark.parametrize("shift", [-9, 0, 9])
def test_dynamic_quantization(shape, shift):
    model, feeds = single("DynamicQuantizeLinear", normal(*shape) + np.float32(shift), outputs=3)
    check(
        model,
        feeds,
        list(graphkiln.load(model, optimize=False).run(feeds).values()),
        0,
        runs="dynamic-quantize",
    )


@pytest.mark.parametrize("left", BYTES)
@pytest.mark.parametrize("right", BYTES)
@pytest.mark.parametrize("zeros", ["none", "one", "columns"])
@pytest.mark.parametrize(
    ("a", "columns"),
    [
        *[((1, 1), 1), ((9,), 5), ((1, 203), 710), ((5, 3), 17)],
        *[((2, 3, 7, 12), 33), ((13, 801), 150), ((301, 64), 70)],
    ],
)
def test_integer_matmul(a, columns, zeros, left, right):
    x, w = codes(left, *a), codes(right, a[-1], columns, seed=1)
    w_zero = {"none": None, "one": right(5), "columns": codes(right, columns)}[zeros]
    constant = [1] if w_zero is None else [1, 3]
    model, feeds = single("MatMulInteger", x, w, left(3), w_zero, constant=constant)
    expected = (np.int32(x) - 3) @ (np.int32(w) - (0 if w_zero is None else w_zero))
    check(model, feeds, [expected], runs="flip " * 2 * (left is np.int8) + "integer-matmul:int8")


@pytest.mark.parametrize("weight", [-128, -65, -64, -33, -32, 32, 33, 64, 65, 127])
def test_sums_do_not_saturate(weight):
    x, w = np.full((7, 40), 255, np.uint8), np.full((40, 20), weight, np.int8)
    expected = np.full((7, 20), 40 * 255 * weight, np.int32)
    check(*single("MatMulInteger", x, w, constant=[1]), [expected], runs="integer-matmul:int8@1")


def test_rare_large_pairs_do_not_saturate():
    x, w = np.full((1, 24, 6, 6), 255, np.uint8), codes(np.int8, 140, 12, 3, 3) // 8
    for column in range(0, 140, 9):
        w[column, 2 * (column % 6) :][:2, column % 3, column // 9 % 3] = 127
    sums = 255 * w.sum((1, 2, 3), dtype=np.int32)
    expected = np.broadcast_to(sums[:, None, None], (1, 140, 4, 4))
    check(
        *single("ConvInteger", x, w, constant=[1], group=2), [expected], runs="integer-conv:int8@1"
    )


@pytest.mark.parametrize("scales", [(), (75,)])
@pytest.mark.parametrize("rows", [1, 50])
def test_dynamically_quantized_layer(rows, scales):
    model = parse(
        """g (float[?, 36] x, float[?, 75] skip) => (y) {
            q, s, z = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, w, z)
            real = Cast<to = 1>(sums)  scale = Mul(s, w_scale)  p = Mul(real, scale)
            biased = Add(bias, p)  sum = Add(biased, skip)  y = Tanh(sum)
        }""",
        w=codes(np.int8, 36, 75) // 2,
        w_scale=powers(*scales),
        bias=normal(75),
    )
    feeds = {"x": normal(rows, 36), "skip": normal(rows, 75)}
    check(model, feeds, runs="dynamic-quantize elementwise integer-matmul:int8@1")


CONVOLUTIONS = [
    ((1, 3, 23, 21), (20, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
    ((2, 32, 9, 10), (70, 32, 3, 3), {"pads": [1, 0, 1, 2]}),
    ((1, 18, 7, 7), (130, 18, 1, 1), {}),
    ((1, 5, 12, 11), (4, 5, 3, 2), {"dilations": [2, 3], "pads": [2, 2, 2, 2]}),
    ((1, 27, 8, 8), (15, 9, 3, 3), {"group": 3, "auto_pad": "SAME_UPPER"}),
    ((1, 20, 8, 8), (20, 1, 3, 3), {"group": 20, "pads": [1, 1, 1, 1]}),
    ((2, 83, 13, 9), (83, 1, 5, 3), {"group": 83, "strides": [2, 1], "pads": [2, 0, 2, 1]}),
    ((1, 48, 9, 20), (48, 1, 3, 3), {"group": 48, "pads": [1, 1, 1, 1]}),
    ((1, 32, 9, 33), (32, 1, 5, 5), {"group": 32, "strides": [2, 2], "pads": [2, 2, 2, 2]}),
    ((1, 24, 7, 7), (112, 24, 1, 1), {}),
    ((1, 2, 30), (2, 1, 3), {"group": 2, "dilations": [4]}),
    ((1, 20, 8, 8), (20, 2, 3, 3), {"group": 10, "pads": [1, 1, 1, 1]}),
    ((1, 3, 0, 4), (5, 3, 2, 2), {"pads": [1, 1, 1, 1]}),
    ((3, 6, 40), (9, 6, 5), {"pads": [4, 1]}),
    ((1, 16, 4, 5, 6), (9, 16, 2, 3, 2), {"pads": [1, 1, 1, 1, 1, 1]}),
]


def step_for(w):
    return {1: "integer-depthwise@1", 2: SMALL_GROUPS}.get(w[1], "integer-conv:int8@1")


def test_depthwise_sums_beyond_float32_are_exact():
    x, w = np.full((1, 2, 25, 25), 255, np.uint8), np.full((2, 1, 25, 25), 127, np.int8)
    model, feeds = single("ConvInteger", x, w, constant=[1], group=2)
    harness.check(model, feeds, [np.full((1, 2, 1, 1), 625 * 255 * 127, np.int32)])


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(("x", "w", "attributes"), CONVOLUTIONS)
def test_integer_conv(x, w, attributes, dtype):
    operands = codes(dtype, *x), codes(dtype, *w), dtype(9), codes(dtype, w[0])
    model, feeds = single("ConvInteger", *operands, constant=[1, 3], **attributes)
    expected = list(graphkiln.load(model, optimize=False).run(feeds).values())
    assert "ConvInteger" not in harness.check(model, feeds, expected)
    assert step_for(w) in steps_of(model, feeds)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(("x", "w", "attributes"), CONVOLUTIONS)
def test_qlinear_conv(x, w, attributes, dtype):
    model, feeds = single(
        "QLinearConv",
        *(codes(dtype, *x), np.float32(0.25), dtype(100)),
        *(codes(np.int8, *w) // 2, powers(w[0]), np.zeros(w[0], np.int8)),
        *(np.float32(1), dtype(21), np.int32(codes(np.int8, w[0])) * 50),
        constant=range(1, 9),
        **attributes,
    )
    operators = harness.check(model, feeds)
    assert step_for(w) in steps_of(model, feeds)
    as_floats = ["DequantizeLinear", "graphkiln.Conv", "QuantizeLinear"]
    assert [op for op in operators if op != "graphkiln.Flip"] == (
        as_floats if w[1] == 2 else [INTEGER]
    )


def rounded(name, scale, zero):
    """Text that quantizes the value `name`, and dequantizes it as `name`_."""
    return f"""{name}_q = QuantizeLinear({name}, {scale}, {zero})
               {name}_ = DequantizeLinear({name}_q, {scale}, {zero})"""


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("channels", [19, 80])
@pytest.mark.parametrize("activation", ["Identity(a)", "Relu(a)", "Clip(a, low, high)"])
def test_residual_network(activation, channels, dtype):
    middle = np.iinfo(dtype).min + 128
    model = parse(
        f"""g (float[2, 3, 17, 15] x) => (y) {{
            {rounded("x", "fine", "z0")}
            w1 = DequantizeLinear<axis = 0>(q1, s1)  a = Conv<pads = [1, 1, 1, 1]>(x_, w1, bias)
            b = {activation}  {rounded("b", "coarse", "z1")}
            c = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(b_)
            {rounded("c", "coarse", "z1")}
            w2 = DequantizeLinear(q2, s2, z2)  d = Conv(c_, w2)  {rounded("d", "fine", "z0")}
            e = Add(c_, d_)  f = Relu(e)  {rounded("f", "coarse", "z0")}
            h = Flatten(f_)  {rounded("h", "coarse", "z0")}
            w3 = DequantizeLinear<axis = 0>(q3, s3)  i = Gemm<transB = 1>(h_, w3, shift)
            {rounded("i", "one", "z1")}  y = Identity(i_)
        }}""",
        fine=np.float32(2**-5),
        coarse=np.float32(2**-4),
        one=np.float32(1),
        low=np.float32(-0.3),
        high=np.float32(2.1),
        z0=dtype(middle - 3),
        z1=dtype(middle - 40),
        q1=codes(np.int8, channels, 3, 3, 3),
        s1=powers(channels),
        bias=np.round(normal(channels) * 64) / 64,
        q2=codes(np.uint8, channels, channels, 1, 1),
        s2=np.float32(2**-10),
        z2=np.uint8(125),
        q3=codes(np.int8, 11, channels * 72),
        s3=powers(11, low=-10),
        shift=np.round(normal(11) * 8),
    )
    model.graph.output.add(name="f_")
    feeds = {"x": normal(2, 3, 17, 15)}
    operators = harness.check(model, feeds, tolerance=0)
    assert steps_of(model, feeds).count("integer-conv:int8@1") == 2
    assert not {"graphkiln.Conv", "graphkiln.MatMul", "graphkiln.Elementwise"} & set(operators)
    first, *others = (graphkiln.load(model, threads=n).run(feeds)["f_"] for n in (1, 2, 5))
    for other in others:
        np.testing.assert_array_equal(other, first)


@pytest.mark.parametrize("axis", [0, 1])
def test_weights_are_dequantized_at_load_if_sums_cannot_be_integers(axis):
    model = parse(
        f"""g (uint8[?, 40] x) => (y) {{
            a = DequantizeLinear(x, half)  b = DequantizeLinear<axis = {axis}>(w, scales)
            y = MatMul(a, b)
        }}""",
        half=np.float32(0.5),
        w=codes(np.int8, 40, 40),
        scales=powers(40),
    )
    check(
        model,
        {"x": codes(np.uint8, 3, 40)},
        runs="integer-matmul:int8" if axis else "dequantize matmul:f32",
    )


@pytest.mark.parametrize("channels", [1, 16, 83])
@pytest.mark.parametrize(
    "attributes", [{"pads": [1, 1, 1, 1]}, {"strides": [2, 2], "ceil_mode": 1, "dilations": [1, 2]}]
)
def test_max_pool_of_bytes(channels, attributes):
    x = codes(np.uint8, 2, channels, 12, 13)
    check(
        *single("MaxPool", x, kernel_shape=[3, 2], **attributes),
        runs="pool@1" if channels > 1 else "pool",
    )


def test_float16_models_use_the_float32_kernels():
    def build(dtype, name):
        weights = {"w": normal(8, 3, 3, 3), "m": normal(7, 5), "bias": normal(5)}
        return parse(
            f"""g ({name}[?, 3, 9, 9] x) => (y, c, size) {{
                a = Conv(x, w)  c = Relu(a)  size = Shape(c)  t = Transpose<perm = [0, 2, 1, 3]>(c)
                p = MatMul(t, m)  s = Add(p, bias)  y = Cast<to = 1>(s)
            }}""",
            **{key: dtype(np.float16(value)) for key, value in weights.items()},
        )

    x = np.float16(normal(2, 3, 9, 9))
    y, c, size = reference(build(np.float32, "float"), {"x": np.float32(x)})
    model = graphkiln.load(build(np.float16, "float16"))
    results = model.run({"x": x})
    assert_close(results["y"], y)
    assert_close([results["c"], results["size"]], [np.float16(c), size], 1e-3)
    operators = model._core.operator_types()
    assert {"graphkiln.Conv", "graphkiln.MatMul"} <= set(operators)
    assert operators.count("Cast") == 2
