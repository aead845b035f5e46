"""The .kiln file: its layout, and reading it. docs/kiln-format.md describes the format."""

import struct
import zlib
from typing import NamedTuple

from graphkiln import _core
from graphkiln._engine.options import PRECISIONS
from graphkiln.errors import ModelError, UnsupportedError

MAGIC = b"\x89KILN\r\n\x1a"
VERSION = 1
# Magic, version, number of sections, size of the file, offset and checksum of the section table.
HEADER = struct.Struct("<8sIIQQI")
CHECKSUM = struct.Struct("<I")  # follows the header, and covers it
NAME = struct.Struct("8s")  # with an extent, an entry of the section table
EXTENT = struct.Struct("<QQI")


class Extent(NamedTuple):
    offset: int
    length: int
    checksum: int


def plan_key() -> bytes | None:
    """What a plan depends on. None if this build has no identity, and so trusts no plan."""
    build = _core.build_id()
    chosen = (name for name, is_chosen in _core.micro_kernels().items() if is_chosen)
    return " ".join([build, _core.instruction_set(), *chosen]).encode() if build else None


def is_kiln(source: _core.Source) -> bool:
    return source.size >= len(MAGIC) and source.read(0, len(MAGIC)).tobytes() == MAGIC


class KilnFile:
    """An open file, whose sections have matched their checksums. Its source checks the weights."""

    def __init__(self, source: _core.Source) -> None:
        self._source = source
        _, version, count, size, offset, checksum = HEADER.unpack(source.read(0, HEADER.size))
        (expected,) = CHECKSUM.unpack(source.read(HEADER.size, CHECKSUM.size))
        self._checked(Extent(0, HEADER.size, expected), "its header")
        if version != VERSION:
            raise UnsupportedError(
                f"the .kiln file has format {version}, and this release reads {VERSION}: upgrade it"
            )
        if size != source.size:
            fault = "truncated" if source.size < size else "damaged"
            raise ModelError(f"it is {fault}: it has {source.size} bytes instead of {size}")
        entry = struct.Struct(f"<{NAME.format}{EXTENT.format[1:]}")
        table = self._checked(Extent(offset, count * entry.size, checksum), "its section table")
        extents = {
            name.rstrip(b"\0").decode("latin-1"): Extent(*extent)
            for name, *extent in entry.iter_unpack(table)
        }
        # Sections that overlap could keep the checksums busy for ever.
        self._check_total(list(extents.values()))
        self._sections = {
            name: self._checked(extent, f"its section {name!a}") for name, extent in extents.items()
        }
        if "graph" not in self._sections:
            raise ModelError("it is damaged: it holds no graph")
        if "weights" not in self._sections or len(self.section("weights")) % EXTENT.size:
            raise ModelError("it is damaged: it has no whole list of its weights")
        self.tensors = [Extent(*fields) for fields in EXTENT.iter_unpack(self.section("weights"))]
        self._check_total(self.tensors)
        source.expect({(offset, length): checksum for offset, length, checksum in self.tensors})

    def section(self, name: str) -> bytes:
        """Empty if the file has none of this name."""
        return self._sections.get(name, b"")

    def graph(self) -> _core.Source:
        return self._source.part(self.section("graph"), lowered=False)

    def plan(self) -> _core.Source | None:
        """The lowered graph, if it was made by this build for this instruction set."""
        if "plan" not in self._sections or self.section("plan-key") != plan_key():
            return None
        return self._source.part(self.section("plan"), lowered=True)

    def disabled(self) -> list[str]:
        """The rules that were switched off when it was compiled."""
        return self.section("disabled").decode(errors="replace").splitlines()

    def precisions(self) -> tuple[str | None, tuple[tuple[str, str], ...]]:
        """The precision that it was compiled for, and the layers that have one of their own."""
        if "widths" not in self._sections:
            return None, ()
        precision, *lines = self.section("widths").decode(errors="replace").split("\n")
        layers = {origin: name for name, _, origin in (line.partition(" ") for line in lines)}
        if unknown := {precision, *layers.values()} - PRECISIONS.keys():
            raise UnsupportedError(
                f"the .kiln file asks for a precision of {min(unknown)[:40]!a}, "
                "which this release does not have"
            )
        return precision, tuple(layers.items())

    def _check_total(self, extents: list[Extent]) -> None:
        if sum(extent.length for extent in extents) > self._source.size:
            raise ModelError("it is damaged: its parts are larger than the whole")

    def _checked(self, extent: Extent, what: str) -> bytes:
        data = bytes(self._source.read(extent.offset, extent.length))
        if zlib.crc32(data) != extent.checksum:
            raise ModelError(f"it is damaged: {what} does not match its checksum")
        return data
