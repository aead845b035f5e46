"""Checksums by which ranks compare their inputs, their models and their files."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln import _core
from graphkiln._base import convert
from graphkiln._core import Graph, Value


def of_bytes(buffer: object) -> str:
    return f"{_core.crc32(buffer):08x}"


def of_file(path: Path) -> str:
    return f"{_core.Source.open(os.fsencode(path), b'').checksum():08x}"


def of_text(parts: Iterable[object]) -> str:
    return of_bytes("".join(map(ascii, parts)).encode())


def fingerprint(value: Any) -> str:
    """Describes a value by its type, its shape and a checksum of all its elements."""
    if value is None:
        return "nothing"
    if isinstance(value, list | tuple | Mapping):
        items = value.items() if isinstance(value, Mapping) else value
        checksum = of_text(map(fingerprint, items))
        return f"a {type(value).__name__} of {len(value)} with checksum {checksum}"
    array = convert.as_array(value)
    if array.dtype.kind in "OT":
        checksum = of_text([array.tolist()])
    else:
        checksum = of_bytes(array.ravel().view(np.uint8))
    return f"{array.dtype} {array.shape} with checksum {checksum}"


def of_graph(graph: Graph) -> str:
    """Of the nodes, their attributes and the weights. Mapped weights do not stay in memory."""
    defaults = (fingerprint(default) for *_, default in graph.signature()[0])
    return of_text(itertools.chain(defaults, _contents(graph)))


def _contents(graph: Graph) -> Iterator[object]:
    known: dict[Value | None, object] = {value: place for place, value in enumerate(graph.inputs)}

    def mention(value: Value | None) -> object:
        if value not in known:
            if value is None or (weight := value.constant) is None:
                known[value] = len(known)
            else:
                known[value] = fingerprint(weight)
                _core.release_pages(value)
        return known[value]

    for node in graph.nodes:
        yield node.type, [*map(mention, node.inputs)], [*map(mention, node.outputs)]
        for name, value in sorted(node.attributes.items()):
            if isinstance(value, Graph):
                yield name, of_text(_contents(value))
            else:
                yield name, fingerprint(value) if isinstance(value, np.ndarray) else value
    yield [*map(mention, graph.outputs)]
