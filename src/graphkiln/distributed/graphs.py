"""What both strategies need to know about a graph."""

import math
from collections.abc import Iterable, Iterator

from graphkiln._base.graphs import all_nodes, bodies
from graphkiln._core import Graph, Node, Value, rule_names
from graphkiln.errors import UnsupportedError

# These rules only shorten chains of views. Others would read weights that are not this rank's.
_TIDYING = {
    *("identity", "idle-cast", "idle-reshape", "idle-transpose", "merge-transposes"),
    *("batched-transpose", "reshape-target", "merge-repeats"),
}


def is_collective(node: Node) -> bool:
    return node.type.startswith(("AllReduce", "AllGather", "Broadcast", "Send", "Recv"))


def collectives_of(graph: Graph) -> set[str]:
    return {node.type for node in all_nodes(graph) if is_collective(node)}


def outline(graph: Graph) -> Graph:
    """Readies an imported graph to be divided, without touching its weights."""
    if collective := next(filter(is_collective, all_nodes(graph)), None):
        raise UnsupportedError(
            f"the model is already divided: it has {collective.origin}; "
            "call init_comm, and give each rank's file to graphkiln.load"
        )
    graph.simplify(sorted(rule_names() - _TIDYING))
    return graph


def operands(node: Node) -> Iterator[Value]:
    return (value for value in node.inputs if value is not None)


def is_random(node: Node) -> bool:
    """Whether two ranks that run it may get different results."""
    if node.type == "Dropout":
        return len(node.inputs) > 2
    if node.type.startswith(("Random", "Bernoulli", "Multinomial")):
        return True
    return any(is_random(inner) for body in bodies(node) for inner in body.nodes)


def fixed_values(nodes: Iterable[Node]) -> set[Value]:
    """The constants, and what is computed from them alone."""
    fixed: set[Value] = set()
    for node in nodes:
        fixed.update(value for value in operands(node) if value.constant is not None)
        if fixed.issuperset(operands(node)) and not is_random(node):
            fixed.update(node.outputs)
    return fixed


def count(shape: Iterable[object] | None, free: int) -> int:
    """The number of elements, if each free size is `free`."""
    return math.prod(size if isinstance(size, int) else free for size in shape or ())


def size_in_bytes(value: Value, free: int) -> int:
    return count(value.shape, free) * (value.dtype.itemsize if value.dtype is not None else 1)


def unused_name(graph: Graph, wish: str) -> str:
    inputs, outputs, _ = graph.signature()
    taken = {row[0] for row in inputs + outputs}
    while wish in taken:
        wish += "'"
    return wish


def named_outputs(graph: Graph) -> dict[str, Value]:
    return {row[0]: value for row, value in zip(graph.signature()[1], graph.outputs, strict=True)}
