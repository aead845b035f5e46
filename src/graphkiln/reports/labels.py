"""Names for what the engine knows by number: the steps of a fused node, and symbolic sizes."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from graphkiln import _core
from graphkiln._base.graphs import all_nodes
from graphkiln._core import Graph, Node, Value
from graphkiln.errors import Error

# The sizes given to a named dimension: multiples of any usual stride, or else short of any limit.
_PROBES = ((128, 192, 448), (5, 7, 13))
_MOST_NAMES = 6


def computes(node: Node) -> str:
    """The operator and what is fused into it, as in "MatMul + Add + Gelu"."""
    kind = node.type.rpartition(".")[2]
    if not node.type.startswith("graphkiln."):
        return kind
    names = _core.program_operations()
    steps = [names[opcode] for opcode in node.attributes.get("program", [])[::4]]
    return " + ".join(steps if kind == "Elementwise" else [kind, *steps])


def by_origin(graph: Graph) -> dict[str, str]:
    """What the nodes that come from each of the model's nodes compute, less their views."""
    views = {name for name, _, form in _core.operators() if form in ("view", "shape")}
    nodes = collections.defaultdict(list)
    for node in all_nodes(graph):
        nodes[node.origin].append(node)
    return {
        origin: ", ".join(
            dict.fromkeys(map(computes, [n for n in group if n.type not in views] or group))
        )
        for origin, group in nodes.items()
    }


def _results(graph: Graph) -> list[Value]:
    return [value for node in graph.nodes for value in node.outputs]


def _shapes_at(graph: Graph, sizes: Mapping[str, int]) -> list[Any]:
    """The shapes of the nodes' results, as inferred when some named dimensions have these sizes."""
    copy = graph.copy()
    results = _results(copy)
    for value, (name, *_, labels, _) in zip(copy.inputs, copy.signature()[0], strict=True):
        if value.dtype is not None and sizes.keys() & (labels or ()):
            shape = [sizes.get(label, label) for label in labels]
            copy.replace(value, copy.add_input(f"{name} at {sizes}", value.dtype, shape))
    copy.tidy()
    return [value.shape for value in results]


def _formula(
    names: Sequence[str], points: Sequence[Sequence[int]], sizes: list[Any]
) -> int | str | None:
    """Fits a·t + b to the sizes, where t is the one name, or the sum or product of two."""
    if len(set(sizes)) == 1:  # As for a Reshape's -1, which is unsettled only at a size of 0.
        return int(sizes[0])
    terms = {names[0]: [point[0] for point in points]}
    if len(names) == 2:
        terms = {" + ".join(names): [x + y for x, y in points]}
        terms["·".join(names)] = [x * y for x, y in points]
    for text, ts in terms.items():
        slope = Fraction(sizes[1] - sizes[0], ts[1] - ts[0])
        rest = sizes[0] - slope * ts[0]
        if slope > 0 and rest.denominator == 1 and slope * ts[2] + rest == sizes[2]:
            text = f"({text})" if slope != 1 and " " in text else text
            text = f"{slope.numerator}·" * (slope.numerator > 1) + text
            text += f"/{slope.denominator}" * (slope.denominator > 1)
            return text + f" {'+' if rest > 0 else '−'} {abs(rest)}" * bool(rest)
    return None


def named_shapes(graph: Graph) -> dict[Value, list[int | str | None] | None]:
    """Each value's shape, with free sizes in the names of the inputs' dimensions, or else None.

    The engine keeps no names, and its formulas hold for every corner, as in min(n, 512). So this
    infers the shapes at a few sizes, and fits the plain formula that a reader expects.
    """
    declared = {v: row[5] for v, row in zip(graph.inputs, graph.signature()[0], strict=True)}
    values = _results(graph)
    shapes: list[Any] = [
        None if v.shape is None else [n if isinstance(n, int) else None for n in v.shape]
        for v in values
    ]
    labels = (label for shape in declared.values() for label in shape or ())
    known = list(dict.fromkeys(label for label in labels if isinstance(label, str)))[:_MOST_NAMES]
    free = [
        (i, a) for i, shape in enumerate(shapes) for a, n in enumerate(shape or ()) if n is None
    ]
    for names in (*zip(known), *itertools.combinations(known, 2)):
        for probe in _PROBES if free else ():
            points = [[probe[(i + k) % 3] for k in range(len(names))] for i in range(3)]
            try:
                runs = [_shapes_at(graph, dict(zip(names, p, strict=True))) for p in points]
            except Error:
                continue
            for i, axis in free:
                sizes = [run[i][axis] if len(run[i] or ()) > axis else None for run in runs]
                if all(isinstance(size, int) for size in sizes):
                    shapes[i][axis] = _formula(names, points, sizes)
            free = [(i, axis) for i, axis in free if shapes[i][axis] is None]
            break
    return declared | dict(zip(values, shapes, strict=True))
