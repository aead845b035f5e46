"""From any source to a loaded model."""

import os
from typing import TYPE_CHECKING, TypeAlias

from graphkiln import _core
from graphkiln.errors import InputError, ModelError
from graphkiln.model import Model

if TYPE_CHECKING:
    import onnx

Source: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto"

_MOST_THREADS = 256


def load(
    source: Source,
    device: str = "cpu",
    threads: int | None = None,
    optimize: bool = True,
    fallback: str | None = None,
) -> Model:
    """Loads an ONNX model.

    `source` is a path, the model's bytes, an `onnx.ModelProto`, or
    "hf://owner/repo[@revision]/path.onnx". `threads` defaults to the cores that the process may
    use. With `optimize=False` the graph runs as imported, on the portable kernels.

    `device` is "cpu", "infini:cpu", or an InfiniRT device such as "nvidia" or "ascend:1". A node
    that the device cannot run is an error, unless `fallback` is "cpu"; see `Model.placement`.
    """
    if fallback not in (None, "cpu"):
        raise InputError(f'fallback must be "cpu" or None, not {fallback!r}')
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= _MOST_THREADS):
        raise InputError(f"threads must be from 1 to {_MOST_THREADS}, not {threads!r}")
    opened = None
    if device != "cpu":
        from graphkiln.devices import open_device

        opened = open_device(device, fallback is not None)
    core = _load_core(source, threads or 0, bool(optimize), opened)
    return Model(core, device, opened)


def _load_core(
    source: Source, threads: int, optimize: bool, device: _core.Device | None
) -> _core.Model:
    if isinstance(source, str) and source.startswith("hf://"):
        from graphkiln import hub

        source = hub.download(source)
    if isinstance(source, str | os.PathLike):
        return _load_file(os.fsdecode(source), threads, optimize, device)
    try:
        return _core.load_bytes(_serialized(source), threads, optimize, device)
    except ModelError as error:
        raise ModelError(f"cannot load the model: {error}") from None


def _load_file(path: str, threads: int, optimize: bool, device: _core.Device | None) -> _core.Model:
    folder = os.path.dirname(path) or "."
    try:
        return _core.load_file(os.fsencode(path), os.fsencode(folder), threads, optimize, device)
    except ModelError as error:
        if str(error).startswith("cannot read "):
            raise
        raise ModelError(f"cannot load {path!r}: {error}") from None


def _serialized(source: object) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    serialize = getattr(source, "SerializeToString", None)
    if serialize is None:
        raise InputError(f"a model is a path, bytes or a ModelProto, not {type(source).__name__}")
    try:
        return bytes(serialize())
    except Exception as error:
        raise ModelError(f"{error}; save it with external data, and load it by its path") from None
