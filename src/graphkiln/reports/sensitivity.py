"""How far results move when their operands are nudged, which bounds what rounding can explain."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from graphkiln._core import Graph
from graphkiln.benchmark.accuracy import error
from graphkiln.errors import Error
from graphkiln.loading import from_graph
from graphkiln.reports.references import Values

# Well above float32's rounding, so that it tips whatever rounding can tip, and below any tolerance.
NUDGE = 1e-5
_NARROW_STEPS = {"float16": 2**-10, "bfloat16": 2**-7}
# An error up to this many times the nudge's effect counts as rounding.
MARGIN = 3
# Seeds and directions. A number at the edge of a quantization step crosses it in one of each pair.
_TRIALS = ((0, 1), (0, -1), (1, 1), (1, -1))
# Scales, biases and norms' weights are nudged, but no copy is made of a large matrix.
_LARGEST_CONSTANT = 1 << 16
# Their constants decide shapes.
_EXACT = ("Resize", "Range")
# The largest difference misses a fault that is one step everywhere; the sum, one in a few places.
_NORMS = (math.inf, 2)


def _nudged(value: Any, random: np.random.Generator, direction: int) -> Any:
    if not isinstance(value, np.ndarray) or "float" not in value.dtype.name or value.itemsize < 2:
        return value
    wide = value.astype(np.promote_types(value.dtype, np.float32), copy=False)
    with np.errstate(all="ignore"):
        if not (np.nan_to_num(wide * 256 % 1) > 0).any():  # Counts, masks and exponents are exact.
            return value
        step = direction * _NARROW_STEPS.get(value.dtype.name, NUDGE)
        up = random.integers(0, 2, value.shape, bool)
        moved = np.where(up, wide * (1 + step), wide * (1 - step)).astype(value.dtype)
        return np.where(np.isfinite(moved), moved, value)


def _nudged_runs(graph: Graph, feeds: Values, threads: int) -> Iterator[Values]:
    for seed, direction in _TRIALS:
        random, copy = np.random.default_rng(seed), graph.copy()
        for value in dict.fromkeys(v for node in copy.nodes for v in node.inputs if v):
            constant = value.constant
            if not isinstance(constant, np.ndarray) or constant.size > _LARGEST_CONSTANT:
                continue
            moved = _nudged(constant, random, direction)
            if moved is not constant and not any(user.type in _EXACT for user in value.users):
                copy.replace(value, copy.constant(moved))
        moved_feeds = {name: _nudged(value, random, direction) for name, value in feeds.items()}
        try:
            yield from_graph(copy, threads=threads, optimize=False).run(moved_feeds)
        except Error:  # A nudge has changed a shape.
            continue


def unexplained(
    graph: Graph,
    feeds: Values,
    actual: Values,
    expected: Values,
    threads: int,
    still: Values | None,
) -> tuple[list[str], dict[str, float]]:
    """The outputs whose error rounding does not explain, and how far a nudge moves each output.

    `graph` runs unoptimized, and only as often as it takes to explain them all. `still` is what
    it gives without a nudge, if that is known. Another engine's results would not do, since a fault
    of the unoptimized graph would then pass for the nudge's effect.
    """
    left = {
        name: [error(actual[name], expected[name], norm) for norm in _NORMS] for name in expected
    }
    noise = dict.fromkeys(left, 0.0)
    still = still or from_graph(graph, threads=threads, optimize=False).run(feeds)
    for results in _nudged_runs(graph, feeds, threads):
        for name, errors in list(left.items()):
            moves = [error(results[name], still[name], norm) for norm in _NORMS]
            if math.isfinite(moves[0]):
                noise[name] = max(noise[name], moves[0])
                if all(e <= MARGIN * move for e, move in zip(errors, moves, strict=True)):
                    del left[name]
        if not left:
            break
    return list(left), noise
