"""The layers of real models, by every route. tests/infini runs these on the real libraries too."""

import re
from unittest import mock

import hidden_operators
import ml_dtypes
import numpy as np
import pytest
from harness import assert_close, codes, fix_shapes, normal, parse, single
from on_device import agree, load
from random_graphs import Graph
from random_steps import IMAGES, MOVES, POINTWISE, ROWS

import graphkiln
from graphkiln.devices import open_device, survey
from graphkiln.reports.timing import steps_of

MOST_ROUTES = 8


@pytest.fixture
def every_route(device, tmp_path):
    """Checks a model with each choice in turn written into the file of remembered routes."""
    file = tmp_path / "routes.txt"
    file.touch()

    def check(model, feeds, tolerance=1e-5):
        expected = list(graphkiln.load(model, optimize=False).run(feeds).values())
        kernels = set()
        with mock.patch.object(survey, "routes_file", return_value=bytes(file)):
            compiler = load(model, device)._compiler
            graphkiln.Model(compiler, device, open_device(device, False, afresh=True)).run(feeds)
            timed = file.read_text()
            for route in range(MOST_ROUTES):
                file.write_text(re.sub(r"\t\d+", f"\t{route}", timed))
                loaded = load(model, device)
                assert_close(list(loaded.run(feeds).values()), expected, tolerance)
                kernels |= set(calls(loaded, feeds))
        return kernels

    return check


def calls(model, feeds):
    steps = (step.kernel for step in steps_of(model, feeds))
    return [kernel for kernel in steps if kernel not in ("upload", "download")]


def expect(device, kernels, wanted):
    """A real prefix may lack any operator."""
    assert device != "hidden" or set(wanted.split()) <= set(kernels)


@pytest.mark.parametrize(
    ("image", "filters", "attributes", "wanted"),
    [
        ((2, 4, 7, 6), (6, 4, 3, 2), {"pads": [1, 0, 0, 1]}, "CudnnConvolution ThnnConv2d Addmm"),
        ((2, 4, 7, 6), (6, 4, 1, 1), {"strides": [2, 1]}, "Addmm Gemm Convolution"),
        ((1, 4, 7, 6), (6, 4, 1, 1), {}, "Addmm"),
        ((2, 4, 7, 6), (6, 2, 3, 3), {"group": 2, "dilations": [2, 1]}, "Gemm"),
        ((2, 4, 7, 6), (8, 1, 3, 3), {"group": 4}, "InternalConvDepthwise2d"),
        ((2, 4, 7, 6), (4, 1, 3, 3), {"group": 4, "pads": [1] * 4, "strides": [2, 2]}, "Addcmul"),
        ((2, 4, 9), (4, 1, 3), {"group": 4, "dilations": [2], "pads": [3, 0]}, "Addcmul"),
        ((2, 3, 4, 5, 6), (2, 3, 2, 3, 2), {"strides": [1, 2, 3]}, "Addmm"),
    ],
)
def test_convolutions(image, filters, attributes, wanted, device, every_route):
    inputs = normal(*image), normal(*filters), normal(filters[0])
    expect(device, every_route(*single("Conv", *inputs, **attributes)), wanted)


def test_a_channel_last_region_feeds_every_kind_of_node(every_route):
    text = """g (float[2, 4, 6, 5] x) => (y, z) {
        a = Conv(x, pointwise)
        b = Clip(a, low, high)
        c = Conv<group = 6, pads = [1, 1, 1, 1]>(b, depthwise)
        d = Add(c, a)
        e = MaxPool<kernel_shape = [3, 2], pads = [1, 0, 1, 1], strides = [2, 1]>(d)
        y = Concat<axis = 1>(e, e)
        z = GlobalAveragePool(d)
    }"""
    weights = {"pointwise": normal(6, 4, 1, 1), "depthwise": normal(6, 1, 3, 3)}
    model = parse(text, low=np.float32(-1), high=np.float32(2), **weights)
    every_route(model, {"x": normal(2, 4, 6, 5)})


@pytest.mark.parametrize("seed", range(12))
def test_transposed_convolutions(seed, device):
    random = np.random.default_rng(seed)

    def sizes(low, high):
        return random.integers(low, high, 1 + seed % 2, endpoint=True).tolist()

    kernel, image = sizes(1, 5), sizes(3, 4)
    attributes = {"strides": sizes(1, 4), "dilations": sizes(1, 2)}
    attributes |= {"pads": sizes(0, 1) * 2} if seed % 3 else {"output_shape": sizes(5, 6)}
    model, feeds = single(
        "ConvTranspose", normal(2, 3, *image), normal(3, 2, *kernel), **attributes
    )
    agree(model, feeds, device)


@pytest.mark.parametrize(
    ("op_type", "parameters", "attributes", "wanted"),
    [
        ("LayerNormalization", [(5,), (5,)], {}, "NativeBatchNorm RmsNorm Rsqrt"),
        ("LayerNormalization", [(3, 5)], {"axis": 2}, "NativeBatchNorm"),
        ("RMSNormalization", [(5,)], {}, "RmsNorm Mean"),
        ("RMSNormalization", [(5,)], {"axis": 2}, "Mean"),
        ("GroupNormalization", [(6,), (6,)], {"num_groups": 3}, "NativeBatchNorm"),
        ("InstanceNormalization", [(6,), (6,)], {}, "NativeBatchNorm"),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 2e-3)])
def test_normalizations(
    op_type, parameters, attributes, wanted, dtype, tolerance, device, every_route
):
    inputs = [normal(2, 6, 3, 5) * 300, *(normal(*s, seed=i) for i, s in enumerate(parameters))]
    model, feeds = single(op_type, *(x.astype(dtype) for x in inputs), opset=23, **attributes)
    expect(device, every_route(model, feeds, tolerance), wanted)


@pytest.mark.parametrize("seed", range(16))
def test_attention(seed, device):
    random = np.random.default_rng(seed)
    shared, queries = [4, 2][seed % 2], [1, 3][seed // 2 % 2]
    q, k, v = normal(2, 4, queries, 8), normal(2, shared, 5, 8), normal(2, shared, 5, 6)
    mask = [None, normal(queries, 5), random.random((2, 1, queries, 5)) > 0.6][seed % 3]
    lengths = [None, None, np.int64([5, 3])] if seed % 5 == 0 else []
    model, feeds = single("Attention", q, k, v, mask, *lengths, opset=24, is_causal=seed // 4 % 2)
    expect(device, calls(agree(model, feeds, device), feeds), "ScaledDotProductAttention")


@pytest.mark.parametrize("window", [-1, 2])
def test_attention_reads_its_lengths_on_the_device(window, device):
    inputs = normal(2, 4, 32), normal(2, 4, 16), normal(2, 4, 16, seed=1), None, None
    attributes = {"num_heads": 4, "kv_num_heads": 2, "local_window_size": window}
    counts = np.int32([3, 3]), np.int32(4)
    model, feeds = single("com.microsoft.GroupQueryAttention", *inputs, *counts, **attributes)
    loaded, native = agree(model, feeds, device), graphkiln.load(model, optimize=False)
    prepared = len(hidden_operators.prepared)
    for last in ([1, 3], [2, 0]):
        feeds["x5"] = np.int32(last)
        assert_close(loaded.run(feeds)["y0"], native.run(feeds)["y0"])
    assert len(hidden_operators.prepared) == prepared
    expect(device, calls(loaded, feeds), "ScaledDotProductAttention")


def test_attention_that_the_operator_cannot_do_is_decomposed(device):
    model, feeds = single("Attention", *(normal(1, 2, 3, 4),) * 3, opset=24, softcap=0.5)
    assert "ScaledDotProductAttention" not in calls(agree(model, feeds, device), feeds)


@pytest.mark.parametrize("batch", [(), (3,), (2, 3), (2, 2, 3)])
def test_a_spelt_out_softmax_keeps_the_nan_of_a_hidden_row(batch, device):
    sizes = ", ".join([*map(str, batch), "4, 4"])
    text = f"""g (float[{sizes}] q, float[4, 4] k, float[4, 4] v, float[4, 4] mask) => (y) {{
        s = MatMul(q, k)  t = Add(s, mask)  p = Softmax(t)  y = MatMul(p, v)
    }}"""
    feeds = {"q": normal(*batch, 4, 4), "k": normal(4, 4), "v": normal(4, 4, seed=1)}
    feeds["mask"] = np.where(np.tri(4, k=-1), 0, -np.inf).astype(np.float32)
    model = agree(parse(text), feeds, device)
    assert np.isnan(model.run(feeds)["y"][..., 0, :]).all()
    expect(device, calls(model, feeds), "ScaledDotProductAttention")


def test_a_filled_score_hides_a_nan_key(device):
    text = """g (float[4, 4] q, float[4, 4] k, float[4, 4] v, bool[4] seen) => (y) {
        s = MatMul(q, k)  t = Where(seen, s, lowest)  p = Softmax(t)  y = MatMul(p, v)
    }"""
    feeds = {"q": normal(4, 4), "k": normal(4, 4, seed=1), "v": normal(4, 4, seed=2)}
    feeds["k"][:, 3], feeds["seen"] = np.nan, np.arange(4) < 3
    model = agree(parse(text, lowest=np.finfo(np.float32).min), feeds, device)
    assert np.isfinite(model.run(feeds)["y"]).all()


def decoder_layer(dtype):
    """As transformers spells it."""
    name = {"float32": "float", "float16": "float16", "bfloat16": "bfloat16"}[np.dtype(dtype).name]
    turned = """{0}0 = MatMul(n, w{0})  {0}1 = Reshape({0}0, heads)
        {0}2 = Transpose<perm = [0, 2, 1, 3]>({0}1)
        {0}l, {0}h = Split<axis = -1, num_outputs = 2>({0}2)  {0}n = Neg({0}h)
        {0}r = Concat<axis = -1>({0}n, {0}l)  {0}c = Mul({0}2, cos)  {0}s = Mul({0}r, sin)
        {0} = Add({0}c, {0}s)"""
    text = f"""g ({name}[2, 3, 16] x, {name}[2, 1, 3, 4] angles, {name}[2, 1, 3, 3] mask) => (y) {{
        both = Concat<axis = -1>(angles, angles)  cos = Cos(both)  sin = Sin(both)
        n = RMSNormalization(x, scale)  {turned.format("q")}  {turned.format("k")}
        v0 = MatMul(n, wv)  v1 = Reshape(v0, heads)  v = Transpose<perm = [0, 2, 1, 3]>(v1)
        kt = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, kt)  t = Add(s, mask)
        p = Softmax(t)  a = MatMul(p, v)  b = Transpose<perm = [0, 2, 1, 3]>(a)
        c = Reshape(b, rows)  d = MatMul(c, wo)  e = Add(x, d)
        up = MatMul(e, wu)  gate = MatMul(e, wg)  f = Sigmoid(gate)  h = Mul(gate, f)
        i = Mul(up, h)  j = MatMul(i, wd)  y = Add(j, bias)
    }}"""
    weights = {f"w{n}": normal(16, 16, seed=i) / 4 for i, n in enumerate("qkvougd")}
    weights |= {"scale": normal(16), "bias": normal(16, seed=1)}
    weights = {name: w.astype(dtype) for name, w in weights.items()}
    model = parse(text, 23, heads=np.int64([2, 3, 2, 8]), rows=np.int64([2, 3, 16]), **weights)
    feeds = {"x": normal(2, 3, 16), "angles": normal(2, 1, 3, 4), "mask": normal(2, 1, 3, 3)}
    return model, {name: x.astype(dtype) for name, x in feeds.items()}


def test_a_decoder_layer_by_every_route(device, every_route):
    wanted = "RmsNorm RotaryEmbedding ScaledDotProductAttention SiluAndMul Silu Addmm Linear"
    expect(device, every_route(*decoder_layer("float32")), wanted)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 6e-3), (ml_dtypes.bfloat16, 5e-2)])
def test_a_16_bit_layer_stays_in_16_bits(dtype, tolerance, device):
    model, feeds = decoder_layer(dtype)
    loaded = load(model, device)
    actual, expected = (m.run(feeds)["y"].astype(float) for m in (loaded, graphkiln.load(model)))
    assert_close(actual, expected, tolerance)
    types = {v.dtype for node in loaded._core.graph().nodes for v in node.outputs}
    assert device != "hidden" or types == {np.dtype(dtype)}
    assert device != "hidden" or calls(loaded, feeds).count("Gemm") == 2


@pytest.mark.parametrize("angles", [(2, 3, 4), (1, 3, 4)])
def test_rotary_embedding(angles, device, every_route):
    inputs = normal(2, 2, 3, 8), normal(*angles), normal(*angles, seed=1)
    model, feeds = single("RotaryEmbedding", *inputs, opset=23)
    expect(device, every_route(fix_shapes(model, feeds), feeds), "RotaryEmbedding Addcmul")


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("op_type", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers(op_type, gates, seed, device):
    direction = ["forward", "reverse", "bidirectional"][seed % 3]
    ways, layout, steps = 1 + (seed % 3 == 2), seed // 3 % 2, 4 * (seed != 7)
    state = (3, ways, 5) if layout else (ways, 3, 5)
    x = normal(*((3, steps) if layout else (steps, 3)), 2)
    inputs = [x, normal(ways, 5 * gates, 2), normal(ways, 5 * gates, 5) / 2]
    attributes = {"direction": direction, "layout": layout, "hidden_size": 5}
    if seed % 4:
        lengths = np.int32([steps, 0, steps // 2]) if seed % 2 else None
        inputs += [normal(ways, 10 * gates), lengths, normal(*state)]
        inputs += [normal(*state, seed=1), normal(ways, 15)] * (op_type == "LSTM")
    if seed > 8:
        functions = ["HardSigmoid", "Softsign", "Elu"][: {1: 1, 3: 2, 4: 3}[gates]]
        attributes |= {"clip": 1.5, "activations": functions * ways}
    if op_type != "RNN":
        attributes["input_forget" if op_type == "LSTM" else "linear_before_reset"] = seed // 2 % 2
    agree(*single(op_type, *inputs, outputs=2 + (op_type == "LSTM"), **attributes), device)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_gives_ties_to_the_earlier(largest, device):
    x = np.round(normal(2, 50, 3))
    x[0, ::9] = np.nan
    agree(*single("TopK", x, np.int64([20]), outputs=2, axis=1, largest=largest), device)


def test_integer_products_are_exact_beyond_float32(device):
    a, b = codes("uint8", 2, 3, 700) | 0xC1, codes("int8", 700, 4) & 0x7F | 0x41
    agree(*single("MatMulInteger", a, b, np.uint8([0, 1, 2]), np.int8([-128, -127, 0, 5])), device)


@pytest.mark.parametrize("x", [normal(3, 50), abs(normal(9)), np.zeros(4, "float32"), normal(0, 2)])
def test_dynamic_quantization(x, device):
    agree(*single("DynamicQuantizeLinear", x, outputs=3), device)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", ["absent", "packed", "real"])
@pytest.mark.parametrize("disable", [[], ["expand-weights"]])
def test_block_quantized_products(bits, zeros, disable, device):
    points = {"packed": codes("uint8", 5, -(-3 * bits // 8)), "real": normal(5, 3)}.get(zeros)
    inputs = [normal(2, 3, 40), codes("uint8", 5, 3, 2 * bits), normal(5, 3, seed=1), points]
    attributes = {"K": 40, "N": 5, "bits": bits, "block_size": 16}
    constant = range(1, 3 + (points is not None))
    model, feeds = single("com.microsoft.MatMulNBits", *inputs, constant=constant, **attributes)
    assert (len(calls(agree(model, feeds, device, disable=disable), feeds)) > 1) == bool(disable)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_gathering_quantized_blocks(bits, has_zeros, device):
    zeros = [codes("uint8", 6, 2, -(-3 * bits // 8))] * has_zeros
    inputs = codes("uint8", 6, 2, 5 * bits), np.int32([[0, -1, 6], [-7, 3, 3]]), normal(6, 2, 3)
    attributes = {"bits": bits, "block_size": 16, "quantize_axis": 2}
    agree(*single("com.microsoft.GatherBlockQuantized", *inputs, *zeros, **attributes), device)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_gathering_4_bit_integers(dtype, has_zeros, device):
    zeros = [codes("int8", 6, 3).astype(dtype)] * has_zeros
    inputs = codes("int8", 6, 40).astype(dtype), np.int64([5, -2, 0]), normal(6, 3)
    agree(*single("com.microsoft.GatherBlockQuantized", *inputs, *zeros, block_size=16), device)


def test_integer_convolution(device):
    x, w = codes("uint8", 2, 80, 4, 5), codes("int8", 4, 40, 3, 3)
    zeros = np.uint8(3), codes("int8", 4)
    agree(*single("ConvInteger", x, w, *zeros, group=2, pads=[1, 0, 1, 1]), device)


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(seed, device):
    g = Graph(seed)
    if seed % 2:
        g.input(g.pick(["batch", 1]), g.pick([3, 8]), g.pick(["height", 5]), g.pick(["width", 12]))
    else:
        g.input(g.pick(["batch", 2]), g.pick(["length", 1, 7]), g.pick([5, 16]))
    g.grow(POINTWISE + MOVES + (IMAGES if seed % 2 else ROWS) * 3, 8)
    agree(g.model(), g.feeds(), device, 2e-4, fallback="cpu")


@pytest.mark.parametrize("to", ["int8", "uint8", "int32", "int64", "uint64", "float16"])
@pytest.mark.parametrize("source", ["float32", "float64", "float16", "int64"])
def test_casts_by_every_route(source, to, every_route):
    x = np.array([np.nan, np.inf, -np.inf, 300, -300, -1.5, 0.9, 3e9, -3e9, 1e19, 2e19, -1e30])
    with np.errstate(all="ignore"):
        x = x.astype(source) if source != "int64" else np.int64([300, -300, 2**40 + 1, -1])
    if source != to:
        every_route(*single("Cast", x, to=survey.ONNX_TYPES[to]), tolerance=0)


@pytest.mark.parametrize("square", ["Pow(x, two)", "Mul(x, x)"])
@pytest.mark.parametrize(
    ("rest", "fuses"),
    [
        ("m = ReduceMean(s, last)  v = Add(m, eps)  r = Sqrt(v)  y = Div(x, r)", True),
        (
            "m = ReduceMean(s, last) v = Add(m, eps) r = Sqrt(v) i = Div(one, r) y = Mul(x, i)",
            True,
        ),
        ("m = ReduceMean(s, first)  v = Add(m, eps)  r = Sqrt(v)  y = Div(x, r)", False),
        ("m = ReduceMean(s, last)  v = Add(eps, m)  i = Pow(v, power)  y = Mul(x, i)", False),
        ("m = ReduceSum(s)  r = Sqrt(m)  y = Div(x, r)", False),
    ],
)
def test_a_spelt_out_float16_norm_does_not_overflow(square, rest, fuses, device):
    def norm(name, dtype):
        numbers = {"one": 1, "two": 2, "eps": 1e-5, "power": -0.5}
        constants = {key: dtype(number) for key, number in numbers.items()}
        text = f"g ({name}[n, 24] x) => (y) {{ s = {square}  {rest} }}"
        return parse(text, first=np.int64([0]), last=np.int64([-1]), **constants)

    x = (normal(3, 24) * 900).astype(np.float16)
    expected = graphkiln.load(norm("float", np.float32)).run({"x": x.astype(np.float32)})["y"]
    model = load(norm("float16", np.float16), device)
    assert_close(model.run({"x": x})["y"].astype(np.float32), expected, 2e-3)
    assert device != "hidden" or (calls(model, {"x": x}) == ["RmsNorm"]) == fuses
