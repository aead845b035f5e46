"""Finds how a graph's values can be spread over ranks.

A value is replicated (None), split along one axis, or a partial sum. A product with a weight
matrix starts a split, of its columns. The split flows on through every operator that treats the
slices alike, and ends as a partial sum in a product that contracts it. Any other operator gets its
operands whole, so every graph has a placement.
"""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from graphkiln._core import Graph, Node, Value
from graphkiln.distributed.graphs import fixed_values, operands


class Group:
    """Axes that are cut at the same fractions of their lengths: between `units` equal blocks.

    With 9 query heads and 3 key heads of 64, the axes of 576, 192, 9 and 3 have 3 units.
    """

    def __init__(self, units: int) -> None:
        self.units = units
        self.merged_into: Group | None = None

    @property
    def root(self) -> "Group":
        group = self
        while group.merged_into:
            group = group.merged_into
        return group


class Split(NamedTuple):
    axis: int
    size: int  # of the whole axis
    group: Group

    def bounds(self, ranks: int) -> tuple[int, ...]:
        """Where each rank's part starts, and where the last ends."""
        units = self.group.root.units
        return tuple(-(-units * rank // ranks) * self.size // units for rank in range(ranks + 1))

    def on(self, axis: int) -> "Split":
        return self._replace(axis=axis)


class Sum(enum.Enum):
    PARTIAL = enum.auto()


Placement: TypeAlias = Split | Sum | None


class Step(NamedTuple):
    """How a node takes its operands, and how that leaves its results."""

    takes: Sequence[Placement]
    gives: Placement
    assumed_axes: int = 0  # the leading axes that a Reshape must keep, which only a run can check


def same(a: Placement, b: Placement) -> bool:
    if isinstance(a, Split) and isinstance(b, Split):
        return a.axis == b.axis and a.group.root is b.group.root
    return a is b


def _ints(node: Node, index: int) -> list[int] | None:
    value = node.inputs[index] if index < len(node.inputs) else None
    return None if value is None or value.constant is None else value.constant.ravel().tolist()


def permutation(node: Node) -> list[int]:
    return list(node.attributes.get("perm") or reversed(range(len(node.inputs[0].shape))))


def _has_plain_target(node: Node) -> bool:
    """Whether a Reshape or Expand lists a known number of sizes, so that one can be replaced."""
    return [type(size) for size in node.inputs[1].shape or ()] == [int]


def _keeps_leading_axes(node: Node, leading: int, inputs: Sequence[Value]) -> bool:
    """Exporters spell a batch size with that of any input, which no rule can prove the same."""
    before, after = node.inputs[0].shape[:leading], node.outputs[0].shape[:leading]

    def respelt(axis: int) -> bool:
        free = not isinstance(before[axis], int) and not isinstance(after[axis], int)
        sizes = (size for x in inputs for size in (x.shape or ())[axis : axis + 1])
        return free and any(map(after[axis].equals_unless_zero, sizes))

    return len(before) == len(after) == leading and all(
        before[axis] == after[axis] or respelt(axis) for axis in range(leading)
    )


def implied_size(node: Node, inputs: Sequence[Value]) -> tuple[int, int] | None:
    """The axis and size of a Reshape's -1, where only the spelling of a batch size hides it."""
    before, after = node.inputs[0].shape, node.outputs[0].shape
    free = [axis for axis, size in enumerate(after or ()) if not isinstance(size, int)]
    if before is None or not free or not _has_plain_target(node):
        return None
    if not _keeps_leading_axes(node, free[-1], inputs):
        return None
    whole, rest = math.prod(before[free[-1] :]), math.prod(after[free[-1] + 1 :])
    return (free[-1], whole // rest) if isinstance(whole, int) and rest else None


class Placer:
    """`steps` has the nodes that work on parts, and `placed` the values that are not replicated."""

    def __init__(self, graph: Graph, ranks: int) -> None:
        self.steps: dict[Node, Step] = {}
        self.placed: dict[Value, Placement] = {}
        self._ranks = ranks
        self._inputs = graph.inputs
        self._made_whole: set[Value] = set()
        nodes = graph.nodes
        self._fixed = fixed_values(nodes)
        for node in nodes:
            if node.type != "Shape":  # which a part can tell too
                self._place(node)
        for value, (*_, optional, _, default) in zip(
            self._inputs, graph.signature()[0], strict=True
        ):
            if not optional and default is None and not value.is_output:
                self._place_input(value)

    def _place(self, node: Node) -> None:
        rule = _RULES.get(node.type)
        known = all(value.shape is not None for value in (*operands(node), *node.outputs))
        step = rule(self, node) if rule and known and node.outputs[0] not in self._fixed else None
        if step:
            step = step._replace(
                takes=[*step.takes, *[None] * (len(node.inputs) - len(step.takes))]
            )
            self.steps[node] = step
            self.placed.update(dict.fromkeys(node.outputs, step.gives))
        for index, value in enumerate(node.inputs):
            if value in self.placed and not (step and same(step.takes[index], self.placed[value])):
                self._make_whole(value)

    def _make_whole(self, value: Value) -> None:
        """A spelt-out normalization needs x * x whole, and then x. Gathering x serves both."""
        self._made_whole.add(value)
        node = value.producer
        if node is None or node.type not in _ELEMENTWISE or len(value.users) > 1:
            return
        sources = {x for x in operands(node) if x.shape != ()}
        if len(sources) == 1 and isinstance(self.placed.get(value), Split):
            del self.steps[node], self.placed[value]
            self._make_whole(sources.pop())

    def _place_input(self, value: Value) -> None:
        """An input that is only read in parts, such as a key cache, is fed in parts."""
        wanted = [
            self.steps[node].takes[index] if node in self.steps else None
            for node in value.users
            for index, operand in enumerate(node.inputs)
            if operand is not None and operand == value and node.type != "Shape"
        ]
        if wanted and all(isinstance(w, Split) and same(w, wanted[0]) for w in wanted):
            self.placed[value] = wanted[0]

    def _at_hand(self, value: Value | None) -> Placement:
        """Once a value has been made whole, going on with its parts only costs another trip."""
        return None if value is None or value in self._made_whole else self.placed.get(value)

    def _split(self, value: Value | None) -> Split | None:
        placement = self._at_hand(value)
        return placement if isinstance(placement, Split) else None

    def _refine(self, group: Group, units: int) -> bool:
        """Makes the blocks coarse enough for `units` too, unless a rank would get none."""
        common = math.gcd(group.root.units, units)
        if common >= self._ranks:
            group.root.units = common
        return common >= self._ranks

    def _start(self, node: Node, weights: int, axis: int) -> Step | None:
        """Splits a weight along `axis`, and with it the last axis of the result."""
        size = node.inputs[weights].shape[axis]
        if node.inputs[weights] not in self._fixed or not isinstance(size, int):
            return None
        split = Split(axis, size, Group(size))
        takes = [split if index == weights else None for index in range(len(node.inputs))]
        return (
            Step(takes, split.on(len(node.outputs[0].shape) - 1)) if size >= self._ranks else None
        )

    def _align(self, node: Node, lead: Split, axes: Sequence[int], gives: Placement) -> Step | None:
        """Cuts each operand like `lead` on its own axis. A negative one means that it has none."""
        takes: list[Placement] = []
        for value, axis in zip(node.inputs, axes, strict=True):
            own = self._split(value)
            own = own if own and own.axis == axis else None
            size = own.size if own else 1 if value is None or axis < 0 else value.shape[axis]
            if size not in (1, lead.size):
                return None
            takes.append(lead.on(axis) if size == lead.size else None)
            apart = own and own.group.root is not lead.group.root
            if own and apart and self._refine(lead.group, own.group.root.units):
                own.group.root.merged_into = lead.group.root
        return Step(takes, gives)

    def elementwise(self, node: Node) -> Step | None:
        held = [self._at_hand(value) for value in node.inputs]
        if Sum.PARTIAL in held:
            is_sum = node.type == "Add" and held[0] is held[1]
            return Step(held, Sum.PARTIAL) if is_sum else None
        rank = len(node.outputs[0].shape)
        for value, lead in zip(node.inputs, held, strict=True):
            if isinstance(lead, Split):
                from_end = lead.axis - len(value.shape)
                axes = [len(x.shape) + from_end if x is not None else -1 for x in node.inputs]
                return self._align(node, lead, axes, lead.on(rank + from_end))
        return None

    def product(self, node: Node) -> Step | None:
        ranks = [len(value.shape) for value in node.inputs]
        if min(ranks) < 2:
            return None
        splits = [self._split(value) for value in node.inputs]
        # Batch axes come first, since they need no exchange.
        leads = sorted((s.axis - ranks[side], side, s) for side, s in enumerate(splits) if s)
        if not leads:
            return self._start(node, 1, ranks[1] - 1)
        from_end, side, lead = leads[0]
        gives = lead.on(max(ranks) + from_end)
        if from_end < -2:
            return self._align(node, lead, [rank + from_end for rank in ranks], gives)
        if from_end == (-1, -2)[side]:
            return self._align(node, lead, [ranks[0] - 1, ranks[1] - 2], Sum.PARTIAL)
        return Step([lead, None] if side == 0 else [None, lead], gives)

    def lookup(self, node: Node) -> Step | None:
        """A table is split by columns, so every rank checks every index."""
        is_table = len(node.inputs[0].shape) == 2 and node.attributes.get("axis", 0) in (0, -2)
        return self._start(node, 0, 1) if is_table and node.inputs[0].dtype.kind == "f" else None

    def concat(self, node: Node) -> Step | None:
        lead = next(filter(None, map(self._split, node.inputs)), None)
        if not lead or node.attributes["axis"] % len(node.outputs[0].shape) == lead.axis:
            return None
        return self._align(node, lead, [lead.axis] * len(node.inputs), lead)

    def first_operand(self, node: Node) -> Step | None:
        split = self._split(node.inputs[0])
        axis = _NEW_AXIS[node.type](node, split.axis, len(node.inputs[0].shape)) if split else None
        return Step([split], split.on(axis)) if split and axis is not None else None

    def reshape(self, node: Node) -> Step | None:
        """Parts stay contiguous runs if the same number of elements comes before the axis."""
        split = self._split(node.inputs[0])
        if not split or not _has_plain_target(node):
            return None
        before, after = node.inputs[0].shape, node.outputs[0].shape
        for axis, size in enumerate(after):
            tails = math.prod(before[split.axis :]), math.prod(after[axis:])
            may_agree = axis == split.axis and not all(isinstance(tail, int) for tail in tails)
            heads = math.prod(before[: split.axis]), math.prod(after[:axis])
            is_proven = heads[0] == heads[1] or tails[0] == tails[1]
            fits = is_proven or (may_agree and _keeps_leading_axes(node, axis, self._inputs))
            if fits and isinstance(size, int) and size > 1 and self._refine(split.group, size):
                return Step([split], Split(axis, size, split.group), 0 if is_proven else axis)
        return None


def _unless_among(axis: int, rank: int, worked_on: Sequence[int] | None) -> int | None:
    return axis if worked_on and axis not in [each % rank for each in worked_on] else None


def _beside(default: int) -> Callable[[Node, int, int], int | None]:
    return lambda node, axis, rank: _unless_among(
        axis, rank, [node.attributes.get("axis", default)]
    )


def _unsqueezed(node: Node, axis: int, rank: int) -> int | None:
    added, total = _ints(node, 1), len(node.outputs[0].shape)
    return [i for i in range(total) if _unless_among(i, total, added) == i][axis] if added else None


def _reduced(node: Node, axis: int, rank: int) -> int | None:
    axes = _ints(node, 1)
    if not axes or _unless_among(axis, rank, axes) is None:
        return None
    kept = len(node.outputs[0].shape) == rank
    return axis if kept else axis - len({x % rank for x in axes if x % rank < axis})


def _expanded(node: Node, axis: int, rank: int) -> int | None:
    return axis + len(node.outputs[0].shape) - rank if _has_plain_target(node) else None


def _normalized(node: Node, axis: int, rank: int) -> int | None:
    shared = all(len(weights.shape) < rank - axis for weights in list(operands(node))[1:])
    return axis if shared and axis < node.attributes.get("axis", -1) % rank else None


# Where an axis of the first operand ends up, or None if the operator mixes its slices.
_NEW_AXIS: dict[str, Callable[[Node, int, int], int | None]] = {
    "Transpose": lambda node, axis, _: permutation(node).index(axis),
    "Slice": lambda node, axis, rank: _unless_among(axis, rank, _ints(node, 3)),
    "Unsqueeze": _unsqueezed,
    "Expand": _expanded,
    "Split": _beside(0),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _beside(-1)),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _normalized),
    **dict.fromkeys(("Squeeze", "ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2"), _reduced),
}
_ELEMENTWISE = (
    *("Abs", "Add", "And", "Cast", "Clip", "Cos", "Div", "Elu", "Equal", "Erf", "Exp", "Gelu"),
    *("Greater", "HardSigmoid", "HardSwish", "Identity", "IsInf", "IsNaN", "LeakyRelu", "Less"),
    *("Log", "Max", "Min", "Mish", "Mul", "Neg", "Not", "Or", "Pow", "PRelu", "Reciprocal"),
    *("Relu", "Selu", "Sigmoid", "Sin", "Softplus", "Sqrt", "Sub", "Swish", "Tanh", "Where"),
)
_RULES: dict[str, Callable[[Any, Node], Step | None]] = {
    **dict.fromkeys(_ELEMENTWISE, Placer.elementwise),
    **dict.fromkeys(_NEW_AXIS, Placer.first_operand),
    "MatMul": Placer.product,
    "Gather": Placer.lookup,
    "Concat": Placer.concat,
    "Reshape": Placer.reshape,
}
