"""What a shared library says about itself, read without loading it."""

import ctypes
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_GLOBAL_BINDING = 1


class UnreadableError(Exception):
    """The file is not a whole ELF binary."""


@dataclass(frozen=True)
class Library:
    path: Path
    machine: str
    needed: list[str]
    search_path: list[Path]
    exports: frozenset[str]
    # Weak imports are left out: they may stay unresolved.
    imports: frozenset[str]
    # Symbol versions such as GLIBCXX_3.4.30: those it has, and those it needs of each library.
    versions: frozenset[str]
    needed_versions: dict[str, list[str]]


def read(path: Path) -> Library:
    from elftools.elf.elffile import ELFFile

    try:
        with path.open("rb") as file:
            return _describe(path, ELFFile(file))
    except Exception as error:  # A damaged file can fail anywhere in the parser.
        raise UnreadableError(f"{path} is not a readable shared library: {error}") from error


def _describe(path: Path, elf: Any) -> Library:
    sections: dict[str, list[Any]] = {}
    for section in elf.iter_sections():
        sections.setdefault(section["sh_type"], []).append(section)
    tags = [tag for section in sections.get("SHT_DYNAMIC", ()) for tag in section.iter_tags()]
    folders = ":".join(getattr(t, "runpath", None) or getattr(t, "rpath", "") for t in tags)
    for origin in ("${ORIGIN}", "$ORIGIN"):
        folders = folders.replace(origin, str(path.parent))
    exports, imports = _symbols(elf, sections.get("SHT_DYNSYM", []))
    return Library(
        path=path,
        machine=elf.get_machine_arch().replace("x64", "x86-64"),
        needed=[tag.needed for tag in tags if tag["d_tag"] == "DT_NEEDED"],
        search_path=[Path(folder) for folder in folders.split(":") if folder],
        exports=frozenset(exports),
        imports=frozenset(imports),
        versions=frozenset(
            next(names).name
            for section in sections.get("SHT_GNU_verdef", ())
            for _, names in section.iter_versions()
        ),
        needed_versions={
            library.name: [version.name for version in versions]
            for section in sections.get("SHT_GNU_verneed", ())
            for library, versions in section.iter_versions()
        },
    )


def _symbols(elf: Any, tables: list[Any]) -> tuple[list[str], list[str]]:
    # Unpacked in bulk: pyelftools builds an object per symbol, which takes seconds for PyTorch.
    # The fields are name, binding and section.
    layout = ("<" if elf.little_endian else ">") + ("IBxH16x" if elf.elfclass == 64 else "I8xBxH")
    exports, imports = [], []
    for table in tables:
        names = table.stringtable.data().decode("latin-1")
        for start, info, section in struct.iter_unpack(layout, table.data()):
            name = names[start : names.index("\0", start)]
            if section:
                exports.append(name)
            elif info >> 4 == _GLOBAL_BINDING:
                imports.append(name)
    return exports, imports


def demangle(symbol: str) -> str:
    """The C++ spelling of a symbol, or the symbol itself if it has none."""
    if not symbol.startswith("_Z"):
        return symbol
    try:
        function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except (OSError, AttributeError):
        return symbol
    function.restype = ctypes.POINTER(ctypes.c_char)
    text = function(symbol.encode(), None, None, None)
    if not text:
        return symbol
    try:
        return ctypes.string_at(text).decode()
    finally:
        ctypes.CDLL(None).free(text)
