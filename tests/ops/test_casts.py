import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest
from expectations import gives, refuses, result

FLOAT8S = [
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e4m3fnuz,
    ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e5m2fnuz,
]
FINITE_ONLY = [ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn, ml_dtypes.float4_e2m1fn]
MINIFLOATS = [np.float16, ml_dtypes.bfloat16, *FLOAT8S, *FINITE_ONLY]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered in cast")


def code(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def cast(x, dtype, opset=28, **attributes):
    y = result("Cast", x, to=code(dtype), opset=opset, **attributes)
    assert y.dtype == dtype
    return y


def every(dtype):
    return np.arange(2 ** ml_dtypes.finfo(dtype).bits).astype(f"u{dtype(0).itemsize}").view(dtype)


def assert_same(actual, expected):
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


@pytest.mark.parametrize("dtype", [*MINIFLOATS, ml_dtypes.float8_e8m0fnu])
def test_every_code_of_a_small_float_decodes_and_comes_back(dtype):
    wide = cast(every(dtype), np.float32)
    assert_same(wide, every(dtype))
    assert_same(cast(wide, dtype, saturate=0), wide)


@pytest.mark.parametrize("dtype", MINIFLOATS)
def test_small_floats_round_to_nearest_even(dtype):
    values = np.unique(every(dtype).astype(np.float64))
    values = values[np.isfinite(values)]
    beyond = 2 * values[-1] - values[-2]
    values = np.concatenate([[-beyond], values, [beyond]])
    ties = np.float32((values[1:] + values[:-1]) / 2)
    x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    assert_same(cast(x, dtype, saturate=0), x.astype(dtype))


@pytest.mark.parametrize("dtype", FLOAT8S)
def test_saturation(dtype):
    top = float(ml_dtypes.finfo(dtype).max)
    x = np.float32([1e9, -np.inf, np.nan])
    assert_same(cast(x, dtype), np.array([top, -top, np.nan]))
    older = np.nan if dtype.__name__.endswith("uz") else -top
    assert_same(cast(x, dtype, opset=23), np.array([top, older, np.nan]))


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("up", [1, 2, 2, 2, 2]), ("down", [1, 1, 1, 1, 1]), ("nearest", [1, 1, 1, 2, 2])],
)
def test_rounding_to_a_bare_exponent(mode, expected):
    scale = 2.0**40
    inside = scale * np.array([1, 1 + 2**-52, 1.49, 1.5, 1.99])
    x = np.concatenate([inside, [0, 2.0**-128, 1.25 * 2.0**127, np.inf]])
    for saturate, outside in [(1, [2.0**-127] * 2 + [2.0**127] * 2), (0, [np.nan] * 4)]:
        y = cast(x, ml_dtypes.float8_e8m0fnu, round_mode=mode, saturate=saturate)
        assert_same(y, np.concatenate([scale * np.array(expected), outside]))


@pytest.mark.parametrize("source", INTEGERS)
def test_integers_wrap_and_round_once(source):
    info = np.iinfo(source)
    x = np.array([info.min, info.max, info.max // 3, 0, 9, (2**60 + 2**36 + 1) & info.max], source)
    for target in [*INTEGERS, np.bool_, np.float32, np.float64]:
        gives(x.astype(target), "Cast", x, to=code(target), tolerance=0)


def test_narrow_integers():
    narrow = [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2]
    x = np.arange(-20, 20, dtype=np.int8)
    for first, second in itertools.product(narrow, repeat=2):
        expected = x.astype(first).astype(np.int8).astype(second).astype(np.int8)
        np.testing.assert_array_equal(cast(cast(cast(x, first), second), np.int8), expected)


def test_floats_truncate():
    assert cast(np.float32([-1.9, 1.9, 2**40]), np.int64).tolist() == [-1, 1, 2**40]
    assert cast(np.float64([2**63 + 2**11]), np.uint64).tolist() == [2**63 + 2**11]
    assert cast(np.float32([-0.0, 0.2, np.nan]), np.bool_).tolist() == [False, True, True]


def test_numbers_to_strings():
    x = np.float32([0.1, -314.15927, 1e6, np.nan, -np.inf])
    assert cast(x, object).tolist() == ["0.1", "-314.15927", "1000000", "NaN", "-INF"]
    assert cast(np.uint64([2**64 - 1]), object).tolist() == [str(2**64 - 1)]
    assert cast(np.array([True, False]), object).tolist() == ["1", "0"]
    doubles = np.float64([np.pi, -5e-324, 1.7976931348623157e308])
    assert_same(cast(cast(doubles, object), np.float64), doubles)


def test_strings_to_numbers():
    texts = ["1E8", " -.5 ", "+INF", "-inf", "nAn", "1e999", "1e-999"]
    assert_same(cast(np.array(texts, object), np.float32), np.float32([float(t) for t in texts]))
    texts = [str(2**63 - 1), str(-(2**63)), "-100.5", "1e3"]
    assert cast(np.array(texts, object), np.int64).tolist() == [2**63 - 1, -(2**63), -100, 1000]


def test_bit_cast():
    x = np.float32([1, -0.0, np.nan])
    gives(x.view(np.int32), "BitCast", x, to=code(np.int32), opset=26)
    gives(np.array([False, True]), "BitCast", np.uint8([0, 2]), to=code(np.bool_), opset=26)
    refuses("bits of float32 as int16", "BitCast", x, to=code(np.int16), opset=26)


def test_bad_casts_are_refused():
    for text in ["", "1x", "+-1", "Hello"]:
        refuses("not a number", "Cast", np.array([text], object), to=code(np.float32))
    refuses("does not fit", "Cast", np.array(["nan"], object), to=code(np.int32))
    refuses("unknown", "Cast", np.float32(1), to=99)
    refuses("complex64", "Cast", np.float32(1), to=code(np.complex64))
    refuses("round_mode", "Cast", np.float32(1), to=1, round_mode="even", opset=24)


@pytest.mark.parametrize("source", [bool, np.uint8, np.int32, np.int64, np.float64])
def test_common_casts_of_long_rows(source):
    x = np.random.default_rng(0).integers(-(2**40), 2**40, (3, 411)) * (np.arange(411) % 3)
    x = x.astype(source)
    gives(x.astype(np.float32), "Cast", x, to=1)
    if source is np.int64:
        gives(x.astype(np.int32), "Cast", x, to=6)
