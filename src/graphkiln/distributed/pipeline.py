"""Cuts a graph into stages of equal work, where little data crosses."""

import itertools

import numpy as np

from graphkiln._base.graphs import bodies
from graphkiln._core import Graph, Node, Value
from graphkiln.distributed.graphs import (
    count,
    fixed_values,
    is_random,
    named_outputs,
    operands,
    size_in_bytes,
    unused_name,
)

_FREE_SIZE = 16  # stands for a size that only a run knows
# What a byte costs, in multiply-adds: one that a node reads or writes, and one that is sent.
_TOUCHED, _SENT = 2, 100
_ATTENTION = "ai.graphkiln.Attention"
_PRODUCTS = ("MatMul", "Conv", "QLinear", "LSTM", "GRU", "RNN", "com.microsoft.", _ATTENTION)
_SMALL_CONSTANT = 1024


def _is_product(node: Node) -> bool:
    return node.type.startswith(_PRODUCTS) or bool(bodies(node))


def _work(node: Node) -> int:
    """An estimate, in multiply-adds. Most operators fuse into a product, and count for little."""
    if not _is_product(node):
        return sum(count(value.shape, _FREE_SIZE) for value in node.outputs)
    work = sum(_work(inner) for body in bodies(node) for inner in body.nodes)
    work += _TOUCHED * sum(size_in_bytes(x, _FREE_SIZE) for x in (*operands(node), *node.outputs))
    if node.type.startswith("MatMul"):
        depth = (node.inputs[0].shape or ())[-1:]
    elif node.type.startswith("Conv"):
        depth = (node.inputs[1].shape or ())[1:]
    elif node.type == _ATTENTION:
        depth = (2, *(node.inputs[1].shape or ())[-2:-1])
    else:
        return work
    return work + count(node.outputs[0].shape, _FREE_SIZE) * count(depth, _FREE_SIZE)


def _staged_nodes(graph: Graph) -> list[Node]:
    """The nodes that one stage runs. Any stage makes its own weights, masks and positions."""
    fixed = fixed_values(graph.nodes)
    anywhere = set(graph.inputs) | fixed
    staged = []
    for node in graph.nodes:
        is_light = not _is_product(node) and not is_random(node)
        is_light = is_light and all(
            value in anywhere and not (value in fixed and count(value.shape, 1) > _SMALL_CONSTANT)
            for value in operands(node)
        )
        if is_light or fixed.issuperset(node.outputs):
            anywhere.update(node.outputs)
        else:
            staged.append(node)
    return staged


def _lifetimes(nodes: list[Node]) -> dict[Value, range]:
    """The cuts that each result crosses. Cut `i` lies ahead of node `i`."""
    made = {value: index for index, node in enumerate(nodes) for value in node.outputs}
    last = {x: index for index, node in enumerate(nodes) for x in operands(node) if x in made}
    return {x: range(made[x] + 1, last[x] + 1) for x in made if x in last}


def _choose_cuts(nodes: list[Node], stages: int) -> list[int]:
    """The first node of each stage, and the end. It makes the slowest stage as fast as can be."""
    crossing = np.zeros(len(nodes) + 1)
    for value, cuts in _lifetimes(nodes).items():
        is_tensor = value.dtype is not None and not value.codes[2]
        cost = _SENT * size_in_bytes(value, _FREE_SIZE) if is_tensor else np.inf
        crossing[cuts.start : cuts.stop] += cost
    # A cut ahead of a product parts nothing that would have fused.
    places = [index for index, node in enumerate(nodes) if index == 0 or _is_product(node)]
    places = [*(places if len(places) >= stages else range(len(nodes))), len(nodes)]
    done = np.array([0, *itertools.accumulate(_work(node) for node in nodes)], float)[places]
    sent = crossing[places]
    slowest, choices = done + sent, []
    for _ in range(stages - 1):
        options = [
            np.maximum(slowest[: end + 1], done[end] + sent[end] + (sent - done)[: end + 1])
            for end in range(len(places))
        ]
        choices.append([int(option.argmin()) for option in options])
        slowest = np.array([option.min() for option in options])
    chosen = [len(places) - 1]
    for starts in reversed(choices):
        chosen.append(starts[chosen[-1]])
    return [0, *(places[index] for index in reversed(chosen))]


def divide(graph: Graph, rank: int, ranks: int) -> None:
    """Leaves one stage of the graph.

    It keeps the model's inputs, and also takes what the stage before it gives besides the model's
    outputs.
    """
    nodes = _staged_nodes(graph)
    start, stop = _choose_cuts(nodes, ranks)[rank : rank + 2]
    own, staged = set(nodes[start:stop]), set(nodes)
    outputs = {
        name: value
        for name, value in named_outputs(graph).items()
        if (value.producer in own if value.producer in staged else rank == ranks - 1)
    }
    lifetimes = _lifetimes(nodes)
    edges = [value for value, cuts in lifetimes.items() if start in cuts or stop in cuts]
    numbers = {value: number for number, value in enumerate(lifetimes)}
    names = {x: unused_name(graph, f"{x.name} (edge {numbers[x]})") for x in edges}
    for value, name in names.items():
        held = value
        if start in lifetimes[value]:
            shape = value.shape and [x if isinstance(x, int) else None for x in value.shape]
            held = graph.add_input(name, value.dtype, shape)
            graph.replace(value, held)
        if stop in lifetimes[value]:
            outputs[name] = held
    # A graph needs an output, even where there are more ranks than nodes.
    graph.set_outputs(outputs or {unused_name(graph, "idle"): graph.constant(True)})
    graph.tidy()
