"""Padding, blocks and patterns."""

import numpy as np
import pytest
from harness import check, normal, single
from spatial import floats, ints, refused


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize("shape", [(3, 4, 5), (40, 50, 60)])
@pytest.mark.parametrize(
    "pads",
    [[0] * 6, [1, 0, 0, 2, 0, 0], [0, 1, 0, 0, 2, 0], [1, 2, 11, 0, 9, 3], [-1, 2, -2, 1, -1, 2]],
)
def test_pad_crops_first_and_repeats_as_often_as_it_takes(mode, shape, pads):
    x, sides = normal(*shape), np.reshape(pads, (2, 3)).T
    kept = x[tuple(slice(max(-a, 0), b if b < 0 else None) for a, b in sides)]
    expected = np.pad(kept, np.maximum(sides, 0), mode)
    for constant in ((), (1,)):
        check(*single("Pad", x, pads, mode=mode, constant=constant, opset=19), [expected])


def test_pad_with_nothing_to_keep():
    seven = np.float32(7)
    check(*single("Pad", normal(2, 0), ints(1, 0), seven, ints(-1)), [floats([7], [7])])
    check(*single("Pad", normal(2), ints(-3, 2), seven), [floats(7)])
    check(*single("Pad", seven, ints()), [np.array(seven)])


def test_pad_of_strings_and_in_attributes():
    check(*single("Pad", np.array(["a"], object), ints(1, 0)), [np.array(["", "a"], object)])
    check(*single("Pad", normal(2, 3), pads=[0, 1, 2, -1], value=1.5, opset=9))


def test_center_crop_pad_leaves_odd_elements_at_the_end():
    model, feeds = single("CenterCropPad", floats([1, 2, 3, 4]), ints(1, 2), axes=[-1, 0])
    check(model, feeds, [floats([2], [0])])


@pytest.mark.parametrize("repeats", [(1, 1, 1), (2, 3, 1), (1, 2, 4), (2, 0, 1)])
def test_tile(repeats):
    check(*single("Tile", normal(2, 1, 3), repeats))


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
@pytest.mark.parametrize("block", [1, 2, 3])
def test_space_to_depth_undoes_depth_to_space(mode, block):
    deep = normal(2, 2 * block * block, 3, 5)
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    channels = (block, block, 2) if mode == "DCR" else (2, block, block)
    wide = deep.reshape(2, *channels, 3, 5).transpose(order).reshape(2, 2, 3 * block, 5 * block)
    check(*single("DepthToSpace", deep, blocksize=block, mode=mode), [wide])
    check(*single("SpaceToDepth", wide, blocksize=block, mode=mode, opset=28), [deep])


@pytest.mark.parametrize(
    "operands", [(0, 7, 3), (5, 5, 1), (5, 0, 1), (10, 3, -3), (2**60, 2**60 + 3, 1), (0, 5, 2**62)]
)
@pytest.mark.parametrize("constant", [(), (2,), (0, 1, 2)])
def test_range_of_integers_is_exact(operands, constant):
    check(*single("Range", *operands, constant=constant), [ints(*range(*operands))])


def test_a_range_that_threads_share():
    check(*single("Range", 5, -900_000, -3), [np.arange(5, -900_000, -3)])


@pytest.mark.parametrize("k", [-(2**63), -2, 0, 1, 2**63 - 1])
def test_diagonals(k):
    x, near = normal(2, 3, 4), max(min(k, 9), -9)
    check(*single("Trilu", x, k), [np.triu(x, near)])
    check(*single("Trilu", x, k, upper=0), [np.tril(x, near)])
    check(*single("EyeLike", x[0], k=k, dtype=9), [np.eye(3, 4, near, bool)])


@pytest.mark.parametrize(("opset", "last"), [(9, 5), (11, 6)])
def test_one_hot_counts_from_the_end_since_opset_11(opset, last):
    model, feeds = single("OneHot", ints(0, -1, 2, -3), 2, ints(5, 6), opset=opset)
    check(model, feeds, [ints([6, 5], [5, last], [5, 5], [5, 5])])


X = normal(2, 3)


@pytest.mark.parametrize(
    ("message", "op_type", "inputs", "attributes"),
    [
        ("needs 4 pads", "Pad", [X, ints(1, 1)], {}),
        ("would have shape", "Pad", [X, ints(-3, 0, 0, 0)], {}),
        ("out of range", "Pad", [X, ints(-(2**63), 0, 2**63 - 1, 0)], {}),
        ("empty axis", "Pad", [normal(0), ints(1, 1)], {"mode": "edge"}),
        ("is unknown", "Pad", [X, ints(0, 0, 0, 0)], {"mode": "mirror"}),
        ("one element", "Pad", [X, ints(1, 0, 0, 0), floats(1, 2)], {}),
        ("repeat", "Pad", [X, ints(0, 0, 0, 0), None, ints(1, -1)], {}),
        ("needs 2 sizes", "CenterCropPad", [X, ints(1)], {}),
        ("cannot repeat", "Tile", [X, ints(2)], {}),
        ("cannot repeat", "Tile", [normal(0), ints(-1)], {}),
        ("does not divide", "DepthToSpace", [normal(1, 3, 2, 2)], {"blocksize": 2}),
        ("blocksize 0", "SpaceToDepth", [normal(1, 3, 2, 2)], {"blocksize": 0}),
        ("step is zero", "Range", [0, 1, 0], {}),
        ("cannot count", "Range", [0.0, np.nan, 1.0], {}),
        ("one number", "Range", [ints(), 1, 1], {}),
        ("two values", "OneHot", [ints(0), 2, floats(1)], {}),
        ("would have shape", "OneHot", [ints(0), -2, floats(0, 1)], {}),
        ("2 axes", "Trilu", [normal(3)], {}),
    ],
)
def test_bad_operands_are_refused(message, op_type, inputs, attributes):
    refused(message, op_type, *inputs, **attributes)
