"""Linear operators as sums over affine indices of padded tensors.

A stage adds the product of its operands to its result at each point of a box of iterators. Every
index is affine in the iterators, and a point that falls outside any tensor adds nothing.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from graphkiln._base.affine import AFFINE_SUM, Iterator

Ints: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[range, ...]

WEIGHTS_FIRST = "weights_first"


class Input(NamedTuple):
    name: str
    shape: Ints
    is_image: bool = False  # it is best stored with axis 1 innermost


class Stage(NamedTuple):
    """No iterator indexes two axes of one tensor."""

    shape: Ints
    operands: tuple["Tensor", ...]
    iterators: tuple[Iterator, ...]
    offsets: Ints  # the constant in each axis's index
    is_image: bool = False
    operator: str = AFFINE_SUM  # what computes it
    attributes: tuple[tuple[str, int | Ints], ...] = ()

    @property
    def sizes(self) -> Ints:
        return sum((operand.shape for operand in self.operands), self.shape)

    def axes(self, tensor: int) -> range:
        """The place among all axes of the result (0) or of an operand (1 or 2)."""
        ranks = [len(self.shape), *(len(operand.shape) for operand in self.operands)]
        return range(sum(ranks[:tensor]), sum(ranks[: tensor + 1]))

    def along(self, axis: int) -> list[int]:
        """The numbers of the iterators that index an axis."""
        return [i for i, iterator in enumerate(self.iterators) if iterator.steps[axis]]

    def reach(self, axis: int, without: Sequence[Iterator] = ()) -> tuple[int, int]:
        """The least and the greatest index of an axis, with some iterators held at zero."""
        free = (i for i in self.iterators if not any(i is held for held in without))
        spans = [i.steps[axis] * (i.extent - 1) for i in free]
        start = self.offsets[axis]
        return start + sum(s for s in spans if s < 0), start + sum(s for s in spans if s > 0)


class Patched(NamedTuple):
    """`main`, except in some boxes."""

    main: Stage
    patches: tuple[tuple[Box, Stage], ...]

    @property
    def shape(self) -> Ints:
        return self.main.shape

    @property
    def is_image(self) -> bool:
        return self.main.is_image


Tensor: TypeAlias = Input | Stage | Patched


def volume(iterators: Iterable[Iterator]) -> int:
    return math.prod(iterator.extent for iterator in iterators)


def iterator(name: str, extent: int, axes: int, *terms: tuple[int, int]) -> Iterator:
    """One with a coefficient in a few of `axes` axes. `terms` are pairs of axis and coefficient."""
    return Iterator(tuple(dict(terms).get(axis, 0) for axis in range(axes)), extent, name)


def convolution(operator: str, x: Tensor, w: Tensor, **attributes: Any) -> Stage:
    """Conv or ConvTranspose, with explicit padding."""
    rank, spatial = len(x.shape), len(x.shape) - 2
    groups = attributes.get("group", 1)
    strides, dilations = (attributes.get(n) or (1,) * spatial for n in ("strides", "dilations"))
    pads = attributes.get("pads") or (0,) * 2 * spatial
    extra = attributes.get("output_padding") or (0,) * spatial
    forward = operator == "Conv"
    # Transposing a convolution only swaps the tensor that is written with the one that is read.
    coarse, fine, taps = (0, rank, 2 * rank) if forward else (rank, 0, 2 * rank)
    outer, inner = w.shape[0] // groups, w.shape[1]
    terms: list[tuple[Any, ...]] = [
        ("n", x.shape[0], (0, 1), (rank, 1)),
        ("g", groups, (coarse + 1, outer), (fine + 1, inner), (taps, outer)),
        ("f" if forward else "c", outer, (coarse + 1, 1), (taps, 1)),
        ("c" if forward else "f", inner, (fine + 1, 1), (taps + 1, 1)),
    ]
    shape, offsets = [x.shape[0], groups * (outer if forward else inner)], [0] * 3 * rank
    for i, axis in enumerate(range(2, rank)):
        name = "dhw"[i - spatial]
        span = dilations[i] * (w.shape[axis] - 1) + 1 - pads[i] - pads[spatial + i]
        steps = (x.shape[axis] - span) // strides[i] + 1 if forward else x.shape[axis]
        shape.append(steps if forward else (steps - 1) * strides[i] + span + extra[i])
        offsets[fine + axis] = -pads[i]
        terms.append((name, steps, (coarse + axis, 1), (fine + axis, strides[i])))
        terms.append((f"k{name}", w.shape[axis], (fine + axis, dilations[i]), (taps + axis, 1)))
    stated = {"group": groups, "strides": tuple(strides), "dilations": tuple(dilations)}
    stated |= {"pads": tuple(pads)} | ({} if forward else {"output_padding": tuple(extra)})
    iterators = tuple(iterator(t[0], t[1], 3 * rank, *t[2:]) for t in terms if t[1] != 1)
    return Stage(
        tuple(shape), (x, w), iterators, tuple(offsets), True, operator, tuple(stated.items())
    )


def product(a: Tensor, b: Tensor) -> Stage:
    """MatMul of tensors with at least two axes each. An Einsum is imported as these."""
    rank = max(len(a.shape), len(b.shape))
    a_end, b_end = rank + len(a.shape), rank + len(a.shape) + len(b.shape)
    iterators = [
        iterator("m", a.shape[-2], b_end, (rank - 2, 1), (a_end - 2, 1)),
        iterator("n", b.shape[-1], b_end, (rank - 1, 1), (b_end - 1, 1)),
        iterator("k", a.shape[-1], b_end, (a_end - 1, 1), (b_end - 2, 1)),
    ]
    shape = [a.shape[-2], b.shape[-1]]
    for back in range(3, rank + 1):
        pairs = ((a, a_end), (b, b_end))
        sizes = {end - back: t.shape[-back] for t, end in pairs if len(t.shape) >= back}
        wide = {axis: size for axis, size in sizes.items() if size > 1}
        shape.insert(0, max(wide.values(), default=1))
        terms = [(axis, 1) for axis in (rank - back, *wide)]
        iterators.append(iterator(f"b{rank - back}", shape[0], b_end, *terms))
    kept = tuple(i for i in iterators if i.extent != 1)
    return Stage(tuple(shape), (a, b), kept, (0,) * b_end, False, "MatMul")


def product_from_the_left(x: Tensor, w: Tensor) -> Stage:
    """MatMul(w, x), with the operands in the order that every other stage has them."""
    stage = product(w, x)
    order = [*stage.axes(0), *stage.axes(2), *stage.axes(1)]
    iterators = tuple(replace(i, steps=tuple(i.steps[a] for a in order)) for i in stage.iterators)
    return stage._replace(operands=(x, w), iterators=iterators, attributes=((WEIGHTS_FIRST, 1),))


def kernel_of(stage: Stage) -> Stage:
    """The product or convolution inside a program's layout stages."""
    inner = stage.operands[0]
    return kernel_of(inner) if stage.operator == AFFINE_SUM and isinstance(inner, Stage) else stage


def describe(tensor: Tensor) -> str:
    """A program on one line, such as `MatMul(AffineSum(x[1,8,4,4])[16,8], w[8,2])[16,2]`."""
    if isinstance(tensor, Patched):
        boxes = (",".join(f"{r.start}:{r.stop}" for r in box) for box, _ in tensor.patches)
        return f"{describe(tensor.main)}, corrected at [{'] and ['.join(boxes)}]"
    sizes = f"[{','.join(map(str, tensor.shape))}]"
    if isinstance(tensor, Input):
        return tensor.name + sizes
    parts = [describe(operand) for operand in tensor.operands]
    for name, value in tensor.attributes:
        values = value if isinstance(value, tuple) else (value,)
        if set(values) != {1 if name in ("group", "strides", "dilations") else 0} or "tile" in name:
            parts.append(f"{name}={','.join(map(str, values))}")
    return f"{tensor.operator.rpartition('.')[2]}({', '.join(parts)}){sizes}"
