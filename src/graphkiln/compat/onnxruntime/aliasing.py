"""Makes `import onnxruntime` give this package."""

import importlib.machinery
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from graphkiln import errors
from graphkiln.compat.onnxruntime.values import TypeHelper

_NAME = "onnxruntime"
# Libraries catch these, by their names in ONNX Runtime's extension module.
_ERRORS = {
    "EPFail": errors.ResourceError,
    "Fail": errors.Error,
    "InvalidArgument": errors.InputError,
    "InvalidGraph": errors.ModelError,
    "InvalidProtobuf": errors.ModelError,
    "NoSuchFile": errors.ModelError,
    "NotImplemented": errors.UnsupportedError,
    "RuntimeException": errors.Error,
}
_INNER = ("_pybind_state", "onnxruntime_pybind11_state", "onnxruntime_inference_collection")


class _Distribution(importlib.metadata.Distribution):
    """Answers libraries that ask the installer's records for the version. It is its own finder."""

    def __init__(self, version: str) -> None:
        self._text = f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {version}\n"

    def read_text(self, filename: str) -> str | None:
        return self._text if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path

    def find_spec(self, *arguments: object) -> None:
        return None

    def find_distributions(
        self, context: importlib.metadata.DistributionFinder.Context
    ) -> Iterator["_Distribution"]:
        if context.name == _NAME:
            yield self


def _add_module(name: str, contents: Mapping[str, object]) -> None:
    spec = importlib.machinery.ModuleSpec(name, None, origin=__file__, is_package=True)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module).update(contents, __file__=__file__)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def register(public: dict[str, Any]) -> None:
    """Puts modules with these names in the place of ONNX Runtime's."""
    if (present := sys.modules.get(_NAME)) is not None:
        if getattr(present, "install", None) is public["install"]:
            return
        raise errors.InputError(
            "onnxruntime is already imported, and its users would go on using it: "
            "call install() before importing them"
        )
    _add_module(_NAME, public)
    _add_module(f"{_NAME}.capi", {})
    for name in _INNER:
        _add_module(f"{_NAME}.capi.{name}", public | _ERRORS)
    _add_module(f"{_NAME}.transformers", {})
    _add_module(f"{_NAME}.transformers.io_binding_helper", {"TypeHelper": TypeHelper})
    sys.meta_path.insert(0, _Distribution(public["__version__"]))
