"""Products that round their operands to 16 or 8 bits."""

import numpy as np
import pytest
from harness import assert_close, normal, parse, reference, single

import graphkiln
from graphkiln import _core

F = np.float32
# Of the largest result, on normal operands.
ERRORS = {"16-bit": 6e-4, "8-bit": 2e-2}
KERNELS = {
    precision: name
    for name, is_chosen in _core.micro_kernels().items()
    for precision in ERRORS
    if is_chosen and name.partition("-")[0] == f"fixed{precision.partition('-')[0]}"
}
# Where the processor has no such kernel, a setting falls back on a wider one.
each_precision = pytest.mark.parametrize("precision", ERRORS)


def run(model, feeds, precision, threads=2):
    return list(graphkiln.load(model, precision=precision, threads=threads).run(feeds).values())


def steps(model, feeds, precision):
    loaded = graphkiln.load(model, precision=precision)
    return [(s[1], s[-2]) for s in loaded._core.profile(loaded._executable.ordered(feeds))]


def check(model, feeds, precision, step):
    assert_close(run(model, feeds, precision), reference(model, feeds), ERRORS[precision])
    if precision in KERNELS:
        assert (step, KERNELS[precision]) in steps(model, feeds, precision)


def product(x, w):
    return single("MatMul", x, w, constant=[1])


def test_a_decoder_keeps_weights_that_have_16_bits_already():
    text = """g (float[n, 128] x, float[p, 128] past) => (present) {
        k = MatMul(x, w)  present = Concat<axis = 0>(past, k)
    }"""
    model = parse(text, w=F(np.float16(normal(128, 128))))
    feeds = {"x": normal(1, 128), "past": normal(5, 128)}
    np.testing.assert_array_equal(run(model, feeds, "16-bit"), run(model, feeds, None))


@each_precision
@pytest.mark.parametrize("rows", [1, 5, 13, 301])
@pytest.mark.parametrize(("depth", "columns"), [(64, 256), (257, 67), (1300, 330), (5000, 64)])
def test_products(precision, rows, depth, columns):
    model = parse(
        """g (float[2, m, k] x, float[2, m, n] z) => (y) {
            p = MatMul(x, w)  q = Add(p, b)  r = Add(q, z)  y = Relu(r)
        }""",
        w=normal(depth, columns),
        b=normal(columns),
    )
    feeds = {"x": normal(2, rows, depth), "z": normal(2, rows, columns)}
    check(model, feeds, precision, "matmul")
    check(*product(feeds["x"][0, 0], normal(depth, columns)), precision, "matmul")
    check(*product(feeds["x"][:, None], normal(3, depth, columns)), precision, "matmul")


@each_precision
@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ((1, 1), {}),
        ((3, 3), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ((2, 3), {"group": 2, "dilations": [2, 1], "pads": [0, 2, 1, 0]}),
        ((5,), {"pads": [2, 2]}),
    ],
)
def test_convolutions(precision, kernel, attributes):
    x = normal(2, 300, *[7] * len(kernel))
    w = normal(140, 300 // attributes.get("group", 1), *kernel)
    check(*single("Conv", x, w, normal(140), constant=[1, 2], **attributes), precision, "conv")


def test_one_tiny_weight_does_not_keep_a_convolution_in_float32():
    w = normal(128, 128, 1, 1)
    w[3, 5] = 1e-7
    model, feeds = single("Conv", normal(1, 128, 3, 3), w, constant=[1])
    assert not np.array_equal(run(model, feeds, "16-bit"), run(model, feeds, None))


@each_precision
@pytest.mark.parametrize(("cell", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers(precision, cell, gates):
    w, r = normal(2, gates * 130, 70) / 16, normal(2, gates * 130, 130) / 24
    options = {"hidden_size": 130, "direction": "bidirectional"}
    model, feeds = single(cell, normal(5, 7, 70), w, r, constant=[1, 2], **options)
    assert_close(run(model, feeds, precision), reference(model, feeds), 3 * ERRORS[precision])
    if precision in KERNELS:
        assert ("recurrent", KERNELS[precision]) in steps(model, feeds, precision)


def attention(q, k, v, **options):
    return single("Attention", q, k, v, opset=24, **options)


@each_precision
@pytest.mark.parametrize(("queries", "keys"), [(385, 385), (131, 500)])
@pytest.mark.parametrize(("width", "value_width"), [(64, 64), (50, 128), (128, 70)])
@pytest.mark.parametrize("options", [{}, {"is_causal": 1, "softcap": 3.0}])
def test_attention(precision, queries, keys, width, value_width, options):
    q, k, v = (
        normal(1, 6, queries, width),
        normal(1, 2, keys, width),
        normal(1, 2, keys, value_width),
    )
    model, feeds = attention(q, k, v, **options)
    assert_close(run(model, feeds, precision), reference(model, feeds), ERRORS["16-bit"])
    if _core.instruction_set() != "baseline" and "16-bit" in KERNELS:
        assert ("attention", KERNELS["16-bit"]) in steps(model, feeds, precision)


def test_attention_rounds_each_value_by_itself_and_keeps_nan():
    q, k, v = (normal(1, 1, 400, 64, seed=seed) for seed in range(3))
    (clean,) = run(*attention(q, k, v, is_causal=1), "16-bit")
    v[0, 0, 141] = 1e20
    (y,) = run(*attention(q, k, v, is_causal=1), "16-bit")
    np.testing.assert_array_equal(y[0, 0, :141], clean[0, 0, :141])
    v[0, 0, 141], v[0, 0, 0, 5], q[0, 0, 9, 0] = 1, np.nan, np.nan
    model, feeds = attention(q, k, v)
    assert_close(run(model, feeds, "16-bit"), run(model, feeds, None), ERRORS["16-bit"])


def test_attention_cannot_overflow_on_equal_weights_and_values():
    ones = np.ones((1, 1, 384, 128), F)
    assert_close(run(*attention(ones, ones, -ones), "16-bit"), [-ones], ERRORS["16-bit"])


@each_precision
@pytest.mark.parametrize("pattern", ["ones", "signs", "pairs", "spike", "ramp"])
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_no_sum_overflows_where_rows_and_columns_line_up(precision, pattern, size):
    k = np.arange(2048)
    lines = {
        "ones": [np.ones(2048)],
        "signs": [np.sign(normal(2048))],
        "pairs": [np.isin(k % 64, [0, gap]) for gap in (1, 4, 8, 16)],
        "spike": [k == 7],
        "ramp": [k % 256],
    }[pattern]
    x = F([*lines, *(-F(line) for line in lines)])
    w = np.resize(x, (64, 2048)).T.copy()
    expected = (x.astype(np.float64) * size @ w / w.max() ** 2).astype(F)
    (y,) = run(*product(x * F(size), w / w.max() ** 2), precision)
    np.testing.assert_allclose(y, expected, 0, 1.5 * ERRORS[precision] * abs(expected).max())


@each_precision
def test_nan_and_infinity_reach_their_own_rows_only(precision):
    x, w = normal(6, 600), np.sign(normal(600, 64))
    clean = run(*product(x, w), precision)[0]
    x[1, 300], x[2, 599], x[4, 0] = np.nan, np.inf, -np.inf
    (y,) = run(*product(x, w), precision)
    np.testing.assert_array_equal(y[[0, 3, 5]], clean[[0, 3, 5]])
    np.testing.assert_array_equal(y[[1, 2, 4]], [w[0] * np.nan, w[599] * np.inf, w[0] * -np.inf])


@each_precision
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_weights_that_are_not_finite_stay_as_they_are(precision, bad):
    w = normal(256, 64)
    w[3, 5] = bad
    model, feeds = product(normal(4, 256), w)
    assert_close(run(model, feeds, precision), reference(model, feeds))


@each_precision
def test_a_pixel_reaches_only_the_windows_that_hold_it(precision):
    x, w = normal(1, 64, 9, 9), normal(64, 64, 3, 3)
    results = []
    for value in 0, 1e20:
        x[0, 0, 0, 0] = value
        results += run(*single("Conv", x, w, constant=[1], strides=[2, 2]), precision)
    assert (results[0] != results[1]).any(1).sum() == 1


@each_precision
def test_a_row_depends_on_neither_its_batch_nor_the_threads(precision):
    x, w = normal(100, 1500) * np.logspace(-3, 3, 100, dtype=F)[:, None], normal(1500, 200)
    (whole,) = run(*product(x, w), precision, threads=1)
    for rows in slice(None), slice(3, 4), slice(7, 10):
        np.testing.assert_array_equal(run(*product(x[rows], w), precision, 3)[0], whole[rows])


@each_precision
def test_siblings_share_their_rounded_rows(precision):
    model = parse(
        "g (float[3, 256] x) => (y, z) { y = MatMul(x, v)  z = MatMul(x, w) }",
        v=normal(256, 64),
        w=normal(256, 80),
    )
    names = [name for name, _ in steps(model, {"x": normal(3, 256)}, precision)]
    assert names == ["round-rows"] * bool(KERNELS.keys() & {precision, "16-bit"}) + ["matmul"] * 2


def test_gelu_after_a_rounded_product():
    text = "g (float[n, 128] x) => (p, y) { p = MatMul(x, v)  q = MatMul(x, w)  y = Gelu(q) }"
    model = parse(text, 20, v=np.eye(128, dtype=F), w=np.eye(128, 129, dtype=F))
    x = np.repeat(F([*np.linspace(-6, 6, 2001), -1e6, 1e6, np.nan])[:, None], 128, 1)
    p, y = run(model, {"x": x}, "16-bit")
    (expected,) = reference(*single("Gelu", p, opset=20))
    np.testing.assert_allclose(y[:, :128], expected, 0, 1.1e-4)


@each_precision
def test_small_products_stay_exact(precision):
    model, feeds = product(normal(9, 48), normal(48, 40))
    np.testing.assert_array_equal(run(model, feeds, precision), run(model, feeds, None))


@each_precision
@pytest.mark.parametrize("tied", ["", "t = Transpose(table)  z = MatMul(y, t)"])
def test_embedding_tables(precision, tied):
    model = parse(
        f"g (int64[n] i) => (y{', z' * bool(tied)}) {{ y = Gather(table, i)  {tied} }}",
        table=normal(300, 270),
    )
    feeds = {"i": np.array([0, 299, -5, 17])}
    results = run(model, feeds, precision)
    assert_close(results, reference(model, feeds), ERRORS[precision])
    assert not np.array_equal(results[0], run(model, feeds, None)[0])


@pytest.mark.parametrize("size", [1e-7, 1e5])
def test_a_table_beyond_the_range_of_float16_stays_float32(size):
    table = normal(300, 270)
    table[7] *= size
    model, feeds = single("Gather", table, np.arange(9), constant=[0])
    np.testing.assert_array_equal(run(model, feeds, "16-bit")[0], table[:9])


@pytest.mark.parametrize(
    ("precision", "level", "in_bytes"),
    [(None, 4, True), ("32-bit", 4, False), ("16-bit", 0, False), ("8-bit", 0, True)],
)
def test_block_quantized_weights(precision, level, in_bytes):
    codes = np.random.default_rng(0).integers(0, 256, (16, 2, 16), np.uint8)
    options = {"K": 64, "N": 16, "bits": 4, "block_size": 32, "accuracy_level": level}
    operands = normal(3, 64), codes, normal(32)
    model, feeds = single("com.microsoft.MatMulNBits", *operands, constant=[1, 2], **options)
    assert steps(model, feeds, precision)[-1][1].startswith("i8") == in_bytes
