"""The C interface of include/graphkiln/operator.h, in ctypes."""

import ctypes
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from graphkiln.custom.specs import MAX_RANK

ENTRY_POINT = "graphkiln_operators_v1"
_Sizes = ctypes.c_int64 * MAX_RANK


class Question(enum.IntEnum):
    NAME, SHAPES, APPLIES, MEMORY, RUN = range(5)


class Value(ctypes.Structure):
    """`graphkiln::abi::Value`."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("present", "dtype", "operand", "count", "integer")),
        *((name, ctypes.c_int64) for name in ("stride_count", "size", "alignment")),
        ("real", ctypes.c_double),
        ("items", ctypes.c_void_p),
        *((name, _Sizes) for name in ("shape", "symbols", "strides")),
    )


Ask = ctypes.CFUNCTYPE(
    ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, *[ctypes.c_void_p] * 2
)


class Entry(ctypes.Structure):
    """`graphkiln::abi::Entry`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("schema", ctypes.c_char_p),
        ("kernels", ctypes.c_int64),
        ("ask", Ask),
    )


class NativeCall(NamedTuple):
    """The core calls `function(entry, question, kernel, values, operands)`, without the GIL."""

    function: int
    entry: int
    question: int
    kernel: int
    values: int
    keep: object


def as_function(run: Any) -> Callable[..., None]:
    """A plan's `run` as a function of arrays."""

    def call(*arrays: Any) -> None:
        operands = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
        check(Ask(run.function)(run.entry, run.question, run.kernel, run.values, operands))

    return call if isinstance(run, NativeCall) else run


def check(failure: bytes | None) -> None:
    if failure is not None:
        raise ValueError(failure.decode(errors="replace"))
