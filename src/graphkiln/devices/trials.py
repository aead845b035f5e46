"""Small calls, shaped like the backend's own, that show whether an operator really works."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from graphkiln.devices.meanings import Array, answers
from graphkiln.devices.plugin import ONNX_TYPES, Queue

TOLERANCES = {"float32": 1e-5, "float64": 1e-12, "float16": 4e-3, "bfloat16": 3e-2}
# A library may round the factors of float32 products to 16 bits or TF32, often only in large ones.
_PRODUCTS = {"Addmm", "Gemm", "Linear", "Matmul", "Convolution", "CudnnConvolution", "ThnnConv2d"}
# In 16 bits it may also round its weights, between its two products.
_ATTENTION = "ScaledDotProductAttention"
LOST_PRECISION = "lost precision"
FLOATS = list(TOLERANCES)
NUMBERS = list(ONNX_TYPES)
INTEGERS = [name for name in NUMBERS if name not in FLOATS]


def _dtype(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def _limits(name: str) -> Any:
    return ml_dtypes.finfo(_dtype(name))  # type: ignore[no-untyped-call]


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

    def huge(self, *shape: int) -> Array:
        """Floats of which no multiple or square fits their type."""
        most = float(_limits(self.dtype).max)
        return self.dense(*shape, low=0.6 * most, high=0.9 * most)

    def large(self, *shape: int) -> Array:
        """Large enough for tensor cores in float32. Other types need only be tried at all."""
        return self.dense(*(shape if self.dtype == "float32" else (min(n, 8) for n in shape)))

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
        [s.large(128, 256), s.large(256, 128), None, 1.0, 0.0, 0, 0],
        [s.large(4, 64, 64), s.large(4, 64, 64), None, 1.0, 0.0, 0, 1],
    ]


def _matmuls(s: Samples) -> list[list[Any]]:
    large = [[s.large(1, 128, 256), s.large(1, 256, 128)]] if s.dtype in FLOATS else []
    return [[s.permuted(), s.repeated().swapaxes(1, 2)], *large]


def _addmms(s: Samples) -> list[list[Any]]:
    return [
        [np.broadcast_to(s.dense(5), (3, 5)), s.dense(4, 3).T, s.dense(5, 4).T, 1.0, 1.0],
        [s.large(128, 128), s.large(128, 256), s.large(256, 128), 1.0, 1.0],
    ]


def _linears(s: Samples) -> list[list[Any]]:
    return [
        [s.dense(3, 4), s.dense(4, 5).T, s.dense(5)],
        [s.large(128, 256), s.large(128, 256), s.large(128)],
    ]


def _attentions(s: Samples) -> list[list[Any]]:
    q, k, v = s.dense(2, 3, 4, 8).swapaxes(1, 2), s.dense(2, 4, 9, 8)[:, :, :5], s.dense(2, 4, 5, 8)
    bias = s.dense(2, 1, 3, 5)
    bias[0, 0, 1] = bias[1, 0, 2, :2] = -np.inf
    return [
        [q, k, v, None, 0.0, 1, 0.3, 0],
        [q, k, v, bias, 0.0, 0, 0.3, 0],
        [q, k[:, :2], v[:, :2], (bias > 0).view("uint8"), 0.0, 0, 0.3, 1],
        [*(s.large(1, 2, 64, 64) for _ in "qkv"), None, 0.0, 0, 0.125, 0],
    ]


def _means(s: Samples) -> list[list[Any]]:
    """The sums of the second overflow float16."""
    return [[x, [0, 2], 1, None] for x in (s.permuted(), s.permuted(4e4, 6e4))]


def _rows(s: Samples) -> list[Array]:
    """To be normalized. The squares of the second overflow float16."""
    return [s.dense(3, 10), s.dense(3, 10, low=-2000, high=2000)]


def _batch_norms(s: Samples) -> list[list[Any]]:
    # ATen's CPU kernel rounds the mean to 16 bits, which shows in rows that lie far from zero.
    offset = [s.dense(3, 10, low=1000, high=1008)] if "16" in s.dtype else []
    return [[x[None], *[None] * 4, 1, 0.0, 0.5] for x in _rows(s) + offset]


def _rotations(s: Samples) -> list[list[Any]]:
    return [[np.arange(3), s.dense(3, 2, 8), None, s.dense(3, 8), 8, 1, 0, 0]]


def _sorts(s: Samples) -> list[list[Any]]:
    ties = np.tile(s.dense(2, 8, 3), (1, 5, 1))
    if s.dtype in FLOATS:
        ties[0, ::7] = np.nan
    return [[ties, 1, 1, descending] for descending in (0, 1)]


def _convolutions(s: Samples, channels: int, *options: Any) -> list[list[Any]]:
    """`channels` is those that a filter sees of an image's four."""
    small = [[s.image(), s.dense(8, channels, 3, 2), bias, *options] for bias in (None, s.dense(8))]
    if s.dtype != "float32" or channels == 1:
        return small
    return [*small, [s.dense(2, 64, 16, 16), s.dense(64, 16 * channels, 3, 2), None, *options]]


def _cudnn_convolutions(s: Samples) -> list[list[Any]]:
    calls = _convolutions(s, 2, [1, 0], [2, 1], [1, 2], 2, 0, 1, 0)
    return [[x, w, *options] for x, w, bias, *options in calls if bias is None]


# Operators, the types to try them in, and the arguments of each call less its results.
_TABLE: list[tuple[str, list[str], Calls]] = [
    ("Abs Neg Relu Sign", NUMBERS, lambda s: [[s.extreme()]]),
    ("Asinh Atan Ceil Cos Cosh Erf Exp Floor Round", FLOATS, lambda s: [[s.permuted()]]),
    ("Erfc Expm1 Sigmoid Silu Sin Sinh Tanh", FLOATS, lambda s: [[s.permuted()]]),
    ("Acos Asin Atanh Tan", FLOATS, lambda s: [[s.permuted(-0.9, 0.9)]]),
    ("Acosh Log Log1p Reciprocal Rsqrt Sqrt", FLOATS, lambda s: [[s.permuted(1.1, 9)]]),
    ("Gelu", FLOATS, lambda s: [[s.permuted(), form] for form in ("none", "tanh")]),
    ("Hardswish", FLOATS, lambda s: [[s.permuted(-4, 4)], [s.huge(5)]]),
    ("LeakyRelu", FLOATS, lambda s: [[s.permuted(), 0.25]]),
    ("Clamp", FLOATS, lambda s: [[s.permuted(), low, 0.5] for low in (-1.0, -np.inf)]),
    ("SiluAndMul", FLOATS, lambda s: [[s.dense(3, 10)]]),
    ("Addcmul", FLOATS, lambda s: [[s.dense(2, 3, 5), s.permuted(), s.repeated(), 1.0]]),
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
    ("Mean", FLOATS, _means),
    ("Amax Amin", NUMBERS, lambda s: [[s.extreme(), [0, 2], 1]]),
    ("Argmax Argmin", NUMBERS, lambda s: [[s.permuted(), 2, 1], [s.repeated(), 1, 1]]),
    ("Cumsum", NUMBERS, lambda s: [[s.permuted(), 1, None]]),
    (
        "Softmax LogSoftmax",
        FLOATS,
        lambda s: [[x, 1, None] for x in (s.dense(2, 3, 5), s.dense(2, 5))],
    ),
    ("Tril Triu", NUMBERS, lambda s: [[s.dense(2, 3, 5), 1]]),
    ("IndexSelect", NUMBERS, lambda s: [[s.dense(2, 3, 5), np.array([2, 0, 2, 1]), 1]]),
    ("Gemm", FLOATS, _products),
    ("Matmul", NUMBERS, _matmuls),
    ("Addmm", FLOATS, _addmms),
    ("Linear", FLOATS, _linears),
    (_ATTENTION, FLOATS, _attentions),
    ("RotaryEmbedding", FLOATS, _rotations),
    ("RmsNorm", FLOATS, lambda s: [[x, s.dense(10), 0.125] for x in _rows(s)]),
    ("NativeBatchNorm", FLOATS, _batch_norms),
    ("Sort", NUMBERS, _sorts),
    ("CudnnConvolution", FLOATS, _cudnn_convolutions),
    (
        "InternalConvDepthwise2d",
        FLOATS,
        lambda s: _convolutions(s, 1, [3, 2], [2, 1], [1, 0], [1, 2]),
    ),
    ("ThnnConv2d", FLOATS, lambda s: _convolutions(s, 4, [3, 2], [2, 1], [1, 0])),
    ("Convolution", FLOATS, lambda s: _convolutions(s, 2, [2, 1], [1, 0], [1, 2], 0, [0, 0], 2)),
    ("MaxPool2dWithIndices", FLOATS, lambda s: [[s.image(), [3, 2], [2, 1], [1, 0], [1, 2], 0]]),
]

# The only ones that are given a result with strides.
_STRIDED = ("Add", "Cast", "Copy", _ATTENTION)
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
        """Whether every call is right, if perhaps imprecise. It may raise, or end the process."""
        is_loose = self._may_lose_precision and self.result == "float32"
        loosest = "bfloat16" if is_loose else self.result
        return self._is_within(0 if self.exact else TOLERANCES.get(loosest, 0), queue, slot)

    def shortfall(self, queue: Queue, slot: int) -> str:
        """For one that passes: nothing if it is as good as float32 rounded once."""
        if not self._may_lose_precision:
            return ""
        last_place = float(_limits(self.result).eps)
        is_exact = self._is_within(TOLERANCES["float32"], queue, slot, last_place)
        return "" if is_exact else LOST_PRECISION

    @property
    def _may_lose_precision(self) -> bool:
        if self.name == _ATTENTION:
            return self.result != "float64"
        return self.name in _PRODUCTS and self.result == "float32"

    def _is_within(self, tolerance: float, queue: Queue, slot: int, relative: float = 0) -> bool:
        for arguments in self.calls(Samples(self.operand)):
            first, *others = answers(self.name, arguments)
            expected = [first.astype(_dtype(self.result)), *others]
            results = self._results(expected[0])
            queue.call(self.name, slot, arguments + results)
            pairs = zip(results or arguments[1:], expected, strict=False)
            if not all(_agree(*pair, tolerance, relative) for pair in pairs):
                return False
        return True

    def _results(self, first: Array) -> list[Array]:
        """Arrays for the operator to write, shaped by what its first result should be."""
        result = np.full(first.shape, 77, first.dtype, "F" if self.name in _STRIDED else "C")
        match self.name:
            case "RotaryEmbedding":
                return []
            case "MaxPool2dWithIndices" | "Sort":
                return [result, np.zeros(first.shape, "int64")]
            case "NativeBatchNorm":
                return [result, *(np.zeros(first.shape[1], first.dtype) for _ in range(2))]
        return [result]


def _agree(actual: Array, expected: Array, tolerance: float, relative: float) -> bool:
    if expected.dtype.kind in "iu":
        return np.array_equal(actual, expected)
    actual, expected = actual.astype(float), expected.astype(float)
    absolute = tolerance * np.nanmax(abs(expected))
    return np.allclose(actual, expected, relative, absolute, equal_nan=True)


def _conversions(operand: str, result: str) -> Iterator[Trial]:
    # Large enough to need rounding in a short float, where both types reach that far.
    high = 20 if result in INTEGERS or operand in ("int8", "uint8") else 6000

    def cast(s: Samples) -> list[list[Any]]:
        return [[s.permuted(0, high)], [s.repeated(0, high)]]

    def twice(s: Samples) -> list[list[Any]]:
        return [[x, x] for (x,) in cast(s)]

    def sum_of_one(s: Samples) -> list[list[Any]]:
        signs = 0 if result[0] == "u" else -high
        return [[s.dense(30, 2, low=signs, high=high)[:, :1], [1], 1, None]]

    yield Trial("Cast", operand, result, cast, exact=True)
    if operand != result and result in FLOATS:
        yield Trial("Maximum", operand, result, twice, exact=True)
    if operand != result and not {operand, result} <= {*FLOATS}:
        yield Trial("Sum", operand, result, sum_of_one, exact=True)


def all_trials() -> list[Trial]:
    """Every use of an operator that the backend may make, in a fixed order."""
    table = [
        Trial(name, dtype, _RESULT_TYPES.get(name, dtype), calls)
        for names, dtypes, calls in _TABLE
        for name in names.split()
        for dtype in dtypes
    ]
    return table + [trial for a in NUMBERS for b in NUMBERS for trial in _conversions(a, b)]
