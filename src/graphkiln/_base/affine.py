"""Affine index maps, in which the search states its rewrites and AffineSum nodes record them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

AFFINE_SUM = "ai.graphkiln.AffineSum"


@dataclass(frozen=True, order=True)
class Iterator:
    """Runs from zero. `steps` is its coefficient in each axis of the result, then the operands."""

    steps: tuple[int, ...]
    extent: int
    name: str = field(default="", compare=False)


def independent_parts(iterators: Sequence[Iterator]) -> list[list[Iterator]]:
    """Groups iterators so that no two groups index the same axis."""
    parts: list[list[Iterator]] = []
    for new in iterators:
        met = [p for p in parts if any(any(map(int.__mul__, new.steps, i.steps)) for i in p)]
        parts = [p for p in parts if p not in met] + [[*(i for p in met for i in p), new]]
    return parts


def preimages(index: NDArray[Any], size: int) -> NDArray[Any]:
    """For each value below `size`, a column of the flat places where `index` has it, then -1s."""
    index = index.ravel()
    places = np.flatnonzero((index >= 0) & (index < size))
    places = places[np.argsort(index[places], kind="stable")]
    values = index[places]
    ranks = np.arange(len(places)) - np.searchsorted(values, values)
    table = np.full((ranks.max(initial=0) + 1, size), -1)
    table[ranks, values] = places
    return table
