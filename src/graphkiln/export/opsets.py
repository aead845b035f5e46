"""The oldest opsets that can say what a graph means, so that most runtimes take it."""

import functools
from typing import Any

import numpy as np
import onnx
from onnx.defs import OpSchema

from graphkiln._base.graphs import all_nodes
from graphkiln._core import Graph, Node, Value
from graphkiln.export.writer import NEWEST_OPSET

# Since 18, few operators have changed their meaning: those in `_first_with_our_meaning`.
_OLDEST = {"": 18}
_HAMMING_BEFORE_29 = {"alpha": float(np.float32(25) / 46), "beta": float(np.float32(21) / 46)}
_WITHOUT_MINUS_ZERO = (onnx.TensorProto.FLOAT8E4M3FNUZ, onnx.TensorProto.FLOAT8E5M2FNUZ)


@functools.cache
def history(kind: str) -> dict[int, OpSchema]:
    """The standard's definitions of an operator, by the first opset in which we would use each."""
    domain, _, name = kind.rpartition(".")
    schemas: dict[int, OpSchema] = {}
    for version in range(_OLDEST.get(domain, 1), NEWEST_OPSET + 1):
        if onnx.defs.has(name, version, domain):
            schema = onnx.defs.get_schema(name, version, domain)
            schemas.setdefault(max(schema.since_version, _OLDEST.get(domain, 1)), schema)
    return schemas


def stated_attributes(node: Node) -> dict[str, Any]:
    """Leaves out what older opsets left behind, and what goes without saying."""
    known = {name for schema in history(node.type).values() for name in schema.attributes}
    attributes = {name: value for name, value in node.attributes.items() if name in known}
    if node.type == "HammingWindow" and attributes.items() >= _HAMMING_BEFORE_29.items():
        del attributes["alpha"], attributes["beta"]
    return attributes


def _first_with_our_meaning(node: Node) -> int:
    if node.type == "Cast" and node.attributes["to"] in _WITHOUT_MINUS_ZERO:
        return 24
    if node.type == "HammingWindow" and not node.attributes.keys() & _HAMMING_BEFORE_29:
        return 29
    if node.attributes.get("ceil_mode"):
        return 22  # which drops a last window that starts in the padding
    return {"DFT": 20, "GridSample": 20, "GroupNormalization": 21}.get(node.type, 1)


def _type_name(value: Value) -> str | None:
    code, item, optional = value.codes
    element = code if value.dtype is not None else item
    if element not in onnx.TensorProto.DataType.values() or not element:
        return None
    name = f"tensor({onnx.TensorProto.DataType.Name(element).lower()})"
    name = name if value.dtype is not None else f"seq({name})"
    return f"optional({name})" if optional else name


def _can_state(node: Node, schema: OpSchema) -> bool:
    if (
        schema.deprecated
        or len(node.inputs) - node.attributes.get("captures", 0) > schema.max_input
        or len(node.outputs) > schema.max_output
    ):
        return False
    return stated_attributes(node).keys() <= schema.attributes.keys()


def _has_types(node: Node, schema: OpSchema) -> bool:
    pairs = [
        *zip(node.inputs, schema.inputs, strict=False),
        *zip(node.outputs, schema.outputs, strict=False),
    ]
    if node.type in ("If", "Loop", "Scan") or schema.domain:
        return True
    return all(_type_name(value) in {None, *formal.types} for value, formal in pairs if value)


def _needed(node: Node) -> int:
    # Some attributes gained values.
    first = _first_with_our_meaning(node)
    if {"wrap", "half_pixel_symmetric"} & {v for v in node.attributes.values() if type(v) is str}:
        first = max(first, 19)
    versions = history(node.type)
    able = [version for version, schema in versions.items() if _can_state(node, schema)]
    # We run some types that no opset allows. Such a node must still keep its attributes.
    fitting = [version for version in able if _has_types(node, versions[version])]
    return max(first, min(fitting or able or versions, default=1))


def choose(graph: Graph) -> dict[str, int]:
    """An opset for each domain."""
    opsets = dict(_OLDEST)
    for node in all_nodes(graph):
        domain = node.type.rpartition(".")[0]
        opsets[domain] = max(opsets.get(domain, 1), _needed(node))
    return opsets
