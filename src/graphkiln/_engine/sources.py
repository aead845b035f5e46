"""The bytes of a model, from whatever `load` takes."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeGuard

from graphkiln import _core
from graphkiln._base.files import checked_path, is_address
from graphkiln._base.imports import importing
from graphkiln._engine import kiln
from graphkiln.errors import InputError, ModelError, ResourceError

if TYPE_CHECKING:
    import onnx


class Exported(Protocol):
    """What `torch.onnx.export` returns."""

    model: Any

    @property
    def model_proto(self) -> "onnx.ModelProto": ...

    def save(self, destination: str, *, external_data: bool) -> None: ...


Source: TypeAlias = (
    "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto | Exported"
)

# A message cannot pass 2 GB, and making one copies the weights several times.
_MOST_INLINE_BYTES = 256 << 20
_USUAL_STARTS = (b"\x08", kiln.MAGIC[:1])  # The first is the tag of `ir_version`.


@contextlib.contextmanager
def opened_source(
    source: Source, access: _core.Access = _core.Access.COPY, threads: int = 0
) -> Iterator[_core.Source]:
    """Yields a model's bytes, and adds its name to whatever the block finds wrong with it."""
    if isinstance(source, str) and is_address(source):
        with importing:
            from graphkiln._engine import hub

        source = hub.download(source)
    with contextlib.ExitStack() as stack:

        def opened(path: str, folder: str) -> _core.Source:
            return _core.Source.open(os.fsencode(path), os.fsencode(folder), access, threads)

        name, folder = "the model", None
        if isinstance(source, str | os.PathLike):
            path = checked_path(source)
            name, folder = repr(path), os.path.dirname(path) or "."
            contents = opened(path, folder)
        elif _is_large_export(source):
            path = stack.enter_context(_temporary(lambda to: source.save(to, external_data=True)))
            contents = opened(path, os.path.dirname(path))
        else:
            contents = _core.Source.of(_serialized(source))
        try:
            if (message := _from_text(contents)) is None:
                yield contents
            elif folder and b"location" in message:  # Only a file can have external data.
                path = stack.enter_context(_temporary(lambda to: _write(to, message)))
                yield opened(path, folder)
            else:
                yield _core.Source.of(message)
        except ModelError as error:
            with importing:
                from graphkiln._engine import formats

            cause = formats.mistaken_for_model(_head(contents, formats.HEAD)) or error
            raise ModelError(f"cannot load {name}: {cause}") from None


def _head(contents: _core.Source, length: int) -> bytes:
    return bytes(contents.read(0, min(contents.size, length)))


def _from_text(contents: _core.Source) -> bytes | None:
    """The binary form of a model that is text."""
    if _head(contents, 1) in _USUAL_STARTS:
        return None
    with importing:
        from graphkiln._engine import formats

    if not formats.is_text(_head(contents, formats.HEAD)):
        return None
    return _serialized(formats.parse_text(_head(contents, contents.size)))


def _is_export(source: object) -> bool:
    return hasattr(type(source), "model_proto")


def _is_large_export(source: Any) -> TypeGuard[Exported]:
    weights = source.model.graph.initializers.values() if _is_export(source) else ()
    return sum(getattr(w.const_value, "nbytes", 0) for w in weights) > _MOST_INLINE_BYTES


@contextlib.contextmanager
def _temporary(write: Callable[[str], object]) -> Iterator[str]:
    """A file in a folder of its own. A loaded model outlives both."""
    with importing:
        import tempfile

    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="graphkiln-"))
            write(path := os.path.join(folder, "model.onnx"))
        except OSError as error:
            raise ResourceError(
                f"cannot write a temporary copy of the model: {error}; TMPDIR chooses the folder"
            ) from None
        yield path


def _write(path: str, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)


def _serialized(source: Any) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if not _is_export(source) and not hasattr(source, "SerializeToString"):
        is_pytorch = any(kind.__module__.startswith("torch.") for kind in type(source).__mro__)
        raise InputError(
            f"a model is a path, bytes or a ModelProto, not {type(source).__name__}"
            + '; load the result of torch.onnx.export, or use torch.compile(backend="graphkiln")'
            * is_pytorch
        )
    try:
        return bytes((source.model_proto if _is_export(source) else source).SerializeToString())
    except Exception as error:
        raise ModelError(f"{error}; save it with external data, and load it by its path") from None
