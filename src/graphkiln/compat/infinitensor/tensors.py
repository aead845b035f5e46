"""InfiniTensor's tensors and operators, as handles on a `Network`."""

import enum
import itertools
import math
from collections.abc import Sequence
from functools import partialmethod
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import onnx
from numpy.typing import NDArray

from graphkiln._base import convert
from graphkiln._base.names import quoted
from graphkiln.errors import InputError

Role = Literal["input", "weight", "result"]

_numbers = itertools.count(1)


class ArgumentError(InputError, ValueError, RuntimeError):
    """Also of the two classes that InfiniTensor's scripts catch."""


def checked_shape(shape: Sequence[int]) -> list[int]:
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
        raise ArgumentError(f"{shape!r} is not a shape")
    return [int(size) for size in shape]


class Owner(Protocol):
    """What a handle needs of its `Network`."""

    nodes: list[onnx.NodeProto]
    tensors: dict[str, "Tensor"]
    has_run: bool

    def shape_infer(self) -> None: ...
    def compute(self, tensor: "Tensor") -> None: ...
    def drop_model(self) -> None: ...


class Tensor:
    """A value of the graph. It reads as zeros until it is written or computed."""

    def __init__(self, network: Owner, name: str, role: Role) -> None:
        self._network = network
        self._fuid = next(_numbers)
        self.name = name or f"tensor_{self._fuid}"
        self.role = role
        self.is_output = False
        self.code = 0
        self.dims: list[int] | None = None
        self.data: NDArray[Any] | None = None

    def fuid(self) -> int:
        return self._fuid

    def shape(self) -> list[int]:
        if self.role == "result" and self.data is None:
            self._network.shape_infer()
        if self.data is None and self.dims is None:  # It depends on the data.
            self._network.compute(self)
        return list(self.dims or () if self.data is None else self.data.shape)

    def dtype(self) -> int:
        if not self.code:
            self.shape()
        return self.code

    def set_weight(self) -> None:
        self._take_role("weight")

    def set_input(self) -> None:
        self._take_role("input")

    def _take_role(self, role: Role) -> None:
        if self.role != "result":
            self.role = role
            self._network.drop_model()

    def set_output(self) -> None:
        self.is_output = True
        self._network.drop_model()

    def has_target(self) -> bool:
        return any(self.name in node.input for node in self._network.nodes)

    def src(self) -> "Operator | None":
        makers = (node for node in self._network.nodes if self.name in node.output)
        return next((Operator(self._network, node) for node in makers), None)

    def hold(self, data: NDArray[Any]) -> None:
        self.data = data
        self.code = self.code or onnx.helper.np_dtype_to_tensor_dtype(data.dtype)

    def array(self) -> NDArray[Any]:
        """The contents, without a copy."""
        if self.data is None and self.role == "result" and self._network.has_run:
            self._network.compute(self)
        if self.data is None:
            return np.zeros(self.shape(), convert.numpy_type(self.dtype()))
        return self.data

    def copyin_numpy(self, data: Any) -> None:
        array, dtype, shape = np.asarray(data), convert.numpy_type(self.dtype()), self.shape()
        if dtype.name in ("float16", "bfloat16") and array.dtype == np.uint16:
            array = array.view(dtype)
        fits = list(array.shape[: len(shape)]) == shape and array.size == math.prod(shape)
        if array.dtype.name != dtype.name or not fits:
            raise ArgumentError(
                f"tensor {quoted(self.name)} holds {dtype} {tuple(shape)}, "
                f"not {array.dtype} {array.shape}"
            )
        self.hold(np.array(array, dtype, order="C").reshape(shape))
        if self.role == "weight":
            self._network.drop_model()

    def copyout_numpy(self) -> NDArray[Any]:
        return self.array().copy()

    def copy_data(self, source: "Tensor") -> None:
        self.copyin_numpy(source.array())

    def printData(self) -> None:
        print(self.array())

    def _copyin(self, dtype: str, values: Sequence[float]) -> None:
        try:
            array = np.array(values, dtype).reshape(self.shape())
        except (ValueError, TypeError, OverflowError) as error:
            raise ArgumentError(f"tensor {quoted(self.name)}: {error}") from None
        self.copyin_numpy(array)

    def _copyout(self, dtype: str) -> list[Any]:
        array = self.array()
        if dtype == "uint16" and array.dtype.name in ("float16", "bfloat16"):
            array = array.view(dtype)
        if array.dtype != dtype:
            raise ArgumentError(f"tensor {quoted(self.name)} holds {array.dtype}, not {dtype}")
        return list(array.ravel().tolist())

    copyin_float = partialmethod(_copyin, "float32")
    copyin_int8 = partialmethod(_copyin, "int8")
    copyin_uint8 = partialmethod(_copyin, "uint8")
    copyin_int32 = partialmethod(_copyin, "int32")
    copyin_int64 = partialmethod(_copyin, "int64")
    copyout_float = partialmethod(_copyout, "float32")
    copyout_int8 = partialmethod(_copyout, "int8")
    copyout_uint8 = partialmethod(_copyout, "uint8")
    copyout_int32 = partialmethod(_copyout, "int32")
    copyout_int64 = partialmethod(_copyout, "int64")
    # These two pass the bits of each number.
    copyin_float16 = partialmethod(_copyin, "uint16")
    copyout_float16 = partialmethod(_copyout, "uint16")


_OWN_TYPES = ("Unknown", "AttentionKVCache", "RMSNorm", "RoPE", "Silu")
_TYPES = dict.fromkeys([*_OWN_TYPES, *sorted(s.name for s in onnx.defs.get_all_schemas())])
OpTypeId = enum.Enum("OpTypeId", list(_TYPES))  # type: ignore[misc]


class OpType(NamedTuple):
    member: OpTypeId

    def id(self) -> OpTypeId:
        return self.member


class Operator(NamedTuple):
    network: Owner
    node: onnx.NodeProto

    def op_type(self) -> OpType:
        return OpType(OpTypeId[self.node.op_type if self.node.op_type in _TYPES else "Unknown"])

    def inputs(self) -> list[Tensor]:
        return [self.network.tensors[name] for name in self.node.input if name]

    def outputs(self) -> list[Tensor]:
        return [self.network.tensors[name] for name in self.node.output if name]
