"""Fills a `Network` from an ONNX model."""

import copy
from collections.abc import Iterator

import onnx
from onnx import helper, numpy_helper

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
        network.add_tensor("weight", weight.name).hold(numpy_helper.to_array(weight))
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


def _standard(node: onnx.NodeProto, network: Network) -> Iterator[onnx.NodeProto]:
    """InfiniTensor's Gemm also takes stacks of matrices."""
    operands = [network.tensors.get(name) for name in node.input[:2]]
    ranks = [
        len(tensor.shape()) if tensor and tensor.role != "result" else 0 for tensor in operands
    ]
    settings = {a.name: a.i or a.f for a in node.attribute}
    is_plain = settings.get("alpha", 1) == settings.get("beta", 1) == 1
    if node.op_type != "Gemm" or len(ranks) < 2 or max(ranks) <= 2 or not is_plain:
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
