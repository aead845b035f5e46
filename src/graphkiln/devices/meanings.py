"""What the backend takes each InfiniOps operator to mean: the answers that trials are held to.

Parameters are InfiniOps' own, less the results. No model is ever computed with these.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Sizes = list[int]

_erf = np.vectorize(math.erf, otypes=[float])


def _gelu(x: Array, approximate: str) -> Any:
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + _erf(x / math.sqrt(2)))


def _log_softmax(x: Array, axis: int, _dtype: None) -> Any:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _divide(a: Array, b: Array, rounding: str | None = None) -> Any:
    return (a - np.fmod(a, b)) // b if rounding == "trunc" else a / b


def _power(a: Array, b: Array) -> Any:
    if a.dtype.kind != "i":
        return a**b
    return np.where(b >= 0, a ** np.maximum(b, 0), (abs(a) == 1) * a ** (b % 2))


def _windows(
    x: Array, kernel: Sizes, stride: Sizes, pad: Sizes, dilation: Sizes, fill: float
) -> Any:
    """Its axes: batch, channel, the result's row and column, the kernel's row and column."""
    padded = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in pad)], constant_values=fill)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, (2, 3))
    return windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def _convolution(x: Array, w: Array, bias: Array | None, *options: Any) -> Any:
    stride, pad, dilation, _transposed, _output_padding, groups = options
    windows = _windows(x, list(w.shape[2:]), stride, pad, dilation, 0)
    pairs = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    y = np.concatenate([np.tensordot(*pair, ((1, 4, 5), (1, 2, 3))) for pair in pairs], 3)
    y = y.transpose(0, 3, 1, 2)
    return y if bias is None else y + bias[:, None, None]


def _max_pool(
    x: Array, kernel: Sizes, stride: Sizes, pad: Sizes, dilation: Sizes, _ceil: int
) -> Any:
    return _windows(x, kernel, stride, pad, dilation, -np.inf).max((4, 5))


def _gemm(
    a: Array, b: Array, _c: None, alpha: float, _beta: float, flip_a: int, flip_b: int
) -> Any:
    return alpha * ((a.swapaxes(-1, -2) if flip_a else a) @ (b.swapaxes(-1, -2) if flip_b else b))


def _silu(x: Array) -> Any:
    return x / (1 + np.exp(-x))


def _attention(q: Array, k: Array, v: Array, mask: Array | None, *options: Any) -> Any:
    """A query that sees no key gives zeros."""
    _dropout, causal, scale, grouped = options
    if grouped:
        k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = scale * (q @ k.swapaxes(2, 3))
    if causal:
        mask = np.tri(*scores.shape[2:], dtype=np.uint8)
    if mask is not None:
        scores = scores + (np.where(mask, 0, -np.inf) if mask.dtype == np.uint8 else mask)
    hidden = scores.max(3, keepdims=True) == -np.inf
    return np.where(hidden, 0, np.exp(_log_softmax(scores, 3, None))) @ v


def _rotary(positions: Array, x: Array, _key: None, table: Array, *_options: int) -> Any:
    (cos, sin), (low, high) = np.split(table[positions, None], 2, 2), np.split(x, 2, 2)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin], 2)


def _standardized(x: Array, *options: Any) -> Any:
    mean, variance = x.mean((0, 2), keepdims=True), x.var((0, 2), keepdims=True)
    return (x - mean) / np.sqrt(variance + options[-1])


def _sort(x: Array, _stable: int, axis: int, descending: int) -> Any:
    if descending:
        order = x.shape[axis] - 1 - np.flip(np.flip(x, axis).argsort(axis, kind="stable"), axis)
    else:
        order = x.argsort(axis, kind="stable")
    return np.take_along_axis(x, order, axis), order


# Those with other than one result. One with none works in place, on its second argument.
RESULT_COUNTS = {"MaxPool2dWithIndices": 2, "NativeBatchNorm": 3, "RotaryEmbedding": 0, "Sort": 2}

MEANINGS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Add": np.add,
    "Addcmul": lambda total, a, b, factor: total + factor * a * b,
    "Addmm": lambda term, a, b, beta, alpha: beta * term + alpha * (a @ b),
    "Amax": lambda x, axes, keep: x.max(tuple(axes), keepdims=bool(keep)),
    "Amin": lambda x, axes, keep: x.min(tuple(axes), keepdims=bool(keep)),
    "Argmax": lambda x, axis, keep: x.argmax(axis, keepdims=bool(keep)),
    "Argmin": lambda x, axis, keep: x.argmin(axis, keepdims=bool(keep)),
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Cast": lambda x: x,
    "Ceil": np.ceil,
    "Clamp": np.clip,
    "Convolution": _convolution,
    "Copy": lambda x, _non_blocking: x,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "CudnnConvolution": lambda x, w, pad, stride, dilation, groups, *_choices: _convolution(
        x, w, None, stride, pad, dilation, 0, [0, 0], groups
    ),
    "Cumsum": lambda x, axis, _dtype: x.cumsum(axis),
    "Div": _divide,
    "Eq": np.equal,
    "Erf": _erf,
    "Erfc": np.vectorize(math.erfc, otypes=[float]),
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "Fmod": np.fmod,
    "Gelu": _gelu,
    "Gemm": _gemm,
    "Hardswish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "IndexSelect": np.take,
    "InternalConvDepthwise2d": lambda x, w, bias, _kernel, stride, pad, dilation: _convolution(
        x, w, bias, stride, pad, dilation, 0, [0, 0], x.shape[1]
    ),
    "Le": np.less_equal,
    "LeakyRelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "Linear": lambda x, w, bias: x @ w.T + bias,
    "Log": np.log,
    "Log1p": np.log1p,
    "LogSoftmax": _log_softmax,
    "Lt": np.less,
    "Matmul": np.matmul,
    "MaxPool2dWithIndices": _max_pool,
    "Maximum": np.maximum,
    "Mean": lambda x, axes, keep, _dtype: x.mean(tuple(axes), keepdims=bool(keep)),
    "Minimum": np.minimum,
    "Mul": np.multiply,
    "NativeBatchNorm": _standardized,
    "Neg": np.negative,
    "Pow": _power,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Remainder": np.remainder,
    "RmsNorm": lambda x, w, epsilon: x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * w,
    "RotaryEmbedding": _rotary,
    "Round": np.round,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "ScaledDotProductAttention": _attention,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sign": np.sign,
    "Silu": _silu,
    "SiluAndMul": lambda x: _silu(np.split(x, 2, -1)[0]) * np.split(x, 2, -1)[1],
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Softmax": lambda *arguments: np.exp(_log_softmax(*arguments)),
    "Sort": _sort,
    "Sqrt": np.sqrt,
    "Sub": lambda a, b, _alpha: a - b,
    "Sum": lambda x, axes, keep, _dtype: x.sum(tuple(axes), keepdims=bool(keep)),
    "Tan": np.tan,
    "Tanh": np.tanh,
    "ThnnConv2d": lambda x, w, bias, _kernel, stride, pad: _convolution(
        x, w, bias, stride, pad, [1, 1], 0, [0, 0], 1
    ),
    "Tril": np.tril,
    "Triu": np.triu,
    "Where": np.where,
}


def answers(name: str, arguments: list[Any]) -> list[Array]:
    """The results that the backend reads, computed in double precision from floats."""
    wide = [
        value.astype(float) if isinstance(value, np.ndarray) and value.dtype.kind in "fV" else value
        for value in arguments
    ]
    with np.errstate(all="ignore"):
        results = MEANINGS[name](*wide)
    return list(results) if isinstance(results, tuple) else [np.asarray(results)]
