"""Loads a model as a session's options ask."""

import os
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from graphkiln import Model, _core, load
from graphkiln._base import imports
from graphkiln._base.names import quoted
from graphkiln._engine.compiler import Compiler
from graphkiln._engine.options import LoadOptions
from graphkiln.compat.onnxruntime.options import DATA_FOLDER, SessionOptions
from graphkiln.errors import InputError, ModelError
from graphkiln.loading import opened_source

_MOST_THREADS = 256


def load_model(source: Any, options: SessionOptions, precision: str | None) -> Model:
    threads = min(max(options.intra_op_num_threads, 0), _MOST_THREADS)
    optimize = int(options.graph_optimization_level) != 0
    precision = precision if optimize else None
    folder = options._entries.get(DATA_FOLDER)
    if not folder and not options._weights:
        return load(source, threads=threads or None, optimize=optimize, precision=precision)
    if not folder and isinstance(source, str | os.PathLike):
        folder = os.path.dirname(source) or "."
    with opened_source(source) as contents:
        message = bytes(contents.read(0, contents.size))
        if options._weights:
            message = _with_weights(message, options._weights)
        edited = _core.Source.of(message, os.fsencode(folder) if folder else None)
        settings = LoadOptions.checked(threads, optimize, (), (), ())._replace(precision=precision)
        return Model(Compiler.reading(edited, settings), "cpu", None)


def _with_weights(message: bytes, weights: Mapping[str, tuple[NDArray[Any], bool]]) -> bytes:
    """`weights` gives initializers' values, and whether the model must have each."""
    onnx = imports.module("onnx")
    try:
        model = onnx.ModelProto.FromString(message)
    except Exception as error:
        raise ModelError(f"it is not an ONNX model: {error}") from None
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for name, (array, is_required) in weights.items():
        if name not in tensors:
            if is_required:
                raise InputError(f"the model has no initializer {quoted(name)}")
            continue
        old, new = tensors[name], onnx.numpy_helper.from_array(array, name)
        if (new.data_type, new.dims) != (old.data_type, old.dims):
            raise InputError(
                f"the initializer {quoted(name)} cannot be {array.dtype} of shape {array.shape}"
            )
        old.CopyFrom(new)
    try:
        return bytes(model.SerializeToString())
    except Exception as error:
        raise ModelError(f"{error}; give weights above 2 GB as external data") from None
