"""A simplified graph as standard ONNX."""

import os
import re
from typing import Any

import onnx
from onnx import TensorProto, helper

from graphkiln._base.files import checked_path, replacing
from graphkiln._base.graphs import all_nodes, bodies
from graphkiln._core import Graph, Node, Value
from graphkiln.export import opsets
from graphkiln.export.external import write_with_data
from graphkiln.export.tensors import Store
from graphkiln.export.writer import Names, Writer, weights, write_type

# Protocol Buffers end at 2 GiB, and the nodes need room too.
LARGEST_INLINE_WEIGHTS = 2_000_000_000
_FAIL = "graphkiln.Fail"


def _as_gemm(node: Node) -> tuple[Node, Value] | None:
    """The product and the bias of a sum that was a Gemm, or could be one."""
    for product, bias in (node.inputs, node.inputs[::-1]) if node.type == "Add" else ():
        matmul = product.producer
        if not matmul or matmul.type != "MatMul" or product.is_output or product.users[1:]:
            continue
        matrices = all(len(x.shape or ()) == 2 for x in matmul.inputs)
        if matrices and product.dtype == "float32" and bias.shape == product.shape[1:]:
            return matmul, bias
    return None


def _model_name(node: Node) -> str:
    found = re.search(r'"(.*?)"( in |$)', node.origin)
    return found[1] if found else ""


class _StandardWriter(Writer):
    def __init__(self, graph: Graph, store: Store | None) -> None:
        super().__init__(graph, store)
        self.opsets = opsets.choose(graph)
        versions = [helper.make_opsetid(*entry) for entry in self.opsets.items()]
        self.model.ir_version = helper.find_min_ir_version_for(versions, ignore_unknown=True)
        self._node_names = Names()
        self._gemms = {node: parts for node in all_nodes(graph) if (parts := _as_gemm(node))}
        self._absorbed = {matmul for matmul, _ in self._gemms.values()}
        # The results of a body that always fails have the types that its node gives.
        self._stand_ins = {
            inner: outer
            for node in all_nodes(graph)
            for body in bodies(node)
            for inner, outer in zip(body.outputs[::-1], node.outputs[::-1], strict=False)
            if inner.producer and inner.producer.type == _FAIL
        }

    def _type_given(self, value: Value) -> int:
        stand_in = self._stand_ins.get(value)
        return stand_in.codes[0] if stand_in and stand_in.dtype else TensorProto.BOOL

    def needs_wrapping(self, value: Value, optional: bool) -> bool:
        return optional and not value.codes[2]

    def write_body_value(
        self, proto: onnx.ValueInfoProto, value: Value, wraps: bool = False
    ) -> None:
        if value.producer and value.producer.type == _FAIL:
            write_type(proto.type, self._type_given(value))
        else:
            super().write_body_value(proto, value, wraps)

    def write_node(self, node: Node, graph: onnx.GraphProto) -> None:
        if node.type == _FAIL:
            self._write_failure(node, graph)
        elif node in self._gemms:
            matmul, bias = self._gemms[node]
            inputs = [self.use(value, graph) for value in (*matmul.inputs, bias)]
            result = self.define(node.outputs[0], "Gemm")
            name = self._node_names.fresh(_model_name(matmul) or "Gemm")
            graph.node.append(helper.make_node("Gemm", inputs, [result], name))
        elif node not in self._absorbed:
            super().write_node(node, graph)
            self._conform(node, graph.node[-1])

    def _conform(self, node: Node, proto: onnx.NodeProto) -> None:
        proto.name = self._node_names.fresh(_model_name(node) or proto.op_type)
        if not opsets.history(node.type):
            return
        schema = onnx.defs.get_schema(proto.op_type, self.opsets[proto.domain], proto.domain)
        proto.input.extend([""] * (schema.min_input - len(proto.input)))
        if node.type == "Split" and len(node.inputs) == 1 and "num_outputs" not in node.attributes:
            proto.attribute.append(helper.make_attribute("num_outputs", len(node.outputs)))
        stated = {*opsets.stated_attributes(node), "num_outputs"} & schema.attributes.keys()
        for index, attribute in reversed(list(enumerate(proto.attribute))):
            if attribute.name not in stated:
                del proto.attribute[index]
            elif schema.attributes[attribute.name].type == schema.AttrType.TYPE_PROTO:
                write_type(attribute.tp, attribute.ints[0], attribute.ints[1])
                attribute.type = attribute.TYPE_PROTO
                del attribute.ints[:]

    def _write_failure(self, node: Node, graph: onnx.GraphProto) -> None:
        """ONNX cannot raise an error, but it can reshape one number to a size that is not one.

        The size is random, so that no runtime finds out before the body is entered.
        """
        drawn, size, result = (self.fresh(name) for name in ("drawn", "size", "failure"))
        add = graph.node.append
        add(helper.make_node("RandomUniform", [], [drawn], shape=[1], low=2.0, high=3.0))
        add(helper.make_node("Cast", [drawn], [size], to=TensorProto.INT64))
        add(helper.make_node("Reshape", [drawn, size], [result], self._node_names.fresh(result)))
        graph.node[-1].doc_string = node.attributes["message"].encode(errors="replace").decode()
        for value in node.outputs:
            name = self.define(value, "failure")
            add(helper.make_node("Cast", [result], [name], to=self._type_given(value)))


def export(
    graph: Graph, description: dict[str, Any], path: str | os.PathLike[str] | None = None
) -> onnx.ModelProto:
    """Turns a graph into a message, and writes that if `path` is given."""
    graph.tidy()

    def write(store: Store | None) -> onnx.ModelProto:
        return _StandardWriter(graph, store).write(description)

    if path is None:
        return write(None)
    if sum(array.nbytes for array in weights(graph)) > LARGEST_INLINE_WEIGHTS:
        return write_with_data(checked_path(path), write)
    with replacing(path) as file:
        model = write(None)
        file.write(model.SerializeToString())
    return model
