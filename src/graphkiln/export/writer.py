"""A graph as a ModelProto, node for node."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import AttributeProto

from graphkiln._base import convert
from graphkiln._base.graphs import all_nodes, bodies
from graphkiln._core import Graph, Node, Value
from graphkiln.errors import UnsupportedError
from graphkiln.export.tensors import LARGEST_INLINE, Array, Store, encoded, identity, write_tensor

# The opset in whose terms the core holds every graph.
NEWEST_OPSET = 29
_ML_OPSET = 5
_IR_VERSION = 10

Size = int | str | None


def weights(graph: Graph) -> list[Array]:
    """Each constant that a graph or its bodies use, once."""
    values = [*graph.outputs]
    for node in all_nodes(graph):
        values += node.inputs
        values += (value for body in bodies(node) for value in body.outputs)
    arrays = [value.constant for value in values if value and value.producer is None]
    arrays += (default for *_, default in graph.signature()[0])
    return list({identity(a): a for a in arrays if hasattr(a, "nbytes")}.values())


def valid_text(text: str) -> str:
    return encoded(text).decode(errors="replace")


def write_type(
    proto: onnx.TypeProto,
    code: int,
    item: int = 0,
    optional: bool = False,
    shape: Sequence[Size] | None = None,
    key: int = 0,
) -> None:
    if optional:
        write_type(proto.optional_type.elem_type, code, item, False, shape, key)
    elif code == convert.SEQUENCE:
        # The maps in a sequence are a classifier's scores.
        write_type(proto.sequence_type.elem_type, item, onnx.TensorProto.FLOAT, False, shape, key)
    elif code == convert.MAP:
        proto.map_type.key_type = key
        write_type(proto.map_type.value_type, item, shape=shape)
    elif code:
        proto.CopyFrom(onnx.helper.make_tensor_type_proto(code, shape))


class Names:
    """Hands out each name once."""

    def __init__(self, taken: Sequence[str] = ()) -> None:
        self._next_suffix = dict.fromkeys(taken, 1)

    def fresh(self, wish: str) -> str:
        name = wish = valid_text(wish)
        while name in self._next_suffix:
            name = f"{wish}_{self._next_suffix[wish]}"
            self._next_suffix[wish] += 1
        self._next_suffix[name] = 1
        return name


class Writer:
    """Writes a graph as it stands, our own operators included. `store` takes the large tensors."""

    def __init__(self, graph: Graph, store: Store | None) -> None:
        self.graph = graph
        self.model = onnx.ModelProto(ir_version=_IR_VERSION)
        self.opsets = {"": NEWEST_OPSET, "ai.onnx.ml": _ML_OPSET}
        self._store = store
        self._inputs, self._outputs, self._metadata = graph.signature()
        self.fresh = Names([row[0] for row in self._inputs + self._outputs]).fresh
        self._named: dict[Value, str] = {}
        # Each array is kept: one of strings is a copy, whose address the next could otherwise get.
        self._shared: dict[object, tuple[str, Array]] = {}
        self._domains = {""}

    def write(self, description: dict[str, Any]) -> onnx.ModelProto:
        try:
            self._write_main_graph()
        except UnicodeEncodeError as error:
            raise UnsupportedError(f"cannot write {error.object!r}: it is not UTF-8") from None
        self.model.graph.name = "graph"
        for field, value in description.items():
            target = self.model.graph if field.startswith("graph_") else self.model
            if value:
                setting = valid_text(value) if isinstance(value, str) else value
                setattr(target, field.removeprefix("graph_"), setting)
        for key, value in self._metadata.items():
            self.model.metadata_props.add(key=valid_text(key), value=valid_text(value))
        for domain in sorted(self._domains):
            self.model.opset_import.add(domain=domain, version=self.opsets.get(domain, 1))
        return self.model

    def _write_main_graph(self) -> None:
        proto = self.model.graph
        labels: dict[object, Size] = {}
        for value, row in zip(self.graph.inputs, self._inputs, strict=True):
            name, code, item, key, optional, shape, default = row
            self._named[value] = name
            write_type(proto.input.add(name=name).type, code, item, optional, shape, key)
            if default is not None:
                write_tensor(proto.initializer.add(name=name), default, self._store)
            labels |= dict(zip(value.shape or (), shape or (), strict=False))
        results = list(zip(self.graph.outputs, self._outputs, strict=True))
        for value, (name, _, _, _, optional, *_) in results:
            if value.producer is not None and not self.needs_wrapping(value, optional):
                self._named.setdefault(value, name)
        self._write_nodes(self.graph, proto)
        defined = set(self._named.values())
        for value, (name, code, item, key, optional, shape, _) in results:
            if name not in defined:
                defined.add(name)
                kind = "Optional" if self.needs_wrapping(value, optional) else "Identity"
                proto.node.add(op_type=kind, input=[self.use(value, proto)], output=[name])
            if value.dtype is not None:
                code, shape = value.codes[0], _merged_shape(value.shape, shape, labels)
            write_type(proto.output.add(name=name).type, code, item, optional, shape, key)

    def needs_wrapping(self, value: Value, optional: bool) -> bool:
        """Whether a value that is always there must be spelt as an optional."""
        return False

    def _write_body(
        self, node: Node, body: Graph, captured: list[str], proto: onnx.GraphProto
    ) -> None:
        inputs = body.inputs
        own = inputs[: len(inputs) - len(captured)]
        self._named.update(zip(inputs[len(own) :], captured, strict=True))
        for value in own:
            self.write_body_value(proto.input.add(name=self.define(value, "input")), value)
        self._write_nodes(body, proto)
        optional = {i for i, x in enumerate(node.outputs) if node.type == "If" and x.codes[2]}
        given = set()
        for index, value in enumerate(body.outputs):
            name, wraps = self.use(value, proto), self.needs_wrapping(value, index in optional)
            if value.producer is None or name in given or wraps:
                source, name = name, self.fresh(name)
                proto.node.add(
                    op_type=("Identity", "Optional")[wraps], input=[source], output=[name]
                )
            given.add(name)
            self.write_body_value(proto.output.add(name=name), value, wraps)

    def write_body_value(
        self, proto: onnx.ValueInfoProto, value: Value, wraps: bool = False
    ) -> None:
        code, item, optional = value.codes
        shape = None if value.dtype is None else _merged_shape(value.shape, None, {})
        write_type(proto.type, code, item, optional or wraps, shape)

    def _write_nodes(self, graph: Graph, proto: onnx.GraphProto) -> None:
        for node in graph.nodes:
            self.write_node(node, proto)

    def write_node(self, node: Node, graph: onnx.GraphProto) -> None:
        domain, _, kind = node.type.rpartition(".")
        self._domains.add(domain)
        attributes = node.attributes
        inputs = [self.use(value, graph) if value else "" for value in node.inputs]
        own = len(inputs) - (attributes.pop("captures") if bodies(node) else 0)
        proto = graph.node.add(op_type=kind, name=valid_text(node.origin), input=inputs[:own])
        if domain:
            proto.domain = domain
        proto.output.extend(self.define(value, kind) for value in node.outputs)
        for name, value in attributes.items():
            attribute = proto.attribute.add(name=valid_text(name))
            attribute.type = node.attribute_type(name)
            if isinstance(value, Graph):
                attribute.g.name = attribute.name
                self._write_body(node, value, inputs[own:], attribute.g)
            else:
                self._write_attribute(attribute, value)

    def _write_attribute(self, proto: AttributeProto, value: Any) -> None:
        match proto.type:
            case AttributeProto.INT:
                proto.i = value
            case AttributeProto.FLOAT:
                proto.f = value
            case AttributeProto.STRING:
                proto.s = encoded(value)
            case AttributeProto.TENSOR:
                write_tensor(proto.t, value, self._store)
            case AttributeProto.INTS:
                proto.ints.extend(value)
            case AttributeProto.FLOATS:
                proto.floats.extend(value)
            case _:
                proto.strings.extend(map(encoded, value))

    def define(self, value: Value, fallback: str) -> str:
        if value not in self._named:
            self._named[value] = self.fresh(value.name or fallback)
        return self._named[value]

    def use(self, value: Value, graph: onnx.GraphProto) -> str:
        """A value's name. A constant is written when it is first used."""
        if value in self._named:
            return self._named[value]
        array = value.constant
        if value.dtype is None:
            raise UnsupportedError(f"cannot write the constant {value.name!r}: it is no tensor")
        if array.nbytes > LARGEST_INLINE:
            # Several bodies may use one weight, so it goes where they all see it.
            if identity(array) in self._shared:
                return self._shared[identity(array)][0]
            self._shared[identity(array)] = self.define(value, "weight"), array
            graph = self.model.graph
        write_tensor(graph.initializer.add(name=self.define(value, "constant")), array, self._store)
        return self._named[value]


def _merged_shape(
    inferred: Sequence[object] | None, declared: Sequence[Size] | None, labels: dict[object, Size]
) -> Sequence[Size] | None:
    """What we inferred outranks what the model declares, wherever it is a number."""
    if inferred is None:
        return declared
    if declared is None or len(declared) != len(inferred):
        declared = [None] * len(inferred)
    return [
        size if isinstance(size, int) else labels.get(size) if stated is None else stated
        for size, stated in zip(inferred, declared, strict=True)
    ]
