"""Walking a graph together with its bodies."""

from collections.abc import Iterator

from graphkiln._core import Graph, Node


def bodies(node: Node) -> list[Graph]:
    return [value for value in node.attributes.values() if isinstance(value, Graph)]


def all_nodes(graph: Graph) -> Iterator[Node]:
    """The nodes of a graph and of its bodies."""
    for node in graph.nodes:
        yield node
        for body in bodies(node):
            yield from all_nodes(body)
