"""Cuts a graph at its non-linear operators, which leaves the products and convolutions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from graphkiln._core import Graph, Node
from graphkiln.loading import from_graph
from graphkiln.search.emission import Weights
from graphkiln.search.expressions import Input, Ints, Stage, convolution, product, volume


@dataclass(eq=False)
class Problem:
    """Nodes that compute the same stage, each on its own weights."""

    stage: Stage
    is_fixed: bool  # its shape is the same in every run, as other programs require
    nodes: dict[int, Weights] = field(default_factory=dict)  # by place in the graph

    @property
    def products(self) -> int:
        return len(self.nodes) * volume(self.stage.iterators)


def _is_eligible(node: Node) -> bool:
    if node.type not in ("Conv", "ConvTranspose", "MatMul") or node.inputs[0].dtype != "float32":
        return False
    constants = [value.constant for value in node.inputs[1:] if value is not None]
    return all(c is not None and c.size for c in constants) and 2 <= constants[0].ndim <= 5


def stage_of(node: Node, shape: Ints) -> Stage | None:
    """What a node computes on an input of this shape, apart from its bias."""
    attributes = node.attributes
    x, w = Input("x", shape, node.type != "MatMul"), Input("w", node.inputs[1].shape)
    if 0 in shape or len(shape) < 2:
        return None
    if node.type == "MatMul":
        return product(x, w)
    padding = attributes.pop("auto_pad", "NOTSET")
    if padding == "VALID":
        attributes.pop("pads", None)
    if "output_shape" in attributes or (padding.startswith("SAME") and node.type != "Conv"):
        return None
    if padding.startswith("SAME"):
        ones = [1] * (len(shape) - 2)
        strides, dilations = (attributes.get(name) or ones for name in ("strides", "dilations"))
        totals = [
            max((size - 1) // stride * stride + (taps - 1) * dilation + 1 - size, 0)
            for size, taps, stride, dilation in zip(
                shape[2:], w.shape[2:], strides, dilations, strict=True
            )
        ]
        halves = [[total // 2 for total in totals], [total - total // 2 for total in totals]]
        first, last = halves if padding == "SAME_UPPER" else halves[::-1]
        attributes["pads"] = first + last
    stage = convolution(node.type, x, w, **attributes)
    return stage if min(stage.shape) > 0 else None


def find_problems(graph: Graph, feeds: Mapping[str, Any], threads: int) -> list[Problem]:
    """The graph's problems at the sizes that `feeds` give them, the costliest first."""
    nodes, probe = graph.nodes, graph.copy()
    eligible = {i: node.inputs[0] for i, node in enumerate(probe.nodes) if _is_eligible(node)}
    if not eligible:
        return []
    probe.set_outputs({str(i): probe.add("Shape", value) for i, value in eligible.items()})
    problems: dict[tuple[Stage, bool], Problem] = {}
    for place, shape in from_graph(probe, threads=threads).run(feeds).items():
        node = nodes[int(place)]
        if stage := stage_of(node, tuple(shape.tolist())):
            key = stage, all(isinstance(size, int) for size in node.inputs[0].shape or [None])
            problems.setdefault(key, Problem(*key)).nodes[int(place)] = Weights(node.inputs[1])
    return sorted(problems.values(), key=lambda problem: -problem.products)
