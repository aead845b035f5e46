import numpy as np
import pytest
from harness import check, fix_shapes, normal, parse, single


def ints(*values):
    return np.array(values, np.int64)


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(
    ("op_type", "operands"),
    [
        ("Reshape", [ints(0, -1, 2)]),
        ("Expand", [ints(2, 1, 3, 1)]),
        ("Squeeze", [ints(1)]),
        ("Unsqueeze", [ints(-1, 0)]),
        ("Slice", [ints(9, 1), ints(-99, 3), ints(2, 0), ints(-2, 1)]),
        ("Slice", [ints(0), ints(5), ints(2), ints(-1)]),
    ],
)
def test_shape_operands_may_come_at_load_or_in_the_run(op_type, operands, constant):
    fixed = range(1, len(operands) + 1) if constant else ()
    check(*single(op_type, normal(4, 1, 6), *operands, constant=fixed))


@pytest.mark.parametrize("size", [0, 1, 3])
@pytest.mark.parametrize("step", [1, -1, -(2**63), 2**63 - 1])
@pytest.mark.parametrize("start", [-1, 0, -(2**63), 2**63 - 1])
@pytest.mark.parametrize("end", [-(2**63), 2**63 - 1])
def test_a_slice_may_have_the_most_extreme_bounds(size, start, end, step):
    x = normal(size)
    model, feeds = single("Slice", x, *map(ints, (start, end, 0, step)), constant=range(1, 5))
    # Unlike Python, ONNX clamps a start ahead of the axis to its first element.
    expected = [x[max(start, -size) : end : step]]
    check(model, feeds, expected)
    check(fix_shapes(model, feeds), feeds, expected)


@pytest.mark.parametrize("shape", [(2, 6, 4), (1, 70, 130), (0, 2, 2)])
def test_views_of_views(shape):
    model = parse(
        """g (float[a, b, c] x) => (y, z) {
            t = Transpose<perm = [0, 2, 1]>(x)
            low, high = Split<axis = 1, num_outputs = 2>(t)
            y = Flatten<axis = 2>(high)
            z = Concat<axis = 2>(high, low)
        }"""
    )
    check(model, {"x": normal(*shape)})


def test_the_first_concat_joins_axis_one_by_default():
    x = normal(2, 3)
    check(*single("Concat", x, x, opset=3), [np.hstack([x, x])])
