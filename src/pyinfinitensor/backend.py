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
    "intelcpu_runtime",
    "runtime",
    "tensor_dtype",
]

intelcpu_runtime = cpu_runtime
tensor_dtype = Tensor.dtype


def __getattr__(name: str) -> Any:
    # Scripts test for these names to learn which devices the build has.
    if name in ("InfiniRuntime", "default_infini_device") and runtimes.infini_devices():
        return getattr(runtimes, name)
    if name in runtimes.VENDORS:
        kind, runtime_class = runtimes.VENDORS[name]
        if kind in runtimes.infini_devices():
            return runtime_class
        raise AttributeError(
            f"module {__name__!r} has {name} only when Graphkiln is built against an InfiniRT "
            f"with the device {kind!r}. cpu_runtime() is in every build"
        )
    for enumeration in (OpTypeId, ActType):
        if name in enumeration.__members__:
            return enumeration[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
