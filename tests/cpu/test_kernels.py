"""The tuned kernels on sizes around their tiles' edges."""

import math

import harness
import numpy as np
import pytest
from harness import fix_shapes, normal, parse, single
from steps import check, steps_of

import graphkiln
from graphkiln.export.writer import weights


@pytest.mark.parametrize("constant", [(), (1,)])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((1, 1), (1, 1)),
        ((5, 3), (3, 17)),
        ((13, 800), (800, 150)),
        ((301, 65), (65, 70)),
        ((1, 900), (900, 333)),
        ((2, 3, 7, 9), (9, 33)),
        ((2, 1, 7, 9), (3, 9, 5)),
        ((9,), (2, 9, 5)),
        ((2, 7, 9), (9,)),
        ((9,), (9,)),
        ((3, 0), (0, 4)),
    ],
)
def test_matmul(a, b, constant):
    x, w = normal(*a), normal(*b, seed=1)
    product = "matmul:f32" if constant and len(b) > 1 else "pack matmul:f32"
    runs = product if a[-1] else ""
    check(*single("MatMul", x, w, constant=constant), [np.asarray(x @ w)], runs=runs)


@pytest.mark.parametrize("shape", [(), (1,), (21,), (7, 1), (2, 1, 21), (2, 7, 21), (3, 1, 1, 1)])
@pytest.mark.parametrize("operator", ["Add", "Sub"])
def test_epilogue_operands_broadcast(shape, operator):
    free = ", ".join("?" * len(shape))
    model = parse(
        f"""g (float[2, 7, 400] x, float{f"[{free}]" if shape else ""} r) => (y) {{
            p = MatMul(x, w)  n = Tanh(r)  s = {operator}(n, p)  y = Relu(s)
        }}""",
        w=normal(400, 21),
    )
    # An operand that does not line up with the product's matrix gets a step of its own.
    rest = "elementwise" if shape in [(7, 1), (2, 1, 21), (3, 1, 1, 1)] else ""
    first = "" if len(shape) >= 3 else "elementwise"
    feeds = {"x": normal(2, 7, 400), "r": np.asarray(normal(*shape))}
    check(model, feeds, runs=f"{first} matmul:f32 {rest}")


@pytest.mark.parametrize("constant", [(), (1, 2)])
@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((1, 3, 33, 31), (20, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
        ((2, 70, 9, 11), (67, 70, 3, 3), {"pads": [1, 0, 1, 2]}),
        ((1, 40, 61, 50), (35, 40, 3, 3), {"pads": [1, 1, 1, 1]}),
        ((1, 200, 7, 7), (190, 200, 3, 3), {"auto_pad": "SAME_UPPER"}),
        ((1, 33, 20, 20), (33, 33, 3, 3), {"pads": [7, 7, 7, 7]}),
        ((2, 19, 8, 9), (70, 19, 1, 1), {"strides": [2, 1]}),
        ((1, 500, 5, 5), (9, 500, 2, 2), {}),
        ((1, 12, 10, 10), (18, 4, 3, 2), {"group": 3, "dilations": [2, 3], "pads": [2, 2, 2, 2]}),
        ((2, 21, 13, 30), (21, 1, 5, 5), {"group": 21, "pads": [2, 2, 2, 2]}),
        ((1, 8, 13, 30), (8, 1, 3, 3), {"group": 8, "strides": [2, 2], "dilations": [1, 2]}),
        ((1, 9, 8, 37), (9, 1, 7, 7), {"group": 9, "pads": [3, 9, 3, 2]}),
        ((1, 700, 3, 31), (700, 1, 2, 3), {"group": 700, "strides": [1, 2], "pads": [0, 1, 0, 1]}),
        ((2, 16, 2), (16, 1, 5), {"group": 16, "strides": [2], "pads": [4, 4]}),
        ((1, 4, 9, 9), (8, 1, 3, 3), {"group": 4}),
        ((3, 20, 100), (7, 20, 5), {"pads": [4, 4], "dilations": [2]}),
        ((1, 1, 600), (30, 1, 64), {"strides": [32]}),
        ((1, 5, 4, 5, 6), (6, 5, 3, 2, 3), {"pads": [1, 0, 1, 1, 1, 0]}),
        ((1, 5, 4, 5, 6), (5, 1, 3, 2, 3), {"group": 5, "pads": [1, 0, 1, 1, 1, 0]}),
    ],
)
def test_conv(x, w, attributes, constant):
    operands = normal(*x), normal(*w), normal(w[0])
    is_depthwise = attributes.get("group") == w[0] and w[1] == 1
    product = "winograd:f32@1" if w[1] > 16 and w[2:] == (3, 3) else "conv:f32@1"
    runs = "depthwise@1" if is_depthwise else product if constant else "pack conv:f32@1"
    check(*single("Conv", *operands, constant=constant, **attributes), tolerance=2e-5, runs=runs)


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize(
    ("x", "kernel", "attributes"),
    [
        ((2, 19, 21, 18), (3, 3), {"dilations": [2, 2], "pads": [2, 2, 2, 2]}),
        ((1, 19, 30, 17), (3, 3), {"dilations": [5, 1], "pads": [0, 3, 11, 0]}),
        ((1, 19, 9, 9), (3, 3), {"dilations": [12, 3], "auto_pad": "SAME_LOWER"}),
        ((2, 19, 5, 9, 10), (3, 3, 3), {"pads": [1, 1, 1, 1, 1, 1]}),
        ((1, 32, 8, 9, 10), (2, 3, 3), {"strides": [3, 1, 1], "dilations": [2, 1, 2]}),
        ((1, 3, 2, 7, 7), (1, 3, 3), {"pads": [2, 0, 0, 1, 0, 0]}),
    ],
)
def test_winograd_with_dilation_and_depth(x, kernel, attributes, tile):
    operands = normal(*x), normal(21, x[1], *kernel) / 13, normal(21)
    model, feeds = single("Conv", *operands, constant=[1, 2], winograd_tile=tile, **attributes)
    model.graph.node.add(op_type="Tanh", input=["y0"], output=["y"])
    model.graph.output[0].name = "y"
    expected = list(graphkiln.load(model, optimize=False).run(feeds).values())
    check(model, feeds, expected, tolerance=5e-5, runs="winograd:f32@1")


@pytest.mark.parametrize("activation", ["Relu", "Sigmoid"])
def test_a_residual_that_is_also_the_input_survives(activation):
    model = parse(
        f"""g (float[1, 48, 30, 30] x) => (y) {{
            a = Conv(x, point)
            b = Conv<pads = [1, 1, 1, 1]>(a, w)  c = Add(a, b)  d = {activation}(c)
            e = Conv(d, point)  f = Add(e, d)  y = Conv(f, point)
        }}""",
        point=normal(48, 48, 1, 1) / 7,
        w=normal(48, 48, 3, 3) / 20,
    )
    check(
        model, {"x": normal(1, 48, 30, 30)}, runs="conv:f32@1 winograd:f32@1 conv:f32@1 conv:f32@1"
    )


@pytest.mark.parametrize(
    ("op_type", "extra"),
    [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})],
)
@pytest.mark.parametrize(
    "attributes",
    [
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]},
        {"kernel_shape": [2, 4], "strides": [1, 3], "pads": [0, 2, 1, 0], "ceil_mode": 1},
        {"kernel_shape": [3, 2], "dilations": [2, 2]},
    ],
)
def test_pools(op_type, extra, attributes):
    check(*single(op_type, normal(2, 19, 11, 40), opset=22, **attributes, **extra), runs="pool@1")


@pytest.mark.parametrize(
    ("op_type", "function"),
    [
        ("Exp", np.exp),
        ("Tanh", np.tanh),
        ("Log", np.log),
        ("Sin", np.sin),
        ("Cos", np.cos),
        ("Softplus", lambda x: np.logaddexp(x, 0)),
        ("Erf", np.vectorize(math.erf)),
        ("Sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("Gelu", lambda x: x * np.vectorize(math.erfc)(-x / 2**0.5) / 2),
    ],
)
def test_functions_over_their_whole_range(op_type, function):
    sizes = np.concatenate([np.linspace(0, 10, 4001), np.geomspace(1e-30, 1e30, 2000), [np.inf]])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(np.float32)
    model, feeds = single(op_type, x, opset=20)
    with np.errstate(all="ignore"):
        expected = function(x.astype(np.float64)).astype(np.float32)
    assert steps_of(model, feeds) == ["elementwise@0"]
    # GELU's tail and the waves near their zeros are right only in absolute terms.
    floor = {"Gelu": 3e-7, "Sin": 1e-9, "Cos": 1e-9}.get(op_type, 1e-37)
    rtol = 1e-5 if op_type in ("Sigmoid", "Softplus") else 1e-6
    np.testing.assert_allclose(graphkiln.load(model).run(feeds)["y0"], expected, rtol, floor)


def test_programs_over_mixed_layouts():
    model = parse(
        """g (float[3, 70, 90] x, float[90, 70] w, float[3, 1, 1] c) => (y, z) {
            t = Transpose(w)  a = Mul(x, t)  b = Add(a, c)  e = Max(b, t)
            y = Transpose<perm = [2, 0, 1]>(e)
            n = LeakyRelu(y)  z = Sub(n, y)
        }"""
    )
    check(
        model,
        {"x": normal(3, 70, 90), "w": normal(90, 70), "c": normal(3, 1, 1)},
        runs="elementwise@2 elementwise@0",
    )


@pytest.mark.parametrize("length", [1, 15, 64, 1001])
def test_rows(length):
    x = normal(3, 5, length)
    check(*single("Softmax", x * 30), runs="softmax")
    check(*single("Softmax", x, axis=1), runs="softmax@1")
    check(
        *single("LayerNormalization", x, normal(length), normal(length, seed=1)), runs="layer-norm"
    )
    model, feeds = single("InstanceNormalization", x, normal(5), normal(5, seed=1), constant=[1, 2])
    check(fix_shapes(model, feeds), feeds, runs="group-statistics elementwise")
    check(*single("RMSNormalization", x, normal(5, length), axis=1, opset=23), runs="rms-norm")


@pytest.mark.parametrize(
    ("q", "k", "v", "mask"),
    [
        ((2, 3, 100, 20), (2, 3, 20, 77), (2, 3, 77, 9), (2, 1, 1, 77)),
        ((1, 2, 1, 32), (1, 2, 32, 500), (1, 2, 500, 32), (1, 1, 1, 500)),
        ((1, 1, 8), (1, 8, 1), (1, 6, 8), (4, 5, 6)),
        ((5, 8), (2, 8, 6), (3, 1, 6, 8), (5, 1)),
        ((2, 5, 0), (2, 0, 6), (2, 6, 8), (1, 6)),
        ((2, 5, 8), (2, 8, 0), (2, 0, 8), (1, 1)),
    ],
)
def test_attention(q, k, v, mask):
    feeds = {
        n: normal(*s, seed=i) for i, (n, s) in enumerate(zip("qkvm", (q, k, v, mask), strict=True))
    }
    inputs = ", ".join(f"float[{', '.join('?' * x.ndim)}] {name}" for name, x in feeds.items())
    body = "p = MatMul(q, k)  s = Add(p, m)  w = Softmax(s)  y = MatMul(w, v)"
    powers = np.exp(feeds["q"].astype(np.float64) @ feeds["k"] + feeds["m"])
    expected = (powers / powers.sum(-1, keepdims=True) @ feeds["v"]).astype(np.float32)
    model = parse(f"g ({inputs}) => (y) {{ {body} }}")
    assert check(model, feeds, [expected], runs="attention" if v[-2] else "") == [
        "Transpose",
        "ai.graphkiln.Attention",
    ]


def test_gather_elements_with_repeated_indices():
    text = """g (float[4, 50, 9] x, int64[40, 301] i) => (y) {
        e = Expand(i, shape)  y = GatherElements<axis = -1>(x, e)
    }"""
    model = parse(text, shape=[3, 40, 301])
    feeds = {"x": normal(4, 50, 9), "i": np.random.default_rng(0).integers(-9, 9, (40, 301))}
    check(model, feeds, runs="gather-elements")
    feeds["i"][39, 300] = 9
    with pytest.raises(graphkiln.InputError, match="out of range"):
        graphkiln.load(model).run(feeds)


def test_an_element_wise_step_keeps_the_layout_of_most_operands():
    body = "t = Transpose(a)  s = Add(t, b)  y = Add(s, c)"
    model = parse(f"g (float[9, 9] a, float[9, 9] b, float[9, 9] c) => (y) {{ {body} }}")
    feeds = {name: normal(9, 9, seed=seed) for seed, name in enumerate("abc")}
    check(model, feeds, runs="elementwise@1")


TURNS = {
    "negated": "n = Neg(high)  t = Concat<axis = -1>(n, low)"
    "  a = Mul(x, cos)  b = Mul(sin, t)  y = Add(a, b)",
    "paired": "a = Mul(low, cos)  b = Mul(high, sin)  c = Mul(cos, high)  d = Mul(low, sin)"
    "  e = Sub(a, b)  f = Add(d, c)  y = Concat<axis = 3>(e, f)",
}
CUTS = {
    "low = Slice(x, zero, half, last)  high = Slice(x, half, end, last)": True,
    "low, high = Split<axis = 3, num_outputs = 2>(x)": True,
    "high, low = Split<axis = 3, num_outputs = 2>(x)": False,
    "low = Slice(x, zero, end, last, two)  high = Slice(x, half, end, last)": False,
    "low = Slice(x, zero, half, last)  high = Slice(x, zero, half, last)": False,
}


@pytest.mark.parametrize("turn", TURNS)
@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("length", [1, 70])
def test_rotary_embedding(turn, cut, length):
    angles = 38 if turn == "negated" else 19
    model = parse(
        f"""g (float[?, ?, 3, 38] q, float[?, 1, ?, {angles}] cos, float[?, {angles}] sin) => (y) {{
            x = Transpose<perm = [0, 2, 1, 3]>(q)  {cut}  {TURNS[turn]}
        }}""",
        zero=[0],
        half=[19],
        end=[2**62],
        last=[-1],
        two=[2],
    )
    shapes = {"q": (2, length, 3, 38), "cos": (2, 1, length, angles), "sin": (length, angles)}
    remaining = harness.check(model, {name: normal(*shape) for name, shape in shapes.items()})
    assert ("graphkiln.Rotary" in remaining) == CUTS[cut]


@pytest.mark.parametrize("rotated", [0, 8])
def test_the_rotary_operator_is_fused(rotated):
    tables = [normal(2, 5, (rotated or 16) // 2, seed=seed) for seed in (0, 1)]
    form = {"opset": 23, "rotary_embedding_dim": rotated}
    model, feeds = single("RotaryEmbedding", normal(2, 3, 5, 16), *tables, **form)
    assert "graphkiln.Rotary" in harness.check(fix_shapes(model, feeds), feeds)
    assert "rotary@3" in steps_of(fix_shapes(model, feeds), feeds)


@pytest.mark.parametrize("mask", [0xFFFFFFFF, 0xFFFF0000])
def test_a_tied_embedding_is_held_once(mask):
    model = parse(
        """g (int32[2, 3] ids) => (x, y) {
            x = Gather(table, ids)  t = Transpose(table)  y = MatMul(x, t)
        }""",
        table=(normal(1001, 70).view(np.uint32) & mask).view(np.float32),
    )
    feeds = {"ids": np.int32([[0, 1000, -1], [64, 977, -1001]])}
    check(model, feeds, runs=f"packed-gather matmul:{'f32' if mask & 1 else 'bf16'}")
    loaded = graphkiln.load(model)
    assert len(weights(loaded._core.graph())) == 1
    with pytest.raises(graphkiln.InputError, match="index 1001 is out of range"):
        loaded.run({"ids": feeds["ids"] + 1})


def test_shared_weights_are_packed_once():
    model = parse(
        """g (float[1, 32, 32, 32] x, bool c) => (y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, k)  b = Conv<pads = [1, 1, 1, 1]>(a, k)
            y = If(c) <then_branch = t () => (p) { p = MatMul(b, w) },
                       else_branch = e () => (q) { n = MatMul(a, w)  q = MatMul(n, w) }>
        }""",
        k=normal(32, 32, 3, 3) / 17,
        w=normal(32, 32),
    )
    for choice in (False, True):
        harness.check(model, {"x": normal(1, 32, 32, 32), "c": np.array(choice)})
    assert len(weights(graphkiln.load(model)._core.graph())) == 2


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad_keeps_a_channel_last_image(mode):
    model = parse(
        f"""g (float[2, 9, 8, 19] x) => (y) {{
            t = Transpose<perm = [0, 3, 1, 2]>(x)  y = Pad<mode = "{mode}">(t, pads, fill, axes)
        }}""",
        opset=19,
        pads=[3, 1, 0, 2, 0, 4],
        fill=np.float32(7),
        axes=[-1, 2, 1],
    )
    check(model, {"x": normal(2, 9, 8, 19)}, runs="portable@1")


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("narrow", range(4))
def test_where(dtype, narrow):
    c, a, b = (abs(normal(3, 1 if i == narrow else 77, seed=i)) * 9 for i in range(3))
    operands = c > 5, a.astype(dtype), b.astype(dtype)
    harness.check(*single("Where", *operands), [np.where(*operands)], tolerance=0)


def test_results_do_not_depend_on_the_thread_count():
    model = parse(
        """g (float[1, 64, 40, 40] x) => (y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w)  b = Conv<strides = [2, 2]>(a, w)
            r = Reshape(b, rows)  t = Transpose(r)  p = MatMul(t, r)  s = Softmax(p)
            o = MatMul(s, t)  n = LayerNormalization(o, scale)  y = MatMul(r, n)
        }""",
        w=normal(64, 64, 3, 3) / 24,
        rows=[64, -1],
        scale=normal(64),
    )
    feeds = {"x": normal(1, 64, 40, 40)}
    first, *others = (graphkiln.load(model, threads=n).run(feeds)["y"] for n in (1, 2, 3, 7))
    for other in others:
        np.testing.assert_array_equal(other, first)


@pytest.mark.parametrize("op_type", ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"])
@pytest.mark.parametrize("axes", [[2, 3], [1], [-1], [0, 2], [0, 1, 2, 3]])
@pytest.mark.parametrize("keep", [0, 1])
def test_reductions_of_a_channel_last_image(op_type, axes, keep):
    model = parse(
        f"""g (float[2, 50, 41, 19] x) => (y) {{
            t = Transpose<perm = [0, 3, 1, 2]>(x)  y = {op_type}<keepdims = {keep}>(t, axes)
        }}""",
        axes=axes,
    )
    feeds = {"x": normal(2, 50, 41, 19) + 1}
    harness.check(model, feeds)
    steps = [step.split("@")[0] for step in steps_of(model, feeds)]
    assert set(steps) - {"copy"} == {"reduce"}
    assert steps[0] == "reduce"  # with no transposition first


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 9, 5, 6), (9, 7, 2, 2), {"strides": [2, 2]}),
        ((1, 9, 5, 6), (9, 3, 3, 5), {"strides": [2, 3], "pads": [1, 0, 1, 2]}),
        ((1, 9, 5, 6), (9, 1, 4, 3), {"strides": [2, 3], "output_padding": [1, 2]}),
        ((1, 20, 11), (20, 10, 16), {"strides": [8], "pads": [4, 4]}),
        ((1, 4, 3, 3, 3), (4, 5, 2, 3, 1), {"strides": [2, 1, 1]}),
    ],
)
def test_transposed_conv(x, w, attributes):
    operands = normal(*x), normal(*w), normal(w[1])
    # Phases with fewer taps have convolutions of their own.
    uneven = sum(k % s > 0 for k, s in zip(w[2:], attributes["strides"], strict=True))
    model, feeds = single("ConvTranspose", *operands, constant=[1, 2], **attributes)
    harness.check(model, feeds)
    assert steps_of(model, feeds).count("conv:f32@1") == 2**uneven


@pytest.mark.parametrize(
    ("x", "w", "group", "attributes"),
    [
        ((2, 12, 5, 6), (12, 5, 4, 4), 3, {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ((1, 20, 5, 6), (20, 1, 3, 5), 20, {"strides": [2, 3], "output_padding": [1, 2]}),
        ((1, 6, 11), (6, 2, 7), 6, {"strides": [4], "pads": [0, 3]}),
        ((1, 4, 3, 3, 3), (4, 3, 2, 3, 1), 2, {"strides": [2, 1, 1]}),
    ],
)
def test_grouped_transposed_conv(x, w, group, attributes):
    operands = normal(*x), normal(*w), normal(w[1] * group)
    model, feeds = single("ConvTranspose", *operands, constant=[1, 2], group=group, **attributes)
    assert "ConvTranspose" not in harness.check(model, feeds)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(mode):
    scales = np.float32([1, 1, 2, 1.5])
    check(
        *single("Resize", normal(2, 11, 5, 6), None, scales, constant=[2], mode=mode),
        runs="portable@3",
    )


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op_type", "gates", "extra"),
    [("RNN", 1, {}), ("GRU", 3, {}), ("GRU", 3, {"linear_before_reset": 1}), ("LSTM", 4, {})],
)
def test_recurrent_layers(op_type, gates, extra, direction):
    count, size = 1 + (direction == "bidirectional"), 37
    matrices = [normal(count, gates * size, depth) / 6 for depth in (10, size)]
    lengths = np.int32([5, 0, 3, 1, 5, 2, 4, 5])
    states = [normal(count, 8, size, seed=i) for i in range(2 if op_type == "LSTM" else 1)]
    form = {"hidden_size": size, "direction": direction, "outputs": 1 + len(states), **extra}
    full = normal(5, 8, 10), *matrices, normal(count, 2 * gates * size), lengths, *states
    runs = "matmul:f32 recurrent:f32"
    check(*single(op_type, *full, constant=[1, 2, 3], **form), runs=runs)
    model, feeds = single(op_type, *full[:3], constant=[1, 2], layout=1, **form)
    check(model, feeds, list(graphkiln.load(model, optimize=False).run(feeds).values()), runs=runs)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.int64])
@pytest.mark.parametrize("shape", [(3, 40), (16, 16), (37, 83), (2, 130, 65)])
def test_transposition_of_each_element_size(dtype, shape):
    x = (np.arange(math.prod(shape)) % 251).astype(dtype).reshape(shape)
    check(*single("Transpose", x), [x.T], 0, runs="")


@pytest.mark.parametrize("axis", [1, 2])
def test_l2_normalization(axis):
    check(*single("LpNormalization", normal(3, 5, 37), axis=axis), runs="l2-norm")


def test_l2_normalization_of_zero_huge_and_tiny_rows():
    x = np.float32([[0, 0], [3, -4], [3, 4]]) * np.float32([[1], [2.0**125], [2.0**-125]])
    expected = np.float32([[0, 0], [3, -4], [3, 4]]) / 5
    check(*single("LpNormalization", x), [expected], runs="l2-norm")
