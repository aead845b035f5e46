"""Portable kernels widen narrow elements a piece at a time."""

import numpy as np
import pytest
from harness import check, codes, single

import graphkiln

SHAPE = (1024, 1024)
BYTES = codes(np.uint8, *SHAPE)
HALVES = (BYTES / 64).astype(np.float16)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        *((op, [BYTES, BYTES], {}) for op in ("Add", "Max", "Less", "BitwiseXor", "Pow")),
        ("Add", [BYTES, BYTES[0]], {}),
        ("Pow", [BYTES, np.float32(0.5)], {}),
        ("Clip", [BYTES, np.uint8(3)], {}),
        *((op, [BYTES], {}) for op in ("Abs", "BitwiseNot", "ReduceMax", "ReduceSum", "ReduceL2")),
        *((op, [HALVES], {}) for op in ("Atan", "Elu", "IsNaN", "ReduceLogSumExp")),
        ("ReduceMin", [BYTES, np.int64([0])], {}),
        ("ArgMax", [BYTES], {"axis": 1}),
        ("Cast", [HALVES], {"to": 24, "round_mode": "nearest"}),
        ("QuantizeLinear", [HALVES, np.float16(0.1)], {}),
        ("DequantizeLinear", [BYTES, HALVES[0]], {}),
    ],
)
def test_a_kernel_takes_less_than_twice_its_operand(op_type, inputs, attributes):
    model, feeds = single(op_type, *inputs, opset=24, **attributes)
    (expected,) = graphkiln.load(model).run(feeds).values()
    limit = 2 * max(inputs[0].nbytes, expected.nbytes)
    (actual,) = graphkiln.load(model, optimize=False, memory_limit=limit).run(feeds).values()
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), 2e-3)


@pytest.mark.parametrize(
    "shapes", [((3, 2500), (3, 1)), ((700, 3), (3,)), ((5, 1, 1025), (4, 1)), ((9, 1), (2, 1, 300))]
)
def test_pieces_line_up_with_broadcast_operands(shapes):
    a, b = (codes(np.int16, *shape) for shape in shapes)
    check(*single("Sub", a, b), [a - b])
    check(*single("Less", b, a), [b < a])


def test_a_row_of_many_pieces():
    x = codes(np.int8, 3, 5000) // 2
    x[0, 4500] = x[1, 2048] = x[2, 2047] = 100
    check(*single("ArgMax", x, axis=1, keepdims=0), [np.int64([4500, 2048, 2047])])
    check(*single("ReduceSum", np.int32(x), [1], keepdims=0), [x.sum(1, np.int32)])
