"""Programs that are right at most positions, and their corrections, after PET."""

import itertools
import math
from collections.abc import Iterator as Stream
from typing import Any

import numpy as np

from graphkiln.search import derivation, equivalence
from graphkiln.search.equivalence import Field, Region
from graphkiln.search.expressions import Box, Input, Patched, Stage, Tensor, convolution, iterator

_SAMPLES = 32
_LEAST_AGREEMENT = 0.5
_MOST_PATCHES = 4


def _moves(x: Tensor, factors: set[int]) -> Stream[tuple[int, Stage]]:
    """Each reshape and transpose that takes a factor from one axis to another, and the first axis.

    The channels stay, so the weights need no change.
    """
    rank = len(x.shape)
    for source, target in itertools.permutations([0, *range(2, rank)], 2):
        for factor in sorted(f for f in factors if f > 1 and x.shape[source] % f == 0):
            shape = list(x.shape)
            shape[source] //= factor
            shape[target] *= factor
            # The factor is the outer or the inner part of each axis: its step, and the rest's.
            takes = sorted({(shape[source], 1), (1, factor if shape[source] > 1 else 1)})
            puts = sorted({(x.shape[target], 1), (1, factor if x.shape[target] > 1 else 1)})
            for take, put in itertools.product(takes, puts):
                iterators = [
                    iterator("", factor, 2 * rank, (target, put[0]), (rank + source, take[0]))
                ]
                for axis, extent in enumerate(map(min, shape, x.shape)):
                    written, read = (
                        put[1] if axis == target else 1,
                        take[1] if axis == source else 1,
                    )
                    if extent > 1:
                        iterators.append(
                            iterator("", extent, 2 * rank, (axis, written), (rank + axis, read))
                        )
                yield source, Stage(tuple(shape), (x,), tuple(iterators), (0,) * 2 * rank, True)


def _programs(original: Stage) -> Stream[Stage]:
    """A move, the operator with or without one dilation, and a move to the original's shape."""
    x, w = original.operands
    given: dict[str, Any] = dict(original.attributes)
    factors = {2, x.shape[0], *given["dilations"]}
    for source, moved in _moves(x, factors):
        variants = [given]
        if source > 0 and (dilation := given["dilations"][source - 2]) > 1:
            spatial = len(x.shape) - 2
            dense = {
                name: [
                    -(-v // dilation) if i % spatial == source - 2 else v
                    for i, v in enumerate(given[name])
                ]
                for name in ("dilations", "pads")
            }
            variants.append(given | dense)
        for attributes in variants:
            kernel = convolution(original.operator, moved, w, **attributes)
            if min(kernel.shape) > 0 and math.prod(kernel.shape) == math.prod(original.shape):
                yield from (p for _, p in _moves(kernel, factors) if p.shape == original.shape)


def mutants(original: Stage) -> list[Stage]:
    """Short programs that agree with a convolution at most sampled positions, the closest first."""
    if original.operator == "MatMul":
        return []
    # No move touches the channels, so the same programs on one channel serve to screen them.
    x, w = (operand.shape for operand in original.operands)
    thin = convolution(
        original.operator,
        Input("x", (x[0], 1, *x[2:])),
        Input("w", (1, 1, *w[2:])),
        **dict(original.attributes) | {"group": 1},
    )
    field, random = Field(0), np.random.default_rng(0)
    at = [random.integers(0, size, _SAMPLES) for size in thin.shape]
    expected = field.values(thin, at)
    scored = [
        (np.mean(field.values(small, at) == expected), program)
        for small, program in zip(_programs(thin), _programs(original), strict=True)
    ]
    scored.sort(key=lambda entry: -entry[0])
    return [program for share, program in scored if share >= _LEAST_AGREEMENT]


def _hulls(regions: list[Region]) -> list[Box]:
    """Joins boxes that differ in one axis only, and fills in their gaps."""
    for axis in range(len(regions[0])):
        joined: dict[Region, frozenset[int]] = {}
        for region in regions:
            rest = region[:axis] + region[axis + 1 :]
            joined[rest] = joined.get(rest, frozenset()) | region[axis]
        regions = [(*rest[:axis], span, *rest[axis:]) for rest, span in joined.items()]
    return [tuple(range(min(span), max(span) + 1) for span in region) for region in regions]


def corrected(original: Stage, mutant: Stage) -> Stage | Patched | None:
    """The mutant, with the original's sums where they differ. None if that leaves little of it."""
    try:
        wrong = equivalence.differences(original, mutant, Field())
    except equivalence.TooManyBoxesError:
        return None
    if not wrong:
        return mutant
    boxes = _hulls(wrong)
    share = sum(math.prod(map(len, box)) for box in boxes) / math.prod(original.shape)
    if len(boxes) > _MOST_PATCHES or share > 1 - _LEAST_AGREEMENT:
        return None
    patches = []
    for box in boxes:
        starts = (span.start for span in box)
        offsets = tuple(
            a - b for a, b in itertools.zip_longest(original.offsets, starts, fillvalue=0)
        )
        cropped = original._replace(shape=tuple(map(len, box)), offsets=offsets)
        patch = next(derivation.derive(cropped, most_steps=0), None)
        if patch is None:
            return None
        patches.append((box, patch.program))
    return Patched(mutant, tuple(patches))
