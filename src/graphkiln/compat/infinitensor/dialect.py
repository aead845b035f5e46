"""InfiniTensor's own operators, as ONNX functions that the engine inlines and optimizes."""

import functools

import onnx
import onnx.parser

DOMAIN = "infinitensor"
OPSET = 24
# Their first two inputs are caches, which they update. Two more outputs give the new contents.
STATEFUL = "AttentionKVCache"

_BODIES = {
    "Silu": "(x) => (y) { gate = Sigmoid(x)  y = Mul(x, gate) }",
    "Gelu": "(x) => (y) { y = Gelu(x) }",
    "RMSNorm": "(x, weight) => (y) { y = RMSNormalization<epsilon = 1e-6>(x, weight) }",
    # Heads are 128 wide, neighbours rotate together, and the base is 10,000.
    "RoPE": """(positions, x) => (y) {
        first = Constant<value_float = 0.0>()
        end = Constant<value_float = -1.0>()
        step = Constant<value_float = -0.015625>()
        base = Constant<value_float = 10000.0>()
        last_axis = Constant<value_ints = [-1]>()
        apart = Constant<value_ints = [0, 0, -1, 128]>()
        together = Constant<value_ints = [0, 0, -1]>()
        exponents = Range(first, end, step)
        frequencies = Pow(base, exponents)
        times = Cast<to = 1>(positions)
        column = Unsqueeze(times, last_axis)
        angles = Mul(column, frequencies)
        cosines = Cos(angles)
        sines = Sin(angles)
        cos = CastLike(cosines, x)
        sin = CastLike(sines, x)
        by_token = Reshape(x, apart)
        by_head = Transpose<perm = [0, 2, 1, 3]>(by_token)
        rotated = RotaryEmbedding<interleaved = 1>(by_head, cos, sin)
        back = Transpose<perm = [0, 2, 1, 3]>(rotated)
        y = Reshape(back, together)
    }""",
    # One token, which the first position places for the whole batch.
    STATEFUL: """(keys, values, q, k, v, positions) => (y, new_keys, new_values) {
        zero = Constant<value_int = 0>()
        one = Constant<value_int = 1>()
        flat = Constant<value_ints = [-1]>()
        row = Constant<value_ints = [1, -1]>()
        wide = Cast<to = 7>(positions)
        listed = Reshape(wide, flat)
        position = Gather(listed, zero)
        batch = Shape<end = 1>(keys)
        places = Expand(position, batch)
        new_keys = TensorScatter(keys, k, places)
        new_values = TensorScatter(values, v, places)
        sizes = Shape<start = 2>(keys)
        capacity = Gather(sizes, zero)
        slots = Range(zero, capacity, one)
        filled = LessOrEqual(slots, position)
        mask = Reshape(filled, row)
        y = Attention(q, new_keys, new_values, mask)
    }""",
}
_FIRST_GELU = 20


def is_own(node: onnx.NodeProto, opset: int) -> bool:
    is_standard = node.op_type == "Gelu" and opset >= _FIRST_GELU
    return node.op_type in _BODIES and not node.domain and not is_standard


@functools.cache
def function(op_type: str) -> onnx.FunctionProto:
    header = f'<domain: "{DOMAIN}", opset_import: ["": {OPSET}]>'
    return onnx.parser.parse_function(f"{header} {op_type} {_BODIES[op_type]}")


def updated(node: onnx.NodeProto) -> dict[str, str]:
    """The inputs that a node changes, by the names of the outputs that hold their new contents."""
    if node.op_type != STATEFUL or node.domain or not node.output:
        return {}
    return {f"{node.output[0]}/cache_{i}": name for i, name in enumerate(node.input[:2])}


def add_node(model: onnx.ModelProto, node: onnx.NodeProto) -> None:
    """Appends a node to a model, with its function if it needs one."""
    model.graph.node.append(node)
    opset = max((entry.version for entry in model.opset_import if not entry.domain), default=0)
    if not is_own(node, opset):
        return
    model.graph.node[-1].domain = DOMAIN
    model.graph.node[-1].output.extend(updated(node))
    if function(node.op_type) not in model.functions:
        model.functions.append(function(node.op_type))
    if all(entry.domain != DOMAIN for entry in model.opset_import):
        model.opset_import.add(domain=DOMAIN, version=1)
