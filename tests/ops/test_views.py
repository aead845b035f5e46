import numpy as np
import pytest
from harness import check, normal, parse, single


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
