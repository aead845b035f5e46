"""Providers, and the options of sessions and runs.

Each option is followed, or can change only speed, memory, rounding and logging, or is refused.
"""

import dataclasses
import enum
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

from numpy.typing import NDArray

from graphkiln._base.names import several
from graphkiln.compat.onnxruntime.values import OrtValue
from graphkiln.errors import InputError, UnsupportedError

CPU = "CPUExecutionProvider"

ProviderOptions: TypeAlias = Sequence[Mapping[str, Any] | None] | None

DATA_FOLDER = "session.model_external_initializers_file_folder_path"

_HARMLESS_PROVIDER_OPTIONS = {
    "arena_extend_strategy",
    "device_id",
    "enable_cpu_mem_arena",
    "use_arena",
}
# Configuration entries under these prefixes do not change what a model means.
_HARMLESS_ENTRIES = (
    # Threads and memory.
    "disable_synchronize_execution_providers",
    "ep.dynamic.",
    "memory.",
    "session.disable_prepacking",
    "session.dynamic_block_base",
    "session.external_data_loader.",
    "session.force_spinning_stop",
    "session.inter_op",
    "session.intra_op",
    "session.prepack.",
    "session.use_",
    # ONNX Runtime's own checks, optimizer and kernels, and shortcuts that they may take.
    "mlas.",
    "optimization.",
    "session.allow_released_opsets_only",
    "session.disable_",
    "session.enable_dq_matmulnbits_fusion",
    "session.enable_quant_qdq_cleanup",
    "session.function_expansion_",
    "session.graph_optimizations_loop_level",
    "session.qdq",
    "session.set_denormal_as_zero",
    "session.strict_",
    "session.x64quantprecision",
    # Providers that are absent.
    "ep.cuda.",
    "gpu_graph_id",
    # Where an optimized model keeps its weights, which the model says itself.
    "session.optimized_model_external_initializers_",
    "session.save_external_prepacked_constant_initializers",
)
# These are accepted at the one value that describes what Graphkiln does.
_FIXED_ENTRIES = {
    "ep.context_enable": "0",
    "session.load_model_format": "ONNX",
    "session.save_model_format": "ONNX",
}


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def get_available_providers() -> list[str]:
    return [CPU]


get_all_providers = get_available_providers


def _option_names(options: object) -> set[object]:
    if options is not None and not isinstance(options, Mapping):
        raise InputError(f"a provider's options must be a dict, not {options!r}")
    return set(options or ())


def check_providers(providers: Sequence[Any] | None, options: ProviderOptions) -> None:
    """A provider that is absent is passed over with a warning, as in ONNX Runtime."""
    providers = () if providers is None else several(providers)
    options = () if options is None else several(options, Mapping)
    if providers and options and len(options) != len(providers):
        raise InputError(f"{len(providers)} providers have {len(options)} provider_options")
    for place, provider in enumerate(providers):
        is_pair = isinstance(provider, tuple | list) and len(provider) == 2
        name, own = provider if is_pair else (provider, None)
        if not isinstance(name, str):
            raise InputError(f"a provider is a name, or a name and its options, not {provider!r}")
        given = _option_names(own) | _option_names(options[place] if options else None)
        if name != CPU:
            warnings.warn(f"provider {name!r} is not available; {CPU} is used", stacklevel=3)
        elif unknown := sorted(map(str, given - _HARMLESS_PROVIDER_OPTIONS)):
            raise UnsupportedError(f"{CPU} has no option {', '.join(unknown)}")


def _checked_entry(key: str, value: str) -> str:
    if not key.startswith(_HARMLESS_ENTRIES) and _FIXED_ENTRIES.get(key) != value:
        raise UnsupportedError(
            f"Graphkiln lacks the option {key}={value}, which may change results"
        )
    return value


def _array_of(value: object) -> NDArray[Any]:
    if not isinstance(value, OrtValue):
        raise InputError(f"an initializer must be an OrtValue, not {type(value).__name__}")
    return value.numpy()


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise InputError(f"the option {key} has not been set")
    return entries[key]


@dataclasses.dataclass(slots=True)
class SessionOptions:
    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    # The rest have no effect. Results are always deterministic.
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = dataclasses.field(default_factory=dict)
    _sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    # Values for initializers, and whether the model must have each.
    _weights: dict[str, tuple[NDArray[Any], bool]] = dataclasses.field(default_factory=dict)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value if key == DATA_FOLDER else _checked_entry(key, value)

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> NoReturn:
        raise UnsupportedError("dimensions have no denotations here: override them by name")

    def add_initializer(self, name: str, value: OrtValue) -> None:
        self._weights[name] = _array_of(value), False

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        if len(names) != len(values):
            raise InputError(f"{len(names)} initializers have {len(values)} values")
        for name, value in zip(names, values, strict=True):
            self._weights[name] = _array_of(value), True

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise UnsupportedError(f"cannot load {path}: it is built for ONNX Runtime's C interface")


@dataclasses.dataclass(slots=True)
class RunOptions:
    terminate: bool = False
    # The rest have no effect.
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = dataclasses.field(default_factory=dict)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = _checked_entry(key, value)

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: object) -> NoReturn:
        raise UnsupportedError("Graphkiln has no LoRA adapters: feed their weights as inputs")
