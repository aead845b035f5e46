import numpy as np
import pytest
from expectations import gives, refuses, result
from harness import check, codes, normal, parse, single

import graphkiln

INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
SPECIALS = np.float32([-np.inf, -100, -2.5, -0.0, 0, 0.5, 1, 100, np.inf, np.nan])


def extremes(dtype):
    info = np.iinfo(dtype)
    return np.array([info.min, info.min + 1, info.max // 3, info.max - 1, info.max, 1, 7], dtype)


@pytest.mark.parametrize(
    "shapes",
    [((), ()), ((3, 1, 5), (4, 1)), ((1,), (2, 3)), ((0, 1), (1, 4)), ((301, 1, 7), (1, 97, 7))],
)
def test_broadcasting(shapes):
    a, b = normal(*shapes[0]), normal(*shapes[1], seed=1)
    check(*single("Sub", a, b))
    check(*single("Less", a, b))
    check(*single("Where", a > 0, b, a))
    check(*single("Max", a, b, -a))


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize(
    ("op_type", "function"),
    [
        ("Add", np.add),
        ("Sub", np.subtract),
        ("Mul", np.multiply),
        ("Min", np.minimum),
        ("Greater", np.greater),
        ("Equal", np.equal),
        ("BitwiseXor", np.bitwise_xor),
    ],
)
def test_integers_are_exact_and_wrap(op_type, function, dtype):
    x = extremes(dtype)
    gives(function(x[:, None], x), op_type, x[:, None], x)
    gives(function(x[:, None], x), op_type, x[:, None], x, constant=(0, 1))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_the_least_integer_divides_by_minus_one(dtype):
    least = np.iinfo(dtype).min
    a, b = dtype([least, 7, -7, -7]), dtype([-1, -2, 2, -2])
    gives(dtype([least, -3, -3, 3]), "Div", a, b)
    gives(dtype([0, -1, 1, -1]), "Mod", a, b)
    gives(dtype([0, 1, -1, -1]), "Mod", a, b, fmod=1)


@pytest.mark.parametrize("op_type", ["Div", "Mod"])
def test_integer_division_by_zero_is_an_error_and_the_model_stays_usable(op_type):
    model, feeds = single(op_type, np.int32([1, 1]), np.int32([2, 0]))
    loaded = graphkiln.load(model)
    with pytest.raises(graphkiln.InputError, match=r"node.*divided by zero"):
        loaded.run(feeds)
    assert loaded.run({**feeds, "x1": np.int32([1, 1])})["y0"].tolist() == [op_type == "Div"] * 2


def test_integer_powers_are_exact():
    base, exponent = np.int64([3, -1, -1, 2, 0]), np.int32([39, -3, -4, -1, 0])
    gives(np.int64([3**39, -1, 1, 0, 1]), "Pow", base, exponent)
    gives(np.float32([-1]), "Pow", np.float32([-1]), np.int64([2**30 + 1]))
    refuses("divided by zero", "Pow", np.int64([0]), np.int64([-1]))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_shifts_past_the_width_leave_only_the_sign(dtype):
    x = extremes(dtype)[:, None]
    by = np.array([0, 1, 7, 8, 31, 32, 63, 64, 100], dtype)
    gives(x << by, "BitShift", x, by, direction="LEFT", opset=28)
    gives(x >> by, "BitShift", x, by, direction="RIGHT", opset=28)


@pytest.mark.parametrize(
    "op_type",
    ["Abs", "Neg", "Sign", "Round", "Sqrt", "Log", "Tanh", "Erf", "Sigmoid", "Softplus", "Elu"],
)
def test_infinity_and_nan_in_functions(op_type):
    check(*single(op_type, SPECIALS))


def test_nan_spreads_through_comparing_operators():
    column = SPECIALS[:, None]
    gives(np.maximum(column, SPECIALS), "Max", column, SPECIALS)
    gives(np.minimum(column, SPECIALS), "Min", column, SPECIALS)
    gives(np.maximum(SPECIALS, 0), "Relu", SPECIALS)
    gives(np.clip(SPECIALS, -1, 1), "Clip", SPECIALS, np.float32(-1), np.float32(1))


def test_tails_of_activations_keep_their_digits():
    x = np.float64([-30])
    np.testing.assert_allclose(result("Sigmoid", x), np.exp(x))
    np.testing.assert_allclose(result("Softplus", x), np.exp(x))
    np.testing.assert_allclose(result("Gelu", x / 3, opset=20), -7.619853024160527e-23)


@pytest.mark.parametrize("shapes", [((3, 75), (3, 75)), ((3, 1), (75,)), ((1100,), ())])
def test_int32_and_booleans_in_long_rows(shapes):
    a, b = codes(np.int32, *shapes[0]), codes(np.int32, *shapes[1], seed=1) | 1
    for op_type, function in [
        ("Add", np.add),
        ("Mul", np.multiply),
        ("Mod", np.mod),
        ("Max", np.maximum),
        ("Less", np.less),
        ("BitwiseXor", np.bitwise_xor),
    ]:
        gives(function(a, b), op_type, a, b)
    p, q = a > 0, b > 0
    for op_type, expected in ("And", p & q), ("Or", p | q), ("Xor", p ^ q):
        gives(expected, op_type, p, q)
    gives(~a, "BitwiseNot", a)
    gives(~p, "Not", p)


@pytest.mark.parametrize("negative", [0, 1])
@pytest.mark.parametrize("positive", [0, 1])
def test_infinities_are_told_by_sign(negative, positive):
    x = np.tile(SPECIALS, 5)
    expected = np.isinf(x) & np.where(x < 0, bool(negative), bool(positive))
    gives(expected, "IsInf", x, detect_negative=negative, detect_positive=positive)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("op_type", "function"), [("Asin", np.arcsin), ("Acos", np.arccos), ("Atan", np.arctan)]
)
def test_inverse_trigonometry_keeps_its_digits(op_type, function, dtype):
    sizes = [np.linspace(0, 1, 20001), 1 - np.logspace(-8, 0, 500), np.logspace(-37, 38, 5000)]
    x = np.concatenate([*sizes, SPECIALS]).astype(dtype)
    x = np.concatenate([x, -x])
    with np.errstate(invalid="ignore"):
        expected = function(x.astype(np.float64))
    actual = result(op_type, x)
    np.testing.assert_allclose(actual, expected, rtol=3 * np.finfo(dtype).eps)
    assert (np.signbit(actual) == np.signbit(expected))[x == 0].all()


def test_clip_bounds():
    x = normal(9)
    check(*single("Clip", x, min=-0.5, max=0.25, opset=7))
    check(*single("Clip", x, None, np.float32(0)))
    gives(np.full(9, -1, np.float32), "Clip", x, np.float32(1), np.float32(-1))
    gives(np.int64([2**62 + 1]), "Clip", np.int64([0]), np.int64(2**62 + 1))


def test_where_and_equal_take_strings():
    a, b = np.array(["a", "é" * 40], object), np.array([["a"], [""]], object)
    gives(a == b, "Equal", a, b, opset=19)
    gives(np.where(a == b, b, a), "Where", a == b, b, a)


@pytest.mark.parametrize("constant", [(), (0,)])
def test_functions_of_reals_on_integers(constant):
    x = np.int32([-5, 1, 3])
    gives(np.int32([-3, 0, 1]), "Shrink", x, bias=1.5, lambd=1.5, constant=constant)


@pytest.mark.parametrize("op_type", ["Min", "Max", "Sum", "Mean"])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_any_number_of_constants(op_type, count):
    operands = [normal(4, seed=i) for i in range(count)]
    check(*single(op_type, *operands, constant=range(count)))


def test_operands_align_at_an_axis_before_opset_7():
    x, channels = normal(2, 3, 3, 3), normal(3)
    gives(x + channels[:, None, None], "Add", x, channels, broadcast=1, axis=1, opset=6)
    gives(np.where(x > 0, x, x * channels[:, None, None]), "PRelu", x, channels, opset=6)


@pytest.mark.parametrize("size", [0, 1, 2, 5])
@pytest.mark.parametrize(
    "formula",
    [
        "a = Sub(n, three)\n b = Div(a, two)",
        "a = Neg(n)\n b = Max(a, minus)",
        "a = Mul(n, huge)\n b = Div(a, two)",
        "a = Add(n, huge)\n c = Cast<to = 6>(a)\n b = Cast<to = 7>(c)",
        "a = Sub(n, two)\n c = Equal(a, minus)\n b = Where(c, three, n)",
        "c = Greater(n, minus)\n b = Where(c, n, two)",
        "a = Concat<axis = 0>(n, n, three)\n b = ReduceProd(a)",
    ],
)
def test_arithmetic_on_shapes_holds_for_every_size(formula, size):
    numbers = {"two": 2, "three": 3, "minus": -1, "huge": 2**62 + 2**31}
    model = parse(
        f"g (float[size] x) => (b) {{ n = Shape(x)\n {formula} }}",
        **{name: np.int64([value]) for name, value in numbers.items()},
    )
    check(model, {"x": normal(size)})


def test_shapes_are_known_through_arithmetic_and_selection():
    model = parse(
        """g (float[n, 6] x) => (y) {
            shape = Shape(x)
            doubled = Mul(shape, two)
            narrow = Cast<to = 6>(doubled)
            wide = Cast<to = 7>(narrow)
            halved = Div(wide, two)
            wanted = Concat<axis = 0>(minus, halved)
            free = Equal(wanted, minus)
            target = Where(free, two, wanted)
            y = Expand(x, target)
        }""",
        two=np.int64([2]),
        minus=np.int64([-1]),
    )
    assert graphkiln.load(model, optimize=False).outputs["y"].shape == (2, None, 6)
    check(model, {"x": normal(3, 6)})


def test_bad_operands_are_refused():
    x = normal(2, 3)
    refuses("do not broadcast", "Add", x, normal(2))
    refuses("one type", "Mul", x, np.float64(1))
    refuses("cannot have type int32", "Exp", np.int32([1]))
    refuses("cannot have type float32", "Where", x, x, x)
    refuses("missing", "Max", x, x, None, x)
    refuses("slope", "PRelu", normal(3), x)
    refuses("bound", "Clip", x, normal(0))
    refuses("approximate", "Gelu", x, approximate="fast", opset=20)
    refuses("direction", "BitShift", np.uint8(1), np.uint8(1), direction="UP")
    refuses("fmod", "Mod", x, x, fmod=2)
    refuses("gate and value", "SwiGLU", x, normal(1, 3), constant=(0, 1), opset=28)
