"""Conversions for the values that the core cannot take or give as plain NumPy buffers."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln._base import imports
from graphkiln.errors import InputError

# By ONNX element type number.
_NAMES = (
    *("", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "object", "bool"),
    *("float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4"),
    *("float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn", "float6_e3m2fn"),
)
STRING = _NAMES.index("object")
_FIRST_ML_DTYPE = _NAMES.index("bfloat16")
SEQUENCE = len(_NAMES)
MAP = SEQUENCE + 1
_HOST_MEMORY = (1, 3, 11, 13)  # DLPack's CPU, CUDA's and ROCm's pinned, and CUDA's managed


def numpy_type(code: int) -> np.dtype[Any]:
    """The NumPy type of an ONNX element type."""
    if code < _FIRST_ML_DTYPE:
        return np.dtype(_NAMES[code])
    scalar: type[np.generic] = getattr(imports.module("ml_dtypes"), _NAMES[code])
    return np.dtype(scalar)


def type_code(dtype: np.dtype[Any]) -> int:
    return _NAMES.index(dtype.name)


def is_plain(dtype: np.dtype[Any]) -> bool:
    """Whether ONNX has this type, with elements of a fixed size."""
    return dtype.name in _NAMES and not dtype.hasobject


def strided(flat: NDArray[Any], shape: list[int], strides: list[int]) -> NDArray[Any]:
    """A view with strides in elements."""
    steps = [stride * flat.itemsize for stride in strides]
    return np.ndarray(shape, flat.dtype, flat.view(np.uint8), strides=steps)


def encode(value: object) -> tuple[int, Any, tuple[int, ...]]:
    """Restates a value as a type number, a payload that the core can read, and a shape."""
    if isinstance(value, list | tuple):
        return SEQUENCE, value, ()
    if isinstance(value, Mapping):
        return MAP, [list(value), list(value.values())], ()
    array = as_array(value)
    if array.dtype.kind in "OUST":
        return STRING, array.ravel().tolist(), array.shape
    if array.dtype.name not in _NAMES:
        raise TypeError(f"ONNX has no type {array.dtype}")
    code = type_code(array.dtype)
    if code >= _FIRST_ML_DTYPE:
        array = array.view(f"u{array.itemsize}")
    return code, np.require(array, np.dtype(array.dtype.name), ["C", "A"]), array.shape


def destination(name: str, array: object) -> tuple[NDArray[np.uint8], int, tuple[int, ...]]:
    """Restates an array for an output as its bytes, a type number and a shape."""
    if not isinstance(array, np.ndarray):
        problem = f"is a {type(array).__name__}, not a NumPy array"
    elif not is_plain(array.dtype) or not array.dtype.isnative:
        problem = f"cannot have type {array.dtype}"
    elif not array.flags.carray:
        problem = "must be writable, aligned and C-contiguous"
    else:
        raw = np.asarray(array).reshape(-1).view(np.uint8)
        return raw, type_code(array.dtype), array.shape
    raise InputError(f"the array for output {name} {problem}")


def column(items: list[Any]) -> NDArray[Any]:
    """A map's keys or values."""
    has_text = any(issubclass(kind, str | bytes) for kind in set(map(type, items)))
    return np.array(items, object if has_text else None).reshape(len(items))


def is_on_device(value: Any) -> bool:
    """Whether DLPack places it where the host cannot read it."""
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in _HOST_MEMORY


def _is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def resolved(value: Any) -> Any:
    """Fit for DLPack, which refuses PyTorch's gradients and drops its lazy signs."""
    return value.detach().resolve_conj().resolve_neg() if _is_torch(value) else value


def as_array(value: Any) -> NDArray[Any]:
    if isinstance(value, bytes):
        return np.array(value, object)
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    if _is_torch(value):
        # NumPy's side of DLPack lacks bfloat16.
        torch, value = sys.modules["torch"], resolved(value)
        name = str(value.dtype).removeprefix("torch.")
        if name in _NAMES[_FIRST_ML_DTYPE:]:
            bits = value.view(torch.int16 if value.itemsize == 2 else torch.int8)
            return np.from_dlpack(bits).view(numpy_type(_NAMES.index(name)))
    return np.from_dlpack(value)


def utf8(item: object) -> bytes:
    if isinstance(item, str):
        return item.encode(errors="surrogateescape")
    raise TypeError(f"expected an array of numbers or strings, but found {type(item).__name__}")


def string_array(items: list[str], shape: list[int]) -> NDArray[np.object_]:
    return np.fromiter(items, object, len(items)).reshape(shape)
