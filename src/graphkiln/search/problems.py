"""Cuts a graph at its non-linear operators, which leaves the products and convolutions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from graphkiln._base.graphs import all_nodes, bodies
from graphkiln._core import Graph, Node, Value
from graphkiln.loading import from_graph
from graphkiln.search.emission import Weights
from graphkiln.search.expressions import (
    Input,
    Ints,
    Stage,
    convolution,
    product,
    product_from_the_left,
    volume,
)

_SEARCHED = ("Conv", "ConvTranspose", "MatMul")
# Operators with these in their names multiply and sum too, so the report accounts for them.
_COSTLY = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")


@dataclass(eq=False)
class Problem:
    """Nodes that compute the same stage, each on its own weights."""

    stage: Stage
    is_fixed: bool  # its shape is the same in every run, as other programs require
    nodes: dict[int, Weights] = field(default_factory=dict)  # by place in the graph

    @property
    def products(self) -> int:
        return len(self.nodes) * volume(self.stage.iterators)


def data_and_weights(node: Node) -> tuple[Value, Value]:
    first, second = node.inputs[:2]
    is_swapped = node.type == "MatMul" and first.constant is not None
    return (second, first) if is_swapped else (first, second)


def _obstacle(node: Node) -> str | None:
    """What keeps a node out of the search at any size."""
    if node.type not in _SEARCHED:
        return "only Conv, ConvTranspose and MatMul are searched"
    x, w = data_and_weights(node)
    if x.dtype != "float32":
        return f"the type is {x.dtype}, not float32"
    if any(value is not None and value.constant is None for value in (w, *node.inputs[2:])):
        return "the weights or the bias are not constant"
    if not w.constant.size or not 2 <= w.constant.ndim <= 5:
        return "the weights are empty, or do not have 2 to 5 axes"
    return None


def _explicit(node: Node, x: Ints, w: Ints) -> dict[str, Any]:
    """A convolution's attributes, with `pads` in place of `auto_pad` and `output_shape`."""
    attributes, spatial = node.attributes, len(x) - 2
    padding = attributes.pop("auto_pad", "NOTSET")
    wanted = attributes.pop("output_shape", [])[-spatial:] if node.type != "Conv" else []
    if padding == "VALID":
        attributes.pop("pads", None)
    if not wanted and not padding.startswith("SAME"):
        return attributes
    strides, dilations = (attributes.get(n) or [1] * spatial for n in ("strides", "dilations"))
    extra = attributes.get("output_padding") or [0] * spatial
    totals = []
    for i, (size, stride) in enumerate(zip(x[2:], strides, strict=True)):
        span = (w[2 + i] - 1) * dilations[i] + 1
        if node.type == "Conv":
            totals.append((size - 1) // stride * stride + span - size)
        else:
            full = (size - 1) * stride + span + extra[i]
            totals.append(full - (wanted[i] if wanted else size * stride))
    if node.type != "Conv":
        attributes["output_padding"] = [e - min(t, 0) for e, t in zip(extra, totals, strict=True)]
    halves = [[max(total + odd, 0) // 2 for total in totals] for odd in (0, 1)]
    first, last = halves if padding == "SAME_UPPER" else halves[::-1]
    return attributes | {"pads": first + last}


def stage_of(node: Node, shape: Ints) -> Stage | None:
    """What a node computes on an input of this shape, apart from its bias."""
    _, weights = data_and_weights(node)
    x, w = Input("x", shape, node.type != "MatMul"), Input("w", weights.shape)
    if 0 in shape or len(shape) < 2:
        return None
    if node.type == "MatMul":
        return product(x, w) if weights == node.inputs[1] else product_from_the_left(x, w)
    stage = convolution(node.type, x, w, **_explicit(node, shape, w.shape))
    return stage if min(stage.shape) > 0 else None


def _is_costly(node: Node) -> bool:
    return any(word in node.type for word in _COSTLY)


def find_problems(
    graph: Graph, feeds: Mapping[str, Any], threads: int
) -> tuple[list[Problem], dict[str, list[str]]]:
    """The problems at the sizes that `feeds` give, the costliest first, and the rest by reason."""
    nodes, probe = graph.nodes, graph.copy()
    skipped: dict[str, list[str]] = {}
    eligible = {}
    for place, node in enumerate(probe.nodes):
        for inner in filter(_is_costly, (n for body in bodies(node) for n in all_nodes(body))):
            skipped.setdefault("bodies are not searched", []).append(inner.origin)
        if (why := _obstacle(node)) is None:
            eligible[str(place)] = data_and_weights(node)[0]
        elif _is_costly(node):
            skipped.setdefault(why, []).append(node.origin)
    if not eligible:
        return [], skipped
    probe.set_outputs({place: probe.add("Shape", value) for place, value in eligible.items()})
    problems: dict[tuple[Stage, bool], Problem] = {}
    for name, shape in from_graph(probe, threads=threads).run(feeds).items():
        node = nodes[int(name)]
        x, w = data_and_weights(node)
        if stage := stage_of(node, tuple(shape.tolist())):
            key = stage, all(isinstance(size, int) for size in x.shape or [None])
            problems.setdefault(key, Problem(*key)).nodes[int(name)] = Weights(w)
        else:
            why = "the input is a vector, or it or the result is empty"
            skipped.setdefault(why, []).append(node.origin)
    return sorted(problems.values(), key=lambda problem: -problem.products), skipped
