"""Graphkiln: an ONNX inference engine."""

from graphkiln.errors import Error, InputError, ModelError, ResourceError, UnsupportedError
from graphkiln.loading import load
from graphkiln.model import Model, ValueSpec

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
