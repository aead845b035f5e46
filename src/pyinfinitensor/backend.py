"""What InfiniTensor's extension module offers: runtimes, tensors and the graph builder."""

from typing import Any

from graphkiln.compat.infinitensor import runtimes
from graphkiln.compat.infinitensor.builder import ActType, GraphHandler
from graphkiln.compat.infinitensor.runtimes import CpuRuntime, Runtime, cpu_runtime, runtime
from graphkiln.compat.infinitensor.tensors import Operator, OpType, OpTypeId, Tensor

__all__ = [
    "ActType",
    "CpuRuntime",
    "GraphHandler",
    "OpType",
    "OpTypeId",
    "Operator",
    "Runtime",
    "Tensor",
    "cpu_runtime",
    "runtime",
    "tensor_dtype",
]

tensor_dtype = Tensor.dtype


def __getattr__(name: str) -> Any:
    # Scripts test for these two to learn whether the build has the Infini backend.
    if name in ("InfiniRuntime", "default_infini_device") and runtimes.infini_devices():
        return getattr(runtimes, name)
    for enumeration in (OpTypeId, ActType):
        if name in enumeration.__members__:
            return enumeration[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
