"""Makes `import onnxruntime` give this package.

The real one's Python tools, which edit models, stay importable where it is installed.
"""

import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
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
} | {
    # Nothing here raises these.
    name: type(name, (errors.Error,), {})
    for name in (
        *("DeviceReset", "EngineError", "ModelLoadCanceled", "ModelLoaded"),
        *("ModelRequiresCompilation", "NoModel", "NotFound"),
    )
}
_EXTENSION = "onnxruntime_pybind11_state"
_INNER = ("_pybind_state", _EXTENSION, "onnxruntime_inference_collection")
_TOOLS = ("quantization", "tools", "transformers")
# What those need of the real extension module.
_NATIVE = ("quantize_", "get_shape_inference_function")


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


class _MissingTools:
    """The last finder to be asked, where the real package is absent."""

    def find_spec(self, name: str, *arguments: object) -> None:
        if name.startswith(tuple(f"{_NAME}.{tool}" for tool in _TOOLS)):
            # With its name set, `from onnxruntime import ...` would put its own message in place.
            raise ModuleNotFoundError(
                f"{name} is not part of Graphkiln; `pip install onnxruntime` provides it. To run "
                'a model in narrower arithmetic without it, use install(precision="8-bit")'
            )


@functools.cache
def _real_extension(folders: tuple[str, ...]) -> types.ModuleType:
    # Under another name, since loading it may register it.
    spec = importlib.machinery.PathFinder.find_spec(f"{__name__}.{_EXTENSION}", folders)
    if spec is None or spec.loader is None:
        raise ImportError(f"the installed onnxruntime lacks {_EXTENSION}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _native(folders: tuple[str, ...], name: str) -> object:
    if not folders or not name.startswith(_NATIVE):
        raise AttributeError(f"Graphkiln's {_NAME}.capi has no {name!r}")
    return getattr(_real_extension(folders), name)


def _add_module(name: str, contents: Mapping[str, object], folders: Sequence[str] = ()) -> None:
    """`folders` hold the modules below it that are not added here."""
    spec = importlib.machinery.ModuleSpec(name, None, origin=__file__)
    spec.submodule_search_locations = list(folders)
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
    real = importlib.util.find_spec(_NAME)
    # An uninstalled package may leave an empty folder, which has no origin.
    folders = (real.submodule_search_locations or []) if real and real.origin else []
    capi = tuple(os.path.join(folder, "capi") for folder in folders)
    _add_module(_NAME, public, folders)
    _add_module(f"{_NAME}.capi", {}, capi)
    inner = public | _ERRORS | {"__getattr__": functools.partial(_native, capi)}
    for name in _INNER:
        _add_module(f"{_NAME}.capi.{name}", inner)
    if not folders:
        _add_module(f"{_NAME}.transformers", {})
        _add_module(f"{_NAME}.transformers.io_binding_helper", {"TypeHelper": TypeHelper})
        sys.meta_path.append(_MissingTools())
    sys.meta_path.insert(0, _Distribution(public["__version__"]))
