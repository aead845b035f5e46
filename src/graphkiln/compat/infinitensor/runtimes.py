"""InfiniTensor's runtimes, each of which names a Graphkiln device."""

import functools
import weakref

from graphkiln.compat.infinitensor.tensors import ArgumentError, Owner
from graphkiln.errors import UnsupportedError


class Runtime:
    """A device. Its "graph cache" is the models that are compiled for it."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.compiled: weakref.WeakSet[Owner] = weakref.WeakSet()
        self.compilations = 0

    def init_comm(self, name: str, world_size: int, rank: int) -> None:
        from graphkiln import distributed

        distributed.init_comm(name, world_size, rank)

    def graph_cache_size(self) -> int:
        return len(self.compiled)

    def graph_capture_count(self) -> int:
        return self.compilations

    def clear_graph_cache(self) -> None:
        for network in list(self.compiled):
            network.drop_model()


class CpuRuntime(Runtime):
    def __init__(self) -> None:
        super().__init__("cpu")


class InfiniRuntime(Runtime):
    def __init__(self, device: str, index: int = 0, graph_cache_capacity: int = 16) -> None:
        if graph_cache_capacity < 1:
            raise ArgumentError(f"graph_cache_capacity is {graph_cache_capacity}, not positive")
        if device not in infini_devices():
            known = ", ".join(infini_devices()) or "none"
            raise UnsupportedError(f"there is no Infini device {device!r}; this build has {known}")
        super().__init__(f"infini:{device}:{index}")


class CudaRuntime(InfiniRuntime):
    def __init__(self, device: int = 0, cuda_graph_cache_capacity: int = 16) -> None:
        super().__init__("nvidia", device, cuda_graph_cache_capacity)

    cuda_graph_cache_size = Runtime.graph_cache_size
    cuda_graph_capture_count = Runtime.graph_capture_count
    clear_cuda_graph_cache = Runtime.clear_graph_cache


class BangRuntime(InfiniRuntime):
    def __init__(self, device: int = 0) -> None:
        super().__init__("cambricon", device)


class ASCENDRuntime(InfiniRuntime):
    def __init__(self, device: int = 0) -> None:
        super().__init__("ascend", device)


class KUNLUNRuntime(InfiniRuntime):
    def __init__(self, device: int = 0) -> None:
        super().__init__("kunlun", device)


# The names that InfiniTensor has only in a build for that kind of device.
VENDORS: dict[str, tuple[str, type[InfiniRuntime]]] = {
    name: (kind, runtime)
    for kind, runtime, factory in [
        ("nvidia", CudaRuntime, "cuda_runtime"),
        ("cambricon", BangRuntime, "bang_runtime"),
        ("ascend", ASCENDRuntime, "ascend_runtime"),
        ("kunlun", KUNLUNRuntime, "kunlun_runtime"),
    ]
    for name in (runtime.__name__, factory)
}


@functools.cache
def infini_devices() -> list[str]:
    from graphkiln.devices import installed_plugin

    try:
        kinds: bytes = installed_plugin().load().kinds
    except UnsupportedError:
        return []
    return kinds.decode().split()


def default_infini_device() -> str:
    """An accelerator if there is one."""
    return min(infini_devices(), key=lambda kind: kind == "cpu")


@functools.cache
def cpu_runtime() -> CpuRuntime:
    return CpuRuntime()


def runtime(device: str = "cpu", index: int = 0, graph_cache_capacity: int = 16) -> Runtime:
    if device != "cpu":
        return InfiniRuntime(device, index, graph_cache_capacity)
    if index != 0:
        raise ArgumentError(f"the CPU has index 0, not {index}")
    return cpu_runtime()
