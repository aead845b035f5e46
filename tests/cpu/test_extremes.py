"""Outliers, infinities, NaN and tiny numbers give the same results with and without tuning."""

import numpy as np
import pytest
from harness import assert_close, check, codes, fix_shapes, normal, parse, single

import graphkiln

F = np.float32
OUTLIERS = [-9999, 1e20, 3e38, np.inf, np.nan]


def both(model, feeds):
    return [graphkiln.load(model, optimize=optimize).run(feeds) for optimize in (True, False)]


def check_locality(model, x, place, value, kernel):
    """Outputs whose windows miss `place` stay, and the others are those of the portable kernel."""
    tuned, plain = (graphkiln.load(model, optimize=optimize) for optimize in (True, False))
    assert kernel in tuned._core.operator_types()
    name, changed = next(iter(tuned.inputs)), x.copy()

    def result(engine, value):
        changed[place] = value
        return next(iter(engine.run({name: changed}).values()))

    clean, misses = result(plain, 0), ~np.isnan(result(plain, np.nan))
    actual = result(tuned, value)
    assert misses.any()
    assert_close(actual[misses], clean[misses], 2e-5)
    if value != 3e38:  # whether such sums overflow depends on their order
        assert_close(actual, result(plain, value), 2e-5)
    for threads in (1, 3):
        np.testing.assert_equal(result(graphkiln.load(model, threads=threads), value), actual)


@pytest.mark.parametrize("value", OUTLIERS)
@pytest.mark.parametrize(
    ("shape", "place", "attributes"),
    [
        ((1, 64, 64, 64), np.s_[0, :, 30, 33], {"pads": [1] * 4}),
        ((2, 67, 9, 10), np.s_[1, 66, 8, 9], {"pads": [1] * 4}),
        ((1, 256, 8, 8), np.s_[0, 5, 2, 3], {}),
        ((1, 40, 23, 21), np.s_[0, 7, 9, 8], {"pads": [2, 3, 2, 3], "dilations": [2, 3]}),
        ((1, 19, 5, 14, 15), np.s_[0, 3, 1, 6, 6], {"pads": [1] * 6}),
    ],
)
def test_an_outlier_stays_in_its_windows(shape, place, attributes, value):
    x, w = normal(*shape), normal(70, shape[1], *[3] * (len(shape) - 2)) / 24
    model = fix_shapes(*single("Conv", x, w, normal(70), constant=[1, 2], **attributes))
    check_locality(model, x, place, value, "graphkiln.WinogradConv")


@pytest.mark.parametrize("value", OUTLIERS)
def test_recomputed_outputs_get_the_whole_epilogue(value):
    model = parse(
        """g (float[1, 32, 30, 30] x) => (y) {
            a = Neg(x)  r = MaxPool<kernel_shape = [1, 1]>(a)
            c = Conv<pads = [2, 2, 2, 2], dilations = [2, 2]>(x, w)  s = Add(c, r)  y = LeakyRelu(s)
        }""",
        w=normal(32, 32, 3, 3) / 17,
    )
    check_locality(model, normal(1, 32, 30, 30), np.s_[0, 3, 9, 9], value, "graphkiln.WinogradConv")


def test_an_outlier_shows_beside_a_channel_of_large_numbers():
    x, w = normal(1, 32, 30, 30), normal(32, 32, 3, 3) / 17
    x[:, 0] *= 1e5
    w[:, 0] /= 1e5
    model = fix_shapes(*single("Conv", x, w, constant=[1]))
    check_locality(model, x, np.s_[0, 3, 9, 9], 1e5, "graphkiln.WinogradConv")


def test_a_weight_of_zero_hides_an_outlier():
    x, w = normal(1, 32, 30, 30), normal(32, 32, 3, 3) / 17
    x[0, :, 9, 9], w[:, :, 1, 1] = 1e20, 0
    model, feeds = single("Conv", x, w, constant=[1], pads=[1] * 4)
    assert_close(*(result["y0"][..., 9, 9] for result in both(model, feeds)))


def test_an_infinite_weight():
    w = normal(32, 32, 3, 3)
    w[3, 4, 1, 1] = np.inf
    tuned, plain = both(*single("Conv", normal(1, 32, 30, 30), w, constant=[1]))
    assert np.isinf(plain["y0"][0, 3]).all()
    assert_close(tuned["y0"], plain["y0"])


@pytest.mark.parametrize("value", OUTLIERS)
@pytest.mark.parametrize(
    ("kernel", "strides"),
    [((3,), [2]), ((3, 3), [2, 2]), ((5, 4), [2, 3]), ((6, 6), [2, 2]), ((3, 2, 4), [2, 2, 3])],
)
def test_transposed_convolutions_keep_to_their_windows(kernel, strides, value):
    x, w = normal(2, 5, *[7] * len(kernel)), normal(5, 3, *kernel)
    model, _ = single("ConvTranspose", x, w, normal(3), constant=[1, 2], strides=strides)
    lowered = (
        "graphkiln.Conv" if max(kernel) < 6 else graphkiln.load(model)._core.operator_types()[0]
    )
    check_locality(model, x, (1, 2, *[3] * len(kernel)), value, lowered)


@pytest.mark.parametrize("rows", [1, 9])
def test_an_infinity_times_narrow_weights(rows):
    x, w, scales = normal(rows, 64), codes(np.uint8, 20, 2, 16), normal(40)
    x[0, 5] = np.inf
    attributes = {"K": 64, "N": 20, "bits": 4, "block_size": 32, "constant": [1, 2]}
    tuned, plain = both(*single("com.microsoft.MatMulNBits", x, w, scales, **attributes))
    assert np.isinf(plain["y0"][0]).any()
    assert_close(tuned["y0"], plain["y0"])


@pytest.mark.parametrize("constant", [(), (1, 2)])
@pytest.mark.parametrize("bounds", [(np.nan, 1), (0, np.nan)])
def test_a_bound_of_nan_spreads(bounds, constant):
    check(*single("Clip", normal(20), *F(bounds), constant=constant), [np.full(20, F(np.nan))])


@pytest.mark.parametrize("gap", [87, 95])
def test_softmax_keeps_tiny_shares(gap):
    model = parse("g (float[2] x) => (y) { s = Softmax(x) y = Log(s) }")
    check(model, {"x": F([0, -gap])}, [F([0, -gap])])


@pytest.mark.parametrize(
    "function",
    [
        *("Sigmoid", "Tanh", "Softplus", "Mish", "Gelu", 'Gelu<approximate = "tanh">', "Erf"),
        *("Exp", "Log", "Sqrt", "Reciprocal", "HardSigmoid", "LeakyRelu", "Relu", "Clip"),
    ],
)
def test_functions_are_right_in_proportion_down_to_the_least_normal_number(function):
    sizes = np.concatenate([np.linspace(0, 110, 4001), np.geomspace(2e-38, 3e38, 500), [np.inf]])
    x = F([*sizes, *-sizes, np.nan])
    tuned, plain = both(parse(f"g (float[N] x) => (y) {{ y = {function}(x) }}", 20), {"x": x})
    # HardSigmoid's line crosses zero, where only a sum's rounding is left.
    floor = 1e-7 if function == "HardSigmoid" else np.finfo(F).tiny / 1000
    np.testing.assert_allclose(tuned["y"], plain["y"], rtol=2e-4, atol=floor)


H = np.float16


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("y = IsInf(s)", np.array([True, False])),
        ("i = IsInf(s) y = Where(i, zero, s)", H([0, 9])),
        ("q = Div(s, x) y = IsInf(q)", np.array([True, False])),
        ("w = Cast<to = 1>(s) y = IsInf(w)", np.array([True, False])),
        ("d = Sub(s, s) y = IsNaN(d)", np.array([True, False])),
        ("t = ReduceMean<keepdims = 0>(s) y = IsInf(t)", np.array(True)),
        (
            """y = If<then_branch = t () => (a) { a = IsInf(s) },
                      else_branch = e () => (b) { b = IsNaN(s) }>(go)""",
            np.array([True, False]),
        ),
        (
            """r = If<then_branch = t () => (a) { p = Mul(x, x) a = Div(p, x) },
                      else_branch = e () => (b) { b = Neg(s) }>(go)  y = IsInf(r)""",
            np.array([True, False]),
        ),
    ],
)
def test_float16_overflows_where_a_step_can_tell(rest, expected):
    model = parse(f"g (float16[2] x, bool go) => (y) {{ s = Mul(x, x) {rest} }}", 20, zero=H(0))
    check(model, {"x": H([300, 3]), "go": np.True_}, [expected], 0)


@pytest.mark.parametrize("operator", ["Mul", "Add"])
def test_every_float16_is_rounded_as_numpy_does(operator):
    x = np.arange(65536, dtype=np.uint16).view(H)
    text = f"""g (float16[N] x) => (y) {{
        s = {operator}(x, c)  w = Cast<to = 1>(s)  y = BitCast<to = 6>(w)
    }}"""
    loaded = graphkiln.load(parse(text, 26, c=H(1.5)))
    with np.errstate(all="ignore"):
        expected = F(x * H(1.5) if operator == "Mul" else x + H(1.5))
    np.testing.assert_array_equal(loaded.run({"x": x})["y"].view(F), expected)
