"""Rewrites a graph into one rank's share of a tensor-parallel run."""

import itertools
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from graphkiln._core import Graph, Node, Value
from graphkiln.distributed.graphs import is_random, named_outputs, unused_name
from graphkiln.distributed.placements import (
    Placement,
    Placer,
    Split,
    Step,
    Sum,
    implied_size,
    permutation,
    same,
)
from graphkiln.distributed.plan import Cut


def divide(graph: Graph, rank: int, ranks: int) -> tuple[dict[str, Cut], dict[str, Cut]]:
    """Edits the graph. Returns the inputs that it now takes in parts, and the same of outputs."""
    _state_implied_sizes(graph)
    return _Divider(graph, rank, ranks).run()


def _with_sizes(graph: Graph, shape: Value, sizes: Mapping[int, int]) -> Value:
    """A copy of a shape tensor with some elements replaced."""
    if not any(0 <= i < shape.shape[0] for i in sizes):
        return shape
    pieces = [
        np.array([sizes[i]], np.int64) if i in sizes else graph.add("Slice", shape, [i], [i + 1])
        for i in range(shape.shape[0])
    ]
    result: Value = graph.add("Concat", *pieces, axis=0)
    return result


def _state_implied_sizes(graph: Graph) -> None:
    """The number of heads must be known, to share them out. A run still checks it."""
    inputs = graph.inputs
    for node in graph.nodes:
        if node.type == "Reshape" and (found := implied_size(node, inputs)):
            node.set_input(1, _with_sizes(graph, node.inputs[1], dict([found])))
    graph.tidy()


class _Divider:
    """Adds a twin for each node that works on parts. The originals fall out of use."""

    def __init__(self, graph: Graph, rank: int, ranks: int) -> None:
        self._graph, self._rank, self._ranks = graph, rank, ranks
        placer = Placer(graph, ranks)
        self._steps, self._placed = placer.steps, placer.placed
        self._local: dict[Value, Value] = {}  # what this rank computes in place of a value
        self._whole: dict[Value, Value] = {}
        self._checks: dict[object, Value] = {}  # by the sizes that they compare

    def run(self) -> tuple[dict[str, Cut], dict[str, Cut]]:
        graph = self._graph
        nodes, outputs = graph.nodes, named_outputs(graph)
        inputs = zip(graph.inputs, graph.signature()[0], strict=True)
        replaced = {value: row for value, row in inputs if value in self._placed}
        input_cuts = {row[0]: self._add_input(v, row[0], row[5]) for v, row in replaced.items()}
        for node in nodes:
            self._rewrite(node)
        output_cuts = {}
        for name, value in outputs.items():
            if isinstance(split := self._placed.get(value), Split):
                output_cuts[name] = Cut(name, split.axis, split.bounds(self._ranks))
            outputs[name] = self._as(value, split if name in output_cuts else None)
        for number, check in enumerate(self._checks.values()):
            outputs[unused_name(graph, f"check {number}")] = check
        graph.set_outputs(outputs)
        for value in replaced:
            graph.remove_input(value)
        graph.tidy()
        return input_cuts, output_cuts

    def _extent(self, split: Split) -> tuple[int, int]:
        bounds = split.bounds(self._ranks)
        return bounds[self._rank], bounds[self._rank + 1]

    def _length(self, split: Split) -> int:
        start, stop = self._extent(split)
        return stop - start

    def _add_input(self, value: Value, name: str, declared: list[Any]) -> Cut:
        split = self._placed[value]
        assert isinstance(split, Split)
        cut = Cut(unused_name(self._graph, f"{name} (part)"), split.axis, split.bounds(self._ranks))
        declared[split.axis] = self._length(split)
        self._local[value] = self._graph.add_input(cut.name, value.dtype, declared)
        return cut

    def _rewrite(self, node: Node) -> None:
        if node in self._steps:
            self._local.update(zip(node.outputs, self._twin(node, self._steps[node]), strict=True))
        elif node.type == "Shape" and node.inputs[0] in self._placed:
            self._local[node.outputs[0]] = self._shape_of_whole(node)
        else:
            for index, value in enumerate(node.inputs):
                if value is not None and value in self._local:
                    node.set_input(index, self._as(value, None))
            if is_random(node):
                for value in node.outputs:
                    self._local[value] = self._graph.add("Broadcast", value, name=value.name)

    def _twin(self, node: Node, step: Step) -> list[Value]:
        graph = self._graph
        pairs = zip(node.inputs, step.takes, strict=True)
        inputs = [None if value is None else self._as(value, taken) for value, taken in pairs]
        if node.type in ("Reshape", "Expand"):
            assert isinstance(step.gives, Split) and inputs[1] is not None
            shape = node.outputs[0].shape
            # Every known size is spelt out, since a 0 would copy the length of a part.
            sizes = {i: size for i, size in enumerate(shape) if isinstance(size, int) and size}
            sizes = sizes if node.type == "Reshape" else {}
            sizes[step.gives.axis - len(shape) + inputs[1].shape[0]] = self._length(step.gives)
            inputs[1] = _with_sizes(graph, inputs[1], sizes)
        name, count = node.outputs[0].name, len(node.outputs)
        results: list[Value] = graph.add(
            node.type, *inputs, outputs=count, name=name, **node.attributes
        )
        if step.assumed_axes:
            assert inputs[0] is not None
            self._check_leading_sizes(node, inputs[0], results[0], step.assumed_axes)
        return results

    def _check_leading_sizes(self, node: Node, before: Value, after: Value, axes: int) -> None:
        """Adds an output that cannot be bound unless both have as many elements in these axes."""
        graph = self._graph
        sizes = node.inputs[0].shape[:axes], node.outputs[0].shape[:axes]
        if sizes not in self._checks:
            old, new = (graph.add("Shape", value, end=axes) for value in (before, after))
            label = node.origin.replace('"', "'")
            name = f"the tensor strategy needs {label} to keep its leading sizes; use a pipeline"
            marks = graph.add("Expand", np.array(False), old)
            self._checks[sizes] = graph.add("Reshape", marks, new, allowzero=1, name=name)

    def _shape_of_whole(self, node: Node) -> Value:
        value, attributes = node.inputs[0], node.attributes
        shape: Value = self._graph.add("Shape", self._local[value], **attributes)
        axes = range(len(value.shape))[attributes.get("start") : attributes.get("end")]
        split = self._placed[value]
        if not isinstance(split, Split) or split.axis not in axes:
            return shape
        return _with_sizes(self._graph, shape, {axes.index(split.axis): split.size})

    def _as(self, value: Value, wanted: Placement) -> Value:
        """This rank's hold on a value in some placement."""
        if same(self._placed.get(value), wanted):
            return self._local.get(value, value)
        if value not in self._whole:
            self._whole[value] = self._make_whole(value)
        whole = self._whole[value]
        return self._part(whole, wanted) if isinstance(wanted, Split) else whole

    def _make_whole(self, value: Value) -> Value:
        local, placement = self._local.get(value, value), self._placed.get(value)
        if placement is None:
            return local
        if placement is Sum.PARTIAL:
            return cast(Value, self._graph.add("AllReduceSum", local, name=value.name))
        sizes = [stop - start for start, stop in itertools.pairwise(placement.bounds(self._ranks))]
        parts = self._graph.add(
            "AllGather",
            local,
            outputs=self._ranks,
            name=value.name,
            axis=placement.axis,
            sizes=sizes,
        )
        return cast(Value, self._graph.add("Concat", *parts, axis=placement.axis))

    def _part(self, whole: Value, split: Split) -> Value:
        """A weight's Slice is folded at load. It goes ahead of a Transpose, which reads it all."""
        if whole.producer is not None and whole.producer.type == "Transpose":
            order = permutation(whole.producer)
            part = self._part(whole.producer.inputs[0], split.on(order[split.axis]))
            result = self._graph.add("Transpose", part, perm=order)
        else:
            start, stop = self._extent(split)
            result = self._graph.add("Slice", whole, [start], [stop], [split.axis])
        return cast(Value, result)
