import ml_dtypes
import numpy as np
import pytest
from harness import check, codes, normal, parse, single
from spatial import floats, ints, refused

import graphkiln

# One of each element size.
TYPES = [bool, ml_dtypes.bfloat16, np.float32, np.int64, np.complex128, object]


def numbered(dtype, *shape):
    values = np.arange(np.prod(shape)).reshape(shape) % 7
    return values.astype(str).astype(object) if dtype is object else values.astype(dtype)


def test_gather_counts_negative_indices_from_the_end():
    check(*single("Gather", floats(1, 2, 3, 4, 5), ints(-1, -3, 0)), [floats(5, 3, 1)])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("indices", [np.int32(1), ints(), np.array([[2, -1], [0, 0]])])
def test_gather(dtype, axis, indices):
    x = numbered(dtype, 3, 4, 5)
    check(*single("Gather", x, indices, axis=axis), [np.take(x, indices, axis)])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_threads_share_out_large_gathers_and_scatters(axis):
    x = normal(70, 71, 72)
    indices = np.random.default_rng(0).integers(-70, 70, (50, 60, 61))
    check(*single("Gather", x, indices[0, 0], axis=axis))
    check(*single("GatherElements", x, indices, axis=axis))
    rows = indices[0, :, : axis + 1]
    check(*single("ScatterND", x, rows, normal(60, *x.shape[axis + 1 :]), reduction="add"))


def test_sizes_stay_symbolic_through_gather_and_range():
    model = parse(
        """g (float[n, m] x) => (y) {
            shape = Shape(x)
            length = Gather(shape, last)
            y = Range(zero, length, one)
        }""",
        last=-1,
        zero=0,
        one=1,
    )
    for length in (0, 3, 100):
        check(model, {"x": normal(2, length)}, [np.arange(length)])


@pytest.mark.parametrize("batch_dims", [0, 1, 2])
def test_gather_nd(batch_dims):
    indices = np.random.default_rng(0).integers(-2, 2, (2, 3, 5, 2))
    check(*single("GatherND", normal(2, 3, 4, 2, 3), indices, batch_dims=batch_dims))


@pytest.mark.parametrize("dtype", TYPES)
def test_scatters_move_every_type(dtype):
    x, updates = numbered(dtype, 3, 4), numbered(dtype, 2, 4)
    expected = np.stack([updates[1], x[1], updates[0]])
    check(*single("ScatterND", x, ints([-1], [0]), updates), [expected])
    check(*single("Scatter", x, ints([2] * 4, [0] * 4), updates, opset=9), [expected])


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.float32, np.float64])
@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_scatter_reduces_repeated_indices(dtype, reduction):
    x, updates = numbered(dtype, 2, 4) + 1, numbered(dtype, 2, 3) * 19
    indices = ints([1, 1, -3], [0, 3, 0])
    check(*single("ScatterElements", x, indices, updates, axis=1, reduction=reduction))


@pytest.mark.parametrize("reduction", ["none", "add", "max"])
@pytest.mark.parametrize("shape", [(301, 5, 40), (301, 4, 90), (300, 5, 40), (301, 5, 0)])
def test_scatter_along_a_later_axis_of_a_large_tensor(shape, reduction):
    x, updates = normal(301, 5, 61), normal(*shape)
    x.flat[::97], updates.flat[::89] = np.nan, np.inf
    indices = np.random.default_rng(0).integers(-61, 61, shape)
    expected, places = x.copy(), (*np.indices(shape)[:2], indices)
    if reduction == "none":
        expected[places] = updates
    else:
        with np.errstate(invalid="ignore"):
            (np.add if reduction == "add" else np.maximum).at(expected, places, updates)
    check(*single("ScatterElements", x, indices, updates, axis=2, reduction=reduction), [expected])


def test_scatter_mean_of_integers_is_exact_and_rounds_down():
    most = np.iinfo(np.int64).max
    operands = ints(most, -1, 5), ints([0], [1], [0]), ints(most, -2, most - 1)
    check(*single("ScatterND", *operands, reduction="mean", opset=29), [ints(most - 1, -2, 5)])


def test_a_circular_cache_wraps():
    operands = floats([1, 2, 3], [4, 5, 6]), floats([7, 8], [9, 10]), ints(2, 3)
    model, feeds = single("TensorScatter", *operands, axis=1, mode="circular", opset=24)
    check(model, feeds, [floats([8, 2, 7], [9, 10, 6])])


@pytest.mark.parametrize("batch_axis", [0, 1])
def test_reverse_sequence(batch_axis):
    axes = {"batch_axis": batch_axis, "time_axis": 1 - batch_axis}
    check(*single("ReverseSequence", normal(3, 3, 2), ints(3, 1, 2), **axes))


@pytest.mark.parametrize("shape", [(0, 3), (4,), (2, 3, 4)])
def test_non_zero(shape):
    x = np.where(normal(*shape) > 0, np.nan, -0.0)
    check(*single("NonZero", x), [np.array(x.nonzero())])


def test_non_zero_of_a_scalar_has_no_coordinates():
    check(*single("NonZero", np.float32(2)), [np.zeros((0, 1), np.int64)])


@pytest.mark.parametrize("condition", [[], [False], [True, False, True, False, False]])
@pytest.mark.parametrize("axis", [{}, {"axis": -1}])
def test_compress(condition, axis):
    x, condition = normal(2, 3), np.array(condition, bool)
    check(*single("Compress", x, condition, **axis), [np.compress(condition, x, **axis)])


@pytest.mark.parametrize(
    "x", [ints(), ints(2**60 + 1, 2**60, 2**60 + 1), floats(np.nan, 1, np.nan, -np.inf, 1)]
)
def test_unique(x):
    check(*single("Unique", x, outputs=4), list(np.unique(x, True, True, True)))


@pytest.mark.parametrize("in_order", [0, 1])
def test_unique_slices_and_strings(in_order):
    x = (normal(2, 30, 1) > 0).astype(np.int8)
    check(*single("Unique", x, outputs=4, axis=1, sorted=in_order))
    check(*single("Unique", numbered(object, 9)[::-1], outputs=4, sorted=in_order))


def words(count):
    """They share long beginnings, and some end in zero bytes."""
    parts = np.random.default_rng(0).choice(6, (count, 3))
    pieces = ["", "\0", "é", "abcdef", "abcdefg", "abcdefgh"]
    return np.array(["".join(pieces[i] for i in row) for row in parts], object)


MANY = {
    "floats": np.where(normal(70_000) > 2, np.nan, normal(70_000, seed=1).round(3)),
    "wide integers": np.resize(codes(np.int64, 3000), 5000),
    "clusters": codes(np.int8, 5000) + (codes(np.int64, 5000) >> 62 << 62),
    "whole floats": np.round(normal(5000) * 500) + np.float32(0),
    "shared low bits": np.int64(codes(np.int16, 5000)) * 1024 + 5,
    "booleans": normal(100) > 0,
    "strings": words(2000),
}


@pytest.mark.parametrize("name", MANY)
def test_unique_among_many(name):
    x = MANY[name]
    _, firsts, inverse, counts = np.unique(x, True, True, True)
    check(*single("Unique", x, outputs=4), [x[firsts], firsts, inverse, counts], 0)
    order = np.argsort(firsts)
    expected = [x[firsts[order]], firsts[order], np.argsort(order)[inverse], counts[order]]
    check(*single("Unique", x, outputs=4, sorted=0), expected, 0)


def test_unique_among_many_slices():
    x = codes(np.int8, 2, 900, 2) >> 6
    expected = list(np.unique(x, True, True, True, axis=1))
    check(*single("Unique", x, outputs=4, axis=1), expected)
    texts = np.array(["a" * 7, "a" * 8, "a" * 15, "b"], object)
    check(
        *single("Unique", texts[x + 2], outputs=4, axis=1), [texts[expected[0] + 2], *expected[1:]]
    )


X = normal(2, 3)


@pytest.mark.parametrize(
    ("message", "op_type", "inputs", "attributes"),
    [
        ("index 2 is out of range", "Gather", [X, ints(2)], {}),
        ("index -3 is out of range", "Gather", [X, ints(-3)], {}),
        ("out of range", "Gather", [normal(0, 3), ints(0)], {}),
        ("type float32", "Gather", [X, floats(0)], {}),
        ("do not fit", "GatherElements", [X, ints([0, 0, 0, 0])], {}),
        ("index 3 is out of range", "GatherND", [X, ints([0, 3])], {}),
        ("tuples of 3", "GatherND", [X, ints([0, 0, 0])], {}),
        ("batch sizes", "GatherND", [X, ints([0])], {"batch_dims": 1}),
        ("but needs", "ScatterND", [X, ints([0]), normal(1, 2)], {}),
        ("index 2 is out of range", "ScatterElements", [X, ints([2]), normal(1, 1)], {}),
        ("is unknown", "ScatterElements", [X, ints([0]), normal(1, 1)], {"reduction": "sum"}),
        ("cannot write 3 steps at 1", "TensorScatter", [X, X, ints(0, 1)], {"axis": 1}),
        ("but needs", "TensorScatter", [X, normal(2, 4)], {"axis": 1}),
        ("length of 3", "ReverseSequence", [X, ints(1, 2, 3)], {}),
        ("index 2 is out of range", "Compress", [X, [False, False, True]], {"axis": 0}),
    ],
)
def test_bad_operands_are_refused(message, op_type, inputs, attributes):
    refused(message, op_type, *inputs, opset=24, **attributes)


def test_a_bad_index_leaves_the_model_usable():
    model = graphkiln.load(single("Gather", X, ints(0))[0])
    with pytest.raises(graphkiln.InputError):
        model.run({"x0": X, "x1": ints(5)})
    np.testing.assert_array_equal(model.run({"x0": X, "x1": ints(1)})["y0"], X[1:])
