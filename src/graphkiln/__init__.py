"""Graphkiln: an ONNX inference engine."""

from graphkiln.errors import Error, InputError, ModelError, ResourceError, UnsupportedError

try:
    from graphkiln._engine.executable import ValueSpec
    from graphkiln.loading import load
    from graphkiln.model import Model
except ImportError as error:
    # The package must still import, for `graphkiln doctor` to say what is wrong.
    _failure = error

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'graphkiln' has no attribute {name!r}")
        message = f"the extension does not load ({_failure}); `graphkiln doctor` says why"
        raise ImportError(message) from _failure


__all__ = [
    "Error",
    "InputError",
    "Model",
    "ModelError",
    "ResourceError",
    "UnsupportedError",
    "ValueSpec",
    "load",
]
