"""Turns programs into nodes of a graph."""

from typing import Any

import numpy as np

from graphkiln._base.affine import AFFINE_SUM
from graphkiln._core import Graph, Node, Value
from graphkiln.loading import from_graph
from graphkiln.search import equivalence, rules
from graphkiln.search.expressions import WEIGHTS_FIRST, Box, Input, Patched, Stage, Tensor

_POINTWISE = {"Relu", "LeakyRelu", "Clip", "Sigmoid", "Tanh", "Gelu", "PRelu", "Add", "Mul"}


def add_stage(graph: Graph, stage: Stage, *operands: Value, name: str = "") -> Value:
    attributes: dict[str, Any] = {
        key: list(value) if isinstance(value, tuple) else value for key, value in stage.attributes
    }
    if attributes.pop(WEIGHTS_FIRST, 0):
        operands = operands[::-1]
    if stage.operator == AFFINE_SUM:
        # A last iterator of one step keeps the list from being empty.
        rows = [[*(i.steps[a] for i in stage.iterators), 0, o] for a, o in enumerate(stage.offsets)]
        attributes = {
            "extents": [*(iterator.extent for iterator in stage.iterators), 1],
            "sizes": list(stage.shape),
            "writes": [number for axis in stage.axes(0) for number in rows[axis]],
            "reads": [number for axis in stage.axes(1) for number in rows[axis]],
            "writes_image": int(stage.is_image),
            "reads_image": int(stage.operands[0].is_image),
        }
    result: Value = graph.add(stage.operator, *operands, name=name, **attributes)
    return result


class Weights:
    """A node's weights in the layouts that programs ask for. The engine folds each once."""

    def __init__(self, original: Value) -> None:
        self._original = original
        self._keeper = Graph()
        self._folded: dict[Stage, Value] = {}

    def laid_out(self, graph: Graph, tensor: Tensor) -> Value:
        return graph.constant(self._value(tensor))

    def has_gaps_in(self, program: Tensor) -> bool:
        """Whether a program may multiply inputs by zeros that stand for no weight."""
        if isinstance(program, Patched):
            return any(map(self.has_gaps_in, (program.main, *(p for _, p in program.patches))))
        if isinstance(program, Input):
            return False
        if program.operator == AFFINE_SUM:
            return self.has_gaps_in(program.operands[0])
        laid_out = program.operands[1]
        return isinstance(laid_out, Stage) and not self._value(laid_out).constant.all()

    def _value(self, tensor: Tensor) -> Value:
        if not isinstance(tensor, Stage):
            return self._original
        if tensor not in self._folded:
            fold = Graph()
            fold.set_outputs({"w": add_stage(fold, tensor, fold.constant(self._original))})
            self._folded[tensor] = self._keeper.constant(
                from_graph(fold, optimize=False).run({})["w"]
            )
        return self._folded[tensor]


class Emitter:
    """Adds programs to one graph, and merges the layout stages where one follows another."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._rearranged: dict[Value, Stage] = {}

    def add_instead(
        self,
        original: Stage,
        program: Tensor,
        x: Value,
        weights: Weights,
        bias: Value | None,
        name: str = "",
    ) -> Value:
        """As `add`, for a program that equals `original` on finite inputs.

        Zero times an infinity or NaN would take it to outputs whose windows miss it. Where that can
        happen, such an input goes through the original.
        """
        graph, y = self._graph, self.add(program, x, weights, bias, name)
        if not weights.has_gaps_in(program):
            return y
        # A body's operands are row-major, so images cross into it channel-last.
        axes = list(range(len(original.operands[0].shape)))
        order = [0, *axes[2:], 1] if original.operands[0].is_image else None
        back = [0, axes[-1], *axes[1:-1]] if order else None

        def turned(graph: Graph, value: Value, order: list[int] | None) -> Any:
            return graph.add("Transpose", value, perm=order) if order else value

        operands = {"x": turned(graph, x, order), "y": turned(graph, y, order)}
        again, keep = Graph(), Graph()
        for body in (again, keep):
            for key, value in operands.items():
                body.add_input(key, np.dtype("float32"), value.shape)
        exact = Emitter(again).add(
            original,
            turned(again, again.inputs[0], back),
            weights,
            bias and again.constant(bias),
            name,
        )
        again.set_outputs({"y": turned(again, exact, order)})
        keep.set_outputs({"y": keep.inputs[1]})
        total = graph.add("ReduceSum", x, np.array(axes), keepdims=0, name=name)
        is_special = graph.add("IsNaN", graph.add("Sub", total, total, name=name), name=name)
        chosen = graph.add(
            "If",
            is_special,
            *operands.values(),
            name=name,
            then_branch=again,
            else_branch=keep,
            captures=2,
        )
        result: Value = turned(graph, chosen, back)
        return result

    def add(
        self, tensor: Tensor, x: Value, weights: Weights, bias: Value | None, name: str = ""
    ) -> Value:
        """The value of a program on `x`, plus a bias per channel."""
        graph = self._graph
        if isinstance(tensor, Input):
            return x
        if isinstance(tensor, Patched):
            result = self.add(tensor.main, x, weights, None, name)
            for box, patch in tensor.patches:
                result = self._paste(result, self.add(patch, x, weights, None, name), box)
        elif tensor.operator != AFFINE_SUM:
            operand = self.add(tensor.operands[0], x, weights, None, name)
            rest = [weights.laid_out(graph, tensor.operands[1]), *([bias] if bias else [])]
            return add_stage(graph, tensor, operand, *rest, name=name)
        else:
            operand = self.add(tensor.operands[0], x, weights, None, name)
            result = self._merged(tensor, operand) or self._layout(tensor, operand, name)
        if bias is not None:
            shape = np.array([-1] + [1] * (len(tensor.shape) - 2))
            column = graph.constant(bias.constant.reshape(shape))
            result = graph.add("Add", result, column, name=name)
        return result

    def _layout(self, stage: Stage, operand: Value, name: str = "") -> Value:
        result = add_stage(self._graph, stage, operand, name=name)
        if rules.covers_once(stage, 0) and rules.covers_once(stage, 1):
            self._rearranged[result] = stage
        return result

    def _merged(self, outer: Stage, value: Value) -> Value | None:
        """Moves an earlier rearrangement of pixels past bias and activation, and into `outer`."""
        chain: list[Node] = []
        while value not in self._rearranged:
            node = value.producer
            if node is None or len(value.users) > 1 or not _treats_pixels_alike(node):
                return None
            chain.append(node)
            value = node.inputs[0]
        inner = self._rearranged[value]
        rank = len(inner.shape)
        keeps_channels = len(inner.operands[0].shape) == rank > 1 and all(
            i.steps[1] == i.steps[rank + 1] for i in inner.iterators
        )
        merged = rules.merge(outer, inner) if keeps_channels else None
        if merged is None or value.producer is None:
            return None
        rest = None if merged is inner.operands[0] or not isinstance(merged, Stage) else merged
        if not equivalence.is_merger(outer, inner, rest):
            return None
        value = value.producer.inputs[0]
        for node in reversed(chain):
            value = self._graph.add(node.type, value, *node.inputs[1:], **node.attributes)
        return value if rest is None else self._layout(rest, value)

    def _paste(self, whole: Value, patch: Value, box: Box, axis: int = 0) -> Value:
        if axis == len(box):
            return patch
        span, size = box[axis], whole.shape[axis]
        if len(span) == size:
            return self._paste(whole, patch, box, axis + 1)

        def part(start: int, stop: int) -> Any:
            return self._graph.add("Slice", whole, *np.array([[start], [stop], [axis]]))

        pieces = [part(0, span.start)] if span.start else []
        pieces.append(self._paste(part(span.start, span.stop), patch, box, axis + 1))
        pieces += [part(span.stop, size)] if span.stop < size else []
        result: Value = self._graph.add("Concat", *pieces, axis=axis)
        return result


def _treats_pixels_alike(node: Node) -> bool:
    if node.type not in _POINTWISE or node.inputs[0].shape != node.outputs[0].shape:
        return False
    rank = len(node.inputs[0].shape or ())
    others = [value.constant for value in node.inputs[1:] if value is not None]
    return all(
        array is not None
        and all(size == 1 or axis == 1 for axis, size in enumerate(array.shape, rank - array.ndim))
        for array in others
    )
