"""Each layer's own error: that of its results when it is given float32's inputs."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from graphkiln._core import Graph, Value
from graphkiln.benchmark import accuracy
from graphkiln.model import Model

# The layers whose inputs and results are in memory at once.
_BATCH = 32


class _Place(NamedTuple):
    """Finds an input or an output of a node in any copy of the graph."""

    node: int
    slot: int

    @property
    def name(self) -> str:
        return f"graphkiln:{self.node}.{self.slot}"


class _Edge(NamedTuple):
    """The activations that enter a layer, each with the output that it is, and those that leave."""

    reads: dict[_Place, _Place]
    writes: list[_Place]


def _edges(graph: Graph, layers: Collection[str]) -> dict[str, _Edge]:
    varying = set(graph.inputs)
    activations: dict[Value, tuple[_Place, str]] = {}
    edges: dict[str, _Edge] = {}
    for number, node in enumerate(graph.nodes):
        if varying.isdisjoint(node.inputs):
            continue  # What only unpacks weights stays with them.
        varying.update(node.outputs)
        origin, edge = node.origin, _Edge({}, [])
        if origin in layers:
            edge = edges.setdefault(origin, edge)
        for slot, value in enumerate(node.inputs):
            if value in activations and activations[value][1] != origin:
                edge.reads[_Place(number, slot)] = activations[value][0]
        for slot, value in enumerate(node.outputs):
            if value.dtype is not None and value.dtype.kind == "f":
                activations[value] = _Place(number, slot), origin
                if value.is_output or any(user.origin != origin for user in value.users):
                    edge.writes.append(_Place(number, slot))
    return {layer: edge for layer, edge in edges.items() if edge.writes}


def _exposing(graph: Graph, places: Collection[_Place]) -> Graph:
    copy = graph.copy()
    nodes = copy.nodes
    copy.set_outputs({place.name: nodes[place.node].outputs[place.slot] for place in places})
    return copy


def _apart(graph: Graph, edges: Sequence[_Edge]) -> Graph:
    """Just these layers, side by side, each with inputs of its own."""
    copy = _exposing(graph, [place for edge in edges for place in edge.writes])
    nodes = copy.nodes
    for place in (place for edge in edges for place in edge.reads):
        value = nodes[place.node].inputs[place.slot]
        shape = value.shape and [size if isinstance(size, int) else None for size in value.shape]
        given = copy.add_input(f"{place.name} in", value.dtype, shape)
        nodes[place.node].set_input(place.slot, given)
    copy.tidy()
    return copy


def own_errors(
    graph: Graph,
    layers: Collection[str],
    samples: Sequence[Mapping[str, Any]],
    exact: Callable[[Graph], Model],
    narrow: Callable[[Graph], Model],
    show: Callable[[str], None],
) -> dict[str, float]:
    """Lowers each layer twice, whatever their number. NaN for those that cannot run alone."""
    errors, edges = dict.fromkeys(layers, math.nan), _edges(graph, layers)
    if not edges:
        return errors
    errors |= dict.fromkeys(edges, 0)
    places = {layer: [*edge.reads.values(), *edge.writes] for layer, edge in edges.items()}
    whole = exact(_exposing(graph, [place for some in places.values() for place in some]))
    names = list(edges)
    for start in range(0, len(names), _BATCH):
        show(f"Measuring layer {start + 1} of {len(names)}")
        batch = {layer: edges[layer] for layer in names[start : start + _BATCH]}
        part = narrow(_apart(graph, list(batch.values())))
        wanted = list({place.name for layer in batch for place in places[layer]})
        reads = [read for edge in batch.values() for read in edge.reads.items()]
        for feeds in samples:
            expected = whole.run(feeds, wanted)
            given = {f"{place.name} in": expected[source.name] for place, source in reads}
            actual = part.run({**feeds, **given})
            for layer, edge in batch.items():
                found = (accuracy.error(actual[p.name], expected[p.name]) for p in edge.writes)
                errors[layer] = max(errors[layer], *found)
    return errors
