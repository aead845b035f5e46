"""Operators that work along axes: reductions, running totals, TopK, softmax and losses."""

import numpy as np
import pytest
from expectations import gives, refuses
from harness import check, codes, normal, single

import graphkiln

KINDS = ["Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("axes", [[0, 2], [-1], [1], [3, 0, 1]])
def test_axes_as_attribute_and_as_input(kind, axes):
    x = np.abs(normal(2, 3, 4, 3))
    check(*single(f"Reduce{kind}", x, axes=axes, keepdims=0, opset=11))
    check(*single(f"Reduce{kind}", x, np.int64(axes)))


@pytest.mark.parametrize("kind", ["Sum", "Mean", "Prod", "L1", "L2", "SumSquare", "LogSum"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_columns_reduce_exactly_as_rows_do(kind, dtype):
    x = (np.abs(normal(2, 3, 4, 531)) * 9 + 1).astype(dtype)
    rows = np.ascontiguousarray(x.transpose(0, 3, 1, 2))
    results = []
    for values, axes in (x, [1, 2]), (rows, [2, 3]):
        model, feeds = single(f"Reduce{kind}", values, np.int64(axes), keepdims=0)
        results.append(graphkiln.load(model, optimize=False).run(feeds)["y0"])
    np.testing.assert_array_equal(*results)


def test_hardmax_of_long_rows():
    check(*single("Hardmax", np.round(2 * normal(40, 77))))


def test_no_axes_mean_all_or_none():
    x, none = normal(2, 3), np.int64([])
    gives(x.sum(keepdims=True), "ReduceSum", x, none)
    gives(x * x, "ReduceSumSquare", x, none, noop_with_empty_axes=1)
    gives(np.array(2, np.float32), "ReduceL1", np.float32(-2))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64])
def test_an_empty_set_gives_the_ends_of_its_own_type(dtype):
    x, axes = np.zeros((2, 0), dtype), np.int64([1])
    gives(np.full((2, 1), np.iinfo(dtype).min, dtype), "ReduceMax", x, axes)
    gives(np.full((2, 1), np.iinfo(dtype).max, dtype), "ReduceMin", x, axes)
    gives(np.zeros((2, 1), dtype), "ReduceMean", x, axes)


def test_integers_keep_all_their_bits():
    x = np.int64([2**60 + 1, 2**60 + 2, -(2**61) - 10])
    gives(np.int64([-7]), "ReduceSum", x)
    gives(np.int64([-2]), "ReduceMean", x)
    gives(np.int64([1]), "ArgMax", x)
    gives(np.cumsum(x), "CumSum", x, np.int64(0))
    gives(np.int64([3**38]), "ReduceProd", np.int64([3**19, -(3**19), -1]))


def test_long_sums_do_not_stall():
    gives(np.float16([4096]), "ReduceSum", np.ones(4096, np.float16))
    gives(np.float32([0.1]), "ReduceMean", np.full(1 << 20, 0.1, np.float32))
    gives(np.float16([500]), "ReduceL2", np.float16([300, 400]))


def test_nan_and_infinity():
    x = np.float32([[1, np.nan, 3], [-np.inf] * 3, [np.inf, 0, 1000], [1000, 1000, 0]])
    axes = np.int64([1])
    gives(x.max(1), "ReduceMax", x, axes, keepdims=0)
    gives(x.min(1), "ReduceMin", x, axes, keepdims=0)
    gives(x.argmin(1), "ArgMin", x, axis=1, keepdims=0)
    gives(np.int64([1, 2, 0, 1]), "ArgMax", x, axis=1, keepdims=0, select_last_index=1)
    with np.errstate(invalid="ignore"):
        running = np.logaddexp.accumulate(x, 1)
    gives(running, "LogCumSumExp", x, axis=1, opset=29)
    gives(running[:, -1], "ReduceLogSumExp", x, axes, keepdims=0)


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
def test_running_sums_on_an_inner_axis(exclusive, reverse):
    for x in normal(2, 5, 3), normal(2, 1, 9), normal(2, 5, 275), codes(np.int64, 7, 139) >> 8:
        check(*single("CumSum", x, np.int32(-2), exclusive=exclusive, reverse=reverse))


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("k", [0, 3, 40])
def test_top_k_breaks_ties_by_position(k, largest):
    x = np.round(normal(2, 40, 3))
    check(*single("TopK", x, np.int64([k]), axis=1, largest=largest, outputs=2))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i4", "i8", "u2", "u8"])
@pytest.mark.parametrize("k", [1, 32, 33, 700, 5000])
def test_top_k_is_a_stable_sort(dtype, k):
    """Of random, tied and rising rows. The last keep beating what was found before."""
    if np.dtype(dtype).kind == "f":
        row = normal(5000).astype(dtype)
        row[::50] = np.resize([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], 100)
    else:
        row = codes(dtype, 5000)
    x = np.stack([row, np.resize(row[::50][:7], 5000), np.sort(row), np.sort(row)[::-1]], 1)
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    for largest in (0, 1):
        order = np.argsort(-ranks if largest else ranks, 0, kind="stable")[:k]
        expected = [np.take_along_axis(x, order, 0), order]
        gives(expected, "TopK", x, np.int64([k]), axis=0, largest=largest, tolerance=0)


def test_top_k_without_indices():
    x = normal(300, 200)
    gives(np.sort(x, 0)[:-101:-1], "TopK", x, np.int64([100]), axis=0)


def test_top_k_of_nan_and_in_opset_9():
    x = np.float32([1, np.nan, np.inf, np.nan])
    gives([x[[1, 3, 2]], np.int64([1, 3, 2])], "TopK", x, k=3, opset=9)
    gives([x[[0, 2, 1]], np.int64([0, 2, 1])], "TopK", x, np.int64([3]), largest=0)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("shape", [(2, 3, 4), (0, 3, 2), (70, 50, 9)])
def test_softmax_in_both_meanings(op_type, opset, shape):
    check(*single(op_type, 50 * normal(*shape), axis=1, opset=opset))


def test_softmax_of_masked_elements():
    x = np.float32([[0, -np.inf, 0], [-np.inf] * 3])
    gives(np.float32([[0.5, 0, 0.5], [np.nan] * 3]), "Softmax", x)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_cross_entropy_with_weights_and_ignored_labels(reduction):
    operands = normal(2, 3, 2), np.int64([[0, -100], [2, 1]]), np.float32([1, 2, 3])
    options = {"reduction": reduction, "ignore_index": -100, "outputs": 2}
    check(*single("SoftmaxCrossEntropyLoss", *operands, **options))


def test_bad_operands_are_refused():
    x = normal(2, 3)
    refuses("axis 2 is out of range", "ReduceSum", x, np.int64([2]))
    refuses("axis 0 is empty", "ArgMax", normal(0, 3))
    refuses("axis -3 is out of range", "CumSum", x, np.int64(-3))
    refuses("axis 2 is out of range", "Softmax", x, axis=2)
    for k in (-1, 4):
        refuses(f"cannot take {k} of 3", "TopK", x, np.int64([k]), outputs=2)
    for label in (-1, 3):
        refuses(f"label {label} is out", "NegativeLogLikelihoodLoss", x, np.int64([0, label]))
    refuses("scores and labels", "NegativeLogLikelihoodLoss", x, np.int64([0]))
    refuses("weights", "NegativeLogLikelihoodLoss", x, np.int64([0, 0]), normal(2))
