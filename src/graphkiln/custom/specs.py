"""What shape rules and kernels are told about tensors, and what they may ask for."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from graphkiln import _core

MAX_RANK = 32
_LARGEST_ALIGNMENT = 1 << 21


class Undecided(BaseException):
    """Something asked about a size that only a run knows. It is asked again then.

    No `except Exception` in a user's function may take it for an answer.
    """


def _arithmetic(apply: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def forward(self: "FreeSize", other: Any) -> Any:
        return _apply(apply, self, other)

    def backward(self: "FreeSize", other: Any) -> Any:
        return _apply(apply, other, self)

    return forward, backward


def _apply(apply: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    if not all(isinstance(size, FreeSize | int) for size in (a, b)):
        raise Undecided
    return _wrapped(apply(unwrapped(a), unwrapped(b)))


class FreeSize:
    """A size that only a run knows. It does whole-number arithmetic, and answers no question."""

    def __init__(self, dim: _core.Dim) -> None:
        self.dim = dim

    def _undecided(self, *_: object) -> NoReturn:
        raise Undecided

    def __eq__(self, other: object) -> bool:
        return bool(self.dim == unwrapped(other)) or self._undecided()

    def __neg__(self) -> Any:
        return _apply(operator.sub, 0, self)

    def __repr__(self) -> str:
        return "?"

    def __format__(self, spec: str) -> str:
        return "?"

    def __getattr__(self, name: str) -> NoReturn:
        raise Undecided if hasattr(int, name) and name[0] != "_" else AttributeError(name)

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __index__ = __float__ = _undecided
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __abs__ = __hash__ = _undecided
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __invert__ = _undecided
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __divmod__ = __rdivmod__ = _undecided
    __round__ = __trunc__ = __pos__ = _undecided


def _wrapped(size: Any) -> Any:
    return FreeSize(size) if isinstance(size, _core.Dim) else size


def unwrapped(size: Any) -> Any:
    return size.dim if isinstance(size, FreeSize) else size


def same(a: Any, b: Any, what: str = "two sizes") -> Any:
    """The size of two axes that must be equal. Unlike ==, it also works while they are free."""
    if isinstance(a, FreeSize):
        return b
    if not isinstance(b, FreeSize) and a != b:
        raise ValueError(f"{what} must be equal, but are {a} and {b}")
    return a


class Spec(NamedTuple):
    """A tensor's type and shape."""

    dtype: np.dtype[Any]
    shape: tuple[Any, ...]


def spec_of(dtype: np.dtype[Any] | None, shape: Sequence[Any] | None) -> Spec:
    """From the core's terms."""
    if dtype is None or shape is None:
        raise Undecided
    return Spec(dtype, tuple(map(_wrapped, shape)))


@dataclass(frozen=True)
class Layout:
    """How a kernel needs a tensor to lie in memory.

    `strides` count elements, and are row-major by default. `size` is how many elements the memory
    must hold, padding included; by default it ends at the last element. `alignment` is in bytes.
    """

    strides: Sequence[int] | None = None
    size: int | None = None
    alignment: int = 1

    def settled(self, shape: Sequence[int]) -> tuple[tuple[int, ...], int, int]:
        """Strides, size and alignment for this shape. Raises ValueError if they do not fit it."""
        dense = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        strides = tuple(map(operator.index, dense if self.strides is None else self.strides))
        if len(strides) != len(shape) or min(strides, default=0) < 0:
            raise ValueError(f"the strides {strides} do not fit the shape {tuple(shape)}")
        extent = 0 if 0 in shape else 1
        for stride, length in sorted(zip(strides, shape, strict=True)):
            if extent and length > 1:
                if stride < extent:
                    raise ValueError(f"the strides {strides} overlap in the shape {tuple(shape)}")
                extent += stride * (length - 1)
        size = extent if self.size is None else operator.index(self.size)
        if not extent <= size < 2**56 or max(strides, default=0) >= 2**56:
            raise ValueError(f"the size {size} does not fit strides that reach {extent} elements")
        alignment = operator.index(self.alignment)
        if not 0 < alignment <= _LARGEST_ALIGNMENT or alignment.bit_count() != 1:
            raise ValueError(f"the alignment {alignment} is not a power of two up to 2 MiB")
        return strides, size, alignment
