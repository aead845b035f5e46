"""Loads a device plugin, and mirrors enough of its C interface to try single operators."""

import contextlib
import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln._base import imports
from graphkiln.errors import ResourceError, UnsupportedError

INTERFACE_VERSION = 2
ABSENT, TENSOR, INTEGER, REAL, INTEGERS, TEXT = range(6)
UPLOAD, DOWNLOAD, ON_DEVICE = range(3)
ONNX_TYPES = {
    "float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7,
    "float16": 10, "float64": 11, "uint32": 12, "uint64": 13, "bfloat16": 16,
}  # fmt: skip

# A kernel that misreads its types overruns a tensor by at most this factor.
_SLACK = 8
# Far longer than any library takes from a call to the start of its kernel.
_BACKLOG_SECONDS = 0.003
_RACES = 8  # in case this process is held up during one
# How many copies, of how many bytes.
_BACKLOGS = [(16, 1 << shift) for shift in range(20, 26)] + [(32 << n, 1 << 26) for n in range(6)]


class Argument(ctypes.Structure):
    """gk_argument."""

    _fields_ = (
        ("kind", c_int32),
        ("dtype", c_int32),
        ("integer", c_int64),
        ("real", ctypes.c_double),
        ("values", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("text", c_char_p),
    )


class Table(ctypes.Structure):
    """gk_plugin, without the recording functions at its end."""

    _P = c_void_p
    _fields_ = (
        ("version", ctypes.c_uint32),
        ("kinds", c_char_p),
        ("count", CFUNCTYPE(c_char_p, c_char_p, _P)),
        ("open", CFUNCTYPE(c_char_p, c_char_p, c_int32, _P)),
        ("close", CFUNCTYPE(None, _P)),
        ("allocate", CFUNCTYPE(c_char_p, _P, c_size_t, _P)),
        ("release", CFUNCTYPE(None, _P, _P)),
        ("copy", CFUNCTYPE(c_char_p, _P, c_int32, _P, _P, c_size_t)),
        ("wait", CFUNCTYPE(c_char_p, _P)),
        ("drain", CFUNCTYPE(c_char_p, _P)),
        ("slots", CFUNCTYPE(ctypes.c_uint32, _P, c_char_p)),
        ("prepare", CFUNCTYPE(c_char_p, _P, c_char_p, c_int32, _P, c_size_t, _P, _P)),
        ("launch", CFUNCTYPE(c_char_p, _P, _P, _P)),
        ("discard", CFUNCTYPE(None, _P, _P)),
    )


@dataclass(frozen=True)
class Plugin:
    """A plugin's file, and the modules and libraries to load before it, in order."""

    path: str
    modules: Sequence[str] = ()
    libraries: Sequence[str] = ()

    def load(self) -> Table:
        """Bring the plugin into this process, for good."""
        try:
            for module in self.modules:
                imports.module(module)
            for library in self.libraries:
                ctypes.CDLL(library)
            entry = ctypes.CDLL(self.path).graphkiln_device_plugin
        except (ImportError, OSError, AttributeError) as error:
            raise UnsupportedError(f"cannot load the device plugin {self.path}: {error}") from error
        entry.restype = POINTER(Table)
        table: Table = entry().contents
        if table.version != INTERFACE_VERSION:
            raise UnsupportedError(
                f"the device plugin {self.path} has interface version {table.version}, but this "
                f"Graphkiln has version {INTERFACE_VERSION}. Build both from the same source."
            )
        return table


def check(error: bytes | None) -> None:
    """Raise what a function of the plugin returned, if anything."""
    if error is not None:
        raise ResourceError(error.decode(errors="replace"))


def _integers(values: Sequence[int]) -> Any:
    return (c_int64 * len(values))(*values)


def _encode(value: Any) -> Argument:
    match value:
        case None:
            return Argument(ABSENT)
        case np.ndarray():
            shape = _integers(value.shape)
            strides = _integers([stride // value.itemsize for stride in value.strides])
            return Argument(TENSOR, ONNX_TYPES[value.dtype.name], value.ndim, 0, shape, strides)
        case int():
            return Argument(INTEGER, integer=value)
        case float():
            return Argument(REAL, real=value)
        case str():
            return Argument(TEXT, text=value.encode())
        case _:
            return Argument(INTEGERS, integer=len(value), values=_integers(value))


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How far a view's last element lies from its first."""
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _bytes(array: NDArray[Any]) -> int:
    return extent(array.shape, array.strides) + array.itemsize


class Queue:
    """An open device, for the life of a trial process."""

    def __init__(self, table: Table, kind: str, index: int) -> None:
        self._table = table
        self._queue = c_void_p()
        check(table.open(kind.encode(), index, byref(self._queue)))

    def slots(self, name: str) -> list[int]:
        """The slots in which the device claims to have an operator."""
        mask = self._table.slots(self._queue, name.encode())
        return [slot for slot in range(32) if mask >> slot & 1]

    def call(self, name: str, slot: int, values: Sequence[Any]) -> None:
        """Run one operator on device copies of the arrays in `values`, and copy them back."""
        arguments = [_encode(value) for value in values]
        packed = (Argument * len(values))(*arguments)
        arrays = [value for value in values if isinstance(value, np.ndarray)]

        def launch(addresses: Any) -> None:
            call = c_void_p()
            prepare = self._table.prepare
            check(
                prepare(
                    self._queue, name.encode(), slot, packed, len(packed), addresses, byref(call)
                )
            )
            try:
                self._launch(call, addresses, arrays)
            finally:
                self._table.discard(self._queue, call)

        self.round_trip(arrays, launch)

    def _launch(self, call: c_void_p, addresses: Any, arrays: Sequence[NDArray[Any]]) -> None:
        check(self._table.launch(self._queue, call, addresses))
        self._finish()

    def _finish(self) -> None:
        check(self._table.wait(self._queue))
        check(self._table.drain(self._queue))

    @contextlib.contextmanager
    def _memory(self, sizes: Sequence[int]) -> Iterator[list[c_void_p]]:
        addresses = [c_void_p() for _ in sizes]
        try:
            for size, address in zip(sizes, addresses, strict=True):
                check(self._table.allocate(self._queue, size, byref(address)))
            yield addresses
        finally:
            for address in filter(None, addresses):
                self._table.release(self._queue, address)

    def round_trip(self, arrays: Sequence[NDArray[Any]], work: Callable[[Any], None]) -> None:
        """Upload the arrays, give their device addresses to `work`, and download them."""
        table, queue = self._table, self._queue
        sizes = [_bytes(array) for array in arrays]
        with self._memory([size * _SLACK for size in sizes]) as addresses:
            for array, size, address in zip(arrays, sizes, addresses, strict=True):
                check(table.copy(queue, UPLOAD, address, array.ctypes.data, size))
            work((c_void_p * len(addresses))(*addresses))
            for array, size, address in zip(arrays, sizes, addresses, strict=True):
                check(table.copy(queue, DOWNLOAD, array.ctypes.data, address, size))


class BusyQueue(Queue):
    """A queue on which only the operators that keep to its stream give the right answer.

    Each call is queued behind a backlog of copies, of which the last put its tensors back as they
    were at first. A call that runs on another stream overtakes them, and loses its result.
    A race that shows nothing either way is a `ResourceError`.
    """

    def __init__(self, table: Table, kind: str, index: int) -> None:
        super().__init__(table, kind, index)
        self._kept = contextlib.ExitStack()
        for backlog in _BACKLOGS:
            self._copies, self._size = backlog
            self._kept.close()
            self._blocks = self._kept.enter_context(self._memory([self._size] * 2))
            if min(self._time_backlog() for _ in range(2)) > _BACKLOG_SECONDS:
                return
        self._kept.close()
        self._copies = 0

    def _queue_backlog(self) -> None:
        for _ in range(self._copies):
            check(self._table.copy(self._queue, ON_DEVICE, *self._blocks, self._size))

    def _time_backlog(self) -> float:
        self._queue_backlog()
        start = time.perf_counter()
        check(self._table.wait(self._queue))
        return time.perf_counter() - start

    def _launch(self, call: c_void_p, addresses: Any, arrays: Sequence[NDArray[Any]]) -> None:
        if not self._copies:
            raise ResourceError("its stream cannot be kept busy")
        sizes = [_bytes(array) for array in arrays]
        with self._memory(sizes) as originals:
            for original, array, size in zip(originals, arrays, sizes, strict=True):
                check(self._table.copy(self._queue, UPLOAD, original, array.ctypes.data, size))
            super()._launch(call, addresses, arrays)  # a first launch is slow, and may wait
            for _ in range(_RACES):
                self._queue_backlog()
                start = time.perf_counter()
                for address, original, size in zip(addresses, originals, sizes, strict=True):
                    check(self._table.copy(self._queue, ON_DEVICE, address, original, size))
                check(self._table.launch(self._queue, call, addresses))
                was_prompt = time.perf_counter() - start < _BACKLOG_SECONDS / 2
                self._finish()
                if was_prompt:
                    return
        raise ResourceError("the backlog may have ended before the call began")
