"""Arrays as TensorProto messages, with their data inside or in a file."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# Writes bytes to a data file, and returns its name and their offset.
Store: TypeAlias = Callable[[memoryview], tuple[str, int]]

# Other tools infer shapes only from tensors whose data is inside the message.
LARGEST_INLINE = 1024


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def identity(array: Array) -> object:
    """Equal for living arrays that are the same memory, seen in the same way."""
    return array.ctypes.data, array.dtype, array.shape


def _file_bytes(array: Array) -> memoryview:
    if array.itemsize == 1:  # which includes the types that a file packs more tightly
        return memoryview(onnx.numpy_helper.from_array(array).raw_data)
    return array.reshape(-1).view(np.uint8).data


def write_tensor(proto: onnx.TensorProto, array: Array, store: Store | None = None) -> None:
    proto.dims.extend(array.shape)
    proto.data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    if array.dtype == object:
        proto.string_data.extend(map(encoded, array.flat))
    elif store is None or array.nbytes <= LARGEST_INLINE:
        proto.raw_data = bytes(_file_bytes(array))
    else:
        data = _file_bytes(array)
        location, offset = store(data)
        proto.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": location, "offset": offset, "length": len(data)}.items():
            proto.external_data.add(key=key, value=str(value))
