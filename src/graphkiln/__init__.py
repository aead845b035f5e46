"""Graphkiln: an ONNX inference engine."""

from typing import TYPE_CHECKING

from graphkiln._base.imports import module as _module
from graphkiln.errors import Error, InputError, ModelError, ResourceError, UnsupportedError

_failure: ImportError | None = None
try:
    from graphkiln._engine.executable import ValueSpec
    from graphkiln.loading import load
    from graphkiln.model import Model
except ImportError as error:
    # The package must still import, for `graphkiln doctor` to say what is wrong.
    _failure = error

if TYPE_CHECKING:
    from graphkiln.generation import Chat, generate


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'graphkiln' has no attribute {name!r}")
    if _failure:
        message = f"the extension does not load ({_failure}); `graphkiln doctor` says why"
        raise ImportError(message) from _failure
    # Most programs generate no text, and need not wait for this import.
    return getattr(_module("graphkiln.generation"), name)


__all__ = [
    "Chat",
    "Error",
    "InputError",
    "Model",
    "ModelError",
    "ResourceError",
    "UnsupportedError",
    "ValueSpec",
    "generate",
    "load",
]
