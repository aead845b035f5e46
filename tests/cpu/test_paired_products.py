"""Winograd's inner-product algorithm is used only where it is nearly as exact as a plain sum.

All but the check of the kernel's name hold for any processor.
"""

import ml_dtypes
import numpy as np
import pytest
from harness import assert_close, check, normal, parse, single

import graphkiln
from graphkiln import _core

F = np.float32
SUFFIX = "-paired" if "f32-paired" in _core.micro_kernels() else ""
each_type = pytest.mark.parametrize("dtype", [F, np.float16, ml_dtypes.bfloat16])


def product(x, w, **options):
    model, feeds = single("MatMul", F(x), F(w), constant=[1])
    return graphkiln.load(model, **options).run(feeds)["y0"]


def assert_as_exact_as_a_plain_sum(x, w, tolerance=2e-6):
    """Each result against the sizes of its own terms."""
    x, w = np.float64(F(x)), np.float64(F(w))
    assert np.all(abs(product(x, w) - x @ w) <= tolerance * (abs(x) @ abs(w)))


def kernels(model, feeds, **options):
    loaded = graphkiln.load(model, **options)
    return {step[5] for step in loaded._core.profile(loaded._executable.ordered(feeds))} - {""}


def test_it_is_chosen_and_can_be_switched_off():
    model, feeds = single("MatMul", normal(9, 128), normal(128, 128), constant=[1])
    assert kernels(model, feeds) == {"f32" + SUFFIX}
    assert kernels(model, feeds, disable=["paired-products"]) == {"f32"}


@pytest.mark.parametrize(
    "update",
    [
        "present = Concat<axis = 0>(past, k)",
        "all = Concat<axis = 0>(past, k)  present = Cast<to = 10>(all)",
        """start = Constant<value = int64[1] {-4}>()  end = Constant<value = int64[1] {999999}>()
        window = Slice(past, start, end)  present = Concat<axis = 0>(window, k)""",
    ],
)
def test_a_decoder_keeps_plain_sums(update):
    text = f"g (float[n, 128] x, float[p, 128] past) => (present) {{ k = MatMul(x, w)  {update} }}"
    feeds = {"x": normal(1, 128), "past": normal(5, 128)}
    assert kernels(parse(text, w=normal(128, 128)), feeds) == {"f32"}


def test_so_does_its_branch_without_a_cache():
    text = """g (float[n, 128] x, float[p, 128] past, bool cached) => (y) {
        y = If(cached) <
            then_branch = a () => (u) { k = MatMul(x, w)  u = Concat<axis = 0>(past, k) },
            else_branch = b () => (v) { v = MatMul(x, w) }
        >
    }"""
    model = parse(text, w=normal(128, 128))
    feeds = {"x": normal(9, 128), "past": normal(5, 128), "cached": np.array(False)}
    plain = graphkiln.load(model, disable=["paired-products"])
    np.testing.assert_array_equal(graphkiln.load(model).run(feeds)["y"], plain.run(feeds)["y"])


def test_a_tied_table_gives_its_rows_back():
    table = normal(301, 700) * F(10.0 ** np.linspace(-6, 6, 301))[:, None]
    text = "g (int32[n] i) => (x, y) { x = Gather(w, i) t = Transpose(w) y = MatMul(x, t) }"
    results = graphkiln.load(parse(text, w=table)).run({"i": np.arange(301, dtype=np.int32)})
    np.testing.assert_array_equal(results["x"], table)


@each_type
@pytest.mark.parametrize("rows", [1, 2, 7, 12, 30, 131])
@pytest.mark.parametrize(("depth", "columns"), [(96, 96), (101, 113), (513, 290), (1540, 161)])
def test_products(dtype, rows, depth, columns):
    model = parse(
        """g (float[m, k] x, float[m, n] z) => (y) {
            p = MatMul(x, w)  q = Add(p, b)  r = Add(q, z)  y = Relu(r)
        }""",
        w=F(normal(depth, columns).astype(dtype)),
        b=normal(columns),
    )
    check(model, {"x": normal(rows, depth), "z": normal(rows, columns)}, tolerance=3e-6)


@pytest.mark.parametrize(("channels", "groups"), [(16, 1), (22, 2), (70, 1), (530, 1)])
def test_convolutions(channels, groups):
    x, w = normal(2, channels * groups, 11, 9), normal(100 * groups, channels, 3, 3)
    attributes = {"strides": [2, 2], "pads": [1, 0, 1, 2], "group": groups}
    model, feeds = single("Conv", x, w, constant=[1], **attributes)
    check(model, feeds)
    assert kernels(model, feeds) == {"f32" + SUFFIX}


def test_rows_and_columns_of_any_size():
    x = normal(61, 600) * 10.0 ** np.arange(-30, 31)[:, None]
    assert_as_exact_as_a_plain_sum(x, normal(600, 128) * 10.0 ** np.linspace(-6, 6, 128))
    assert_as_exact_as_a_plain_sum(x[30:], normal(600, 128) * 1e-25)


def test_operands_with_a_mean():
    assert_as_exact_as_a_plain_sum(normal(9, 3000) + 100, normal(3000, 128))
    assert_as_exact_as_a_plain_sum(normal(9, 3000), normal(3000, 128) + 100)


def test_weights_that_undo_their_inputs_units():
    for large in (slice(0, 2), slice(0, 100), slice(None, None, 3)):
        units = np.ones(300)
        units[large] = 1e5
        assert_as_exact_as_a_plain_sum(normal(9, 300) * units, normal(300, 128) / units[:, None])


def test_a_filter_bank_keeps_faint_bands():
    bank = np.maximum(0, 1 - abs(np.arange(400)[:, None] - np.linspace(5, 395, 128)) / 7.3)
    assert_as_exact_as_a_plain_sum(normal(9, 400) ** 2 * np.logspace(5, -5, 400), bank)


@pytest.mark.parametrize("hidden", [[7], [7, 30], slice(100, None)])
@pytest.mark.parametrize("value", [-9999, 1e20])
def test_an_input_with_a_weight_of_zero_leaves_no_trace(hidden, value):
    x, w = normal(9, 200), normal(200, 128)
    x[4, hidden], w[hidden, 70] = value, 0
    assert_as_exact_as_a_plain_sum(x, w)


@each_type
def test_one_hot_rows_look_weights_up(dtype):
    w = F(normal(700, 130).astype(dtype))
    for rows in ([699], np.arange(0, 700, 13)):
        np.testing.assert_array_equal(product(np.eye(700)[rows], w), w[rows])


def test_sparse_rows_keep_their_ties():
    x, w = np.zeros((9, 400)), normal(400, 128)
    x[:, [3, 150]], w[[3, 150], 100] = normal(9, 2), w[[3, 150], 7]
    y = product(x, w)
    np.testing.assert_array_equal(y[:, 7], y[:, 100])


@pytest.mark.parametrize("size", [30, 100, 1000])
def test_two_large_neighbours(size):
    x, w = normal(9, 512), normal(512, 128)
    x[:, :2] += size
    w[:2] /= 20
    assert_as_exact_as_a_plain_sum(x, w)


def test_kernels_and_waves_keep_plain_sums():
    rows, columns = np.arange(401)[:, None], np.arange(128)
    for w in (np.exp(-(((rows - 3 * columns) / 200) ** 2)), np.cos(rows * (columns + 0.3) / 64)):
        assert kernels(*single("MatMul", normal(9, 401), F(w), constant=[1])) == {"f32"}


def test_whole_numbers_stay_exact():
    random = np.random.default_rng(0)
    x, w = random.integers(0, 4096, (9, 500)), random.choice([-3, -1, 1, 2], (500, 128))
    np.testing.assert_array_equal(product(x, w), x @ w)


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("value", [np.nan, np.inf, 0])
def test_special_values_reach_what_they_should(rows, value):
    for in_weights in (False, True):
        x, w = normal(rows, 600), normal(600, 300)
        w[:, 5] = 0
        (w[:, 70] if in_weights else x[-1])[slice(None) if value == 0 else 411] = value
        with np.errstate(invalid="ignore"):
            assert_close(product(x, w), F((np.float64(x)[..., None] * w).sum(1)))


@each_type
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(dtype):
    x, w = normal(150, 1100), F(normal(1100, 330).astype(dtype))
    x[3, 5], w[:600:2, 70] = 1e9, 0  # a row and a panel that are summed plainly
    together = product(x, w, threads=1)
    for rows, threads in ((150, 3), (1, 2), (4, 1), (9, 2)):
        np.testing.assert_array_equal(product(x[:rows], w, threads=threads), together[:rows])
    np.testing.assert_array_equal(product(x[3:4], w), together[3:4])
