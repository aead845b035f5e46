"""AffineSum in standard operators, for exports and for devices."""

import math
from typing import Any

import numpy as np

from graphkiln._base.affine import AFFINE_SUM, Iterator, independent_parts, preimages
from graphkiln._core import Graph, Node
from graphkiln.errors import UnsupportedError


def _table(
    rows: Any, part: list[Iterator], sizes: list[int], written: list[int], read: list[int]
) -> Any:
    """For each flat place in the written axes, a column of places in the read ones, then -1s."""
    grids = np.indices([iterator.extent for iterator in part]).reshape(len(part), -1)
    index = np.array([iterator.steps for iterator in part]).T @ grids + rows[:, -1:]
    axes = written + read
    index = index[:, ((index >= 0) & (index < np.array(sizes)[:, None]))[axes].all(0)]

    def flat(axes: list[int]) -> Any:
        strides = [math.prod(sizes[a] for a in axes[i + 1 :]) for i in range(len(axes))]
        return np.array(strides, np.int64) @ index[axes]

    return np.append(flat(read), -1)[preimages(flat(written), math.prod(sizes[a] for a in written))]


def _expand(graph: Graph, node: Node) -> None:
    attributes, x = node.attributes, node.inputs[0]
    extents, rank = attributes["extents"], len(attributes["sizes"])
    sizes = [*attributes["sizes"], *x.shape]
    rows = np.array([*attributes["writes"], *attributes["reads"]]).reshape(len(sizes), -1)
    iterators = [Iterator(tuple(rows[:, i].tolist()), n) for i, n in enumerate(extents) if n > 1]
    # An iterator of one step per axis brings in the axes that no other indexes.
    iterators += [Iterator(tuple(unit), 1) for unit in np.eye(len(sizes), dtype=int).tolist()]
    parts = independent_parts(iterators)
    touched = [np.flatnonzero(np.any([i.steps for i in part], 0)).tolist() for part in parts]
    written = [[a for a in axes if a < rank] for axes in touched]
    read = [[a for a in axes if a >= rank] for axes in touched]

    # Each independent part becomes one axis, which a table of places rearranges and sums.
    x = graph.add("Transpose", x, perm=[a - rank for axes in read for a in axes])
    x = graph.add("Reshape", x, np.array([math.prod(sizes[a] for a in axes) for axes in read]))
    for axis, part in enumerate(parts):
        table = _table(rows, part, sizes, written[axis], read[axis])
        if (table < 0).any():
            x = graph.add("Pad", x, np.array([0, 1]), None, np.array([axis]))
        if len(table) > 1:
            x = graph.add("Gather", x, table, axis=axis)
            x = graph.add("ReduceSum", x, np.array([axis]), keepdims=0)
        elif not np.array_equal(table[0], np.arange(x.shape[axis])):
            x = graph.add("Gather", x, table[0], axis=axis)
    order = [a for axes in written for a in axes]
    x = graph.add("Reshape", x, np.array([sizes[a] for a in order]))
    graph.replace(node.outputs[0], graph.add("Transpose", x, perm=np.argsort(order).tolist()))


def expand_sums(graph: Graph) -> None:
    """Replaces each AffineSum, and simplifies nothing."""
    for node in graph.nodes:
        if node.type == AFFINE_SUM:
            shape = node.inputs[0].shape
            if shape is None or not all(isinstance(size, int) for size in shape):
                raise UnsupportedError(
                    f"cannot restate {node.origin}: its input has no fixed shape"
                )
            _expand(graph, node)
    graph.tidy()
