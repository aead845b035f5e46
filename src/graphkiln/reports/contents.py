"""What a model holds, as plain data: its values, its operators and its graphs."""

import collections
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import onnx

from graphkiln import ValueSpec
from graphkiln._base.graphs import all_nodes
from graphkiln._core import Graph, Source, Value
from graphkiln._engine import kiln
from graphkiln.errors import UnsupportedError
from graphkiln.export.writer import weights
from graphkiln.memory import MemoryPlan
from graphkiln.reports import labels
from graphkiln.reports.folding import folded

_LONGEST_ATTRIBUTE = 120


def message(source: Source) -> onnx.ModelProto:
    """The model in a file that the engine has read, without its external weights."""
    is_kiln = kiln.is_kiln(source)
    data = kiln.KilnFile(source).section("graph") if is_kiln else source.read(0, source.size).data
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except Exception as error:  # Protobuf's own, as for graphs nested deeper than it allows.
        raise UnsupportedError(f"the onnx package cannot read this model: {error}") from None
    return model


def _text(field: str | bytes) -> str:
    """Protobuf gives a string that is not UTF-8 as bytes."""
    return field.decode(errors="backslashreplace") if isinstance(field, bytes) else field


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _census(types: list[str], sizes: Iterable[int]) -> dict[str, Any]:
    return {"operators": collections.Counter(types), "nodes": len(types), "parameters": sum(sizes)}


def file_census(model: onnx.ModelProto) -> dict[str, Any]:
    """Counts a model as it is written, bodies included."""
    graphs = list(_graphs(model.graph))
    nodes = [node for graph in graphs for node in graph.node]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += (a.t for node in nodes for a in node.attribute if a.HasField("t"))
    return _census([_text(node.op_type) for node in nodes], (math.prod(t.dims) for t in tensors))


def graph_census(graph: Graph) -> dict[str, Any]:
    types = [node.type.rpartition(".")[2] for node in all_nodes(graph)]
    return _census(types, (array.size for array in weights(graph)))


def _shape_text(shape: Iterable[object] | None) -> str:
    return "" if shape is None else f"[{', '.join('?' if n is None else str(n) for n in shape)}]"


def specs(values: Mapping[str, ValueSpec]) -> list[dict[str, Any]]:
    def row(name: str, spec: ValueSpec) -> dict[str, Any]:
        element = "any" if spec.dtype is None else spec.dtype.name.replace("object", "string")
        kind = element if spec.kind == "tensor" else f"{spec.kind} of {element}"
        return {"name": name, "type": "optional " * spec.optional + kind, "shape": spec.shape}

    return [row(*entry) for entry in values.items()]


def declared(values: Iterable[onnx.ValueInfoProto]) -> list[dict[str, Any]]:
    """Like `specs`, for a model that does not load."""

    def row(value: onnx.ValueInfoProto) -> dict[str, Any]:
        tensor, types = value.type.tensor_type, onnx.TensorProto.DataType
        sizes = [
            d.dim_value if d.HasField("dim_value") else _text(d.dim_param) or None
            for d in tensor.shape.dim
        ]
        kind = types.Name(tensor.elem_type).lower() if tensor.elem_type in types.values() else "any"
        shape = sizes if tensor.HasField("shape") else None
        return {"name": _text(value.name), "type": kind, "shape": shape}

    return [row(value) for value in values]


def _fixed_sizes(shape: Iterable[object] | None) -> str:
    return _shape_text(shape and [size if isinstance(size, int) else None for size in shape])


def value_table(rows: Iterable[Mapping[str, Any]]) -> list[tuple[str, str, str]]:
    """Name, type and shape, with one row for the tensors of a cache."""

    def shape_text(family: list[Mapping[str, Any]]) -> str:
        if family[0]["shape"] is None:
            return ""
        # An exporter may name each tensor's dimension anew.
        axes = zip(*(row["shape"] for row in family), strict=True)
        return _shape_text(a[0] if len(set(a)) == 1 else f"{a[0] or '?'} etc." for a in axes)

    families = folded(rows, lambda r: r["name"], lambda r: (r["type"], _fixed_sizes(r["shape"])))
    return [(name, family[0]["type"], shape_text(family)) for name, family in families]


def free_shapes(values: Mapping[str, ValueSpec], feeds: Mapping[str, Any]) -> str:
    """The sizes that `feeds` give to free dimensions, as in "batch=1, x=[1, 512]"."""
    sizes: dict[str, object] = {}
    shapes = {name: feed.shape for name, feed in feeds.items() if hasattr(feed, "shape")}
    for pattern, (name, *_) in folded(shapes, str, shapes.get):
        declared = values[name].shape
        if declared is None or None in declared:
            sizes[pattern] = _shape_text(shapes[name])
        else:
            pairs = zip(declared, shapes[name], strict=False)
            sizes.update((label, size) for label, size in pairs if isinstance(label, str))
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def memory(plan: MemoryPlan) -> dict[str, Any]:
    stages = [s._asdict() | {"buffers": [b._asdict() for b in s.buffers]} for s in plan.stages]
    totals = {
        name: getattr(plan, name) for name in ("arena", "lower_bound", "unpadded_lower_bound")
    }
    return totals | {"stages": stages}


def _attribute_text(value: object) -> str:
    if isinstance(value, Graph):
        return f"a graph of {sum(1 for _ in all_nodes(value))} nodes"
    return str(value)[:_LONGEST_ATTRIBUTE]


def drawing(graph: Graph) -> list[dict[str, Any]]:
    """The main graph's inputs, nodes and outputs in running order, with whom each reads `from`."""
    graph = graph.copy()  # Its own copies then have just its nodes.
    boxes: list[dict[str, Any]] = []
    makers: dict[Value, int] = {}
    shapes = labels.named_shapes(graph)

    def shape_of(value: Value) -> str:
        return _shape_text(shapes.get(value, value.shape))

    def text_of(value: Value) -> str:
        return f"{value.name} {'' if value.dtype is None else value.dtype}{shape_of(value)}".strip()

    def add(kind: str, name: str, reads: list[Value], makes: list[Value], **more: object) -> None:
        makers.update(dict.fromkeys(makes, len(boxes)))
        box = {
            "type": kind,
            "name": name,
            "from": sorted({makers[value] for value in reads if value in makers}),
            "inputs": list(map(text_of, reads)),
            "outputs": list(map(text_of, makes)),
            "shape": shape_of((makes or reads)[0]) if makes or reads else "",
        }
        boxes.append(box | more)

    for value in graph.inputs:
        add("input", value.name, [], [value])
    for node in graph.nodes:
        attributes = {
            name: _attribute_text(value)
            for name, value in node.attributes.items()
            if name not in ("program", "anchor_inputs")  # `computes` spells these out.
        }
        reads = [value for value in node.inputs if value]
        more = {"computes": labels.computes(node), "rule": node.rule, "attributes": attributes}
        add(node.type, node.origin, reads, node.outputs, **more)
    for value, (name, *_) in zip(graph.outputs, graph.signature()[1], strict=True):
        add("output", name, [value], [])
    return boxes
