"""OrtValue and I/O binding. Every value is an array on the host."""

import ctypes
import importlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln._base import convert
from graphkiln.compat.onnxruntime.memory import OrtMemoryInfo, require_host
from graphkiln.errors import InputError, UnsupportedError

_SPELLINGS = {"float32": "float", "float64": "double", "object": "string"}
_PLAIN_TYPES = (*range(1, 8), *range(9, 17))  # as ONNX numbers them; 8 is string


def type_name(dtype: np.dtype[Any] | None) -> str:
    """An element type as ONNX spells it."""
    name = "undefined" if dtype is None else "object" if dtype.kind in "US" else dtype.name
    return _SPELLINGS.get(name, name.replace("_", ""))


def _dtype(element_type: Any) -> np.dtype[Any]:
    is_code = isinstance(element_type, int)
    return convert.numpy_type(element_type) if is_code else np.dtype(element_type)


class TypeHelper:
    """The part of `transformers.io_binding_helper` that reads a `NodeArg`'s type."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        for code in _PLAIN_TYPES:
            if ort_type == f"tensor({type_name(_dtype(code))})":
                return _dtype(code).type
        raise UnsupportedError(f"{ort_type} is not a tensor of plain numbers")

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        name = np.dtype(TypeHelper.ort_type_to_numpy_type(ort_type)).name
        return getattr(importlib.import_module("torch"), name)


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> NDArray[Any]:
    """The caller's memory, which the caller keeps alive."""
    dtype = _dtype(element_type)
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return np.empty(shape, dtype)
    if not address or min(shape, default=0) < 0 or dtype.hasobject:
        raise InputError(f"cannot bind {dtype} of shape {tuple(shape)} at address {address}")
    memory = memoryview((ctypes.c_byte * size).from_address(address))
    return np.frombuffer(memory, dtype).reshape(shape)


class _Capsule:
    """NumPy takes a DLPack capsule only from an object that offers one."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: object) -> object:
        return self._capsule


class OrtValue:
    """An array, or a sequence or map that a model gave. It shares the array's memory."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls,
        numpy_obj: NDArray[Any],
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> "OrtValue":
        require_host(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: NDArray[Any], onnx_element_type: int
    ) -> "OrtValue":
        return cls(np.asarray(data, order="C").view(_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> "OrtValue":
        require_host(device_type if memory_info is None else memory_info.name)
        return cls(np.zeros(shape, _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any) -> "OrtValue":
        """Takes a tensor of any library, or a DLPack capsule."""
        try:
            return cls(convert.as_array(data if hasattr(data, "__dlpack__") else _Capsule(data)))
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"cannot read {type(data).__name__} by DLPack: {error}") from None

    def numpy(self) -> NDArray[Any]:
        if not isinstance(self._value, np.ndarray):
            raise InputError("this OrtValue does not hold a tensor")
        return self._value

    def update_inplace(self, data: "NDArray[Any] | OrtValue") -> None:
        target, source = self.numpy(), np.asarray(data)
        if (source.dtype, source.shape) != (target.dtype, target.shape):
            raise InputError(
                f"cannot write {source.dtype} {source.shape} to {target.dtype} {target.shape}"
            )
        target[...] = source

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return f"tensor({type_name(self.numpy().dtype)})"

    def element_type(self) -> int:
        return convert.encode(np.empty(0, self.numpy().dtype))[0]

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()


class IOBinding:
    """Inputs and outputs that stay bound from one `run_with_iobinding` to the next."""

    def __init__(self, session: object) -> None:
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, NDArray[Any] | None] = {}
        self._results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue._value

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_host(device_type)
        self._inputs[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue.numpy()

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_host(device_type)
        if buffer_ptr is None:
            self._outputs[name] = None
        elif element_type is None or shape is None:
            raise InputError("an output that is bound to an address needs its type and shape")
        else:
            self._outputs[name] = _array_at(buffer_ptr, element_type, shape)

    def get_outputs(self) -> list[OrtValue]:
        return [OrtValue(result) for result in self._results]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [None if result is None else result.copy() for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """Runs are synchronous, so there is nothing to wait for."""

    synchronize_outputs = synchronize_inputs
