"""Rules that give a stage other iterators and the same value. None knows of any operator."""

import math
from collections.abc import Iterator as Stream
from dataclasses import replace

from graphkiln._base.affine import Iterator
from graphkiln.search.expressions import Stage, Tensor, volume

_FACTORS = {2, 3}


def _with(stage: Stage, old: Iterator, *new: Iterator, start: int = 0) -> Stage:
    """Puts `new` in the place of `old`, from the point where that was `start`."""
    return stage._replace(
        iterators=(*(i for i in stage.iterators if i is not old), *new),
        offsets=tuple(o + start * s for o, s in zip(stage.offsets, old.steps, strict=True)),
    )


def live_range(stage: Stage, iterator: Iterator) -> tuple[float, float]:
    """Beyond these values the iterator meets only padding, whatever the others are."""
    first, last = -math.inf, math.inf
    for axis, (step, size) in enumerate(zip(iterator.steps, stage.sizes, strict=True)):
        if step:
            low, high = stage.reach(axis, [iterator])
            below, above = (high, size - 1 - low) if step > 0 else (size - 1 - low, high)
            first, last = max(first, -(below // abs(step))), min(last, above // abs(step))
    return first, last


def tighten(stage: Stage) -> Stage | None:
    """Drops the points in the padding, and gives the normal form that serves as a fingerprint.

    In it the first operand is read forwards. None if no point is left.
    """
    for old in stage.iterators:
        low, high = live_range(stage, old)
        first, last = int(max(low, 0)), int(min(high, old.extent - 1))
        if last < first:
            return None
        new = replace(old, extent=last - first + 1)
        if next(filter(None, old.steps[len(stage.shape) :]), 0) < 0:
            new, first = replace(new, steps=tuple(-step for step in old.steps)), last
        stage = _with(stage, old, *[new] * (new.extent > 1), start=first)
    return stage._replace(iterators=tuple(sorted(stage.iterators)))


def split(stage: Stage, old: Iterator, factor: int) -> Stage | None:
    """i = factor * i1 + i0. The bound is relaxed to a multiple, if padding hides the overhang."""
    if old.extent % factor and live_range(stage, old)[1] >= old.extent:
        return None
    steps = tuple(step * factor for step in old.steps)
    outer = Iterator(steps, -(-old.extent // factor), f"{old.name}1")
    return _with(stage, old, outer, Iterator(old.steps, factor, f"{old.name}0"))


def substitute(stage: Stage, old: Iterator, other: Iterator, times: int) -> Stage | None:
    """i' = i + times * j. The bounds are relaxed to a box, if padding hides what that adds."""
    first, last = live_range(stage, old)
    steps = tuple(b - times * a for a, b in zip(old.steps, other.steps, strict=True))
    spread = (sum(bool(steps[a]) for a in stage.axes(t)) for t in range(1 + len(stage.operands)))
    if first < 0 or last >= old.extent or max(spread) > 1:
        return None
    growth = times * (other.extent - 1)
    new = Iterator(old.steps, old.extent + abs(growth), f"{old.name}'")
    return _with(_with(stage, old, new, start=min(growth, 0)), other, replace(other, steps=steps))


def rewrites(stage: Stage) -> Stream[tuple[str, Stage]]:
    """Each way to apply a rule, in words and as its result."""
    for old in stage.iterators:
        # Where one step is a multiple of another, substitution cancels it, and splitting evens it.
        ratios = {
            (other, b // a)
            for other in stage.iterators
            for a, b in zip(old.steps, other.steps, strict=True)
            if other is not old and a and b and b % a == 0
        }
        tried = [
            (
                f"substitute {old.name}' = {old.name} {times:+}*{other.name}",
                substitute(stage, old, other, times),
            )
            for other, times in sorted(ratios)
        ]
        factors = _FACTORS | {abs(times) for _, times in ratios}
        tried += [
            (f"split {old.name} by {factor}", split(stage, old, factor))
            for factor in sorted(factors)
            if 1 < factor < old.extent
        ]
        for step, result in tried:
            if result is not None and (result := tighten(result)) is not None:
                yield step, result


def covers_once(stage: Stage, tensor: int) -> bool:
    """Whether the points and the elements of the result (0) or an operand pair off."""
    for axis in stage.axes(tensor):
        size = 1
        for step, extent in sorted((i.steps[axis], i.extent) for i in stage.iterators):
            if step not in (0, size):
                return False
            size *= extent if step else 1
        if size != stage.sizes[axis] or stage.offsets[axis]:
            return False
    return volume(stage.iterators) == math.prod(stage.sizes[a] for a in stage.axes(tensor))


def cancel(layout: Stage) -> Tensor:
    """A stage of one operand, or that operand if the stage only copies it."""
    rank, (operand,) = len(layout.shape), layout.operands
    alike = all(i.steps[:rank] == i.steps[rank:] for i in layout.iterators)
    copies = alike and layout.shape == operand.shape and covers_once(layout, 0)
    return operand if copies and covers_once(layout, 1) else layout


def merge(outer: Stage, inner: Stage) -> Tensor | None:
    """One stage for two of one operand each, if they walk the tensor between them alike."""
    before, after = len(inner.shape), len(outer.shape)
    sources = {(i.steps[:before], i.extent): i.steps[before:] for i in inner.iterators}
    keys = [(i.steps[after:], i.extent) for i in outer.iterators]
    if not (covers_once(inner, 0) and covers_once(outer, 1) and sources.keys() == set(keys)):
        return None
    iterators = tuple(
        replace(i, steps=i.steps[:after] + sources[key])
        for i, key in zip(outer.iterators, keys, strict=True)
    )
    offsets = outer.offsets[:after] + inner.offsets[before:]
    return cancel(outer._replace(operands=inner.operands, iterators=iterators, offsets=offsets))
