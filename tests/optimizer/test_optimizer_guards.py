"""What the optimizer must leave as it is: checks in the run, exact results and special values."""

import numpy as np
import pytest
from harness import check, normal, parse, single

import graphkiln

F = np.float32


def assert_refused(model, feeds, message):
    for optimize in (False, True):
        with pytest.raises(graphkiln.InputError, match=message):
            graphkiln.load(model, optimize=optimize).run(feeds)


@pytest.mark.parametrize("length", [0, 2])
def test_a_computed_size_of_zero_copies_an_axis(length):
    model = parse(
        """g (float[3, 4] x, float[n] z) => (y, same) {
            size = Shape(z)  target = Concat<axis = 0>(size, rest)  y = Reshape(x, target)
            rows = Shape<end = 1>(y)  same = Equal(rows, size)
        }""",
        rest=[-1],
    )
    check(model, {"x": normal(3, 4), "z": normal(length)})


@pytest.mark.parametrize("rows", [0, 3])
def test_a_computed_zero_copies_an_axis_of_an_empty_tensor(rows):
    model = parse(
        """g (float[n, 3] x) => (same, size) {
            n = Shape<end = 1>(x)  target = Concat<axis = 0>(n, n)  r = Reshape(x, target)
            size = Shape<start = 1>(r)  same = Equal(size, n)
        }"""
    )
    check(model, {"x": normal(rows, 3)}, [np.array([rows == 3]), np.array([3])])


@pytest.mark.parametrize("shape", ["n, 4", ""])
def test_a_size_from_another_tensor_may_be_a_zero_that_copies(shape):
    model = parse(
        f"""g (float[{shape}] x, float[n] a, float[m] b) => (y) {{
            n = Shape(a)  m = Shape(b)  there = Concat<axis = 0>(n, m)  r = Reshape(x, there)
            back = Shape(r)  y = Sub(back, there)
        }}"""
    )
    check(model, {"x": normal(0, 4), "a": normal(0), "b": normal(0)}, [np.array([0, 4])])


def test_a_size_is_literal_if_a_zero_could_not_run():
    model = parse(
        """g (float[n, 4] x) => (y) {
            n = Shape<end = 1>(x)  target = Concat<axis = 0>(one, n, four)  r = Reshape(x, target)
            size = Shape<start = 1, end = 2>(r)  y = Equal(size, n)
        }""",
        one=[1],
        four=[4],
    )
    assert check(model, {"x": normal(3, 4)}) == []


@pytest.mark.parametrize("end", [2**31 - 1, -(2**31)])
def test_an_axis_may_be_longer_than_a_slice_of_32_bits(end):
    text = "g (float[0, n] x) => (y) { s = Slice(x, start, end, axis)  y = Shape(s) }"
    x = np.empty((0, 2**31 + 5), F)
    model = parse(text, start=[0], end=[end], axis=[1])
    check(model, {"x": x}, [np.array(x[:, :end].shape)])


@pytest.mark.parametrize(
    ("dtype", "factor", "length"),
    [(np.int32, 1, 2**31), (np.int32, 30000, 3), (np.int64, 2**30, 8)],
)
def test_arithmetic_on_sizes_wraps(dtype, factor, length):
    model = parse(
        """g (float[0, n] x) => (y) {
            n = Shape<start = 1>(x)  c = CastLike(n, f)  a = Mul(c, f)  b = Mul(a, f)
            y = Less(b, zero)
        }""",
        f=dtype(factor),
        zero=dtype(0),
    )
    check(model, {"x": np.empty((0, length), F)}, [np.array([True])])


@pytest.mark.parametrize("shape", [(2, 3, 5, 4), (0, 3, 5, 4)])
def test_batch_axes_that_are_folded_for_a_transpose_stay_apart(shape):
    model = parse(
        """g (float[b, 3, n, 4] x) => (y) {
            batch = Shape<end = 2>(x)  n = Shape<start = 2, end = 3>(x)
            flat = Concat<axis = 0>(rest, n, four)  f = Reshape(x, flat)
            t = Transpose<perm = [0, 2, 1]>(f)
            whole = Concat<axis = 0>(batch, four, n)  y = Reshape(t, whole)
        }""",
        rest=[-1],
        four=[4],
    )
    assert check(model, {"x": normal(*shape)}) == ["Transpose"]


def test_a_count_of_heads_that_was_left_free_is_literal():
    model = parse(
        """g (float[m] x, float[b, n] z) => (y) {
            b = Shape<end = 1>(z)  n = Shape<start = 1>(z)
            split = Concat<axis = 0>(b, rest, n, four)  k = Reshape<allowzero = 1>(x, split)
            flat = Concat<axis = 0>(rest, n, four)  f = Reshape(k, flat)
            t = Transpose<perm = [0, 2, 1]>(f)
            batch = Shape<end = 2>(k)  whole = Concat<axis = 0>(batch, four, n)
            y = Reshape(t, whole)
        }""",
        rest=[-1],
        four=[4],
    )
    assert check(model, {"x": normal(120), "z": normal(2, 5)}).count("Reshape") == 1


def repeated_heads(allowzero, heads):
    """Attention whose batch and number of keys are those of `z`, and not of the keys."""
    return parse(
        f"""g (float[b, 6, 2, 8] q, float[c, 2, 1, n, 8] x, float[d, m] z, float[1, 1, 1, k] mask)
            => (y) {{
            b = Shape<end = 1>(z)  n = Shape<start = 1>(z)
            repeated = Concat<axis = 0>(b, apart, n, width)  e = Expand(x, repeated)
            joined = Concat<axis = 0>(b, six, n, width)
            v = Reshape<allowzero = {allowzero}>(e, joined)  k = Transpose<perm = [0, 1, 3, 2]>(v)
            p = MatMul(q, k)  s = Add(p, mask)  w = Softmax(s)  y = MatMul(w, v)
        }}""",
        apart=[heads, 3],
        six=[6],
        width=[8],
    )


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("allowzero", [0, 1])
def test_heads_repeated_to_computed_sizes_are_not_copied(allowzero, heads):
    model = repeated_heads(allowzero, heads)
    feeds = {"q": normal(2, 6, 2, 8), "x": normal(1, 2, 1, 5, 8), "z": normal(2, 5)}
    remaining = check(model, feeds | {"mask": normal(1, 1, 1, 5)})
    assert {"ai.graphkiln.Attention", "Squeeze"} <= set(remaining)


@pytest.mark.parametrize(
    ("allowzero", "x", "z", "masked"),
    [(0, (0, 0), (0, 0), 3), (1, (0, 5), (0, 1), 1), (1, (2, 0), (1, 0), 0)],
)
def test_a_reshape_may_change_the_sizes_of_empty_keys(allowzero, x, z, masked):
    feeds = {"q": normal(1, 6, 2, 8), "x": normal(x[0], 2, 1, x[1], 8), "z": normal(*z)}
    feeds["mask"] = normal(1, 1, 1, masked)
    check(repeated_heads(allowzero, 2), feeds, [np.zeros((z[0], 6, 2, 8), F)])


def test_a_backward_slice_of_nothing_is_empty():
    text = "g (float[n] x) => (y) { s = Slice(x, far, far, axis, step)  y = Shape(s) }"
    check(parse(text, far=[-(2**62)], axis=[0], step=[-1]), {"x": normal(0)})


def test_a_size_that_divides_may_be_zero():
    model = parse("g (float[n] x) => (y) { s = Shape(x)  y = Div(s, s) }")
    check(model, {"x": normal(3)})
    assert_refused(model, {"x": normal(0)}, "divided by zero")


@pytest.mark.parametrize("target", [(5, 5), (-1, 4)])
def test_an_expand_that_cannot_grow_still_checks_its_target(target):
    model = parse("g (float[3, 4] x, int64[2] s) => (y) { y = Expand(x, s) }")
    assert_refused(model, {"x": normal(3, 4), "s": np.array(target)}, 'Expand "y"')


def test_an_expand_to_a_known_shape_goes():
    model = parse(
        "g (float[n, 4] x) => (y) { s = Shape(x)  e = Expand(x, s)  y = Expand(e, t) }", t=[1]
    )
    assert check(model, {"x": normal(3, 4)}) == []


def test_instance_normalization_checks_its_channels():
    x, weights = normal(1, 1, 4), normal(3)
    model, feeds = single("InstanceNormalization", x, weights, weights, constant=(1, 2))
    assert_refused(model, feeds, "channels")


def test_a_padded_convolution_checks_its_weights():
    text = "g (float[] x) => (y) { p = Pad(x, pads)  y = Conv(p, w) }"
    model = parse(text, pads=[0, 0, 1, 0, 0, 1], w=normal(3))
    assert_refused(model, {"x": normal(1, 1, 4)}, "needs 3 axes")


@pytest.mark.parametrize(("heads", "repeats", "query_heads"), [(2, 3, 1), (2, 3, 6), (1, 1, 4)])
def test_query_heads_broadcast_against_repeated_ones(heads, repeats, query_heads):
    model = parse(
        f"""g (float[2, h, 3, 8] q, float[2, {heads}, 1, 5, 8] x) => (y) {{
            e = Expand(x, repeated)  v = Reshape(e, joined)  k = Transpose<perm = [0, 1, 3, 2]>(v)
            p = MatMul(q, k)  w = Softmax(p)  y = MatMul(w, v)
        }}""",
        repeated=[2, heads, repeats, 5, 8],
        joined=[2, heads * repeats, 5, 8],
    )
    feeds = {"q": normal(2, query_heads, 3, 8), "x": normal(2, heads, 1, 5, 8)}
    assert "ai.graphkiln.Attention" in check(model, feeds)


def test_float16_factors_are_not_multiplied_together():
    text = "g (float16[1, 4] x) => (y) { n = LayerNormalization(x, w)  y = Mul(n, w) }"
    check(parse(text, w=np.full(4, 300, np.float16)), {"x": np.zeros((1, 4), np.float16)})


@pytest.mark.parametrize("first", ["LayerNormalization(x, v)", "Conv(x, w)", "Conv(x, unit, v)"])
def test_factors_whose_product_overflows_stay_apart(first):
    weights = {"v": F([1e20]), "w": F([[[1e20]]]), "unit": F([[[1]]])}
    model = parse(f"g (float[1, 1, 1] x) => (y) {{ n = {first}  y = Mul(n, v) }}", **weights)
    check(model, {"x": F([[[-1e20 if "unit" in first else 0]]])}, [F([[[0]]])])


@pytest.mark.parametrize(("scale", "variance"), [(1, 0), (np.inf, 1)])
def test_a_batch_norm_may_scale_by_infinity(scale, variance):
    text = "g (float[2, 1] x) => (y) { y = BatchNormalization<epsilon = 0.0>(x, s, b, b, v) }"
    model = parse(text, s=F([scale]), b=F([2]), v=F([variance]))
    check(model, {"x": F([[1], [3]])}, [F([[-np.inf], [np.inf]])])


def test_a_value_that_turns_out_a_scalar_is_its_own_mean():
    model = parse(
        """g (float x, float[2] z) => (y) {
            many = Neg(ones)  top = ReduceMax<keepdims = 0>(many)  c = Less(top, e)
            v = If<then_branch = a () => (x) {}, else_branch = b () => (z) {}>(c)
            s = Mul(v, v)  m = ReduceMean(s, last)  p = Add(m, e)  r = Sqrt(p)  y = Div(v, r)
        }""",
        ones=np.ones(100, F),
        last=[-1],
        e=F(1e-5),
    )
    check(model, {"x": np.array(F(-2)), "z": normal(2)}, [np.array(F(-2 / np.sqrt(4.00001)))])


def test_a_nan_is_the_maximum_of_its_window():
    x = F([[[1, np.nan, np.nan, 2, np.nan, np.nan, 3, 4]]])
    expected = F([[[np.nan, np.nan, np.nan, 4]]])
    check(*single("MaxPool", x, kernel_shape=[2], strides=[2]), [expected])


@pytest.mark.parametrize("channels", [1, 3])
def test_the_mean_of_ones_is_one(channels):
    model = parse(
        """g (float[1, c, 41] x) => (y, z) {
            y = AveragePool<kernel_shape = [41]>(x)  z = ReduceMean(x, last)
        }""",
        last=[-1],
    )
    check(model, {"x": np.ones((1, channels, 41), F)}, tolerance=0)


def test_a_product_is_rounded_before_it_is_added():
    text = "g (float[n] x) => (y) { p = Mul(x, scale)  s = Add(p, shift)  y = Floor(s) }"
    check(
        parse(text, scale=F(0.7), shift=F(-7)), {"x": np.arange(0, 1000, 10, dtype=F)}, tolerance=0
    )
