"""Weights of 16 bits stay narrow, and run on the tuned kernels."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from harness import normal, parse, single
from steps import check

import graphkiln
from graphkiln.export.writer import weights

TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}
each_type = pytest.mark.parametrize("name", TYPES)


def stored_bytes(model):
    return sum(array.nbytes for array in weights(graphkiln.load(model)._core.graph()))


def narrow_weights(dtype, *shape):
    """They need all of their type's bits."""
    return np.float32(normal(*shape).astype(dtype))


@each_type
@pytest.mark.parametrize("rows", [1, 20, 301])
def test_float32_weights_are_narrowed_if_that_is_exact(name, rows):
    w = narrow_weights(TYPES[name], 600, 207)
    w[0, :4] = np.float32(np.array([6e-8, -0.0, 60000, 1e-5]).astype(TYPES[name]))
    model, feeds = single("MatMul", normal(rows, 600), w, constant=[1])
    check(model, feeds, runs=f"matmul:{name}@1")
    assert stored_bytes(model) < 0.52 * w.nbytes


@pytest.mark.parametrize("stray", [1 + 2**-20, 2.0**-30 * 1.125 * (1 + 2**-9), 65536 * (1 + 2**-9)])
def test_one_weight_that_would_change_keeps_them_all_wide(stray):
    w = narrow_weights(np.float16, 100, 100)
    w[-1, -1] = stray
    check(*single("MatMul", normal(3, 100), w, constant=[1]), runs="matmul:f32")


@each_type
@pytest.mark.parametrize("constant", [(), (1,)])
def test_matmul(name, constant):
    x, w = (2 * np.eye(50, 90, 7)).astype(TYPES[name]), narrow_weights(TYPES[name], 90, 70)
    expected = (np.float32(x) @ w).astype(x.dtype)
    model, feeds = single("MatMul", x, w.astype(x.dtype), constant=constant)
    product = f"matmul:{name}" if constant else "cast pack matmul:f32"
    check(model, feeds, [expected], 0, runs=f"cast {product} cast")


@each_type
def test_conv(name):
    x, w = np.zeros((1, 40, 9, 9), TYPES[name]), narrow_weights(TYPES[name], 61, 40, 2, 2)
    x[0, 7, 4, 4] = 2
    model, feeds = single("Conv", x, w.astype(x.dtype), constant=[1], opset=22)
    expected = np.zeros((1, 61, 8, 8), x.dtype)
    expected[0, :, 3:5, 3:5] = 2 * w[:, 7, ::-1, ::-1]
    check(model, feeds, [expected], 0, runs=f"cast conv:{name}@1 cast@1")
    assert stored_bytes(model) < 0.6 * w.nbytes


@each_type
def test_a_tied_table_is_held_once(name):
    table = narrow_weights(TYPES[name], 1001, 64).astype(TYPES[name])
    text = "g (int32[3] i) => (x, y) { x = Gather(w, i) t = Transpose(w) y = MatMul(x, t) }"
    model, ids = parse(text, w=table), np.int32([0, 1000, 77])
    results = graphkiln.load(model).run({"i": ids})
    np.testing.assert_array_equal(results["x"], table[ids], strict=True)
    exact = np.float32(table[ids]) @ np.float32(table.T)
    np.testing.assert_allclose(np.float32(results["y"]), exact, 2**-8, 1e-4)
    assert stored_bytes(model) < 1.02 * table.nbytes


@each_type
def test_casts_round_to_even(name):
    narrow = np.arange(65533, dtype=np.uint16).view(TYPES[name])
    with np.errstate(over="ignore", invalid="ignore"):
        wide = np.float32(narrow)
        finite = wide[np.isfinite(wide)]
        between = np.float32([*(finite[1:] / 2 + finite[:-1] / 2), 65520, 3.4e38, np.nan])
        for x, expected in ((narrow, wide), (between, between.astype(narrow.dtype))):
            model, feeds = single(
                "Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(expected.dtype)
            )
            for optimize in (False, True):
                actual = graphkiln.load(model, optimize=optimize).run(feeds)["y0"]
                np.testing.assert_array_equal(np.float32(actual), np.float32(expected))


def test_a_load_never_holds_all_the_weights_in_float32(tmp_path):
    layers = {f"w{i}": np.float16(normal(1024, 1024, seed=i)) for i in range(24)}
    body = " ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(24))
    onnx.save(
        parse(f"g (float16[1, 1024] x0) => (x24) {{ {body} }}", **layers), tmp_path / "m.onnx"
    )
    limit = sum(w.nbytes for w in layers.values()) * 1.25
    graphkiln.load(tmp_path / "m.onnx", memory_limit=limit)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_one_row_has_the_bits_that_it_has_among_many(dtype):
    w, x = np.float32(normal(1100, 710).astype(dtype)), normal(50, 1100)
    text = "g (float[?, 1100] x) => (y) { p = MatMul(x, w)  s = Add(p, bias)  y = Relu(s) }"
    model = parse(text, w=w, bias=normal(710))
    together = graphkiln.load(model, threads=1).run({"x": x})["y"]
    for threads in (1, 2, 5):
        alone = graphkiln.load(model, threads=threads).run({"x": x[7:8]})["y"]
        np.testing.assert_array_equal(alone, together[7:8])
