"""How far one engine's outputs are from another's."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SMALLEST_SCALE = 0.01
TOLERANCE = 2e-4
_NARROW_TOLERANCES: dict[str | None, float] = {"16-bit": 5e-3, "8-bit": 0.2}


def tolerance_for(precision: str | None) -> float:
    """The largest error that counts as right, unless the user says."""
    return _NARROW_TOLERANCES.get(precision, TOLERANCE)


class _MismatchError(Exception):
    """The outputs differ in more than rounding: structure, shape, text or non-finite values."""


def _finite_pairs(actual: Any, expected: Any) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    if isinstance(expected, dict):
        if not isinstance(actual, dict) or actual.keys() != expected.keys():
            raise _MismatchError
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        if not isinstance(actual, list) or len(actual) != len(expected):
            raise _MismatchError
        for pair in zip(actual, expected, strict=True):
            yield from _finite_pairs(*pair)
        return
    a, b = np.asarray(actual), np.asarray(expected)
    if a.shape != b.shape:
        raise _MismatchError
    if a.dtype.kind in "OUST" or b.dtype.kind in "OUST":
        if a.tolist() != b.tolist():
            raise _MismatchError
        return
    if "c" in (a.dtype.kind, b.dtype.kind):
        a, b = np.stack([a.real, a.imag]), np.stack([b.real, b.imag])
    a, b = a.astype(np.float64).ravel(), b.astype(np.float64).ravel()
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        raise _MismatchError
    if finite.any():
        yield a[finite], b[finite]


def error(actual: Any, expected: Any, order: float = math.inf) -> float:
    """The largest max|a − b| / max(max|b|, 0.01) over the tensors; infinite for a mismatch.

    Another `order` takes that norm in place of the maximum.
    """
    try:
        errors = [
            np.linalg.norm(a - b, order) / max(float(np.linalg.norm(b, order)), _SMALLEST_SCALE)
            for a, b in _finite_pairs(actual, expected)
        ]
    except _MismatchError:
        return math.inf
    return float(max(errors, default=0))


def cosine(actual: Any, expected: Any) -> float:
    """The smallest cosine similarity over the tensors; −1 for a mismatch."""
    try:
        cosines = [
            a @ b / (np.linalg.norm(a) * np.linalg.norm(b) or 1) if (a != b).any() else 1
            for a, b in _finite_pairs(actual, expected)
        ]
    except _MismatchError:
        return -1
    return float(min(cosines, default=1))
