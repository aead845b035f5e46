"""Splits a stage into one of our kernels and the layout stages around it.

An iterator's role follows from the tensors that it indexes: the result and the input make it a
row, the result and the weights a column, both operands depth, and all three a group. A row and a
depth iterator that share an axis of the input may instead be a convolution's window.
"""

import math
from collections.abc import Iterator as Stream
from collections.abc import Sequence
from typing import NamedTuple

from graphkiln._base.affine import Iterator
from graphkiln.search import rules
from graphkiln.search.expressions import Stage, Tensor, convolution, product, volume

_RESULT, _INPUT, _WEIGHTS = range(3)
_ROLES = {(0, 1, 2): "groups", (0, 1): "rows", (0, 2): "columns", (1, 2): "depth"}


class Window(NamedTuple):
    output: Iterator
    tap: Iterator
    stride: int
    dilation: int
    input: Iterator  # runs over all that the window reads, short of its padding
    pads: tuple[int, int]


class Match(NamedTuple):
    """Roles for all iterators of a stage, or of an independent part of one."""

    stage: Stage
    groups: tuple[Iterator, ...]
    rows: tuple[Iterator, ...]
    columns: tuple[Iterator, ...]
    depth: tuple[Iterator, ...]
    windows: tuple[Window, ...]


def _role(stage: Stage, iterator: Iterator) -> str | None:
    return _ROLES.get(tuple(t for t in range(3) if any(iterator.steps[a] for a in stage.axes(t))))


def distance(stage: Stage) -> int:
    """How many iterators keep a stage from being a bare product: those that share an axis."""
    return sum(max(len(stage.along(axis)) - 1, 0) for axis in range(len(stage.offsets)))


def _window(stage: Stage, output: Iterator, tap: Iterator) -> Window | None:
    axis = next((a for a in stage.axes(_INPUT) if output.steps[a] and tap.steps[a]), None)
    if axis is None:
        return None
    unit = math.gcd(output.steps[axis], tap.steps[axis])
    stride, dilation = output.steps[axis] // unit, tap.steps[axis] // unit
    end = stride * (output.extent - 1) + dilation * (tap.extent - 1)
    low, high = stage.reach(axis, [output, tap])
    first, last = max(-(high // unit), 0), min((stage.sizes[axis] - 1 - low) // unit, end)
    steps = tuple(unit * (a == axis) for a in range(len(stage.offsets)))
    read = Iterator(steps, last - first + 1)
    return Window(output, tap, stride, dilation, read, (first, end - last))


def matches(part: Stage) -> Stream[Match]:
    """The ways to run a part in normal form: with no window, and with each possible one."""
    roles = {iterator: _role(part, iterator) for iterator in part.iterators}
    if None in roles.values() or len(roles) < len(part.iterators):
        return

    def match(*windows: Window) -> Match:
        taken = [i for window in windows for i in (window.output, window.tap)]
        free = [i for i in part.iterators if i not in taken]
        groups, rows, columns, depth = (
            tuple(i for i in free if roles[i] == role) for role in _ROLES.values()
        )
        return Match(part, groups, rows, columns, depth, windows)

    plain = match()
    for output in plain.rows:
        for tap in plain.depth:
            if (window := _window(part, output, tap)) and window.input.extent > 0:
                yield match(window)
    yield plain


def join(whole: Stage, parts: Sequence[Match]) -> Match:
    """One match from those of the independent parts of `whole`."""
    offsets = tuple(
        start + sum(part.stage.offsets[axis] - start for part in parts)
        for axis, start in enumerate(whole.offsets)
    )
    fields = (
        tuple(item for part in parts for item in part[i]) for i in range(1, len(Match._fields))
    )
    return Match(whole._replace(offsets=offsets), *fields)  # type: ignore[arg-type]


def _packed(axes: Sequence[Sequence[Iterator]], outside: range, first: bool) -> list[Iterator]:
    """Iterators between a tensor that has one axis per list of them, and the axes `outside`."""
    result = []
    for axis, members in enumerate(axes):
        for index, member in enumerate(members):
            own = tuple(volume(members[index + 1 :]) * (a == axis) for a in range(len(axes)))
            other = tuple(member.steps[a] for a in outside)
            result.append(Iterator(own + other if first else other + own, member.extent))
    return [iterator for iterator in result if iterator.extent > 1]


def build(match: Match) -> Stage:
    """The program: gather both operands, run the kernel, and sum its result into place."""
    stage, windows = match.stage, match.windows

    def in_memory_order(iterators: Sequence[Iterator], tensor: int) -> list[Iterator]:
        axes = list(stage.axes(tensor))
        if stage.is_image:
            axes.append(axes.pop(1))
        return sorted(iterators, key=lambda i: [abs(i.steps[a]) for a in axes], reverse=True)

    groups, rows, depth = (
        in_memory_order(role, _INPUT) for role in (match.groups, match.rows, match.depth)
    )
    columns = in_memory_order(match.columns, _RESULT)
    offsets = list(stage.offsets)
    for window in windows:
        offsets = [o + window.pads[0] * s for o, s in zip(offsets, window.input.steps, strict=True)]

    def gather(tensor: int, *axes: Sequence[Iterator]) -> Tensor:
        source = stage.axes(tensor)
        return rules.cancel(
            Stage(
                tuple(map(volume, axes)),
                (stage.operands[tensor - 1],),
                tuple(_packed(axes, source, True)),
                (0,) * len(axes) + tuple(offsets[a] for a in source),
                bool(windows) and tensor == _INPUT,
            )
        )

    if windows:
        kernel = convolution(
            "Conv",
            gather(_INPUT, rows, groups + depth, *([w.input] for w in windows)),
            gather(_WEIGHTS, groups + columns, depth, *([w.tap] for w in windows)),
            group=volume(groups),
            strides=[w.stride for w in windows],
            dilations=[w.dilation for w in windows],
            pads=[w.pads[side] for side in (0, 1) for w in windows],
        )
        result = [rows, groups + columns, *([w.output] for w in windows)]
    else:
        batch = [groups] if groups else []
        kernel = product(
            gather(_INPUT, *batch, rows, depth), gather(_WEIGHTS, *batch, depth, columns)
        )
        result = [*batch, rows, columns]
    scatter = Stage(
        stage.shape,
        (kernel,),
        tuple(_packed(result, stage.axes(_RESULT), False)),
        stage.offsets[: len(stage.shape)] + (0,) * len(result),
        stage.is_image,
    )
    return scatter if rules.cancel(scatter) is scatter else kernel
