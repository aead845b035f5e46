"""Each rewrite keeps the numbers, fires where it should, and declines where it would be wrong."""

import numpy as np
import pytest
from harness import check, normal, parse, reference

F = np.float32
NUMBERS = {
    "half": F(0.5),
    "one": F(1),
    "two": F(2),
    "three": F(3),
    "six": F(6),
    "zero": F(0),
    "root_two": F(2**0.5),
    "cubic": F(0.044715),
    "slope": F((2 / np.pi) ** 0.5),
    "epsilon": F(1e-5),
    "last": np.array([-1]),
    "first": np.array([0]),
}


def remaining(body, x, declared=None, outputs="y", **weights):
    declared = declared or ", ".join(["n", *map(str, x.shape[1:])])
    model = parse(f"g (float[{declared}] x) => ({outputs}) {{ {body} }}", **NUMBERS, **weights)
    return [name.removeprefix("graphkiln.") for name in check(model, {"x": x})]


def test_constants_fold_and_dead_and_repeated_nodes_go():
    body = """
        c = Cos(w)  dead = Tan(x)
        a = Atan(x)  b = Atan(x)  i = Identity(b)
        y = Concat<axis = 0>(a, i, c)"""
    assert remaining(body, normal(2, 3), w=normal(1, 3)) == ["Atan", "Concat"]


def test_a_shape_computed_from_the_input_leaves_the_graph():
    body = """
        shape = Shape(x)  batch = Gather(shape, first)
        target = Concat<axis = 0>(batch, tail)
        y = Reshape(x, target)"""
    assert remaining(body, normal(5, 6), tail=np.array([2, 3])) == ["Reshape"]


@pytest.mark.parametrize(("pads", "left"), [([0, 0, 0, 0], []), ([0, 1, 0, -1], ["Pad"])])
def test_a_pad_of_nothing_goes(pads, left):
    assert remaining("y = Pad(x, pads)", normal(2, 3), pads=np.array(pads)) == left


def test_inverse_transposes_cancel_and_others_merge():
    there = "t = Transpose<perm = [1, 2, 0]>(x)"
    assert remaining(there + " y = Transpose<perm = [2, 0, 1]>(t)", normal(2, 3, 4)) == []
    assert remaining(there + " y = Transpose(t)", normal(2, 3, 4)) == ["Transpose"]


@pytest.mark.parametrize(
    "curve",
    [
        "d = Div(x, root_two)  c = Erf(d)",
        "p = Pow(x, three)  q = Mul(p, cubic)  r = Add(x, q)  s = Mul(slope, r)  c = Tanh(s)",
    ],
)
@pytest.mark.parametrize(
    "product",
    [
        "m = Mul(x, gate)  y = Mul(m, half)",
        "m = Mul(half, gate)  y = Mul(m, x)",
        "m = Mul(x, half)  y = Mul(gate, m)",
    ],
)
def test_gelu(curve, product):
    # Float64 has no programs, so whatever remains there shows the rule's own work.
    numbers = {k: v.astype(np.float64) for k, v in NUMBERS.items()}
    body = f"{curve}  gate = Add(c, one)  {product}"
    x = normal(3, 20)
    model = parse(f"g (float[3, 20] x) => (y) {{ {body} }}", **NUMBERS)
    assert check(model, {"x": x}) == ["graphkiln.Elementwise"]
    expected = [y.astype(np.float64) for y in reference(model, {"x": x})]
    model = parse(f"g (double[3, 20] x) => (y) {{ {body} }}", **numbers)
    assert check(model, {"x": x.astype(np.float64)}, expected) == ["Gelu"]


def test_a_constant_that_raises_the_rank_is_not_a_scalar():
    remaining("y = Mul(x, w)", normal(4), w=np.ones((1, 1), F))


LAYER_NORM = """
    mean = ReduceMean(x, {axes})  centred = Sub(x, mean)  square = Pow(centred, two)
    variance = ReduceMean(square, {axes})  padded = Add(variance, epsilon)  root = Sqrt(padded)
    unit = Div(centred, root)  scaled = Mul(unit, w)  y = Add(b, scaled)"""


def test_layer_norm():
    weights = {"w": normal(24), "b": normal(24, seed=1)}
    x = normal(5, 24)
    assert remaining(LAYER_NORM.format(axes="last"), x, **weights) == ["LayerNormalization"]
    assert "LayerNormalization" not in remaining(LAYER_NORM.format(axes="first"), x, **weights)
    remaining(LAYER_NORM.format(axes="last"), x, outputs="y, centred, unit", **weights)


def test_rms_norm():
    body = """
        square = Pow(x, two)  mean = ReduceMean(square, last)  padded = Add(mean, epsilon)
        root = Sqrt(padded)  inverse = Reciprocal(root)  unit = Mul(x, inverse)  y = Mul(w, unit)"""
    assert remaining(body, normal(2, 3, 40), w=normal(40)) == ["RMSNormalization"]


@pytest.mark.parametrize(
    ("ending", "fused"),
    [("y = Div(powers, sum)", "Softmax"), ("log = Log(sum)  y = Sub(shifted, log)", "LogSoftmax")],
)
def test_softmax(ending, fused):
    body = "top = ReduceMax(x, last)  shifted = Sub(x, top)  powers = Exp(shifted)"
    x = normal(4, 4)
    assert remaining(f"{body}  sum = ReduceSum(powers, last)  {ending}", x) == [fused]
    assert fused not in remaining(f"{body}  sum = ReduceSum(powers, first)  {ending}", x)


def test_a_convolution_absorbs_what_surrounds_it():
    body = """
        padded = Pad(x, pads)  c = Conv(padded, w)
        n = BatchNormalization(c, scale, bias, mean, variance)
        r = Add(n, x)  a = Add(r, three)  clipped = Clip(a, zero, six)
        m = Mul(r, clipped)  y = Div(m, six)"""
    weights = {name: normal(5, seed=i) for i, name in enumerate(["scale", "bias", "mean"])}
    weights |= {"w": normal(5, 5, 3, 3), "variance": normal(5) ** 2}
    pads = np.array([0, 0, 2, 1, 0, 0, 0, 1])
    assert remaining(body, normal(2, 5, 6, 7), pads=pads, **weights) == ["Conv"]


def test_a_factor_along_the_width_is_not_one_per_channel():
    remaining(
        "c = Conv(x, w)  y = Mul(c, f)", normal(1, 4, 4, 4), w=normal(4, 4, 1, 1), f=normal(4)
    )


def test_a_product_absorbs_bias_activation_and_residual():
    body = "p = MatMul(x, w)  q = Add(b, p)  s = Sigmoid(q)  g = Mul(q, s)  y = Add(g, x)"
    weights = {"w": normal(20, 20), "b": normal(20)}
    assert remaining(body, normal(7, 20), **weights) == ["MatMul"]
    assert remaining(body, normal(7, 20), outputs="y, q", **weights) == ["MatMul", "Elementwise"]


@pytest.mark.parametrize(
    "scores",
    [
        "p = MatMul(x, k)  d = Div(p, three)  s = Add(d, mask)",
        "q = Mul(x, half)  t = Mul(k, half)  p = MatMul(q, t)  s = Add(mask, p)",
        "s = MatMul(x, k)",
    ],
)
@pytest.mark.parametrize(
    "weights",
    ["w = Softmax(s)", "u = Softmax(s)  nan = IsNaN(u)  w = Where(nan, zero, u)"],
)
def test_attention(scores, weights):
    mask = normal(9, 9)
    mask[2] = mask[4, 3:] = -np.inf
    body = f"k = Transpose<perm = [0, 1, 3, 2]>(x)  {scores}  {weights}  y = MatMul(w, x)"
    assert remaining(body, normal(2, 3, 9, 8), mask=mask) == ["ai.graphkiln.Attention"]


def test_softmax_over_the_queries_is_not_attention():
    body = "k = Transpose(x)  s = MatMul(x, k)  w = Softmax<axis = 0>(s)  y = MatMul(w, x)"
    assert "ai.graphkiln.Attention" not in remaining(body, normal(6, 6))


@pytest.mark.parametrize("queries", [1, 7])
def test_attention_with_repeated_heads(queries):
    model = parse(
        """g (float[2, 6, s, 16] q, float[2, 2, 5, 16] x, float[2, 1, s, 5] mask) => (y) {
            u = Unsqueeze(x, axis)  e = Expand(u, repeated)  v = Reshape(e, joined)
            k = Transpose<perm = [0, 1, 3, 2]>(v)
            p = MatMul(q, k)  m = Add(p, mask)  w = Softmax(m)  y = MatMul(w, v)
        }""",
        axis=[2],
        repeated=[2, 2, 3, 5, 16],
        joined=[2, 6, 5, 16],
    )
    feeds = {"q": normal(2, 6, queries, 16), "x": normal(2, 2, 5, 16)}
    assert "ai.graphkiln.Attention" in check(model, feeds | {"mask": normal(2, 1, queries, 5)})
