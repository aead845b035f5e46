"""An exact test of where two programs differ, after PET.

Positions along an axis fall into classes, within which every sum has the same bounds and moves by
the same step. A box takes one class from each of m axes. Two multi-linear programs agree on all
of it if they agree at one position and at one more along each axis. They are compared there on
random inputs modulo a prime, where nothing rounds, and unequal sums seldom meet by chance.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from graphkiln._base.affine import preimages
from graphkiln.search.expressions import Input, Patched, Stage, Tensor, iterator, kernel_of, volume

Array: TypeAlias = NDArray[np.int64]
Region: TypeAlias = tuple[frozenset[int], ...]  # some positions along each axis

PRIME = 2**31 - 1
_CHUNK_TERMS = 1 << 20
_MOST_TERMS = 1 << 26


class TooManyBoxesError(Exception):
    """The test would take too long, so the candidate goes unproven."""


def _indices(stage: Stage, axis: int) -> tuple[list[int], Array]:
    """The iterators of an axis, and its index for each combination of their values."""
    members = stage.along(axis)
    grids = np.indices([stage.iterators[i].extent for i in members], sparse=True)
    terms = (stage.iterators[i].steps[axis] * grid for i, grid in zip(members, grids, strict=True))
    return members, np.asarray(sum(terms, stage.offsets[axis]))


def _writers(stage: Stage, axis: int) -> tuple[dict[int, Array], NDArray[np.bool_]]:
    """The values of the iterators that write each position of an axis, and which of those count."""
    members, index = _indices(stage, axis)
    table = preimages(index, stage.shape[axis])
    values = np.unravel_index(np.maximum(table, 0).ravel(), index.shape) if members else ()
    return {i: v.reshape(table.shape) for i, v in zip(members, values, strict=True)}, table >= 0


class Field:
    """Random inputs modulo the prime, and programs' values on them."""

    def __init__(self, seed: int | None = None) -> None:
        self._random = np.random.default_rng(seed)
        self._inputs: dict[Input, NDArray[np.int32]] = {}

    def values(self, tensor: Tensor, at: Sequence[Array]) -> Array:
        """The elements at indices that broadcast together; zero outside the tensor."""
        pairs = list(zip(at, tensor.shape, strict=True))
        inside = functools.reduce(np.logical_and, [(i >= 0) & (i < size) for i, size in pairs])
        at = [np.clip(i, 0, size - 1) for i, size in pairs]
        if isinstance(tensor, Stage):
            return self._sums(tensor, at, inside)
        if isinstance(tensor, Input):
            if tensor not in self._inputs:
                self._inputs[tensor] = self._random.integers(0, PRIME, tensor.shape, np.int32)
            return np.where(inside, self._inputs[tensor][tuple(at)], np.int64(0))
        result = self.values(tensor.main, at)
        for box, patch in tensor.patches:
            within = [(i >= r.start) & (i < r.stop) for i, r in zip(at, box, strict=True)]
            patched = self.values(patch, [i - r.start for i, r in zip(at, box, strict=True)])
            result = np.where(functools.reduce(np.logical_and, within), patched, result)
        return np.where(inside, result, 0)

    def _sums(self, stage: Stage, at: Sequence[Array], terms: Any) -> Array:
        # Each set of values to sum over gets an array axis of its own, in front of the others.
        rank = depth = terms.ndim
        point: dict[int, Array] = {}
        for axis, index in enumerate(at):
            tables, counted = _writers(stage, axis)
            shape = (len(counted), *[1] * (depth - index.ndim), *index.shape)
            point |= {i: table[:, index].reshape(shape) for i, table in tables.items()}
            terms = terms & counted[:, index].reshape(shape)
            depth += 1
        for i, summed in enumerate(stage.iterators):
            if i not in point:
                point[i] = np.arange(summed.extent).reshape(-1, *[1] * depth)
                depth += 1
        for number, operand in enumerate(stage.operands, 1):
            indices = [
                np.asarray(
                    sum(
                        (stage.iterators[i].steps[a] * point[i] for i in stage.along(a)),
                        stage.offsets[a],
                    )
                )
                for a in stage.axes(number)
            ]
            terms = terms * self.values(operand, indices) % PRIME
        return np.asarray(terms.sum(tuple(range(terms.ndim - rank))) % PRIME)


def _numbered(rows: Array) -> Array:
    """Gives equal rows equal numbers."""
    numbers: dict[bytes, int] = {}
    return np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in rows])


def _joint(*labels: Array) -> Array:
    return _numbered(np.stack(labels, 1))


def _classes(tensor: Tensor) -> list[Array]:
    """The class of each position along each axis: the split points, carried through the stages."""
    if isinstance(tensor, Input):
        return [np.zeros(size, np.int64) for size in tensor.shape]
    if isinstance(tensor, Patched):
        result = _classes(tensor.main)
        for box, patch in tensor.patches:
            for axis, (span, labels) in enumerate(zip(box, _classes(patch), strict=True)):
                margins = (span.start, tensor.shape[axis] - span.stop)
                result[axis] = _joint(result[axis], np.pad(labels + 1, margins))
        return result
    # Two values of an iterator are alike if they meet the same classes and the same padding.
    alike = [np.zeros(iterator.extent, np.int64) for iterator in tensor.iterators]
    read = [labels for operand in tensor.operands for labels in _classes(operand)]
    for axis, labels in enumerate(read, len(tensor.shape)):
        members, index = _indices(tensor, axis)
        met = np.append(labels, -1)[np.where((index >= 0) & (index < len(labels)), index, -1)]
        for place, i in enumerate(members):
            alike[i] = _joint(alike[i], _numbered(np.moveaxis(met, place, 0)))
    # Within a class only the longest iterator of an axis moves, which keeps the indices affine.
    result = []
    for axis in range(len(tensor.shape)):
        tables, counted = _writers(tensor, axis)
        marks = [counted.astype(np.int64)]
        if tables:
            longest = max(tables, key=lambda i: tensor.iterators[i].extent)
            marks += [alike[i][t] if i == longest else t for i, t in tables.items()]
        result.append(_numbered(np.concatenate([mark * counted for mark in marks]).T))
    return result


def differences(a: Stage, b: Stage | Patched, field: Field) -> list[Region]:
    """The boxes on which two programs of one shape differ."""
    classes = [
        [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
        for labels in map(_joint, _classes(a), _classes(b))
    ]
    counts = [len(axis) for axis in classes]
    terms = max(volume(kernel_of(a).iterators) // math.prod(a.shape), 1)
    if math.prod(counts) * (len(counts) + 1) * terms > _MOST_TERMS:
        raise TooManyBoxesError
    boxes = np.indices(counts).reshape(len(counts), -1)
    firsts, lasts = (
        np.stack(
            [
                np.array([c[end] for c in axis])[box]
                for axis, box in zip(classes, boxes, strict=True)
            ]
        )
        for end in (0, -1)
    )
    differ = np.zeros(boxes.shape[1], bool)
    step = max(_CHUNK_TERMS // terms, 1)
    for moved in range(-1, len(counts)):
        at = np.where(np.arange(len(counts))[:, None] == moved, lasts, firsts)
        pending = np.flatnonzero(~differ & ((at != firsts).any(0) | (moved < 0)))
        for chunk in (pending[start : start + step] for start in range(0, len(pending), step)):
            where = list(at[:, chunk])
            differ[chunk] = field.values(a, where) != field.values(b, where)
    return [
        tuple(frozenset(axis[i].tolist()) for axis, i in zip(classes, box, strict=True))
        for box in boxes.T[differ]
    ]


def are_equal(a: Stage, b: Stage | Patched) -> bool:
    """Whether the test proves two programs equal, on inputs that are drawn anew."""
    try:
        return a.shape == b.shape and not differences(a, b, Field())
    except TooManyBoxesError:
        return False


def _scaled(x: Tensor) -> Stage:
    """Each channel times a number of its own."""
    rank = len(x.shape)
    iterators = tuple(
        iterator("", size, 2 * rank + 1, (axis, 1), (rank + axis, 1), (2 * rank, int(axis == 1)))
        for axis, size in enumerate(x.shape)
    )
    return Stage(x.shape, (x, Input("scale", x.shape[1:2])), iterators, (0,) * (2 * rank + 1))


@functools.lru_cache(256)
def is_merger(outer: Stage, inner: Stage, merged: Stage | None) -> bool:
    """Whether one layout stage, or none, does the work of two with an activation between them.

    A scale per channel stands for the activation, which `inner` may pass since it only permutes.
    """
    x = Input("x", inner.operands[0].shape)
    apart = outer._replace(operands=(_scaled(inner._replace(operands=(x,))),))
    return are_equal(apart, merged._replace(operands=(_scaled(x),)) if merged else _scaled(x))
