"""Writes .kiln files."""

import zlib
from typing import BinaryIO

import numpy as np

from graphkiln._core import Graph
from graphkiln._engine import kiln
from graphkiln._engine.compiler import Compiler
from graphkiln._engine.kiln import Extent
from graphkiln.export.writer import Writer, valid_text

_ALIGNMENT = 64


class _Draft:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._table = b""
        self._count = 0
        self._tensors: list[Extent] = []
        self._written: dict[tuple[int, int], tuple[memoryview, int]] = {}
        file.seek(kiln.HEADER.size + kiln.CHECKSUM.size)

    def _append(self, data: bytes | memoryview, checksum: int) -> Extent:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        extent = Extent(self._file.tell(), len(data), checksum)
        self._file.write(data)
        return extent

    def store(self, data: memoryview) -> tuple[str, int]:
        """Writes a tensor, unless it has been: the graph and the plan share all unpacked ones."""
        checksum = zlib.crc32(data)
        earlier, offset = self._written.get((checksum, len(data)), (None, 0))
        if earlier is None or not np.array_equal(earlier, data):
            self._tensors.append(self._append(data, checksum))
            offset = self._tensors[-1].offset
            self._written[checksum, len(data)] = data, offset
        return ".", offset

    def add_section(self, name: str, data: bytes) -> None:
        extent = self._append(data, zlib.crc32(data))
        self._table += kiln.NAME.pack(name.encode()) + kiln.EXTENT.pack(*extent)
        self._count += 1

    def finish(self) -> None:
        self.add_section("weights", b"".join(kiln.EXTENT.pack(*e) for e in self._tensors))
        offset, length, checksum = self._append(self._table, zlib.crc32(self._table))
        header = kiln.HEADER.pack(
            kiln.MAGIC, kiln.VERSION, self._count, offset + length, offset, checksum
        )
        self._file.seek(0)
        self._file.write(header + kiln.CHECKSUM.pack(zlib.crc32(header)))


def write(file: BinaryIO, compiler: Compiler, lowered: Graph | None) -> None:
    """`lowered` is what the CPU backend made of the simplified graph."""
    draft = _Draft(file)
    # The plan's weights come first and in running order, which suits reading ahead.
    if lowered is not None and (key := kiln.plan_key()):
        draft.add_section("plan", Writer(lowered, draft.store).write({}).SerializeToString())
        draft.add_section("plan-key", key)
    graph = Writer(compiler.simplified(), draft.store).write(compiler.description())
    draft.add_section("graph", graph.SerializeToString())
    draft.add_section("disabled", "\n".join(compiler.options.disabled).encode())
    if precision := compiler.options.precision:
        layers = (f"{name} {origin}" for origin, name in compiler.options.layer_precisions)
        draft.add_section("widths", valid_text("\n".join([precision, *layers])).encode())
    if compiler.tuning:
        draft.add_section("tuning", compiler.tuning)
    draft.finish()
