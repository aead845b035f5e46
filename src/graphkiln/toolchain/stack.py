"""Gathers what the ABI checks compare: an interpreter, our binaries and the Infini libraries."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import elf
from .elf import Library
from .linker import Linker
from .options import Settings
from .probe import Interpreter

OLD_LAYOUT = "the older TensorView layout"
NEW_LAYOUT = "the newer TensorView layout"
_NDIM = "_ZNK6infini2rt10TensorView4ndimEv"
# PyTorch has a SmallVector too, so the namespace is part of the pattern.
_INLINE_STORAGE = re.compile(r"6infini2rt6detail(19ShapeStridesStorage|11SmallVector)")
_OLD_STRING = re.compile(r"_ZNK?Ss|_ZNK6infini2rt10TensorView8ToStringEv")


@dataclass(frozen=True)
class Record:
    """What a build was made against. It is installed as build.json."""

    extension_suffix: str = ""
    # The contents of third_party/manifest.toml.
    verified: dict[str, Any] = field(default_factory=dict)
    options: dict[str, str] = field(default_factory=dict)
    python: str | None = None
    torch: str | None = None
    cxx11_abi: int | None = None
    tensor_layout: str | None = None


@dataclass(frozen=True)
class Stack:
    settings: Settings
    record: Record
    interpreter: Interpreter
    providers: list[str]
    # What to import before loading InfiniOps: torch where it is needed, then the providers.
    modules: list[str]
    # By the name that messages use: "InfiniRT", "InfiniOps", "the plugin", "the extension".
    libraries: dict[str, Library]
    linker: Linker


def gather(
    settings: Settings,
    record: Record,
    probe: Callable[[Sequence[str]], Interpreter],
    ours: dict[str, Path],
) -> Stack:
    """`probe` imports modules in the target interpreter; `ours` are the binaries built so far."""
    paths, providers = {}, []
    if settings.is_on("INFINI"):
        paths["InfiniRT"] = settings.library("INFINIRT_ROOT")
        paths["InfiniOps"] = settings.library("INFINIOPS_ROOT")
        providers = settings.listed("INFINIOPS_PROVIDER_MODULES")
        providers = providers or settings.listed("PROVIDER_MODULES")
    libraries = {name: elf.read(path) for name, path in (paths | ours).items()}
    needed = libraries["InfiniOps"].needed if paths else []
    uses_torch = providers or any(name.startswith(("libtorch", "libc10")) for name in needed)
    modules = ["torch", *providers] if uses_torch else []
    # NumPy comes first as in a real run, since the first import to need libstdc++ picks the copy.
    interpreter = probe(["numpy", *modules] if libraries else [])
    folders = [*settings.listed("INFINIOPS_PROVIDER_LIBRARY_DIRS"), interpreter.torch_folder]
    linker = Linker([*libraries.values()], interpreter.loaded, [Path(f) for f in folders if f])
    return Stack(settings, record, interpreter, providers, modules, libraries, linker)


def cxx11_abi(library: Library) -> int | None:
    """Which std::string the library was compiled with, if its symbols show one."""
    symbols = library.exports | library.imports
    if any("__cxx11" in symbol or "B5cxx11" in symbol for symbol in symbols):
        return 1
    return 0 if any(map(_OLD_STRING.match, symbols)) else None


def provided_layout(infinirt: Library) -> str:
    """InfiniRT changed its TensorView without changing its version. ndim() became inline then."""
    return OLD_LAYOUT if _NDIM in infinirt.exports else NEW_LAYOUT


def expected_layout(infiniops: Library) -> str | None:
    if any(map(_INLINE_STORAGE.search, infiniops.exports | infiniops.imports)):
        return NEW_LAYOUT
    return OLD_LAYOUT if _NDIM in infiniops.imports else None
