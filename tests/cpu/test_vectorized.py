"""Tuned forms of the rarer operators, on sizes around their vectors' edges."""

import numpy as np
import pytest
from harness import codes, normal, parse, single
from steps import check, steps_of

import graphkiln

SPECIALS = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.5, -0.5, 1e-30, 1e-42]


def doubles(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def outputs(model, feeds, **options):
    return list(graphkiln.load(model, **options).run(feeds).values())


def assert_same_on_any_threads(model, feeds):
    alone, shared = (outputs(model, feeds, threads=threads) for threads in (1, 3))
    assert [y.tobytes() for y in alone] == [y.tobytes() for y in shared]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((1, 1), (1, 1)),
        ((13, 9), (9, 43)),
        ((261, 70), (70, 65)),
        ((2, 1, 7, 9), (3, 9, 5)),
        ((9,), (2, 9, 5)),
        ((3, 0), (0, 4)),
    ],
)
def test_float64_products(a, b):
    x, w = doubles(*a), doubles(*b, seed=1)
    check(*single("MatMul", x, w), [x @ w], 1e-14, runs="vectorized")
    assert_same_on_any_threads(*single("MatMul", x, w))


def test_float64_convolution():
    x, w = doubles(2, 3, 9, 11), doubles(13, 3, 3, 2)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 2), (2, 3))
    check(
        *single("Conv", x, w),
        [np.einsum("nchwij,fcij->nfhw", windows, w)],
        1e-14,
        runs="vectorized",
    )


def test_deformed_convolution():
    inputs = (
        normal(2, 10, 13, 11),
        normal(22, 5, 3, 3),
        normal(2, 18, 11, 9),
        None,
        normal(2, 9, 11, 9),
    )
    check(*single("DeformConv", *inputs, group=2, opset=22), runs="vectorized")


@pytest.mark.parametrize(
    ("operator", "function", "dtype", "reach"),
    [
        ("Exp", np.exp, np.float64, 750),
        ("Tanh", np.tanh, np.float64, 25),
        ("Sqrt", np.sqrt, np.float64, 1e9),
        ("Asin", np.arcsin, np.float32, 1.01),
        ("Acos", np.arccos, np.float32, 1.01),
    ],
)
def test_functions_are_good_to_the_last_places(operator, function, dtype, reach):
    sizes = np.concatenate(
        [
            np.linspace(0, reach, 20_001),
            np.geomspace(1e-12, 2, 20_000),
            1 - np.geomspace(1e-8, 1, 100),
        ]
    )
    x = np.concatenate([sizes, -sizes, SPECIALS]).astype(dtype)
    model, feeds = single(operator, x)
    with np.errstate(all="ignore"):
        expected = function(x.astype(np.longdouble)).astype(dtype)
    assert not any(step.startswith("portable") for step in steps_of(model, feeds))
    (y,) = outputs(model, feeds)
    usual = np.isfinite(expected) & (expected != 0)
    np.testing.assert_array_max_ulp(y[usual], expected[usual], 3)
    np.testing.assert_array_equal(y[~usual], expected[~usual])
    np.testing.assert_array_equal(np.signbit(y[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 1), 1), ((5, 17), 1), ((70, 131), 1), ((9, 4, 5), 0)]
)
def test_log_softmax(shape, axis):
    check(*single("LogSoftmax", 10 * normal(*shape), axis=axis), tolerance=1e-6, runs="log-softmax")


@pytest.mark.parametrize(("operator", "function"), [("CumSum", np.cumsum), ("CumProd", np.cumprod)])
def test_running_totals_are_kept_in_float64(operator, function):
    x = normal(2, 7, 2075)
    expected = np.float32(function(x, 1, np.float64))
    check(*single(operator, x, np.int64(1), opset=26), [expected], 0, runs="vectorized")


def test_log_softmax_keeps_small_and_special_results():
    x = np.float32([[0, -30, -np.inf], [5, 5, -200], [0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3])
    expected = [
        [-np.exp(-30), -30, -np.inf],
        np.array([0, 0, -205]) - np.log(2),
        *[[np.nan] * 3] * 3,
    ]
    np.testing.assert_allclose(outputs(*single("LogSoftmax", x))[0], expected, 1e-6)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(("axis", "tuned"), [(0, True), (1, True), (-1, False)])
def test_a_scale_for_each_slice(dtype, axis, tuned):
    x = 50 * normal(3, 50, 67)
    levels = np.abs(normal(x.shape[axis])) + 0.1, codes(dtype, x.shape[axis])
    for operator, values in (("Quantize", x), ("Dequantize", codes(dtype, *x.shape))):
        runs = operator.lower() if tuned else "portable"
        check(*single(f"{operator}Linear", values, *levels, axis=axis), tolerance=0, runs=runs)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("perm", [[0, 1, 2, 3], [0, 3, 1, 2], [0, 1, 3, 2]])
def test_resizing_keeps_any_layout(mode, perm):
    model = parse(
        f"""g (float[2, 9, 10, 11] x) => (y) {{
            t = Transpose<perm = {perm}>(x)  y = Resize<mode = "{mode}">(t, , scales)
        }}""",
        scales=np.float32([1, 1, 2, 3]),
    )
    feeds = {"x": normal(2, 9, 10, 11)}
    check(model, feeds, runs="portable" if perm[1] == 3 else "resize")
    assert not steps_of(model, feeds)[0].startswith("copy")


@pytest.mark.parametrize(
    ("kernel", "degree"), [("LINEAR", 0), ("POLY", 3), ("POLY", 9), ("RBF", 0), ("SIGMOID", 0)]
)
def test_support_vectors_fill_several_panels(kernel, degree):
    x, vectors, weights = normal(150, 11), normal(141, 11), normal(141)
    products = x.astype(float) @ vectors.T
    similar = {
        "LINEAR": products,
        "POLY": (products / 16 + 0.5) ** degree,
        "RBF": np.exp(-np.square(x[:, None].astype(float) - vectors).sum(2) / 16),
        "SIGMOID": np.tanh(products / 16 + 0.5),
    }[kernel]
    model, feeds = single(
        "ai.onnx.ml.SVMRegressor",
        x,
        kernel_type=kernel,
        kernel_params=[1 / 16, 0.5, float(degree)],
        support_vectors=vectors.ravel().tolist(),
        coefficients=weights.tolist(),
        n_supports=141,
        rho=[0.25],
    )
    check(model, feeds, [np.float32(similar @ weights + 0.25)[:, None]], 2e-7, runs="vectorized")
    assert_same_on_any_threads(model, feeds)


def test_linear_classifier_with_named_classes():
    attributes = {
        "coefficients": normal(33).tolist(),
        "intercepts": [0.1, 0.2, 0.3],
        "classlabels_strings": ["a", "b", "c"],
    }
    model = single(
        "ai.onnx.ml.LinearClassifier",
        normal(77, 11),
        outputs=2,
        post_transform="SOFTMAX",
        **attributes,
    )
    check(*model, runs="vectorized")
