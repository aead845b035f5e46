"""Derives other programs for a stage, after EinNet.

Parts of a stage that share no axis, such as height and width, are explored one by one. Their
matches are then combined, so the work adds up over the parts where it would otherwise multiply.
"""

import heapq
import itertools
import math
from collections.abc import Iterator as Stream
from collections.abc import Sequence
from typing import NamedTuple

from graphkiln._base.affine import independent_parts
from graphkiln.search import matching, rules
from graphkiln.search.expressions import Stage, volume

_MOST_STATES = 200
_MOST_WASTE = 2  # products per part, against the match that has fewest
_MOST_MATCHES = 32
# A rough machine, which only decides what is timed first. Costs are in multiply-adds.
_LANES, _MOVE_COST, _WEIGHT_COST, _TRANSFORM_COST = 16, 12, 12, 24


class Derivation(NamedTuple):
    program: Stage
    steps: tuple[str, ...]
    estimate: float


class _Sizes(NamedTuple):
    groups: int
    rows: int
    columns: int
    channels: int
    read: int  # pixels
    written: int


class _Option(NamedTuple):
    """A part's match, and its factors in the sizes of the kernel."""

    match: matching.Match
    steps: tuple[str, ...]
    windows: tuple[tuple[int, int, int], ...]  # taps, stride and dilation
    sizes: _Sizes

    @property
    def products(self) -> int:
        return volume(self.match.stage.iterators)

    @property
    def traffic(self) -> int:
        return self.sizes.read * self.sizes.channels + self.sizes.written * self.sizes.columns

    def covers(self, other: "_Option") -> bool:
        """Whether it has the same kind of kernel, and nothing in it is larger."""
        return self.windows == other.windows and all(
            map(int.__le__, self.sizes[2:], other.sizes[2:])
        )


def _explore(part: Stage, most_steps: int) -> Stream[tuple[Stage, tuple[str, ...]]]:
    """Each form of a part once, those nearest to a kernel first."""
    seen = {(part.iterators, part.offsets)}
    queue: list[tuple[int, tuple[str, ...], int, Stage]] = [(0, (), 0, part)]
    for _ in range(_MOST_STATES):
        if not queue:
            return
        _, steps, _, stage = heapq.heappop(queue)
        yield stage, steps
        for step, result in rules.rewrites(stage) if len(steps) < most_steps else ():
            if (fingerprint := (result.iterators, result.offsets)) not in seen:
                seen.add(fingerprint)
                rank = len(steps) + 1 + matching.distance(result)
                heapq.heappush(queue, (rank, (*steps, step), len(seen), result))


def _options(part: Stage, most_steps: int) -> list[_Option]:
    """A part's matches, without those that another beats or equals in every size."""
    found = []
    for stage, steps in _explore(part, most_steps):
        for match in matching.matches(stage):
            windows = tuple((w.tap.extent, w.stride, w.dilation) for w in match.windows)
            pixels = ([w.input for w in match.windows], [w.output for w in match.windows])
            groups, rows, columns, channels, read, written = map(volume, (*match[1:5], *pixels))
            sizes = _Sizes(groups, rows, columns, channels, rows * read, rows * written)
            found.append(_Option(match, steps, windows, sizes))
    found.sort(key=lambda option: (option.products, len(option.steps), option.sizes))
    kept: list[_Option] = []
    for option in found:
        is_lean = option.products <= _MOST_WASTE * found[0].products
        if is_lean and option.sizes.groups <= found[0].sizes.groups:
            kept += [] if any(other.covers(option) for other in kept) else [option]
    return sorted(kept, key=lambda option: (bool(option.steps), option.traffic))[:_MOST_MATCHES]


def _estimate(options: Sequence[_Option]) -> float:
    groups, rows, columns, channels, read, written = map(
        math.prod, zip((1,) * 6, *(option.sizes for option in options), strict=True)
    )
    windows = [window for option in options for window in option.windows]
    columns, wide = (-(-size // _LANES) * _LANES for size in (columns, channels))
    cost: float = math.prod(w[0] for w in windows) * channels * columns * (written + _WEIGHT_COST)
    if windows == [(3, 1, 1)] * 2 and groups == 1:
        sides = [w.output.extent for option in options for w in option.match.windows]
        for tile in (2, 4):
            patches = rows * math.prod(-(-side // tile) for side in sides)
            transforms = patches * (wide + columns) * _TRANSFORM_COST
            products = channels * columns * (patches + _WEIGHT_COST)
            cost = min(cost, (tile + 2) ** 2 * (products + transforms))
    return float(groups * (cost + _MOVE_COST * 2 * (read * wide + written * columns)))


def derive(stage: Stage, most_steps: int = 3) -> Stream[Derivation]:
    """Programs equal to a stage of two operands, the likeliest to be fast first.

    `most_steps` limits the rules applied to each part.
    """
    whole = rules.tighten(stage)
    if whole is None:
        return
    parts = sorted(
        map(sorted, independent_parts(whole.iterators)), key=lambda p: p[-1], reverse=True
    )
    options = [_options(whole._replace(iterators=tuple(part)), most_steps) for part in parts]
    ranked = [(_estimate(chosen), chosen) for chosen in itertools.product(*options)]
    ranked.sort(key=lambda entry: (entry[0], sum(len(option.steps) for option in entry[1])))
    for estimate, chosen in ranked:
        match = matching.join(whole, [option.match for option in chosen])
        steps = tuple(step for option in chosen for step in option.steps)
        yield Derivation(matching.build(match), steps, estimate)
