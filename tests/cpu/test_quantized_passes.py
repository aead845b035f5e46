"""Operators between a DequantizeLinear and a QuantizeLinear, computed with no floats in memory."""

import numpy as np
import pytest
from harness import codes, normal, parse, single
from steps import check

import graphkiln

FUSED = "quantized-elementwise"
NUMBERS = {"s": np.float32(0.031), "t": np.float32(0.047), "z": np.uint8(121)}


def model_of(body, feeds, **constants):
    names = {"uint8": "uint8", "int8": "int8", "float32": "float"}
    inputs = ", ".join(
        f"{names[x.dtype.name]}[{', '.join(map(str, x.shape))}] {name}" for name, x in feeds.items()
    )
    return parse(f"g ({inputs}) => (y) {{ {body} }}", **NUMBERS, **constants)


def check_unchanged(model, feeds, runs):
    apart = graphkiln.load(model, disable=[FUSED, "concat-levels", "keep-levels"])
    check(model, feeds, list(apart.run(feeds).values()), 0, runs=runs)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("left", "right", "runs"),
    [
        ((1,), (1,), FUSED),
        ((3, 9001), (3, 9001), FUSED),
        ((2, 70, 33), (2, 70, 33), FUSED),
        ((2, 70, 5, 7), (2, 70, 1, 1), f"dequantize {FUSED}"),
        ((300, 19), (19,), f"dequantize {FUSED}"),
        ((5, 1), (1, 1500), f"dequantize dequantize {FUSED}"),
    ],
)
def test_programs_of_bytes(left, right, runs, dtype):
    feeds = {"a": codes(dtype, *left), "b": codes(dtype, *right, seed=1), "c": normal(*left)}
    body = """p = DequantizeLinear(a, s, zero)  q = DequantizeLinear(b, t)  sum = Add(p, q)
        gate = Sigmoid(c)  r = Mul(sum, gate)  y = QuantizeLinear(r, t, z)"""
    if left == (5, 1):
        runs = f"dequantize dequantize elementwise {FUSED}"
    check_unchanged(model_of(body, feeds, zero=dtype(7)), feeds, runs)


@pytest.mark.parametrize("shape", [(40, 1), (1, 33), (1, 1), (40, 33)])
def test_bytes_that_only_a_run_broadcasts(shape):
    model = parse(
        """g (uint8[?, ?] a, uint8[?, ?] b) => (y) {
            p = DequantizeLinear(a, s, z)  turned = Transpose(b)  q = DequantizeLinear(turned, t, z)
            r = Sub(p, q)  y = QuantizeLinear(r, t, z)
        }""",
        **NUMBERS,
    )
    feeds = {"a": codes(np.uint8, *shape), "b": codes(np.uint8, 33, 40, seed=1)}
    check_unchanged(model, feeds, FUSED)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_concat_rescales_only_the_parts_that_need_it(axis):
    feeds = {"a": codes(np.uint8, 3, 50, 21), "b": codes(np.uint8, 3, 50, 21, seed=1)}
    body = f"""p = DequantizeLinear(a, s, z)  q = DequantizeLinear(b, t, z)
        r = Concat<axis = {axis}>(p, q)  y = QuantizeLinear(r, t, z)"""
    check_unchanged(model_of(body, feeds), feeds, FUSED)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("shape", [(2, 35, 7, 7), (1, 16, 70, 71), (3, 2, 1, 2)])
def test_means_of_planes(shape, keepdims, channels_last):
    x = codes(np.uint8, *shape)
    x[0, 0] = 255
    expected = ((np.float64(x) - 121) * NUMBERS["s"]).mean((2, 3), keepdims=bool(keepdims))
    feeds = {"x": np.moveaxis(x, 1, 3).copy() if channels_last else x}
    body = f"""a = {"Transpose<perm = [0, 3, 1, 2]>" if channels_last else "Identity"}(x)
        p = DequantizeLinear(a, s, z)  y = ReduceMean<keepdims = {keepdims}>(p, axes)"""
    model = model_of(body, feeds, axes=np.int64([-1, 2]))
    check(model, feeds, [np.float32(expected)], runs="plane-means")


def test_means_of_empty_planes():
    model = parse(
        "g (uint8[1, 2, ?] x) => (y) { p = DequantizeLinear(x, s, z)  y = GlobalAveragePool(p) }",
        **NUMBERS,
    )
    feeds = {"x": np.zeros((1, 2, 0), np.uint8)}
    fused, plain = (graphkiln.load(model, optimize=on).run(feeds)["y"] for on in (True, False))
    np.testing.assert_array_equal(fused, plain, strict=True)


@pytest.mark.parametrize(("dtype", "wide"), [(np.int16, np.int32), (np.uint16, np.uint32)])
def test_products_of_16_bits_wrap(dtype, wide):
    limits = np.iinfo(dtype)
    a, b = np.random.default_rng(0).integers(limits.min, limits.max, (2, 45, 45)).astype(dtype)
    model, feeds = single("com.microsoft.MatMulInteger16", a, b)
    (result,) = graphkiln.load(model).run(feeds).values()
    np.testing.assert_array_equal(result, (np.int64(a) @ np.int64(b)).astype(wide), strict=True)
