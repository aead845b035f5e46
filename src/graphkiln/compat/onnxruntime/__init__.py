"""ONNX Runtime's Python interface, over Graphkiln.

    import graphkiln.compat.onnxruntime as ort

`ort.install()` also serves it to libraries that import onnxruntime themselves.
"""

from graphkiln._engine.options import check_precision
from graphkiln.compat.onnxruntime import aliasing
from graphkiln.compat.onnxruntime.memory import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtDevice,
    OrtDeviceVendorId,
    OrtMemoryInfo,
    OrtMemType,
    create_and_register_allocator,
)
from graphkiln.compat.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_all_providers,
    get_available_providers,
)
from graphkiln.compat.onnxruntime.session import InferenceSession, ModelMetadata, NodeArg
from graphkiln.compat.onnxruntime.values import IOBinding, OrtValue
from graphkiln.errors import UnsupportedError

# The release whose interface this follows. Libraries compare it with their minimum.
__version__ = "1.32.0"

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtDeviceVendorId",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
    "create_and_register_allocator",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

SessionIOBinding = IOBinding


def install(precision: str | None = None) -> None:
    """From now on, `import onnxruntime` in this process gives Graphkiln.

    Later sessions load with `precision`, except those whose optimization is switched off.
    """
    check_precision(precision)
    aliasing.register({name: globals()[name] for name in (*__all__, "__version__")})
    InferenceSession._precision = precision


def get_device() -> str:
    """Where values live, which is the host."""
    return "CPU"


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"Graphkiln, with the interface of ONNX Runtime {__version__}"


def set_seed(seed: int) -> None:
    raise UnsupportedError("there is no global seed: give each random operator a `seed` attribute")


def _without_effect(*arguments: object, **named: object) -> None:
    """Graphkiln has no log, no telemetry and no libraries to preload."""


set_default_logger_severity = set_default_logger_verbosity = _without_effect
disable_telemetry_events = enable_telemetry_events = preload_dlls = _without_effect
