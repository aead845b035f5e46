"""Brings an input to the type that the model takes, where that loses nothing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln._base import convert
from graphkiln._base.names import quoted
from graphkiln.errors import InputError

DType = np.dtype[Any]

_DEEPEST_NESTING = 33


def conformed(name: str, value: Any, dtype: DType, is_sequence: bool) -> Any:
    """`value` as an array of `dtype`, or as a list of them."""
    if is_sequence:
        is_list = isinstance(value, list | tuple)
        return [conformed(name, item, dtype, False) for item in value] if is_list else value
    if type(value) is np.ndarray and value.dtype is dtype:
        return value
    if value is None or isinstance(value, dict):
        return value  # The core says what is wrong.
    try:
        if isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic):
            return _from_python(value, dtype)
        if convert.is_on_device(value):
            return value  # It must have the type already.
        return _widened(convert.as_array(value), dtype)
    except (TypeError, ValueError, OverflowError, RuntimeError, BufferError) as error:
        raise InputError(f"input {quoted(name)}: {error}") from None


def _is_integer(dtype: DType) -> bool:
    return dtype.kind == "b" or "int" in dtype.name


def _from_python(value: Any, dtype: DType) -> NDArray[Any]:
    """Python's numbers have no type, so floats may round. Integers must stay as they are."""
    # NumPy would explore a list that holds itself to a depth of 64, on every branch.
    first = value
    for _ in range(_DEEPEST_NESTING):
        first = first[0] if isinstance(first, list | tuple) and first else None
    if first is not None:
        raise ValueError("its lists are nested too deeply")
    if dtype.hasobject:
        return np.array(value, object)
    given = np.array(value)
    if given.dtype.kind in "OUS" or (given.dtype.kind == "c" and dtype.kind != "c"):
        raise TypeError(f"the model takes {dtype}, but it holds something else")
    with np.errstate(all="ignore"):
        array = np.array(value, dtype) if dtype.kind in "iu" else given.astype(dtype)
        back = array.astype(given.dtype) if dtype.kind != "c" else array
    lost = back != given if _is_integer(dtype) else np.isfinite(given) & ~np.isfinite(back)
    if lost.any():
        raise ValueError(f"the model takes {dtype}, which cannot hold {given[lost][0]}")
    return array


def _widened(array: NDArray[Any], dtype: DType) -> NDArray[Any]:
    given = array.dtype
    if given.name == dtype.name or given.kind in "OUST" or dtype.hasobject:
        return array
    # NumPy calls int64 to float64 safe, though it rounds.
    rounds = given.kind in "iu" and given.itemsize == 8 and not _is_integer(dtype)
    if rounds or not np.can_cast(given, dtype):
        module = "ml_dtypes" if dtype.isbuiltin == 2 else "np"
        raise TypeError(
            f"it has type {given.name}, but the model takes {dtype}, which may lose values; "
            f"to accept that, pass np.asarray(x).astype({module}.{dtype})"
        )
    return array.astype(dtype)
