"""Small calls, shaped like the backend's own, that show whether an operator really works."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from graphkiln.devices.meanings import Array, answer
from graphkiln.devices.plugin import ONNX_TYPES, Queue

TOLERANCES = {"float32": 1e-5, "float64": 1e-12, "float16": 4e-3, "bfloat16": 3e-2}
FLOATS = list(TOLERANCES)
NUMBERS = list(ONNX_TYPES)
INTEGERS = [name for name in NUMBERS if name not in FLOATS]


def _dtype(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


class Samples:
    """Repeatable operands of one type."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self._random = np.random.default_rng(0)

    def dense(self, *shape: int, low: float = -2, high: float = 2) -> Array:
        """Floats in the range; integers in five times the range, and never zero."""
        values = self._random.uniform(low, high, shape)
        if self.dtype in INTEGERS:
            values = np.ceil(abs(values) * 5) * (1 if self.dtype[0] == "u" else np.sign(values))
        return values.astype(_dtype(self.dtype))

    def permuted(self, low: float = -2, high: float = 2) -> Array:
        """Of shape (2, 3, 5), with its axes in another order in memory."""
        return self.dense(5, 2, 3, low=low, high=high).transpose(1, 2, 0)

    def repeated(self, low: float = -2, high: float = 2) -> Array:
        """Of shape (2, 3, 5), broadcast by a stride of zero."""
        row = self.dense(2, 1, 5, low=low, high=high)
        return np.lib.stride_tricks.as_strided(row, (2, 3, 5), (row.strides[0], 0, row.itemsize))

    def extreme(self) -> Array:
        """Like `permuted`, but using all the bits of an integer type."""
        values = self.permuted()
        if self.dtype in INTEGERS:
            values[0] = np.iinfo(self.dtype).max - abs(values[0])
        return values

    def image(self) -> Array:
        """Two images of four channels."""
        return self.dense(2, 4, 7, 6)


Calls = Callable[[Samples], list[list[Any]]]


def _comparisons(s: Samples) -> list[list[Any]]:
    x = s.extreme()
    return [[x, s.repeated()], [x, x.copy()], [x, np.roll(x, 1, 2)]]


def _products(s: Samples) -> list[list[Any]]:
    return [
        [s.dense(3, 4), s.dense(4, 5), None, 1.0, 0.0, 0, 0],
        [s.dense(2, 4, 3), s.dense(2, 5, 4), None, 0.5, 0.0, 1, 1],
        [s.dense(2, 3, 4), np.broadcast_to(s.dense(4, 5), (2, 4, 5)), None, 1.0, 0.0, 0, 0],
    ]


def _convolutions(s: Samples, channels: int, *options: Any) -> list[list[Any]]:
    return [[s.image(), s.dense(6, channels, 3, 2), bias, *options] for bias in (None, s.dense(6))]


# Operators, the types to try them in, and the arguments of each call less its results.
_TABLE: list[tuple[str, list[str], Calls]] = [
    ("Abs Neg Relu Sign", NUMBERS, lambda s: [[s.extreme()]]),
    ("Asinh Atan Ceil Cos Cosh Erf Exp Floor Round", FLOATS, lambda s: [[s.permuted()]]),
    ("Erfc Expm1 Sigmoid Sin Sinh Tanh", FLOATS, lambda s: [[s.permuted()]]),
    ("Acos Asin Atanh Tan", FLOATS, lambda s: [[s.permuted(-0.9, 0.9)]]),
    ("Acosh Log Log1p Reciprocal Sqrt", FLOATS, lambda s: [[s.permuted(1.1, 9)]]),
    ("Gelu", FLOATS, lambda s: [[s.permuted(), form] for form in ("none", "tanh")]),
    ("Add Mul Maximum Minimum Fmod Remainder", NUMBERS, lambda s: [[s.extreme(), s.repeated()]]),
    ("Sub", NUMBERS, lambda s: [[s.extreme(), s.repeated(), 1.0]]),
    ("Div", FLOATS, lambda s: [[s.permuted(), s.repeated(1, 2)]]),
    ("Div", INTEGERS, lambda s: [[s.extreme(), s.repeated(), "trunc"]]),
    ("Pow", FLOATS, lambda s: [[s.permuted(0.1, 0.9), s.repeated(0.1, 0.6)]]),
    ("Pow", INTEGERS, lambda s: [[s.permuted(-0.9, 0.9), s.repeated(-0.6, 0.6)]]),
    ("BitwiseAnd BitwiseOr BitwiseXor", INTEGERS, lambda s: [[s.extreme(), s.repeated()]]),
    ("Eq Le Lt", NUMBERS, _comparisons),
    ("Where", NUMBERS, lambda s: [[(s.permuted() > 1).view("uint8"), s.extreme(), s.repeated()]]),
    ("Copy", NUMBERS, lambda s: [[s.extreme(), 0], [s.repeated(), 0]]),
    ("Sum", NUMBERS, lambda s: [[s.permuted(), [0, 2], 1, None]]),
    ("Mean", FLOATS, lambda s: [[s.permuted(), [0, 2], 1, None]]),
    ("Amax Amin", NUMBERS, lambda s: [[s.extreme(), [0, 2], 1]]),
    ("Argmax Argmin", NUMBERS, lambda s: [[s.permuted(), 2, 1], [s.repeated(), 1, 1]]),
    ("Cumsum", NUMBERS, lambda s: [[s.permuted(), 1, None]]),
    ("Softmax LogSoftmax", FLOATS, lambda s: [[s.dense(2, 3, 5), axis, None] for axis in (1, 2)]),
    ("Tril Triu", NUMBERS, lambda s: [[s.dense(2, 3, 5), 1]]),
    ("IndexSelect", NUMBERS, lambda s: [[s.dense(2, 3, 5), np.array([2, 0, 2, 1]), 1]]),
    ("Gemm", FLOATS, _products),
    ("Matmul", NUMBERS, lambda s: [[s.permuted(), s.repeated().swapaxes(1, 2)]]),
    ("ThnnConv2d", FLOATS, lambda s: _convolutions(s, 4, [3, 2], [2, 1], [1, 0])),
    ("Convolution", FLOATS, lambda s: _convolutions(s, 2, [2, 1], [1, 0], [1, 2], 0, [0, 0], 2)),
    ("MaxPool2dWithIndices", FLOATS, lambda s: [[s.image(), [3, 2], [2, 1], [1, 0], [1, 2], 0]]),
]

_COPIERS = ("Add", "Cast", "Copy")  # the only ones that are given a result with strides
_RESULT_TYPES = dict.fromkeys(("Eq", "Le", "Lt"), "uint8") | {"Argmax": "int64", "Argmin": "int64"}


@dataclass(frozen=True)
class Trial:
    """One operator from one type to another."""

    name: str
    operand: str
    result: str
    calls: Calls
    exact: bool = False

    def passes(self, queue: Queue, slot: int) -> bool:
        """Whether every call gives the right answer. It may raise, or end the process."""
        for arguments in self.calls(Samples(self.operand)):
            expected = answer(self.name, arguments).astype(_dtype(self.result))
            order = "F" if self.name in _COPIERS else "C"
            results = [np.full(expected.shape, 77, expected.dtype, order)]  # type: ignore[call-overload]
            if self.name == "MaxPool2dWithIndices":
                results.append(np.zeros(expected.shape, "int64"))
            queue.call(self.name, slot, arguments + results)
            if not self._agree(results[0], expected):
                return False
        return True

    def _agree(self, actual: Array, expected: Array) -> bool:
        if self.exact or self.result in INTEGERS:
            return np.array_equal(actual, expected)
        actual, expected = actual.astype(float), expected.astype(float)
        return bool(abs(actual - expected).max() <= TOLERANCES[self.result] * abs(expected).max())


def _conversions(operand: str, result: str) -> Iterator[Trial]:
    # Large enough to need rounding in a short float, where both types reach that far.
    high = 20 if result in INTEGERS or operand in ("int8", "uint8") else 6000

    def cast(s: Samples) -> list[list[Any]]:
        return [[s.permuted(0, high)], [s.repeated(0, high)]]

    def add_zero(s: Samples) -> list[list[Any]]:
        return [[x, np.zeros_like(x)] for (x,) in cast(s)]

    yield Trial("Cast", operand, result, cast, exact=True)
    if operand != result and result in FLOATS:
        yield Trial("Add", operand, result, add_zero, exact=True)


def all_trials() -> list[Trial]:
    """Every use of an operator that the backend may make, in a fixed order."""
    table = [
        Trial(name, dtype, _RESULT_TYPES.get(name, dtype), calls)
        for names, dtypes, calls in _TABLE
        for name in names.split()
        for dtype in dtypes
    ]
    return table + [trial for a in NUMBERS for b in NUMBERS for trial in _conversions(a, b)]
