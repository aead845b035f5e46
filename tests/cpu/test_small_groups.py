"""Convolutions whose groups share a vector."""

import numpy as np
import pytest
from harness import normal, parse, single
from steps import SMALL_GROUPS, check


@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize(
    ("image", "kernel", "attributes"),
    [
        ((9, 23), (3, 3), {"pads": [1, 1, 1, 1]}),
        ((9, 23), (3, 3), {"pads": [0, 0, 1, 1], "strides": [2, 2]}),
        ((9, 13), (2, 5), {"pads": [1, 4, 1, 4], "dilations": [1, 2]}),
        ((5, 5), (1, 1), {}),
        ((40,), (3,), {"strides": [3]}),
        ((4, 4, 9), (3, 3, 3), {}),
    ],
)
def test_groups_stay_apart(size, image, kernel, attributes):
    x, w = normal(2, 5 * size, *image), normal(5 * size, size, *kernel)
    x[0, size + 1] = np.nan
    operands = x, w, normal(5 * size)
    check(*single("Conv", *operands, constant=[1, 2], group=5, **attributes), runs=SMALL_GROUPS)


def test_padding_ahead_of_a_valid_convolution_and_a_gate_after_it():
    text = """g (float[1, 24, 8, 8] x) => (y) {
        p = Pad(x, pads)
        c = Conv<group = 3, auto_pad = "VALID", strides = [2, 2]>(p, w)
        s = Sigmoid(c)
        y = Mul(s, c)
    }"""
    model = parse(text, pads=[0, 0, 0, 0, 0, 0, 1, 1], w=normal(24, 8, 3, 3))
    check(model, {"x": normal(1, 24, 8, 8)}, runs=SMALL_GROUPS)
