"""A Slice or Gather moves ahead of the row-wise operators that feed only it."""

import numpy as np
import pytest
from harness import check, codes, normal, parse

import graphkiln

CONSTANTS = {
    "w": normal(16, 16) / 4,
    "v": normal(16, 16, seed=1) / 4,
    "bias": normal(16),
    "table": normal(5, 16),
    "bytes": codes(np.int8, 16, 16) // 2,
    "nibbles": codes(np.uint8, 16, 1, 8),
    "step": np.float32(0.05),
    "zero": np.int8(0),
    "middle": np.uint8(128),
    "index": np.array(0),
    "pair": np.array([3, 0]),
    "many": np.array([0, 1, 2, 3, 4, 0]),
    "first": np.array([0]),
    "second": np.array([1]),
    "last": np.array([-1]),
    "end": np.array([2**63 - 1]),
    "start": np.array([-100]),
    "back": np.array([-2]),
    "pads": np.array([0, 1, 0, 0, -1, 0]),
}
LAST = "y = Slice(h, last, end, second)"
BLOCK = """
    a = MatMul(x, w)  r = Add(a, x)  n = LayerNormalization(r, bias, bias)
    u = MatMul(n, v)  s = Sigmoid(u)  g = Mul(u, s)  d = MatMul(g, w)  h = Add(d, r)"""


def rows(body, declared="b, n, 16", outputs="y", shapes=((2, 5, 16), (1, 1, 16), (2, 0, 16))):
    """Checks the results, and returns how many rows each product computes of the first shape."""
    model = parse(f"g (float[{declared}] x) => ({outputs}) {{ {body} }}", **CONSTANTS)
    for shape in shapes:
        feeds = {"x": normal(*shape)}
        check(model, feeds, list(graphkiln.load(model, optimize=False).run(feeds).values()))
    counts = []

    def count(graph):
        counts.extend(node.outputs[0].shape[1] for node in graph.nodes if "MatMul" in node.type)

    sizes = ", ".join(map(str, shapes[0]))
    fixed = parse(f"g (float[{sizes}] x) => ({outputs}) {{ {body} }}", **CONSTANTS)
    check(fixed, {"x": normal(*shapes[0])})
    graphkiln.load(fixed, passes=[count])
    return counts


@pytest.mark.parametrize(
    ("selection", "count"),
    [
        (LAST, 1),
        ("y = Slice(h, second, end, back)", 4),
        ("y = Slice(h, last, start, second, back)", 3),
        ("i = Slice(h, first, end, second, second)  y = Slice(i, last, end, second)", 1),
        ("y = Slice(h, last, end, last)", 5),
    ],
)
def test_a_slice_passes_a_whole_residual_block(selection, count):
    assert rows(f"{BLOCK}  {selection}") == [count] * 3


@pytest.mark.parametrize(
    ("indices", "count"), [("index", 1), ("last", 1), ("pair", 2), ("many", 5)]
)
def test_a_gather_passes_if_it_keeps_fewer_rows(indices, count):
    body = f"{BLOCK}  y = Gather<axis = 1>(h, {indices})"
    assert rows(body, shapes=[(2, 5, 16), (0, 4, 16)]) == [count] * 3


def test_a_gather_from_no_rows_still_fails():
    body = f"{BLOCK}  y = Gather<axis = 1>(h, index)"
    model = graphkiln.load(parse(f"g (float[b, n, 16] x) => (y) {{ {body} }}", **CONSTANTS))
    with pytest.raises(graphkiln.Error, match="out of range"):
        model.run({"x": normal(2, 0, 16)})


@pytest.mark.parametrize(
    ("step", "count"),
    [
        ("h = Softmax(p)", 1),
        ("h = Softmax<axis = 0>(p)", 1),
        ("h = Softmax<axis = 1>(p)", 5),
        ("h = Cast<to = 11>(p)", 1),
        ("m = ReduceMax(p, last)  h = Sub(p, m)", 1),
        ("m = ReduceMax(p, second)  h = Sub(p, m)", 5),
        ("m = ReduceMax(p)  h = Sub(p, m)", 5),
        ("h = LayerNormalization<axis = 1>(p, table)", 5),
        ("h = Add(p, table)", 1),
        ("h = Pad(p, pads)", 5),
        ("h = CumSum(p, second)", 5),
        ("q = QuantizeLinear(p, step, zero)  h = DequantizeLinear(q, step, zero)", 1),
        ("h, s, z = DynamicQuantizeLinear(p)", 5),
    ],
)
def test_only_row_wise_operators_are_passed(step, count):
    assert rows(f"p = MatMul(x, w)  {step}  {LAST}", shapes=[(2, 5, 16)]) == [count]


def test_quantized_products_are_passed_but_not_the_search_for_their_scale():
    body = f"""
        p = MatMul(x, w)  q, s, z = DynamicQuantizeLinear(p)  i = MatMulInteger(q, bytes, z)
        f = Cast<to = 1>(i)  m = Mul(f, s)
        h = com.microsoft.MatMulNBits<K = 16, N = 16, block_size = 16>(m, nibbles, bias)  {LAST}"""
    assert rows(body, shapes=[(2, 5, 16), (1, 1, 16)]) == [5, 1, 1]


def test_a_product_of_shared_quantized_values_stays_in_integers():
    body = f"""
        q = QuantizeLinear(x, step, middle)  z = DequantizeLinear(q, step, middle)
        k = DequantizeLinear(bytes, step, zero)  h = MatMul(z, k)  {LAST}"""
    assert rows(body, outputs="y, z") == [1]
    model = parse(f"g (float[b, n, 16] x) => (y, z) {{ {body} }}", **CONSTANTS)
    assert any("Integer" in kind for kind in check(model, {"x": normal(2, 5, 16)}))


def test_what_others_read_is_computed_in_full():
    assert rows(f"{BLOCK}  {LAST}", outputs="y, u") == [5, 5, 1]
    assert rows(f"{BLOCK}  {LAST}", outputs="y, h") == [5, 5, 5]


def test_readers_that_take_the_same_rows_pass_what_they_share():
    heads = f"p = MatMul(x, w)  h = MatMul(p, v)  {LAST}  k = MatMul(p, w)"
    assert rows(f"{heads}  z = Slice(k, last, end, second)", outputs="y, z") == [1, 1, 1]
    assert rows(f"{heads}  z = Slice(k, first, second, second)", outputs="y, z") == [5, 1, 1]


def test_an_operand_that_may_be_broadcast_is_left_to_the_run():
    body = "p = MatMul(x, w)  h = Add(p, other)  y = Slice(h, second, end, second)"
    model = parse(f"g (float[1, n, 16] x, float[m, 16] other) => (y) {{ {body} }}", **CONSTANTS)
    for n, m in (4, 4), (4, 1), (1, 4):
        check(model, {"x": normal(1, n, 16), "other": normal(m, 16)})
    with pytest.raises(graphkiln.InputError):
        graphkiln.load(model).run({"x": normal(1, 2, 16), "other": normal(3, 16)})
