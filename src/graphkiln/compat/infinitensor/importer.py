"""Fills a `Network` from an ONNX model."""

import copy
import itertools
from collections.abc import Iterator

import onnx
from onnx import helper, numpy_helper

from graphkiln.compat.infinitensor import dialect
from graphkiln.compat.infinitensor.network import Network, in_running_order
from graphkiln.compat.infinitensor.tensors import ArgumentError, Tensor


def import_model(model: onnx.ModelProto, network: Network) -> dict[str, Tensor]:
    graph, header = model.graph, network.header
    del header.opset_import[:]
    header.opset_import.extend(model.opset_import)
    header.functions.extend(model.functions)
    header.metadata_props.extend(model.metadata_props)
    header.graph.sparse_initializer.extend(graph.sparse_initializer)
    for weight in graph.initializer:
        # Saving with external data empties a model's weights, and scripts go on to import it.
        array = numpy_helper.to_array(weight, base_dir="")
        network.add_tensor("weight", weight.name).hold(array)
    for value in graph.input:
        if value.name not in network.tensors:
            tensor = network.add_tensor("input", value.name)
            tensor.code = value.type.tensor_type.elem_type
            tensor.dims = [max(dim.dim_value, 1) for dim in value.type.tensor_type.shape.dim]
    given = [*network.tensors, *(sparse.values.name for sparse in graph.sparse_initializer)]
    for original in in_running_order(graph.node, given):
        for node in _standard(original, network):
            if node.op_type == "Send" and not node.output:
                node.output.append(f"sent_{len(network.nodes)}")
            network.add_node(node)
            for name in filter(None, node.output):
                network.add_tensor("result", name)
    for value in graph.output:
        if value.name not in network.tensors:
            raise ArgumentError(f"nothing computes the output {value.name!r}")
        # Outputs are exported in the order of the tensors.
        network.tensors[value.name] = network.tensors.pop(value.name)
        network.tensors[value.name].set_output()
    return dict(network.tensors)


def check_complete(model: onnx.ModelProto) -> None:
    """Refuses a node without a required operand or attribute, in InfiniTensor's words."""
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    for node in model.graph.node:
        kind, label = node.op_type, f"the node {node.name or ', '.join(node.output)!r}"
        operands, attributes = _required(node, opsets.get(node.domain, 1))
        for index, name in enumerate(operands):
            if not any(node.input[index : index + 1]):
                raise ArgumentError(
                    f"{kind} input {index} is required: {kind} requires constant {name} or "
                    f"computed {name}, and {label} has neither"
                )
        if absent := sorted(attributes - {attribute.name for attribute in node.attribute}):
            raise ArgumentError(f"{kind} requires the attribute {absent[0]}, which {label} lacks")


def _required(node: onnx.NodeProto, opset: int) -> tuple[list[str], set[str]]:
    """The names of the leading operands and of the attributes that a node must have."""
    if dialect.is_own(node, opset):
        return list(dialect.function(node.op_type).input), set()
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return [], set()
    schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
    leading = itertools.takewhile(lambda x: x.option != x.option.Optional, schema.inputs)
    attributes = {name for name, attribute in schema.attributes.items() if attribute.required}
    return [formal.name for formal in leading][: schema.min_input], attributes


def _standard(node: onnx.NodeProto, network: Network) -> Iterator[onnx.NodeProto]:
    """InfiniTensor's Gemm also takes stacks of matrices."""
    operands = [network.tensors.get(name) for name in node.input[:2]]
    ranks = [
        len(tensor.shape()) if tensor and tensor.role != "result" else 0 for tensor in operands
    ]
    settings = {a.name: a.i or a.f for a in node.attribute}
    is_plain = settings.get("alpha", 1) == settings.get("beta", 1) == 1
    if (
        node.op_type != "Gemm"
        or len(ranks) < 2
        or None in operands
        or max(ranks) <= 2
        or not is_plain
    ):
        yield copy.deepcopy(node)
        return
    a, b, *bias = filter(None, node.input)
    result = node.output[0]
    factors = [a, b]
    for index, flag in enumerate(("transA", "transB")):
        if settings.get(flag):
            source, factors[index] = factors[index], f"{result}/{flag}"
            yield helper.make_node("Einsum", [source], [factors[index]], equation="...ij->...ji")
    product = f"{result}/product" if bias else result
    yield helper.make_node("MatMul", factors, [product], node.name)
    if bias:
        yield helper.make_node("Add", [product, *bias], [result])
