"""Works out which files loading some libraries would bring into a process, without loading any."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import elf
from .elf import Library


@functools.cache
def _system_libraries() -> list[tuple[str, str]]:
    ldconfig = shutil.which("ldconfig") or shutil.which("ldconfig", path="/sbin:/usr/sbin")
    if not ldconfig:
        return []
    listing = subprocess.run([ldconfig, "-p"], capture_output=True, text=True, check=False).stdout
    return re.findall(r"^\s*(\S+) \(.*\) => (.+)$", listing, re.MULTILINE)


class Linker:
    """Finds every dependency of `roots`.

    Graphkiln opens the files in `order` by their full paths, so the system's loader takes these
    very files whatever its own search would find.
    """

    def __init__(self, roots: Sequence[Library], loaded: Sequence[str], folders: Sequence[Path]):
        self.loaded = [Path(path) for path in loaded]
        self._folders = folders
        self._roots = {root.path.name: root for root in roots}
        self._found: dict[str, Library | None] = dict(self._roots)
        self._visited: set[Path] = set()
        # The roots and whatever they need that is not loaded yet, dependencies first.
        self.order: list[Library] = []
        # Each library that cannot be found, and the one that needs it.
        self.missing: dict[str, Library] = {}
        for root in roots:
            self._visit(root)

    def provider(self, name: str) -> Library | None:
        """The library that a needed name stands for."""
        return self._found.get(name)

    def unresolved(self, library: Library) -> list[str]:
        """The imports of `library` that nothing it depends on, or that is loaded, exports."""
        # The interpreter supplies its own API.
        symbols = {symbol for symbol in library.imports if not symbol.startswith(("Py", "_Py"))}
        for other in self._found.values():
            if other:
                symbols -= symbols & other.exports
        for path in self.loaded:
            if symbols and (other := _read_or_none(path)):
                symbols -= symbols & other.exports
        return sorted(symbols)

    def _visit(self, library: Library) -> None:
        if library.path in self._visited:
            return
        self._visited.add(library.path)
        is_loaded = library.path.resolve() in self.loaded
        for name in library.needed:
            if name not in self._found:
                files = filter(Path.is_file, self._candidates(name, library))
                readable = filter(None, map(_read_or_none, files))
                self._found[name] = next(
                    (c for c in readable if c.machine == library.machine), None
                )
            if dependency := self._found[name]:
                self._visit(dependency)
            elif not is_loaded:
                self.missing.setdefault(name, library)
        if not is_loaded or library.path.name in self._roots:
            self.order.append(library)

    def _candidates(self, name: str, user: Library) -> Iterator[Path]:
        yield from (p for p in self.loaded if p.name == name or p.name.startswith(f"{name}."))
        from_environment = [Path(f) for f in os.environ.get("LD_LIBRARY_PATH", "").split(":") if f]
        for folder in (*self._folders, *from_environment, *user.search_path, user.path.parent):
            yield folder / name
        yield from (Path(path) for known, path in _system_libraries() if known == name)
        yield from (Path(folder, name) for folder in ("/lib64", "/usr/lib64", "/lib", "/usr/lib"))


def _read_or_none(path: Path) -> Library | None:
    try:
        return elf.read(path)
    except elf.UnreadableError:
        return None
