"""Products with block-quantized weights, in float32 and in 8-bit arithmetic."""

import math

import numpy as np
import pytest
from harness import assert_close, codes, normal, parse, reference, single
from steps import check

import graphkiln
from graphkiln.export.writer import weights

NBITS = "com.microsoft.MatMulNBits"


def unpacked(packed, bits):
    fields = packed[..., None] >> np.arange(0, 8, bits) & (2**bits - 1)
    return fields.reshape(*packed.shape[:-1], -1)


def product(x, columns, block=32, bits=4, zeros=None, level=4, fill=None, narrow=False):
    """A model, its feeds, and its result in exact arithmetic."""
    depth = x.shape[-1]
    blocks = math.ceil(depth / block)
    packed = codes(np.uint8, columns, blocks, block * bits // 8)
    packed = packed if fill is None else np.full_like(packed, fill)
    scales, bias = normal(columns, blocks), normal(columns)
    scales = np.float32(np.float16(scales)) if narrow else scales
    given, zero = None, np.full((columns, blocks), 2 ** (bits - 1))
    if zeros == "packed":
        given = codes(np.uint8, columns, math.ceil(blocks * bits / 8))
        zero = unpacked(given, bits)[:, :blocks]
    elif zeros == "real":
        given = zero = np.float32(zero) + normal(columns, blocks, seed=1)
    real = (unpacked(packed, bits) - np.float64(zero)[..., None]) * scales[..., None]
    model, feeds = single(
        NBITS,
        *(x, packed, scales, given, None, bias),
        constant=[1, 2, 5] if given is None else [1, 2, 3, 5],
        K=depth,
        N=columns,
        bits=bits,
        block_size=block,
        accuracy_level=level,
    )
    return model, feeds, np.float32(x @ real.reshape(columns, -1)[:, :depth].T + bias)


def steps(bits, level=4):
    kernel = f"q{max(bits, 4)}"
    return f"round-rows matmul-nbits:i8{kernel}" if level == 4 else f"matmul-nbits:{kernel}"


def whole_steps(*shape):
    """Rows that lose nothing in 8 bits, with another scale in each block."""
    x = np.maximum(codes(np.int8, *shape), -127)
    x[..., ::16] = 127
    return np.float32(x * 2.0 ** -(np.arange(shape[-1]) // 16 % 3 + 6))


def run(model, x, **options):
    return graphkiln.load(model, **options).run({"x0": x})["y0"]


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("rows", [(1,), (3,), (2, 11), (301,)])
@pytest.mark.parametrize("zeros", [None, "packed", "real"])
@pytest.mark.parametrize(
    ("depth", "columns", "block", "bits"),
    [(16, 1, 32, 4), (200, 70, 32, 4), (840, 333, 128, 4), (108, 40, 32, 8), (96, 20, 64, 2)],
)
def test_products(depth, columns, block, bits, zeros, rows, level):
    x = whole_steps(*rows, depth) if level == 4 else normal(*rows, depth)
    model, feeds, expected = product(x, columns, block, bits, zeros, level, narrow=columns > 50)
    check(model, feeds, [expected], runs=steps(bits, 0 if zeros == "real" else level))


@pytest.mark.parametrize(
    ("level", "block", "bits"), [(1, 32, 4), (2, 32, 4), (3, 32, 4), (4, 16, 4), (4, 256, 2)]
)
def test_other_levels_and_some_blocks_stay_float32(level, block, bits):
    model, feeds, expected = product(normal(2, 80), 20, block, bits, level=level)
    check(model, feeds, [expected], runs="matmul-nbits:q4")


@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.parametrize("fill", [0, 255])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("value", [1, -1, 0, 1e-40, 1e30])
def test_no_sum_saturates(value, bits, fill, rows):
    x = np.full((rows, 256), value, np.float32)
    model, feeds, expected = product(x, 20, 128, bits, "packed", fill=fill)
    check(model, feeds, [expected], runs=steps(bits))


@pytest.mark.parametrize("zeros", [None, "packed"])
@pytest.mark.parametrize("block", [32, 128])
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("power", [1, 3])
def test_the_error_is_below_that_of_onnx_runtime(power, bits, block, zeros):
    x = normal(64, 512) ** power  # cubes have outliers, as real activations do
    model, feeds, exact = product(x, 64, block, bits, zeros)
    assert_close(run(model, x, optimize=False), exact)
    ours, theirs = (np.linalg.norm(y - exact) for y in (run(model, x), *reference(model, feeds)))
    if theirs < 1e-5 * np.linalg.norm(exact):
        pytest.skip("ONNX Runtime has no such integer kernel for this processor")
    assert ours < 0.95 * theirs


@pytest.mark.parametrize("bits", [4, 8])
def test_a_row_depends_on_no_other_row_nor_on_the_threads(bits):
    x = normal(103, 1000)
    x[1, 40], x[2, 999], x[3, 0], x[4] = np.nan, np.inf, -np.inf, 1e30
    model, *_ = product(x[5:], 300, bits=bits, zeros="packed")
    together = run(model, x, threads=1)
    assert not np.isfinite(together[1:4]).any()
    assert np.isfinite(together[4:]).all()
    np.testing.assert_array_equal(run(model, x, threads=5), together)
    for threads in (1, 3):
        for rows in (slice(0, 1), slice(1, 2), slice(2, 3), slice(4, 7), slice(102, 103)):
            np.testing.assert_array_equal(run(model, x[rows], threads=threads), together[rows])


@pytest.mark.parametrize("level", [0, 4])
def test_products_of_one_value_share_its_rows(level):
    node = f"{NBITS}<K = 64, N = 40, block_size = 32, accuracy_level = {level}>"
    text = f"""g (float[2, 64] x) => (y) {{
        gate = {node}(x, w, s)  up = {node}(x, w, t)  open = Sigmoid(gate)  y = Mul(open, up)
    }}"""
    model = parse(text, w=codes(np.uint8, 40, 2, 16), s=normal(80), t=normal(80, seed=1))
    feeds = {"x": whole_steps(2, 64)}
    expected = graphkiln.load(model, optimize=False).run(feeds)["y"]
    check(model, feeds, [expected], runs=f"{steps(4, level)} {steps(4, level).split()[-1]}")


def test_shared_weights_are_packed_once():
    node = f"{NBITS}<K = 64, N = 64, bits = 4, block_size = 32>"
    text = f"""g (float[2, 64] x) => (y) {{
        a = {node}(x, w, s)  b = {node}(a, w, s)  y = {node}(b, w, t)
    }}"""
    model = parse(text, w=codes(np.uint8, 64, 2, 16), s=normal(128), t=normal(128, seed=1))
    check(model, {"x": normal(2, 64)}, runs="matmul-nbits:q4 " * 3)
    assert len(weights(graphkiln.load(model)._core.graph())) == 2


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_groups_in_any_order(bits, shuffled):
    groups = np.arange(88, dtype=np.int32) // 32
    groups = np.random.default_rng(0).permutation(groups) if shuffled else groups
    x, packed, scales = normal(5, 88), codes(np.uint8, 20, 3, 4 * bits), normal(20, 3)
    zeros = codes(np.uint8, 20, math.ceil(3 * bits / 8))
    steps = 1.0 * unpacked(packed, bits).reshape(20, -1)[:, :88] - unpacked(zeros, bits)[:, groups]
    options = {"K": 88, "N": 20, "bits": bits, "block_size": 32, "accuracy_level": 4}
    model, feeds = single(NBITS, x, packed, scales, zeros, groups, constant=[1, 2, 3, 4], **options)
    expected = np.float32(x @ (steps * scales[:, groups]).T)
    check(model, feeds, [expected], runs="portable " * shuffled + f"matmul-nbits:q{max(bits, 4)}")


@pytest.mark.parametrize("rows", [1, 3, 50])
@pytest.mark.parametrize("kind", [0, 1])
def test_bnb4(kind, rows):
    def build(dtype):
        x, scales = (dtype(np.float16(y)) for y in (normal(rows, 192), normal(450)))
        options = {"K": 192, "N": 150, "block_size": 64, "quant_type": kind, "constant": [1, 2]}
        return single("com.microsoft.MatMulBnb4", x, codes(np.uint8, 14400), scales, **options)

    (expected,) = reference(*build(np.float32))
    check(*build(np.float32), [expected], runs="matmul-nbits:codebook")
    check(*build(np.float16), [np.float16(expected)], 1e-3, runs="cast matmul-nbits:codebook cast")


def tied(bits=4, dtype=np.float32, zeros=False, level=0, lookup_scales="s"):
    """An embedding and its logits, as onnxruntime-genai's builder writes them."""
    options, z = f"bits = {bits}, block_size = 32", ", z" * zeros
    text = f"""g (int64[1, ?] ids) => (rows, logits) {{
        table = Reshape(w, shape)
        rows = com.microsoft.GatherBlockQuantized<{options}>(table, ids, {lookup_scales}{z})
        logits = {NBITS}<K = 96, N = 700, accuracy_level = {level}, {options}>(rows, w, s{z})
    }}"""
    return parse(
        text,
        w=codes(np.uint8, 700, 3, 4 * bits),
        shape=[700, 12 * bits],
        s=dtype(normal(700, 3) / 64),
        t=dtype(normal(700, 3, seed=1)),
        z=codes(np.uint8, 700, math.ceil(3 * bits / 8)),
    )


IDS = {"ids": np.int64([[699, 0, -1, 17, 700, -701]])}


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_tied_table_is_held_once(bits, dtype, zeros, level):
    model = tied(bits, dtype, zeros, level)
    loaded = graphkiln.load(model)
    rows, logits = graphkiln.load(model, optimize=False).run(IDS).values()
    results = loaded.run(IDS)
    assert_close(results["rows"], rows, 0)
    assert_close(results["logits"], logits, 1e-2 if level else 1e-5 if rows.itemsize == 4 else 1e-3)
    operators = set(loaded._core.operator_types())
    assert {"graphkiln.PackedGather", "graphkiln.MatMulNBits"} <= operators
    assert ("graphkiln.RoundRows" in operators) == (level == 4)
    assert len(weights(loaded._core.graph())) == 1


def test_a_table_with_other_scales_is_not_tied():
    check(tied(lookup_scales="t"), IDS, runs="portable matmul-nbits:q4")
