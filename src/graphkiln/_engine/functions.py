"""The standard's own definitions of composite operators that the core has no entry for."""

from typing import Any

import onnx
from onnx import defs, helper

from graphkiln._base import convert

# Element type, the element type of a container's tensors, and shape.
Operand = tuple[int, int, list[int | None] | None]


def standard_body(
    domain: str,
    name: str,
    version: int,
    attributes: dict[str, bytes],
    inputs: list[Operand | None],
    outputs: list[bool],
) -> bytes | None:
    """A serialized FunctionProto that can stand for one node.

    It is empty if it cannot be built for these operands, and None if the operator has no body.
    """
    try:
        schema: Any = defs.get_schema(name, min(version, 2**31 - 1), domain)
    except (defs.SchemaError, TypeError):
        return None
    versions = schema.all_function_opset_versions
    if not versions:
        return None
    # A body may be written in a newer opset than the operator that it defines.
    version = max((v for v in versions if v <= version), default=min(versions))
    try:
        if version in schema.function_opset_versions:
            body = schema.get_function_with_opset_version(version)
        else:
            node = _node(schema, attributes, inputs, outputs).SerializeToString()
            types = [_type(operand).SerializeToString() for operand in inputs]
            body = schema.get_context_dependent_function_with_opset_version(version, node, types)
    except Exception:  # protobuf and each operator's builder refuse in their own ways
        return b""
    function = onnx.FunctionProto.FromString(body)
    if not function.node:
        return b""
    for key, attribute in schema.attributes.items():
        if attribute.default_value.type:
            function.attribute_proto.append(attribute.default_value)
            function.attribute_proto[-1].name = key
    return bytes(function.SerializeToString())


def _node(
    schema: Any, attributes: dict[str, bytes], inputs: list[Operand | None], outputs: list[bool]
) -> onnx.NodeProto:
    node = helper.make_node(
        schema.name,
        [f"input{i}" if operand else "" for i, operand in enumerate(inputs)],
        [f"output{i}" if present else "" for i, present in enumerate(outputs)],
        domain=schema.domain,
    )
    for name, message in attributes.items():
        node.attribute.append(onnx.AttributeProto.FromString(message))
        node.attribute[-1].name = name
    return node


def _type(operand: Operand | None) -> onnx.TypeProto:
    if operand is None:
        return onnx.TypeProto()
    code, item, shape = operand
    if code == convert.SEQUENCE:
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(item, None))
    return helper.make_tensor_type_proto(code, shape)
